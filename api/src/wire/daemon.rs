//! The daemon itself.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DaemonStatus {
    pub version: String,
    pub host: String,
    /// `kvm`, `emulated` or `none`.
    pub hypervisor: String,
    /// The release of the kernel that starts get, once it has been fetched.
    pub kernel: Option<String>,
    pub running_sandboxes: usize,
    pub spare_machines: usize,
    /// As `config.toml` has it.
    pub spares_per_template: usize,
    pub memory_available_bytes: u64,
    pub memory_reserve_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct JailLayer {
    pub name: String,
    pub in_force: bool,
    /// What it does, or why it is not in force.
    pub detail: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Jail {
    pub layers: Vec<JailLayer>,
}

impl From<Vec<slipway_vmm::JailLayer>> for Jail {
    fn from(layers: Vec<slipway_vmm::JailLayer>) -> Self {
        let layer = |slipway_vmm::JailLayer { name, in_force, detail }| JailLayer { name, in_force, detail };
        Self { layers: layers.into_iter().map(layer).collect() }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SparesRequest {
    /// For each template in recent use.
    pub count: u16,
}
