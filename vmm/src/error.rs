//! What can go wrong, in a form that crosses from the machine's process to its client.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::{MAX_MEMORY_MIB, MAX_VCPUS, MIN_MEMORY_MIB, Shape};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("the machine's process has ended")]
    Gone,
    #[error("process {pid} speaks version {found} of the VMM protocol, and this build version {expected}")]
    ProtocolVersion { pid: u32, found: u32, expected: u32 },
    #[error(
        "a machine has 1 to {MAX_VCPUS} vCPUs and {MIN_MEMORY_MIB} to {MAX_MEMORY_MIB} MiB, not {} and {}",
        .0.vcpus, .0.memory_mib
    )]
    Shape(Shape),
    #[error("the machine has not been booted or restored")]
    NotStarted,
    #[error("the machine has been started before")]
    AlreadyStarted,
    #[error("the guest has ended")]
    Ended,
    #[error("the machine was saved in format version {found}, and this build reads version {expected}")]
    StateVersion { found: u32, expected: u32 },
    #[error("the saved machine is damaged: {0}")]
    Damaged(String),
    #[error("the saved machine needs a processor that this host lacks: {0}")]
    Processor(String),
    /// A step failed. The cause is text because it may come from another process.
    #[error("{step}: {cause}")]
    Failed { step: String, cause: String },
}

impl Error {
    pub(crate) fn failed(step: impl Display, cause: impl Display) -> Self {
        Self::Failed { step: step.to_string(), cause: cause.to_string() }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) trait During<T> {
    /// Names the step that failed, keeping the whole chain of causes.
    fn during(self, step: impl Display) -> Result<T>;
}

impl<T, E: std::error::Error> During<T> for Result<T, E> {
    fn during(self, step: impl Display) -> Result<T> {
        self.map_err(|error| {
            let causes = std::iter::successors(error.source(), |cause| cause.source());
            Error::failed(step, causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
        })
    }
}
