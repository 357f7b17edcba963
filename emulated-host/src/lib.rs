//! Runs the daemon on machines without hardware virtualization.
//!
//! QEMU emulates an AMD machine with nested paging, Linux runs in it with the real `kvm_amd`, and slipway's
//! VMM runs there on the real KVM interface. Shared folders have the same paths as outside. Only a process
//! that can open the home can reach into it.

mod boot;
mod command;
mod detect;
mod expose;
mod host;
mod shares;
mod testing;

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use slipway_bridge::{INSIDE_FOLDER, Request, UPLINK, UPLINK_NETWORK, UPLINK_PREFIX};

pub use crate::command::{Child, Command, Process};
pub use crate::detect::{Virtualization, virtualization};
pub use crate::expose::{Exposed, expose};
pub use crate::host::{Config, EmulatedHost};
pub use crate::shares::Share;
pub use crate::testing::rerun_test_inside;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("preparing the emulated host")]
    Images(#[from] slipway_images::Error),
    #[error("{doing} {}", path.display())]
    Io { doing: &'static str, path: PathBuf, source: io::Error },
    #[error("the emulated host needs at least {minimum} MiB of memory, not {given} MiB")]
    TooLittleMemory { minimum: u64, given: u64 },
    #[error("the emulated host did not start: {0}")]
    Boot(String),
    #[error("the emulated host of this home belongs to another release: run `slipway daemon stop`")]
    OtherVersion(#[source] io::Error),
    #[error("the emulated host has stopped")]
    Stopped,
    #[error("talking to the emulated host")]
    Link(#[source] io::Error),
    #[error("in the emulated host: {0}")]
    Refused(String),
}

impl Error {
    fn link(error: io::Error) -> Self {
        use io::ErrorKind::*;
        match error.kind() {
            Unsupported => Self::OtherVersion(error),
            NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof => Self::Stopped,
            _ => Self::Link(error),
        }
    }
}

trait At<T> {
    fn at(self, doing: &'static str, path: impl AsRef<Path>) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, doing: &'static str, path: impl AsRef<Path>) -> Result<T, Error> {
        self.map_err(|source| Error::Io { doing, path: path.as_ref().to_owned(), source })
    }
}

/// Whether this process runs in an emulated host.
pub fn is_inside() -> bool {
    Path::new(INSIDE_FOLDER).exists()
}

/// Inside, the device through which the outer machine makes IPv4 connections for this one. To a socket that
/// is bound to it, 127.0.0.0/8 too means what it means outside.
pub fn uplink() -> Option<&'static str> {
    is_inside().then_some(UPLINK)
}

/// The addresses that lead to this machine now. Inside, that includes the outer machine. Blocks briefly.
pub fn host_addresses() -> io::Result<Vec<IpAddr>> {
    let mut addresses = slipway_bridge::local_addresses()?;
    if is_inside() {
        addresses.extend(slipway_bridge::ask_keeper::<Vec<IpAddr>>(&Request::Addresses)?);
        let uplink = (0..1 << (32 - UPLINK_PREFIX)).map(|host| UPLINK_NETWORK.to_bits() + host);
        addresses.extend(uplink.map(|bits| IpAddr::V4(bits.into())));
    }
    Ok(addresses)
}
