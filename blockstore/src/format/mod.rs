//! The bytes that are stored or sent, described in `docs/formats.md`. Nothing here does I/O of its own, and
//! every parser takes hostile input.

pub(crate) mod block_set;
pub(crate) mod ids;
pub(crate) mod journal;
pub(crate) mod link;
pub(crate) mod node;
pub(crate) mod pack;
pub(crate) mod root;
pub(crate) mod seal;
#[cfg(test)]
pub(crate) mod tests;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The version of every stored format.
pub(crate) const VERSION: u16 = 1;

pub(crate) type Magic = [u8; 6];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Malformed {
    Damaged(&'static str),
    Version(u16),
}

pub(crate) const CUT_SHORT: Malformed = Malformed::Damaged("it is cut short");

pub(crate) fn ensure(holds: bool, problem: &'static str) -> Result<(), Malformed> {
    if holds { Ok(()) } else { Err(Malformed::Damaged(problem)) }
}

/// The eight bytes that open everything stored.
pub(crate) fn preamble(magic: &Magic) -> Vec<u8> {
    [&magic[..], &VERSION.to_le_bytes()].concat()
}

/// Checks the preamble, and gives what follows it.
pub(crate) fn after_preamble<'a>(magic: &Magic, bytes: &'a [u8]) -> Result<&'a [u8], Malformed> {
    let (head, rest) = bytes.split_first_chunk::<8>().ok_or(CUT_SHORT)?;
    ensure(head.starts_with(magic), "its magic number is wrong")?;
    match u16::from_le_bytes([head[6], head[7]]) {
        VERSION => Ok(rest),
        other => Err(Malformed::Version(other)),
    }
}

pub(crate) fn take_u32(bytes: &mut &[u8]) -> Result<u32, Malformed> {
    let (value, rest) = bytes.split_first_chunk().ok_or(CUT_SHORT)?;
    *bytes = rest;
    Ok(u32::from_le_bytes(*value))
}

/// A preamble, then the length, the CRC-32 and the postcard of `value`.
pub(crate) fn encode<T: Serialize>(magic: &Magic, value: &T) -> Vec<u8> {
    let body = postcard::to_stdvec(value).expect("stored types are plain data");
    let (len, crc) = (body.len() as u32, crc32fast::hash(&body));
    [&preamble(magic)[..], &len.to_le_bytes(), &crc.to_le_bytes(), &body].concat()
}

/// Reads what [`encode`] wrote, and gives the bytes that follow it too.
pub(crate) fn decode<'a, T: DeserializeOwned>(
    magic: &Magic,
    bytes: &'a [u8],
) -> Result<(T, &'a [u8]), Malformed> {
    let mut rest = after_preamble(magic, bytes)?;
    let (len, crc) = (take_u32(&mut rest)?, take_u32(&mut rest)?);
    let (body, rest) = rest.split_at_checked(len as usize).ok_or(CUT_SHORT)?;
    ensure(crc32fast::hash(body) == crc, "its checksum is wrong")?;
    Ok((postcard::from_bytes(body).map_err(|_| Malformed::Damaged("it does not parse"))?, rest))
}
