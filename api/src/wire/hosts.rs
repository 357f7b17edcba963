//! The hosts of a fleet.

use serde::{Deserialize, Serialize};
pub use slipway_control::{Drained, HostInfo, HostState, Left};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FleetHosts {
    pub hosts: Vec<HostInfo>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FleetHost {
    pub host: HostInfo,
}
