//! Disks without a machine, and the store under them.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio_util::codec::Decoder;
use utoipa::{IntoParams, ToSchema};

use super::{PageInfo, Problem};

/// What a connection to a served disk is upgraded to.
pub const NBD_PROTOCOL: &str = "nbd";
/// Carries the secret of the session that a connection is for.
pub const SESSION_HEADER: &str = "x-slipway-session";
/// On an image: how much of it is not holes.
pub const DATA_BYTES_HEADER: &str = "x-slipway-data-bytes";
pub const MAX_PIECE: usize = 4 << 20;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Disk {
    pub id: String,
    pub name: String,
    pub size_bytes: u64,
    /// `idle`, `served`, or `saving` while the writes of a session that has ended are on one host only.
    pub state: String,
    pub created_at: Timestamp,
    pub saved_at: Timestamp,
    /// How much of it the host has, while it is served.
    pub hydration_percent: Option<u8>,
}

impl From<slipway_control::Disk> for Disk {
    fn from(disk: slipway_control::Disk) -> Self {
        let state = match (disk.served, &disk.host) {
            (true, _) => "served",
            (false, Some(_)) => "saving",
            (false, None) => "idle",
        };
        let (size_bytes, slipway_control::Disk { id, name, created_at, saved_at, hydration_percent, .. }) =
            (disk.size(), disk);
        Self { id, name, size_bytes, state: state.into(), created_at, saved_at, hydration_percent }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DiskReply {
    pub disk: Disk,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DiskList {
    pub disks: Vec<Disk>,
    pub page_info: PageInfo,
}

/// Has either a size or a source.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DiskRequest {
    pub name: String,
    pub size_bytes: Option<u64>,
    /// A disk or a snapshot to fork.
    pub from: Option<String>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ImportQuery {
    pub size_bytes: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DiskSnapshot {
    pub id: String,
    pub reason: String,
    /// What the bucket grew by.
    pub stored_bytes: u64,
    pub created_at: Timestamp,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DiskSnapshotReply {
    pub snapshot: DiskSnapshot,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DiskSnapshotList {
    pub snapshots: Vec<DiskSnapshot>,
    pub page_info: PageInfo,
}

/// A line of a session: `serving`, any number of `trouble`, then `saved` or `error`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum SessionEvent {
    Serving {
        disk: Disk,
        secret: String,
        handover: String,
    },
    /// Why writes or saves are waiting, or null once they go on.
    Trouble {
        message: Option<String>,
    },
    Saved,
    Error {
        error: Problem,
    },
}

/// A raw image travels as its data, in ascending order, and then an end. What is left out is a hole.
///
/// Each piece is a big-endian `u64` offset and `u32` length, then that many bytes. The end has the image's size
/// and no bytes. A failure has the greatest offset, and a problem as JSON.
pub enum Piece {
    Data { offset: u64, bytes: Bytes },
    End { size: u64 },
    Failed(Problem),
}

impl Piece {
    const HEADER: usize = 12;

    /// The header, then the bytes.
    pub fn encode(self) -> [Bytes; 2] {
        let (offset, bytes) = match self {
            Self::Data { offset, bytes } => (offset, bytes),
            Self::End { size } => (size, Bytes::new()),
            Self::Failed(problem) => {
                (u64::MAX, serde_json::to_vec(&problem).expect("it is plain data").into())
            }
        };
        let mut header = BytesMut::with_capacity(Self::HEADER);
        header.put_u64(offset);
        header.put_u32(bytes.len() as u32);
        [header.freeze(), bytes]
    }
}

pub struct Pieces;

impl Decoder for Pieces {
    type Item = Piece;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Piece>> {
        let Some(mut header) = input.get(..Piece::HEADER) else { return Ok(None) };
        let (offset, len) = (header.get_u64(), header.get_u32() as usize);
        if len > MAX_PIECE {
            return Err(io::Error::other(format!("a piece of {len} bytes is over the limit of {MAX_PIECE}")));
        } else if input.len() < Piece::HEADER + len {
            input.reserve(2 * Piece::HEADER + len - input.len());
            return Ok(None);
        }
        input.advance(Piece::HEADER);
        let bytes = input.split_to(len).freeze();
        Ok(Some(match offset {
            u64::MAX => Piece::Failed(serde_json::from_slice(&bytes)?),
            size if len == 0 => Piece::End { size },
            offset => Piece::Data { offset, bytes },
        }))
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoreStats {
    /// The data in every disk, sandbox and image, each counted in full, without history.
    pub logical_bytes: u64,
    /// What the bucket holds for them and for their history.
    pub stored_bytes: u64,
    pub cached_bytes: u64,
    pub packs: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoreCheck {
    pub packs: u64,
    pub checked_bytes: u64,
    /// A line for each object that is missing or damaged.
    pub problems: Vec<String>,
    /// What cannot be read in full.
    pub damaged: Vec<Damaged>,
    /// Cache files that were wrong. No data is lost with them.
    pub dropped_cache_files: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Damaged {
    /// Such as `disk`, `sandbox`, `snapshot` or `image`.
    pub kind: String,
    pub id: String,
    /// For a snapshot, the id of its sandbox or disk.
    pub name: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoreCollection {
    pub freed_bytes: u64,
    pub deleted_packs: u64,
    pub thinned_packs: u64,
    /// Those left for later, because a save was using them or they are damaged.
    pub skipped_packs: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoreEviction {
    pub freed_bytes: u64,
}
