//! Named snapshots and their share codes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_control::{Pairs, SandboxType};
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum NamedStatus {
    Saving,
    Ready,
    Failed,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    pub name: String,
    /// Of the last save. While one is under way, and after one fails, the name keeps the disk that it had.
    pub status: NamedStatus,
    pub error: Option<String>,
    pub source_sandbox_id: String,
    /// New at each save. There is none before the first has succeeded.
    pub snapshot_id: Option<String>,
    #[serde(rename = "type")]
    pub sandbox_type: Option<SandboxType>,
    pub vcpu: Option<u32>,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "diskGiB")]
    pub disk_gib: Option<u32>,
    pub image: Option<String>,
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    pub labels: Pairs,
    pub created_at: Timestamp,
}

impl From<slipway_control::Named> for Named {
    fn from(named: slipway_control::Named) -> Self {
        let status = match (named.is_saving(), &named.error) {
            (true, _) => NamedStatus::Saving,
            (false, Some(_)) => NamedStatus::Failed,
            (false, None) => NamedStatus::Ready,
        };
        let size = named.disk.as_ref().map(|disk| disk.size);
        let (snapshot_id, image) = named.disk.map(|disk| (disk.snapshot, disk.image)).unzip();
        Self {
            name: named.name,
            status,
            error: named.error,
            source_sandbox_id: named.source,
            snapshot_id,
            sandbox_type: size.map(|size| size.sandbox_type()),
            vcpu: size.map(|size| size.vcpus.into()),
            memory_mib: size.map(|size| size.memory_mib),
            disk_gib: size.map(|size| size.disk_gib),
            image,
            labels: named.labels,
            created_at: named.created_at,
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SaveRequest {
    pub sandbox_id: String,
    pub name: String,
    /// The snapshot's own. No sandbox inherits them.
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    pub labels: Option<Pairs>,
    /// False keeps the source's `env` and `noEnv` from the sandboxes that start from it.
    pub inherit_env: Option<bool>,
    /// Saves the memory too, so that sandboxes start with its processes alive.
    pub live: Option<bool>,
    /// Answers only once the save has ended, and with its error if it failed.
    pub wait: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SavingNamed {
    pub status: NamedStatus,
    pub snapshot: Named,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OneNamed {
    pub snapshot: Named,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NamedList {
    pub snapshots: Vec<Named>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RemovedNamed {
    pub name: String,
    /// Always `deleted`.
    pub status: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotShare {
    pub id: String,
    pub code_prefix: String,
    /// `active` or `revoked`.
    pub status: String,
    pub use_count: u64,
    pub last_used_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
    pub created_at: Timestamp,
}

impl From<slipway_control::Share> for SnapshotShare {
    fn from(share: slipway_control::Share) -> Self {
        Self {
            id: share.id,
            code_prefix: share.code_prefix,
            status: if share.revoked_at.is_some() { "revoked" } else { "active" }.into(),
            use_count: share.uses,
            last_used_at: share.last_used_at,
            revoked_at: share.revoked_at,
            created_at: share.created_at,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NewSnapshotShare {
    pub name: String,
    /// Shown this once.
    pub share_code: String,
    pub share: SnapshotShare,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OneSnapshotShare {
    pub name: String,
    pub share: SnapshotShare,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SnapshotShares {
    pub name: String,
    pub shares: Vec<SnapshotShare>,
}
