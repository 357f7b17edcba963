//! `exec`: a command's streams as bytes, in both directions, on an upgraded connection.
//!
//! A frame is a big-endian `u32` length, then that many bytes: one for its kind, and the rest its payload.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use slipway_control::Pairs;
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};
use utoipa::ToSchema;

use super::{Ending, Problem};

/// The value of the `Upgrade` header.
pub const PROTOCOL: &str = "slipway-exec";
/// In the reply: the command's number, for signals.
pub const PROCESS_HEADER: &str = "x-slipway-process";

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ExecRequest {
    /// A program and its arguments. Without them, the user's login shell.
    pub argv: Vec<String>,
    pub user: Option<String>,
    pub cwd: Option<String>,
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    pub env: Pairs,
    pub kill_after_milliseconds: Option<u64>,
    /// Runs it on a terminal of this size.
    pub terminal: Option<Window>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug)]
pub enum Frame {
    /// Kind 0. An empty one ends the input.
    Stdin(Bytes),
    /// Kind 1.
    Stdout(Bytes),
    /// Kind 2.
    Stderr(Bytes),
    /// Kind 3, as JSON, like those after it.
    Resize(Window),
    /// Kind 4: the last frame.
    Exit(Ending),
    /// Kind 5: the last frame, when the command's end is not known.
    Error(Problem),
}

/// Refuses frames over 8 MiB.
#[derive(Default)]
pub struct Frames(LengthDelimitedCodec);

impl Encoder<Frame> for Frames {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame, out: &mut BytesMut) -> io::Result<()> {
        let (kind, payload) = match frame {
            Frame::Stdin(bytes) => (0, bytes),
            Frame::Stdout(bytes) => (1, bytes),
            Frame::Stderr(bytes) => (2, bytes),
            Frame::Resize(window) => (3, serde_json::to_vec(&window)?.into()),
            Frame::Exit(ending) => (4, serde_json::to_vec(&ending)?.into()),
            Frame::Error(problem) => (5, serde_json::to_vec(&problem)?.into()),
        };
        out.reserve(payload.len() + 5);
        out.put_u32(u32::try_from(payload.len() + 1).map_err(io::Error::other)?);
        out.put_u8(kind);
        out.put(payload);
        Ok(())
    }
}

impl Decoder for Frames {
    type Item = Frame;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame>> {
        let Some(mut payload) = self.0.decode(input)?.map(BytesMut::freeze) else { return Ok(None) };
        Ok(Some(match payload.try_get_u8()? {
            0 => Frame::Stdin(payload),
            1 => Frame::Stdout(payload),
            2 => Frame::Stderr(payload),
            3 => Frame::Resize(serde_json::from_slice(&payload)?),
            4 => Frame::Exit(serde_json::from_slice(&payload)?),
            5 => Frame::Error(serde_json::from_slice(&payload)?),
            kind => {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("there is no frame of kind {kind}"),
                ));
            }
        }))
    }
}
