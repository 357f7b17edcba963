//! A host's health, and its kernel and images.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Health {
    /// Whether every check passes.
    pub ok: bool,
    pub checks: Vec<HealthCheck>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct HealthCheck {
    /// `daemon`, `database`, `bucket`, `space` or `saves`.
    pub name: String,
    pub ok: bool,
    /// Only for a caller who may monitor the daemon.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EditionRequest {
    /// One that `slipway image update` put in the home, or null for the shared cache.
    pub name: Option<String>,
}
