//! Sandboxes and their lifecycle.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
pub use slipway_control::{Goal, Pairs, Phase, SandboxType, StartReport, State, Stop, StopStatus};
use utoipa::ToSchema;

use super::{GivenFile, HostRequest, HostedPort, Network, NetworkRequest, PageInfo, SetupStatus, present};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    pub id: String,
    pub name: String,
    #[serde(serialize_with = "as_boat_shows")]
    #[schema(value_type = String, pattern = "^(provisioning|cloning|idle|archiving|archived|error)$")]
    pub state: State,
    pub error: Option<String>,
    /// For a custom size, the smallest type that holds it.
    #[serde(rename = "type")]
    pub sandbox_type: SandboxType,
    pub vcpu: u32,
    /// Rounded up.
    #[serde(rename = "memoryGB")]
    pub memory_gb: u32,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    #[serde(rename = "diskGiB")]
    pub disk_gib: u32,
    #[serde(flatten)]
    pub ownership: super::teams::Ownership,
    pub image: String,
    /// The release of the kernel that it runs, or that its saved memory holds.
    pub kernel: Option<String>,
    /// In a list or a description: a stop and a resume would give it a newer kernel.
    pub kernel_outdated: bool,
    /// The id of the host that has its machine or its unsaved writes.
    pub host: Option<String>,
    pub forked_from: Option<String>,
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    pub labels: Pairs,
    /// Its address on a network that it shares with nobody.
    pub ip: String,
    pub network: Network,
    /// Its public URLs are `https://SUBDOMAIN-PORT.DOMAIN`.
    pub subdomain: String,
    /// If not, a stop erases its disk.
    pub snapshots: bool,
    /// If not, it has no history of commands.
    pub monitoring: bool,
    /// `completed` or `failed`.
    pub last_snapshot_status: Option<String>,
    pub environment: Option<String>,
    pub environment_version: Option<u32>,
    /// Of the latest run, if there has been anything to set up.
    pub setup_status: Option<SetupStatus>,
    pub setup_exit_code: Option<u8>,
    pub setup_error: Option<String>,
    pub desktop_available: bool,
    pub snapshot_available: bool,
    /// Its next start carries on with its processes alive.
    pub memory_saved: bool,
    /// The instant that the last save holds.
    pub snapshot_completed_at: Option<Timestamp>,
    /// Every write that reached the disk before this is safely stored. For an idle sandbox it is the present.
    pub stored_up_to: Option<Timestamp>,
    /// Why the last attempt to save failed.
    pub save_error: Option<String>,
    /// Whether it is running with its whole disk on its host. Until then, blocks are fetched as they are read.
    pub hydrated: bool,
    /// How much of the disk is there, while it runs.
    pub hydration_percent: Option<u8>,
    pub ttl_seconds: Option<u32>,
    /// When it will be stopped.
    pub archive_after: Option<Timestamp>,
    /// The latest stop.
    pub stop: Option<Stop>,
    pub last_start: Option<StartReport>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub stopped_at: Option<Timestamp>,
    /// When its disk will be erased if it stays stopped.
    pub data_expires_at: Option<Timestamp>,
    /// When its disk was erased.
    pub data_expired_at: Option<Timestamp>,
}

/// In Boat a sandbox is `ready` for a moment, and then `idle` whenever no agent works in it.
fn as_boat_shows<S: serde::Serializer>(state: &State, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(if *state == State::Ready { "idle" } else { state.name() })
}

