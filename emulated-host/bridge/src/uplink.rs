//! The emulated host's loopback and its way out, set up through rtnetlink(7).

use std::{fs, io};

use rustix::net::{AddressFamily, SocketType};
use slipway_bridge::{UPLINK, UPLINK_ADDRESS, UPLINK_GATEWAY, UPLINK_PREFIX};

const RTM_NEWLINK: u16 = 16;
const RTM_NEWADDR: u16 = 20;
const RTM_NEWROUTE: u16 = 24;
const NLM_F_REQUEST_ACK_CREATE: u16 = 0x405;
const AF_INET: u8 = 2;
const IFF_UP: u32 = 1;
const IFA_LOCAL: u16 = 2;
const RTA_GATEWAY: u16 = 5;
const RT_TABLE_MAIN: u8 = 254;
const RTPROT_BOOT: u8 = 3;
const RTN_UNICAST: u8 = 1;

pub(crate) fn configure() -> io::Result<()> {
    // These two let a socket that is bound to the uplink talk to the outer machine's 127.0.0.0/8.
    fs::write(format!("/proc/sys/net/ipv4/conf/{UPLINK}/route_localnet"), "1")?;
    fs::write(format!("/proc/sys/net/ipv4/conf/{UPLINK}/accept_local"), "1")?;
    fs::write(format!("/proc/sys/net/ipv6/conf/{UPLINK}/disable_ipv6"), "1")?;

    let socket = rustix::net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    let request = |kind: u16, parts: &[&[u8]]| {
        let body = parts.concat();
        let length = (16 + body.len() as u32).to_ne_bytes();
        let flags = NLM_F_REQUEST_ACK_CREATE.to_ne_bytes();
        rustix::io::write(&socket, &[&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], &body].concat())?;
        let mut reply = [0; 256];
        rustix::io::read(&socket, &mut reply)?;
        match i32::from_ne_bytes(reply.as_chunks().0[4]) {
            0 => Ok(()),
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    };
    let attribute =
        |kind: u16, value: [u8; 4]| [&8_u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &value].concat();

    let index = |name| rustix::net::netdevice::name_to_index(&socket, name).map(u32::to_ne_bytes);
    let up = IFF_UP.to_ne_bytes();
    for device in ["lo", UPLINK] {
        request(RTM_NEWLINK, &[&[0; 4], &index(device)?, &up, &up])?;
    }
    let address = attribute(IFA_LOCAL, UPLINK_ADDRESS.octets());
    request(RTM_NEWADDR, &[&[AF_INET, UPLINK_PREFIX, 0, 0], &index(UPLINK)?, &address])?;
    let route = [AF_INET, 0, 0, 0, RT_TABLE_MAIN, RTPROT_BOOT, 0, RTN_UNICAST, 0, 0, 0, 0];
    request(RTM_NEWROUTE, &[&route, &attribute(RTA_GATEWAY, UPLINK_GATEWAY.octets())])
}
