//! The layouts of frames: virtio-net, Ethernet, ARP, IPv4, ICMP, UDP and TCP.
//!
//! Parsers take a private copy of a frame's first bytes. Nothing can corrupt a frame between the guest and
//! us, so its checksums are not verified, and ours are left for the guest to finish should it need them.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;

use crate::link::Ends;
use crate::{GUEST_MAC, HEADER_LEN};

const GATEWAY_MAC: [u8; 6] = [0x02, 0x73, 0x6c, 0x69, 0x70, 0x01];

/// Where the Ethernet payload starts.
const NETWORK: usize = HEADER_LEN + 14;
/// Where the IP payload starts in the frames that we make.
const TRANSPORT: usize = NETWORK + 20;
/// The headers of a TCP segment with no options.
pub(super) const TCP_HEADERS: usize = TRANSPORT + 20;
/// The longest run of headers: IP and TCP, both full of options.
pub(super) const MAX_HEADERS: usize = NETWORK + 60 + 60;
pub(super) const MAX_SEGMENT: usize = u16::MAX as usize - 40;
pub(super) const MAX_DATAGRAM: usize = u16::MAX as usize - 28;

const ETHER_IPV4: u16 = 0x0800;
const ETHER_ARP: u16 = 0x0806;
/// Ethernet and IPv4, with their address lengths.
const ARP_KIND: [u8; 6] = [0, 1, 8, 0, 6, 4];

pub(super) const ICMP: u8 = 1;
pub(super) const TCP: u8 = 6;
pub(super) const UDP: u8 = 17;

pub(super) const FIN: u8 = 0x01;
pub(super) const SYN: u8 = 0x02;
pub(super) const RST: u8 = 0x04;
pub(super) const PSH: u8 = 0x08;
pub(super) const ACK: u8 = 0x10;

const NEEDS_CHECKSUM: u8 = 1;
const GSO_TCPV4: u8 = 1;

fn array<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    array(bytes, at).map(u16::from_be_bytes)
}

#[derive(Debug)]
pub(super) struct Packet {
    pub from: Ipv4Addr,
    pub to: Ipv4Addr,
    pub protocol: u8,
    pub id: u16,
    pub fragment_offset: usize,
    pub more_fragments: bool,
    /// Within the frame.
    pub payload: Range<usize>,
}

impl Packet {
    pub(super) fn parse(headers: &[u8], frame_len: usize) -> Option<Self> {
        let ip: [u8; 20] = array(headers, NETWORK)?;
        let (header_len, total_len) = (usize::from(ip[0] & 15) * 4, usize::from(be16(&ip, 2)?));
        let fragment = be16(&ip, 6)?;
        let sound = be16(headers, NETWORK - 2)? == ETHER_IPV4
            && ip[0] >> 4 == 4
            && (20..=total_len).contains(&header_len)
            && NETWORK + total_len <= frame_len;
        sound.then_some(Self {
            from: array(&ip, 12)?.into(),
            to: array(&ip, 16)?.into(),
            protocol: ip[9],
            id: be16(&ip, 4)?,
            fragment_offset: usize::from(fragment & 0x1fff) * 8,
            more_fragments: fragment & 0x2000 != 0,
            payload: NETWORK + header_len..NETWORK + total_len,
        })
    }

    /// From the ports that open a TCP or UDP header.
    pub(super) fn ends(&self, transport: &[u8]) -> Option<Ends> {
        Some(Ends {
            guest: SocketAddrV4::new(self.from, be16(transport, 0)?),
            remote: SocketAddrV4::new(self.to, be16(transport, 2)?),
        })
    }

    /// The IP header and first eight bytes of the payload, which an ICMP error quotes.
    pub(super) fn quote<'a>(&self, headers: &'a [u8]) -> &'a [u8] {
        &headers[NETWORK..self.payload.end.min(self.payload.start + 8)]
    }
}

/// A TCP segment from the guest.
#[derive(Debug)]
pub(super) struct Segment {
    pub ends: Ends,
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    pub window: u16,
    pub mss: Option<u16>,
    pub window_scale: Option<u8>,
    /// Within the frame.
    pub payload: Range<usize>,
}

