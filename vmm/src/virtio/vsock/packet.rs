//! The header of a vsock packet (virtio 1.2, 5.10.6).

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const GUEST_CID: u64 = 3;
pub(crate) const HOST_CID: u64 = 2;
pub(crate) const STREAM: u16 = 1;

pub(crate) const REQUEST: u16 = 1;
pub(crate) const RESPONSE: u16 = 2;
pub(crate) const RESET: u16 = 3;
pub(crate) const SHUTDOWN: u16 = 4;
pub(crate) const DATA: u16 = 5;
pub(crate) const CREDIT_UPDATE: u16 = 6;
pub(crate) const CREDIT_REQUEST: u16 = 7;

// Flags of a shutdown: what its sender will do no more.
pub(crate) const RECEIVING: u32 = 1;
pub(crate) const SENDING: u32 = 2;

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub(crate) struct Header {
    pub(crate) source_cid: u64,
    pub(crate) destination_cid: u64,
    pub(crate) source_port: u32,
    pub(crate) destination_port: u32,
    pub(crate) len: u32,
    pub(crate) kind: u16,
    pub(crate) op: u16,
    pub(crate) flags: u32,
    /// The sender's receive buffer, and how many bytes have left it.
    pub(crate) window: u32,
    pub(crate) forwarded: u32,
}

/// The two ends of a connection.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Ports {
    pub(super) host: u32,
    pub(super) guest: u32,
}

impl Ports {
    /// A packet from the host.
    pub(super) fn header(self, op: u16) -> Header {
        Header {
            source_cid: HOST_CID,
            destination_cid: GUEST_CID,
            source_port: self.host,
            destination_port: self.guest,
            kind: STREAM,
            op,
            ..Header::default()
        }
    }
}
