//! What an account keeps of its own sandboxes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_control::teams::{DataPolicy, DataPolicyChange};
use utoipa::ToSchema;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DataRetention {
    /// A stop erases the disk and its snapshots.
    enabled: bool,
    enabled_at: Option<Timestamp>,
    snapshots_off: bool,
    snapshots_off_at: Option<Timestamp>,
    monitoring_off: bool,
    monitoring_off_at: Option<Timestamp>,
}

impl From<DataPolicy> for DataRetention {
    fn from(policy: DataPolicy) -> Self {
        Self {
            enabled: policy.erases_stopped.is_some(),
            enabled_at: policy.erases_stopped,
            snapshots_off: policy.snapshots_off.is_some(),
            snapshots_off_at: policy.snapshots_off,
            monitoring_off: policy.monitoring_off.is_some(),
            monitoring_off_at: policy.monitoring_off,
        }
    }
}

/// What is left out stays as it is.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct DataRetentionRequest {
    enabled: Option<bool>,
    /// For sandboxes that are created from now on, as is `monitoringOff`.
    snapshots_off: Option<bool>,
    monitoring_off: Option<bool>,
    /// To enable it: `delete archived sandbox data`.
    confirmation: Option<String>,
}

impl From<DataRetentionRequest> for DataPolicyChange {
    fn from(request: DataRetentionRequest) -> Self {
        let DataRetentionRequest { enabled, snapshots_off, monitoring_off, confirmation } = request;
        Self { erases_stopped: enabled, snapshots_off, monitoring_off, confirmation }
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DataRetentionUpdated {
    #[serde(flatten)]
    pub(crate) policy: DataRetention,
    /// The stopped sandboxes that now lose their disks.
    pub(crate) queued_sandboxes: u64,
    pub(crate) accepted_deletion_operations_irreversible: bool,
}
