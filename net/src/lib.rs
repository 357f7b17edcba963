//! The guests' user-mode network and egress policy.
//!
//! Two halves share one socket, the link. A [`Stack`] runs in the jailed VMM and turns the guest's frames
//! into reads and writes on sockets. A [`Gateway`] runs in the daemon, trusts nothing that the stack says,
//! and alone decides which sockets exist. `docs/network.md` gives the reasons.

mod dns;
mod gateway;
mod link;
mod network;
mod policy;
mod ranges;
mod resolver;
mod socket;
mod stack;

use std::net::Ipv4Addr;

pub use gateway::Gateway;
pub use network::{Network, Outside, Settings};
pub use policy::{InvalidRule, Policy, Rule};
pub use ranges::{InvalidRange, Range};
pub use resolver::Resolver;
pub use stack::{Connections, Progress, ReceiveQueue, Stack};

/// Every guest has the same one: no two share a link.
pub const GUEST_MAC: [u8; 6] = [0x02, 0x73, 0x6c, 0x69, 0x70, 0x02];
/// Near the most that IPv4 allows. The host's own MTU does not matter, as no packet is passed on.
pub const MTU: u16 = 65520;
/// The size of `virtio_net_hdr_v1`, which opens every frame.
pub const HEADER_LEN: usize = 12;
/// The most TCP connections of one guest.
pub const MAX_FLOWS: usize = 2048;
/// The guests' router and DNS server. Its other ports stand for those of the host's loopback.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
/// The name that guests can use for [`GATEWAY`].
pub const GATEWAY_NAME: &str = "host.slipway.internal";

/// How a guest configures its interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Addresses {
    pub guest: Ipv4Addr,
    pub prefix: u8,
    /// The DNS server too.
    pub gateway: Ipv4Addr,
}

impl Addresses {
    /// From a range set aside for benchmarks (RFC 2544), so that it hides no private network and none of
    /// Docker's. Each guest is alone on its link, so two that draw the same address never notice.
    pub fn of(sandbox_id: &str) -> Self {
        let host = 2 + crc32fast::hash(sandbox_id.as_bytes()) % 0xfffd;
        let guest = Ipv4Addr::from_bits(GATEWAY.to_bits() & 0xffff_0000 | host);
        Self { guest, prefix: 16, gateway: GATEWAY }
    }
}
