//! Environments, and the setup of a sandbox. Types that can hold a secret have no `Debug`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
pub use slipway_control::{SetupOutput, SetupStatus};
use utoipa::ToSchema;

use super::{ContentEncoding, Network, NetworkRequest, Pairs, present};

/// A file that is written before a sandbox is first ready.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GivenFile {
    /// In the user's home, where a relative one starts, or in `/tmp`.
    pub path: String,
    pub content: String,
    pub encoding: Option<ContentEncoding>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretFile {
    pub path: String,
    pub contents: String,
    pub encoding: Option<ContentEncoding>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Repository {
    /// Its URL. A login that is written into it is kept as a git login.
    pub repository_id: String,
    /// The default is the repository's own.
    pub base_branch: Option<String>,
    /// From the user's home. The default is the repository's name.
    pub folder: Option<String>,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum LoginKind {
    Git,
    Registry,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LoginTarget {
    pub kind: LoginKind,
    /// A host or, for git, the start of URLs.
    pub server: String,
}

/// It is never read back.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct LoginRequest {
    pub kind: LoginKind,
    pub server: String,
    pub username: String,
    pub password: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Environment {
    pub id: String,
    pub name: String,
    pub is_default: bool,
    pub latest_version_id: Option<String>,
    pub latest_version_number: u32,
    /// Withholds all but the network policy.
    pub safe_for_third_parties: bool,
    /// Passes repositories and git logins.
    pub pass_github: bool,
    /// Passes variables, secret files and registry logins.
    pub pass_secrets: bool,
    pub pass_sandbox_credentials: bool,
    pub pass_agents_credentials: bool,
    pub variable_names: Vec<String>,
    /// As `.env` text. It is empty with `secrets=false`, as are the files' contents and the script.
    pub env_contents: String,
    pub secret_files: Vec<SecretFile>,
    pub repositories: Vec<Repository>,
    pub logins: Vec<LoginTarget>,
    pub start_script: Option<String>,
    pub network: Option<Network>,
    pub versions: Vec<EnvironmentVersion>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct EnvironmentVersion {
    pub id: String,
    pub version_number: u32,
    /// How many running sandboxes are on it.
    pub sandbox_count: u32,
    pub created_at: Timestamp,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct EnvironmentList {
    pub environments: Vec<Environment>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct OneEnvironment {
    pub success: bool,
    pub environment: Option<Environment>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewEnvironment {
    pub name: String,
    /// True unless it is given: such an environment passes nothing.
    pub safe_for_third_parties: Option<bool>,
}

/// What is left out stays as it is. A list replaces the one that was there.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct EnvironmentUpdate {
    pub name: Option<String>,
    pub is_default: Option<bool>,
    pub safe_for_third_parties: Option<bool>,
    pub pass_github: Option<bool>,
    pub pass_secrets: Option<bool>,
    pub pass_sandbox_credentials: Option<bool>,
    pub pass_agents_credentials: Option<bool>,
    pub env_contents: Option<String>,
    pub secret_files: Option<Vec<SecretFile>>,
    pub repositories: Option<Vec<Repository>>,
    /// Runs at every start. The empty one removes it.
    pub start_script: Option<String>,
    /// Null removes the policy.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub network: Option<Option<NetworkRequest>>,
    /// Must be null.
    pub credential_profile_id: Option<String>,
    /// Must not be true.
    pub proxy_ai_credentials: Option<bool>,
}

/// Changes some entries and keeps the others, as one version. Removals come first.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct EnvironmentPatch {
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    pub variables: Pairs,
    /// Here a path may be outside the user's home.
    pub secret_files: Vec<SecretFile>,
    pub repositories: Vec<Repository>,
    pub logins: Vec<LoginRequest>,
    pub remove_variables: Vec<String>,
    pub remove_secret_files: Vec<String>,
    /// URLs or folders.
    pub remove_repositories: Vec<String>,
    pub remove_logins: Vec<LoginTarget>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VariableValue {
    pub value: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct EnvironmentChange {
    pub success: bool,
    pub version_id: Option<String>,
    pub version_number: u32,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct UpgradeRequest {
    /// Sandboxes. The default is all that are on an older version.
    pub agent_ids: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeOutcome {
    pub success: bool,
    pub upgraded: u32,
    pub upgraded_live: u32,
    pub upgraded_stopped: u32,
    pub failed: u32,
    pub failures: Vec<UpgradeFailure>,
    pub latest_version_id: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeFailure {
    pub sandbox_id: String,
    pub error: String,
    pub message: String,
}

/// Each replaces all that was there. One that is left out stays as it is.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct SecretsRequest {
    pub env_contents: Option<String>,
    pub secret_files: Option<Vec<SecretFile>>,
}

/// Of the default environment.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Secrets {
    pub success: bool,
    /// The id of its latest version or, if it has none, its own.
    pub environment_id: String,
    /// Its own id.
    pub subenvironment_id: String,
    pub env_contents: String,
    pub secret_files: Vec<SecretFile>,
    pub pushed: Option<UpgradeOutcome>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SetupReport {
    pub status: SetupStatus,
    pub exit_code: Option<u8>,
    pub error: Option<String>,
    #[serde(flatten)]
    pub output: SetupOutput,
}
