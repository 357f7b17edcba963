//! Framing: a 24-bit little-endian length, a byte for the [`Kind`], then the payload.
//!
//! Bulk bytes have kinds of their own, so that they are never copied through a serializer.

use serde::Serialize;
use serde::de::DeserializeOwned;

pub const HEADER: usize = 4;
pub const MAX_MESSAGE: usize = 8 << 20;
pub const MAX_DATA: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A postcard value, whose type follows from the operation.
    Message = 1,
    /// A postcard [`Failure`](super::Failure), which ends the operation.
    Failure = 2,
    /// Standard input or output, or part of a file or archive.
    Data = 3,
    Stderr = 4,
    /// The end of a file or archive. A stream that closes without it was cut short.
    End = 5,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a frame of unknown kind {0}")]
    UnknownKind(u8),
    #[error("a frame of kind {0:?} where none belongs")]
    Unexpected(Kind),
    #[error("a frame of {length} bytes, above the limit of {limit}")]
    TooLarge { length: usize, limit: usize },
    #[error("a malformed message")]
    Malformed(#[from] postcard::Error),
}

/// The header for `length` bytes, which must be within the limit for `kind`.
pub fn header(kind: Kind, length: usize) -> [u8; HEADER] {
    let [a, b, c, ..] = length.to_le_bytes();
    [a, b, c, kind as u8]
}

/// The kind and payload length of the frame that `bytes` begins with, once its header is whole.
pub fn parse(bytes: &[u8], message_limit: usize) -> Result<Option<(Kind, usize)>, Error> {
    let Some(&[a, b, c, kind]) = bytes.first_chunk() else { return Ok(None) };
    let (kind, limit) = match kind {
        1 => (Kind::Message, message_limit),
        2 => (Kind::Failure, MAX_DATA),
        3 => (Kind::Data, MAX_DATA),
        4 => (Kind::Stderr, MAX_DATA),
        5 => (Kind::End, 0),
        other => return Err(Error::UnknownKind(other)),
    };
    let length = u32::from_le_bytes([a, b, c, 0]) as usize;
    if length > limit {
        return Err(Error::TooLarge { length, limit });
    }
    Ok(Some((kind, length)))
}

/// Appends `value` to `buffer` as one frame, or leaves `buffer` as it was.
pub fn encode(buffer: &mut Vec<u8>, kind: Kind, value: &impl Serialize) -> Result<(), Error> {
    let payload = postcard::to_stdvec(value)?;
    if payload.len() > MAX_MESSAGE {
        return Err(Error::TooLarge { length: payload.len(), limit: MAX_MESSAGE });
    }
    buffer.extend(header(kind, payload.len()));
    buffer.extend(payload);
    Ok(())
}

pub fn decode<T: DeserializeOwned>(payload: &[u8]) -> Result<T, Error> {
    Ok(postcard::from_bytes(payload)?)
}