impl Segment {
    pub(super) fn parse(headers: &[u8], packet: &Packet) -> Option<Self> {
        let tcp = headers.get(packet.payload.start..packet.payload.end.min(headers.len()))?;
        let header_len = usize::from(tcp.get(12)? >> 4) * 4;
        let mut options = tcp.get(20..header_len)?;
        let mut segment = Self {
            ends: packet.ends(tcp)?,
            seq: u32::from_be_bytes(array(tcp, 4)?),
            ack: u32::from_be_bytes(array(tcp, 8)?),
            flags: tcp[13],
            window: be16(tcp, 14)?,
            mss: None,
            window_scale: None,
            payload: packet.payload.start + header_len..packet.payload.end,
        };
        loop {
            match *options {
                [] | [0, ..] => return Some(segment),
                [2, 4, high, low, ..] => segment.mss = Some(u16::from_be_bytes([high, low])),
                [3, 3, shift, ..] => segment.window_scale = Some(shift.min(14)),
                _ => {}
            }
            let len = if options[0] == 1 { 1 } else { usize::from(*options.get(1)?).max(2) };
            options = options.get(len..)?;
        }
    }

    pub(super) fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The answer to a segment that belongs to no connection (RFC 9293, 3.10.7.1).
    pub(super) fn reset(&self) -> Vec<u8> {
        if self.has(ACK) {
            return Header::bare(self.ends, self.ack, 0, RST).frame();
        }
        let len = self.payload.len() as u32 + u32::from(self.has(SYN)) + u32::from(self.has(FIN));
        Header::bare(self.ends, 0, self.seq.wrapping_add(len), RST | ACK).frame()
    }
}

/// The header of a TCP segment to the guest.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub ends: Ends,
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    pub window: u16,
}

impl Header {
    pub(super) fn bare(ends: Ends, seq: u32, ack: u32, flags: u8) -> Self {
        Self { ends, seq, ack, flags, window: 0 }
    }

    pub(super) fn frame(self) -> Vec<u8> {
        self.encode(&[], 0, 0)
    }

    /// All that goes before `payload` bytes, which the guest is to treat as segments of `mss` bytes.
    pub(super) fn encode(self, options: &[u8], payload: usize, mss: u16) -> Vec<u8> {
        let header_len = 20 + options.len();
        let mut frame = transport(self.ends, TCP, 0, header_len + payload, 16);
        if payload > usize::from(mss) {
            frame[1] = GSO_TCPV4;
            frame[2..4].copy_from_slice(&((TRANSPORT - HEADER_LEN + header_len) as u16).to_le_bytes());
            frame[4..6].copy_from_slice(&mss.to_le_bytes());
        }
        frame.extend(self.seq.to_be_bytes());
        frame.extend(self.ack.to_be_bytes());
        frame.extend([(header_len as u8 / 4) << 4, self.flags]);
        frame.extend(self.window.to_be_bytes());
        frame.extend(pseudo_header_sum(self.ends, TCP, header_len + payload).to_be_bytes());
        frame.extend([0, 0]);
        frame.extend(options);
        frame
    }
}

fn sum(bytes: &[u8], start: u32) -> u16 {
    let words = bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0)));
    let total = start + words.sum::<u32>();
    let folded = (total >> 16) + (total & 0xffff);
    ((folded >> 16) + folded) as u16
}

fn pseudo_header_sum(ends: Ends, protocol: u8, len: usize) -> u16 {
    let addresses = [ends.remote.ip().octets(), ends.guest.ip().octets()];
    sum(addresses.as_flattened(), u32::from(protocol) + len as u32)
}

fn ethernet(kind: u16) -> Vec<u8> {
    let mut frame = Vec::with_capacity(MAX_HEADERS);
    frame.extend([0; HEADER_LEN]);
    frame.extend(GUEST_MAC);
    frame.extend(GATEWAY_MAC);
    frame.extend(kind.to_be_bytes());
    frame
}

