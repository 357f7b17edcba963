//! The agent inside every sandbox, its protocol, and (with the `client` feature) the host's side of it.

pub mod agent;
#[cfg(feature = "client")]
pub mod client;
pub mod protocol;
