//! The real binary with real guests. This is one test program, so that most tests can share one daemon.

mod bucket;
mod commands;
mod copying;
mod daemon;
mod disks;
mod harness;
mod identity;
mod images;
mod install;
mod lifecycle;
mod memory;
mod nbd;
mod network;
#[path = "../../images/tests/images/oci.rs"]
mod oci;
mod refusals;
mod restore;
mod services;
mod space;
