//! What a [`Stack`](crate::Stack) and its [`Gateway`](crate::Gateway) say to each other.
//!
//! Each side opens with [`VERSION`], as a bare `u32`. A TCP connection costs one request and one reply, and
//! its bytes never cross the link. UDP does cross it: `sendmsg` can aim a UDP socket anywhere, and seccomp
//! cannot see that address, so the VMM is never given one.

use std::net::SocketAddrV4;

use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;

/// Names a TCP connection. A stack never uses one twice.
pub(crate) type FlowId = u64;

/// The two ends of a flow, as the guest sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Ends {
    pub guest: SocketAddrV4,
    pub remote: SocketAddrV4,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Open {
        id: FlowId,
        to: SocketAddrV4,
    },
    /// Shows a new daemon a connection that an earlier one opened. Carries its socket.
    Keep {
        id: FlowId,
        to: SocketAddrV4,
        domain: Option<String>,
    },
    Close {
        id: FlowId,
        abort: bool,
    },
    Datagram {
        ends: Ends,
        #[serde(with = "serde_bytes")]
        payload: Vec<u8>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Carries the connected socket. `domain` is the name that led the guest to the address.
    Opened {
        id: FlowId,
        domain: Option<String>,
    },
    /// The connection was refused, or has been cut.
    Reset {
        id: FlowId,
    },
    Datagram {
        ends: Ends,
        #[serde(with = "serde_bytes")]
        payload: Vec<u8>,
    },
    Unreachable {
        ends: Ends,
    },
}
