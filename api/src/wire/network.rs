//! Network policies, hosted ports and SSH.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The `Upgrade` that turns a request into a raw stream to a guest's port.
pub const TCP_PROTOCOL: &str = "slipway-tcp";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum NetworkMode {
    Open,
    Deny,
    Allow,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Inbound {
    Open,
    /// No SSH and no forwarded ports.
    BoatOnly,
}

/// The direction that it does not name stays as it is.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct NetworkRequest {
    /// `open`, `deny`, `allow`, or `environment` for the policy of the sandbox's environment.
    pub mode: Option<String>,
    /// Domains, `*.domains`, addresses and CIDR ranges.
    pub allow: Option<Vec<String>>,
    pub inbound: Option<Inbound>,
    /// Must be empty.
    pub inbound_allow: Option<Vec<String>>,
    /// Must be empty.
    pub inbound_allow_add: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    pub mode: NetworkMode,
    pub allow: Vec<String>,
    pub inbound: Inbound,
    /// Always empty.
    pub inbound_allow: Vec<String>,
    /// `enforced`, or `none` if nothing is restricted.
    pub status: String,
    pub updated_at: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OneNetwork {
    pub network: Network,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct HostRequest {
    pub port: u16,
    /// Anybody who has the address may use it, without a token.
    pub public: Option<bool>,
    /// Connects to the guest's loopback only. Otherwise that is tried after its address.
    pub localhost: Option<bool>,
    pub title: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostedPort {
    pub port: u16,
    /// With its token, unless it is public.
    pub url: String,
    pub is_protected: bool,
    /// `private` or `public`.
    pub access: String,
    pub localhost: bool,
    pub title: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostedPorts {
    pub hosted_ports: Vec<HostedPort>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SshKeyRequest {
    /// An OpenSSH public key.
    pub key: String,
    /// False opens no port, for a client that connects through the API.
    pub endpoint: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SshAccess {
    pub id: String,
    pub ssh_user: String,
    pub host_key: String,
    /// `HOST:PORT`, until the sandbox stops or the daemon restarts.
    pub ssh_endpoint: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CallerAddress {
    pub address: Option<String>,
}
