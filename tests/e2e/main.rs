//! The real binary with real guests. This is one test program, so that most tests can share one daemon.

mod bench;
mod bucket;
mod cache;
mod commands;
mod copying;
mod daemon;
mod dashboard;
mod disks;
mod editions;
mod environments;
mod fixture;
mod fleet;
mod guest;
mod harness;
mod history;
mod identity;
mod images;
mod install;
mod keeping;
mod lifecycle;
mod memory;
mod named;
mod nbd;
mod network;
#[path = "../../images/tests/images/oci.rs"]
mod oci;
mod postgres;
mod recipes;
mod refusals;
mod restore;
mod sdk;
mod space;
mod teams;
mod unresponsive;
mod watching;
