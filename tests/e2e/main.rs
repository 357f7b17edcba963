//! The real binary with real guests. This is one test program, so that most tests can share one daemon.

mod commands;
mod copying;
mod daemon;
mod harness;
mod identity;
mod install;
mod lifecycle;
mod refusals;
mod services;