impl From<slipway_control::Sandbox> for Sandbox {
    fn from(mut sandbox: slipway_control::Sandbox) -> Self {
        let hydration_percent = sandbox.hydration.map(|hydration| hydration.percent());
        let saved_at = sandbox.saved_at.filter(|_| !sandbox.ephemeral);
        let setup = sandbox.setup();
        Self {
            kernel: sandbox.kernel().map(Into::into),
            kernel_outdated: false,
            memory_saved: sandbox.saved_memory().is_some(),
            environment: sandbox.environment.as_ref().map(|pin| pin.name.clone()),
            environment_version: sandbox.environment.as_ref().map(|pin| pin.version),
            setup_status: setup.as_ref().map(|setup| setup.status),
            setup_exit_code: setup.as_ref().and_then(|setup| setup.exit),
            setup_error: setup.and_then(|setup| setup.error),
            ownership: (&sandbox).into(),
            ip: sandbox.address().to_string(),
            subdomain: sandbox.subdomain(),
            snapshots: !sandbox.ephemeral,
            monitoring: !sandbox.unmonitored,
            last_snapshot_status: match (&sandbox.save_error, &sandbox.snapshot) {
                (Some(_), _) => Some("failed".into()),
                (_, snapshot) => snapshot.as_ref().map(|_| "completed".into()),
            },
            id: sandbox.id,
            name: sandbox.name,
            state: sandbox.state,
            error: sandbox.error,
            sandbox_type: sandbox.size.sandbox_type(),
            vcpu: sandbox.size.vcpus.into(),
            memory_gb: sandbox.size.memory_mib.div_ceil(1024),
            memory_mib: sandbox.size.memory_mib,
            disk_gib: sandbox.size.disk_gib,
            image: sandbox.image,
            host: sandbox.host,
            forked_from: sandbox.forked_from,
            labels: sandbox.labels,
            network: sandbox.network.into(),
            desktop_available: false,
            snapshot_available: sandbox.snapshot.is_some(),
            snapshot_completed_at: saved_at,
            stored_up_to: saved_at,
            save_error: sandbox.save_error,
            hydrated: hydration_percent == Some(100),
            hydration_percent,
            ttl_seconds: sandbox.ttl_seconds,
            archive_after: sandbox.stop_at,
            stop: sandbox.stops.pop(),
            last_start: sandbox.last_start,
            created_at: sandbox.created_at,
            updated_at: sandbox.updated_at,
            stopped_at: sandbox.stopped_at,
            data_expires_at: sandbox.due_at.filter(|_| sandbox.state == State::Archived),
            data_expired_at: sandbox.data_expired_at,
        }
    }
}

/// Seconds until auto-stop. Null or `"infinite"` turns it off.
#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a number of seconds, or null for no auto-stop")]
pub enum Ttl {
    Seconds(u32),
    Word(Infinite),
    Null,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Infinite {
    Infinite,
}

impl From<Ttl> for slipway_control::Ttl {
    fn from(ttl: Ttl) -> Self {
        if let Ttl::Seconds(seconds) = ttl { Self::Seconds(seconds) } else { Self::AlwaysOn }
    }
}

/// The body of create, fork and resume. Each refuses the fields that make no sense for it.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct StartRequest {
    #[serde(rename = "type")]
    pub sandbox_type: Option<SandboxType>,
    pub vcpu: Option<u32>,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "diskGiB")]
    pub disk_gib: Option<u32>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<Ttl>,
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    pub env: Option<Pairs>,
    pub environment: Option<String>,
    pub no_env: Option<bool>,
    /// With `noEnv`: keeps the logins that tools have saved on the disk.
    pub keep_files: Option<bool>,
    /// For create and fork: runs once, after `files` are written and services are up. Ready does not wait for it.
    pub setup_script: Option<String>,
    pub files: Option<Vec<GivenFile>>,
    /// A start is never queued, so this changes nothing.
    pub fail_fast: Option<bool>,
    /// For create and fork.
    pub name: Option<String>,
    /// Refuses a name that is in use.
    pub unique_name: Option<bool>,
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    pub labels: Option<Pairs>,
    pub visibility: Option<super::teams::Visibility>,
    /// For create: the organization that pays, by id or name, or `personal`. `teamId` is its old name.
    pub org: Option<String>,
    pub team_id: Option<String>,
    pub monitoring: Option<bool>,
    /// For fork: the id of one of the source's snapshots, in place of its disk as it is now.
    pub at: Option<String>,
    /// For fork: copies the memory too, `count` times from one instant. Names then get -1, -2 and so on.
    pub live: Option<bool>,
    pub network: Option<NetworkRequest>,
    pub hosted_ports: Option<Vec<HostRequest>>,
    /// For create.
    pub image: Option<String>,
    /// For create: a named snapshot, a share code or an image. With it, `count` makes that many or none.
    pub from: Option<String>,
    pub snapshots: Option<bool>,
    pub count: Option<u32>,
}