fn ip_header(from: Ipv4Addr, to: Ipv4Addr, protocol: u8, id: u16, payload: usize) -> [u8; 20] {
    let mut header = [0; 20];
    header[0] = 0x45;
    header[2..4].copy_from_slice(&((20 + payload) as u16).to_be_bytes());
    header[4..6].copy_from_slice(&id.to_be_bytes());
    // Don't fragment, but for datagrams: the guest may have to split those for a container.
    header[6] = if protocol == TCP { 0x40 } else { 0 };
    header[8..10].copy_from_slice(&[64, protocol]);
    header[12..16].copy_from_slice(&from.octets());
    header[16..].copy_from_slice(&to.octets());
    let checksum = !sum(&header, 0);
    header[10..12].copy_from_slice(&checksum.to_be_bytes());
    header
}

/// A TCP or UDP frame up to the end of its ports.
fn transport(ends: Ends, protocol: u8, id: u16, len: usize, checksum_at: u16) -> Vec<u8> {
    let mut frame = ethernet(ETHER_IPV4);
    frame[0] = NEEDS_CHECKSUM;
    frame[6..8].copy_from_slice(&((TRANSPORT - HEADER_LEN) as u16).to_le_bytes());
    frame[8..10].copy_from_slice(&checksum_at.to_le_bytes());
    frame.extend(ip_header(*ends.remote.ip(), *ends.guest.ip(), protocol, id, len));
    frame.extend(ends.remote.port().to_be_bytes());
    frame.extend(ends.guest.port().to_be_bytes());
    frame
}

pub(super) fn datagram(ends: Ends, id: u16, payload: &[u8]) -> Vec<u8> {
    let len = 8 + payload.len();
    let mut frame = transport(ends, UDP, id, len, 6);
    frame.extend((len as u16).to_be_bytes());
    frame.extend(pseudo_header_sum(ends, UDP, len).to_be_bytes());
    frame.extend(payload);
    frame
}

fn icmp(from: Ipv4Addr, to: Ipv4Addr, id: u16, kind: [u8; 2], body: &[&[u8]]) -> Vec<u8> {
    let mut message = [&[kind[0], kind[1], 0, 0], body.concat().as_slice()].concat();
    let checksum = !sum(&message, 0);
    message[2..4].copy_from_slice(&checksum.to_be_bytes());
    let mut frame = ethernet(ETHER_IPV4);
    frame.extend(ip_header(from, to, ICMP, id, message.len()));
    frame.extend(message);
    frame
}

/// `echo` is the request from its identifier on.
pub(super) fn echo_reply(request: &Packet, echo: &[u8]) -> Vec<u8> {
    icmp(request.to, request.from, request.id, [0, 0], &[echo])
}

pub(super) fn prohibited(from: Ipv4Addr, to: Ipv4Addr, quote: &[u8]) -> Vec<u8> {
    icmp(from, to, 0, [3, 13], &[&[0; 4], quote])
}

pub(super) fn port_unreachable(ends: Ends) -> Vec<u8> {
    let (guest, remote) = (ends.guest, ends.remote);
    let udp = [guest.port(), remote.port(), 8, 0].map(u16::to_be_bytes);
    let ip = ip_header(*guest.ip(), *remote.ip(), UDP, 0, 8);
    icmp(*remote.ip(), *guest.ip(), 0, [3, 3], &[&[0; 4], &ip, udp.as_flattened()])
}

/// Claims every address but the guest's own, so that a connection to a neighbour is refused at once
/// instead of timing out.
pub(super) fn arp_reply(headers: &[u8]) -> Option<Vec<u8>> {
    let arp: [u8; 28] = array(headers, NETWORK)?;
    let (sender, target) = (&arp[14..18], &arp[24..]);
    let request = be16(headers, NETWORK - 2)? == ETHER_ARP && arp[..6] == ARP_KIND && arp[6..8] == [0, 1];
    let about_itself = sender == target || sender == [0; 4];
    (request && !about_itself)
        .then(|| [&ethernet(ETHER_ARP)[..], &ARP_KIND, &[0, 2], &GATEWAY_MAC, target, &arp[8..18]].concat())
}
