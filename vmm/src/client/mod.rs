//! The side of the program that owns machines. It runs on tokio, and trusts nothing that a machine sends.

mod launcher;
mod machine;
mod socket;

pub use launcher::Launcher;
pub use machine::{Machine, Pending};

use crate::error::{During, Error, Result};
use crate::protocol::VERSION;

/// Tells a process that has gone from any other failure of its channel.
fn heard<T>(result: Result<T, slipway_ipc::Error>) -> Result<T> {
    match result {
        Err(slipway_ipc::Error::Closed) => Err(Error::Gone),
        other => other.during("talking to a VMM process"),
    }
}

async fn check_version(receiver: &mut slipway_ipc::AsyncReceiver, pid: u32) -> Result<()> {
    match heard(receiver.recv::<u32>().await)? {
        (VERSION, _) => Ok(()),
        (found, _) => Err(Error::ProtocolVersion { pid, found, expected: VERSION }),
    }
}