impl StartRequest {
    /// The request for one of several sandboxes. Its name, if it has one, gets the number.
    pub fn one_of(&self, number: u32, count: u32) -> Self {
        let name =
            self.name.as_ref().map(|name| if count > 1 { format!("{name}-{number}") } else { name.clone() });
        Self { name, count: None, ..self.clone() }
    }
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct UpdateRequest {
    pub name: Option<String>,
    /// Replaces them all. Null removes them.
    #[schema(value_type = Option<std::collections::BTreeMap<String, String>>)]
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub labels: Option<Option<Pairs>>,
    pub subdomain: Option<String>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<Ttl>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StopRequest {
    /// Stops even if the last save fails, back at the save before it.
    pub force: Option<bool>,
    /// Ends commands and services first.
    pub shutdown: Option<bool>,
    /// A resume follows, so the account's data retention leaves its disk.
    pub restart: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OneSandbox {
    pub sandbox: Sandbox,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxList {
    pub sandboxes: Vec<Sandbox>,
    pub page_info: PageInfo,
    /// With `include=deletedCost`.
    pub deleted_cost: Option<super::teams::Cost>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Created {
    pub status: State,
    pub ttl_seconds: Option<u32>,
    pub sandbox: Sandbox,
    pub hosted_ports: Vec<HostedPort>,
    /// All of them, if `count` was above 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandboxes: Option<Vec<Sandbox>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Action {
    pub id: String,
    pub status: State,
    pub sandbox: Sandbox,
}

impl From<slipway_control::Sandbox> for Action {
    fn from(sandbox: slipway_control::Sandbox) -> Self {
        Self { id: sandbox.id.clone(), status: sandbox.state, sandbox: sandbox.into() }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Forked {
    /// The first copy.
    #[serde(flatten)]
    pub action: Action,
    pub sandboxes: Vec<Sandbox>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stopping {
    #[serde(flatten)]
    pub action: Action,
    pub operation: Option<Stop>,
    pub status_url: Option<String>,
    pub forced: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Recovering {
    pub status: String,
    pub sandbox: Sandbox,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OneStop {
    pub id: String,
    pub stop: Stop,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Deletion {
    pub id: String,
    pub kind: String,
    pub target_id: String,
    pub reason: String,
    pub status: String,
    pub attempt_count: u32,
    pub requested_at: Timestamp,
    pub completed_at: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OneDeletion {
    pub operation: Deletion,
}

impl From<slipway_control::Deletion> for OneDeletion {
    fn from(deletion: slipway_control::Deletion) -> Self {
        let operation = Deletion {
            id: deletion.id,
            kind: if slipway_control::ids::is_sandbox(&deletion.target) { "sandbox" } else { "snapshot" }
                .into(),
            target_id: deletion.target,
            reason: "explicit".into(),
            status: if deletion.completed_at.is_some() { "completed" } else { "processing" }.into(),
            attempt_count: 1,
            requested_at: deletion.requested_at,
            completed_at: deletion.completed_at,
        };
        Self { operation }
    }
}

/// Says whether `copy` carries a file's bytes or a folder's tar, as `file` or `folder`.
pub const KIND_HEADER: &str = "x-slipway-kind";
/// A copied file's permission bits, in decimal.
pub const MODE_HEADER: &str = "x-slipway-mode";

#[derive(Debug, Default, Serialize, Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CopyQuery {
    /// A relative one starts at the user's home.
    pub path: String,
    pub user: Option<String>,
    /// Going in: the name that it takes inside `path`, if that is a folder already.
    pub name: Option<String>,
    /// Going in: the body is a folder's contents as a tar, and not one file.
    pub folder: Option<bool>,
    /// Going in: a file's permission bits.
    pub mode: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Copied {
    pub path: String,
}
