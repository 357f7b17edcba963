//! DNS messages (RFC 1035), and one exchange with a name server.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::policy::is_label;
use crate::socket::{self, Device};

const HEADER: usize = 12;
pub(crate) const A: u16 = 1;
pub(crate) const AAAA: u16 = 28;
pub(crate) const INTERNET: u16 = 1;
pub(crate) const NO_ERROR: u8 = 0;
pub(crate) const SERVER_FAILURE: u8 = 2;
pub(crate) const NO_SUCH_NAME: u8 = 3;
pub(crate) const REFUSED: u8 = 5;
/// An EDNS record that offers to take 1232 bytes over UDP.
const EDNS: [u8; 11] = [0, 0, 41, 0x04, 0xd0, 0, 0, 0, 0, 0, 0];
/// For each server: a second one must get its turn before the guest gives up, after twice 5 s.
const PATIENCE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    Udp,
    Tcp,
}

fn be16(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The outcome that a reply from [`Query::ask`] gives.
pub(crate) fn code(reply: &[u8]) -> u8 {
    reply[3] & 15
}

/// Whether a reply from [`Query::ask`] did not fit in its datagram.
pub(crate) fn is_truncated(reply: &[u8]) -> bool {
    reply[2] & 2 != 0
}

/// A query for a name's IPv4 addresses. None if it is not a name.
pub(crate) fn address_query(name: &str) -> Option<Vec<u8>> {
    let mut message = vec![0, 0, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.strip_suffix('.').unwrap_or(name).split('.').map(str::as_bytes) {
        message.push(is_label(label).then_some(label.len() as u8)?);
        message.extend(label);
    }
    message.extend([&[0][..], &A.to_be_bytes(), &INTERNET.to_be_bytes()].concat());
    Some(message)
}

#[derive(Debug)]
pub(crate) struct Query<'a> {
    id: u16,
    /// As it was sent: the name, its type and its class.
    question: &'a [u8],
    /// In lower case. None for a name with odd bytes, which could pass for another once joined by dots.
    pub(crate) domain: Option<String>,
    pub(crate) kind: u16,
    pub(crate) class: u16,
    edns: bool,
}

impl<'a> Query<'a> {
    pub(crate) fn parse(message: &'a [u8]) -> Option<Self> {
        let is_standard_query = be16(message, 2)? & 0xf800 == 0 && be16(message, 4)? == 1;
        let mut labels = Vec::new();
        let mut at = HEADER;
        while let len @ 1.. = usize::from(*message.get(at)?) {
            labels.push(message.get(at + 1..at + 1 + len)?);
            at += 1 + len;
        }
        let plain = labels.iter().all(|label| is_label(label));
        (is_standard_query && at - HEADER < 255).then_some(Self {
            id: be16(message, 0)?,
            question: message.get(HEADER..at + 5)?,
            domain: plain.then(|| String::from_utf8_lossy(&labels.join(&b'.')).to_ascii_lowercase()),
            kind: be16(message, at + 1)?,
            class: be16(message, at + 3)?,
            edns: be16(message, 10)? > 0,
        })
    }

    /// An answer of our own.
    pub(crate) fn reply(&self, code: u8, address: Option<Ipv4Addr>) -> Vec<u8> {
        let flags_and_counts = [0x81, 0x80 | code, 0, 1, 0, address.is_some().into(), 0, 0, 0, 0];
        let mut reply = [&self.id.to_be_bytes()[..], &flags_and_counts, self.question].concat();
        if let Some(address) = address {
            reply.extend([0xc0, HEADER as u8, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]);
            reply.extend(address.octets());
        }
        reply
    }

    pub(crate) async fn ask(
        &self,
        device: Device,
        server: SocketAddr,
        transport: Transport,
    ) -> io::Result<Vec<u8>> {
        tokio::time::timeout(PATIENCE, self.exchange(device, server, transport)).await?
    }

    async fn exchange(
        &self,
        device: Device,
        server: SocketAddr,
        transport: Transport,
    ) -> io::Result<Vec<u8>> {
        let id = (getrandom::u32().map_err(io::Error::other)? as u16).to_be_bytes();
        let edns = if self.edns { &EDNS[..] } else { &[] };
        let query = [&id[..], &[1, 0, 0, 1, 0, 0, 0, 0, 0, self.edns.into()], self.question, edns].concat();
        let mut reply = match transport {
            Transport::Udp => {
                let socket = socket::udp(device, server).await?;
                socket.send(&query).await?;
                let mut reply = Vec::with_capacity(4096);
                socket.recv_buf(&mut reply).await?;
                reply
            }
            Transport::Tcp => {
                let mut stream = socket::tcp(device, server).await?;
                write_message(&mut stream, &query).await?;
                read_message(&mut stream, u16::MAX.into()).await?
            }
        };
        let question = reply.get(HEADER..HEADER + self.question.len());
        if !reply.starts_with(&id) || !question.is_some_and(|echo| echo.eq_ignore_ascii_case(self.question)) {
            return Err(io::Error::other("the answer is to another question"));
        }
        reply[..2].copy_from_slice(&self.id.to_be_bytes());
        Ok(reply)
    }

    /// The addresses in the answer to this query, with how long each may be kept.
    pub(crate) fn addresses(&self, reply: &[u8]) -> Option<Vec<(Ipv4Addr, Duration)>> {
        let mut found = Vec::new();
        let mut at = HEADER + self.question.len();
        for _ in 0..be16(reply, 6)? {
            while let len @ 1..0xc0 = usize::from(*reply.get(at)?) {
                at += 1 + len;
            }
            at += if reply[at] == 0 { 1 } else { 2 };
            let data = reply.get(at + 10..at + 10 + usize::from(be16(reply, at + 8)?))?;
            if let (A, INTERNET, Ok(octets)) =
                (be16(reply, at)?, be16(reply, at + 2)?, <[u8; 4]>::try_from(data))
            {
                let seconds = u32::from_be_bytes(*reply[at + 4..].first_chunk()?);
                found.push((octets.into(), Duration::from_secs(seconds.into())));
            }
            at += 10 + data.len();
        }
        Some(found)
    }
}

pub(crate) async fn read_message(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Vec<u8>> {
    let len = usize::from(stream.read_u16().await?);
    if len > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; len];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(crate) async fn write_message(stream: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes()[..], message].concat()).await
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::GATEWAY;

    const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x01A\x04test\0\0\x01\0\x01";

    #[test]
    fn a_dot_inside_a_label_is_not_a_separator() {
        assert_eq!(Query::parse(QUERY).unwrap().domain.unwrap(), "a.test");
        let joined = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x06a.test\0\0\x01\0\x01";
        assert_eq!(Query::parse(joined).unwrap().domain, None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn damaged_messages_stay_within_bounds(edits in prop::collection::vec((0..40usize, any::<u8>()), 0..4), len in 0..60usize) {
            let query = Query::parse(QUERY).unwrap();
            let mut message = query.reply(NO_ERROR, Some(GATEWAY));
            message[2] = 1;
            edits.iter().for_each(|&(at, byte)| message[at] = byte);
            message.truncate(len);
            prop_assert!(query.addresses(&message).is_none_or(|found| found.len() <= 1));
            prop_assert!(Query::parse(&message).is_none_or(|query| query.question.len() <= 259));
        }
    }
}
