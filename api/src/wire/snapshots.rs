//! Snapshots, and the files in them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_ext4::Kind;
use utoipa::{IntoParams, ToSchema};

use super::{Action, Deletion, PageInfo};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    pub id: String,
    pub sandbox_id: String,
    /// Always `completed`: a snapshot is listed once it is whole.
    pub status: String,
    pub generation: u32,
    /// What made it, such as `minute`, `taken`, `fork`, `stop` or `rollback`.
    pub reason: String,
    /// The instant that it holds.
    pub created_at: Timestamp,
    /// When retention drops it. The newest has no such time.
    pub expires_at: Option<Timestamp>,
    /// What it added to the store.
    pub size_bytes: u64,
    /// Always null: a save works on blocks.
    pub file_count: Option<u64>,
}

impl From<slipway_control::Snapshot> for Snapshot {
    fn from(snapshot: slipway_control::Snapshot) -> Self {
        Self {
            id: snapshot.id,
            sandbox_id: snapshot.of,
            status: "completed".into(),
            generation: snapshot.generation,
            reason: snapshot.reason,
            created_at: snapshot.created_at,
            expires_at: snapshot.expires_at,
            size_bytes: snapshot.stored_bytes,
            file_count: None,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OneSnapshot {
    pub snapshot: Snapshot,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct LatestSnapshot {
    pub snapshot: Option<Snapshot>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotList {
    pub snapshots: Vec<Snapshot>,
    pub page_info: PageInfo,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Deletions {
    pub operations: Vec<Deletion>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RollbackRequest {
    pub snapshot_id: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolledBack {
    #[serde(flatten)]
    pub action: Action,
    /// The disk as it was just before. A rollback to it undoes this one.
    pub undo_snapshot_id: String,
}

/// A device, a pipe or a socket counts as a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EntryKind {
    File,
    Dir,
    Symlink,
}

impl From<Kind> for EntryKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::File | Kind::Special => Self::File,
            Kind::Folder => Self::Dir,
            Kind::Symlink => Self::Symlink,
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TreeEntry {
    /// From the root of the disk, with no slash before it.
    pub path: String,
    pub kind: EntryKind,
    /// A folder has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// Like `0644`.
    pub mode: String,
    pub uid: u32,
    pub gid: u32,
    pub modified_at: Timestamp,
    /// Where a symbolic link leads.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

impl From<slipway_control::SnapshotFile> for TreeEntry {
    fn from(file: slipway_control::SnapshotFile) -> Self {
        let inode = file.entry.inode;
        Self {
            path: String::from_utf8_lossy(&file.entry.path).into(),
            kind: inode.kind.into(),
            size: (inode.kind != Kind::Folder).then_some(inode.size),
            mode: format!("{:04o}", inode.mode),
            uid: inode.uid,
            gid: inode.gid,
            modified_at: Timestamp::from_second(inode.modified).unwrap_or_default(),
            target: file.target.map(|target| String::from_utf8_lossy(&target).into()),
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct TreeQuery {
    /// From the root of the disk, which is the default.
    pub path: Option<String>,
    /// False lists one level.
    pub recursive: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotTree {
    pub snapshot_id: String,
    pub sandbox_id: String,
    pub generation: u32,
    pub tree_available: bool,
    pub truncated: bool,
    /// Of the entries that are listed, those that are not folders.
    pub file_count: u64,
    pub total_size_bytes: u64,
    pub entries: Vec<TreeEntry>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileChange {
    Added,
    /// Its contents, kind, permissions or owner. Its times do not count.
    Changed,
    Removed,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ChangedFile {
    pub change: FileChange,
    pub path: String,
    pub kind: EntryKind,
}

impl From<slipway_ext4::Difference> for ChangedFile {
    fn from(found: slipway_ext4::Difference) -> Self {
        let change = match found.change {
            slipway_ext4::Change::Added => FileChange::Added,
            slipway_ext4::Change::Changed => FileChange::Changed,
            slipway_ext4::Change::Removed => FileChange::Removed,
        };
        Self {
            change,
            path: String::from_utf8_lossy(&found.entry.path).into(),
            kind: found.entry.inode.kind.into(),
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SnapshotDiff {
    pub changes: Vec<ChangedFile>,
    pub truncated: bool,
}
