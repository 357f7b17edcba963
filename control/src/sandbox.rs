//! A sandbox's record, and every change of its state. Nothing here does I/O.
//!
//! The record is the intent: a request changes it and returns, and the sandbox's host then makes it so.
//! It is stored as JSON, so a field that is added needs a default.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use slipway_blockstore::{Domain, Root};
use slipway_images::Defaults;

use crate::database::now;
use crate::fleet::{Comeback, Stranded};
use crate::request::{DEFAULT_TTL_SECONDS, Launch, Pairs, StopRequest, Ttl, check_env};
use crate::saved_memory::SavedMemory;
use crate::{Error, HostedPort, NetworkRules, Pin, Result, Sealed, Setup, Size, ids};

/// How many stops are remembered, for those who ask how one ended.
const STOPS_KEPT: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Provisioning,
    /// A fork's first start.
    Cloning,
    /// The API shows it as `idle`.
    #[serde(alias = "idle")]
    Ready,
    Archiving,
    Archived,
    Error,
    /// Gone for callers; its host has yet to erase it.
    Deleted,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Provisioning => "provisioning",
            Self::Cloning => "cloning",
            Self::Ready => "ready",
            Self::Archiving => "archiving",
            Self::Archived => "archived",
            Self::Error => "error",
            Self::Deleted => "deleted",
        }
    }

    /// The word that people are shown.
    pub fn label(self) -> &'static str {
        match self {
            Self::Archiving => "stopping",
            Self::Archived => "stopped",
            state => state.name(),
        }
    }

    pub fn is_starting(self) -> bool {
        matches!(self, Self::Provisioning | Self::Cloning)
    }

    pub fn is_active(self) -> bool {
        self.is_starting() || self == Self::Ready
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum StopStatus {
    Pending,
    /// The last save failed. The guest runs on, and the save is tried again.
    Failing,
    Completed,
    Superseded,
}

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Stop {
    pub id: String,
    pub status: StopStatus,
    pub requested_at: Timestamp,
    pub last_attempt_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// Why it is failing or, once it has completed, what the saved disk lacks.
    pub error: Option<String>,
    pub forced: bool,
    pub shutdown: bool,
    /// It is a pause.
    pub memory: bool,
    /// Who or what asked for it.
    pub reason: String,
}

/// One phase of a start, and how long it took.
#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Phase {
    pub name: String,
    pub milliseconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct StartReport {
    /// Where the machine came from: `spare`, `restore`, `boot`, saved `memory`, or `kept` from a stop that was called off.
    pub machine: String,
    /// Whether it had this disk mounted already.
    pub warm: bool,
    /// The release of its kernel.
    pub kernel: Option<String>,
    pub phases: Vec<Phase>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub owner: String,
    #[serde(default)]
    pub sharing: crate::teams::Sharing,
    pub name: String,
    pub labels: Pairs,
    pub state: State,
    pub error: Option<String>,
    /// The host that has its machine or any of its unsaved writes.
    pub host: Option<String>,
    /// The host that it last ran on, in a fleet.
    pub(crate) last_host: Option<String>,
    /// Set while its host is lost.
    pub(crate) stranded: Option<Stranded>,
    /// Set if it was stopped only because its host was.
    pub(crate) comeback: Option<Comeback>,
    /// Rises whenever what a host holds of the disk is given up. A save from an older epoch never commits.
    pub epoch: u32,
    pub size: Size,
    pub image: String,
    /// The id of that image, unless it is built in.
    pub own_image: Option<String>,
    /// Known, like `root`, once the image is built.
    pub defaults: Option<Defaults>,
    /// Its own variables.
    #[serde(default, rename = "sealed_env")]
    pub env: Sealed,
    pub no_env: bool,
    pub environment: Option<Pin>,
    /// Whether its guest has been given a secret since it last booted.
    #[serde(default)]
    pub(crate) held_secrets: bool,
    /// Its next start first removes the logins that tools have saved on its disk.
    #[serde(default)]
    pub(crate) scrub: bool,
    pub(crate) setup: Option<Setup>,
    #[serde(default)]
    pub network: NetworkRules,
    /// The ports that have a public URL. A fork has none of them.
    #[serde(default)]
    pub hosted: BTreeMap<u16, HostedPort>,
    /// The one that was chosen for it.
    pub(crate) subdomain: Option<String>,
    /// Nothing is recorded of its commands.
    #[serde(default)]
    pub unmonitored: bool,
    /// It has no snapshots, and a stop erases its disk.
    #[serde(default)]
    pub ephemeral: bool,
    /// When its machine was last replaced because it did not answer.
    pub(crate) reset_at: Option<Timestamp>,
    pub forked_from: Option<String>,
    /// The disk as it was last saved, or else as it was given.
    pub root: Option<Root>,
    /// What its host's overlay may still lie over, if that is not `root`.
    pub(crate) base: Option<Root>,
    pub(crate) memory: Option<SavedMemory>,
    /// The newest snapshot, and how many there have been.
    pub snapshot: Option<String>,
    pub generation: u32,
    /// The instant that the last save holds.
    pub saved_at: Option<Timestamp>,
    pub save_error: Option<String>,
    pub ttl_seconds: Option<u32>,
    pub stop_at: Option<Timestamp>,
    /// Oldest first.
    pub stops: Vec<Stop>,
    pub last_start: Option<StartReport>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    pub stopped_at: Option<Timestamp>,
    /// When it loses its disk if it stays stopped, or counts as stopped if it stays in error.
    pub due_at: Option<Timestamp>,
    /// It has stopped, and its owner's policy is to keep no stopped disk.
    #[serde(default)]
    pub(crate) erase_now: bool,
    /// When it lost its disk.
    pub data_expired_at: Option<Timestamp>,
    /// How much of the disk its host has, while it runs. This is not stored.
    #[serde(skip)]
    pub hydration: Option<slipway_blockstore::Hydration>,
}

impl Sandbox {
    pub(crate) fn new(owner: &str, host: &str, image: &str, size: Size) -> Self {
        let (id, now) = (ids::sandbox(), now());
        Self {
            name: id.clone(),
            id,
            owner: owner.into(),
            sharing: Default::default(),
            labels: Pairs::new(),
            state: State::Provisioning,
            error: None,
            host: Some(host.into()),
            last_host: None,
            stranded: None,
            comeback: None,
            epoch: 1,
            size,
            image: image.into(),
            own_image: None,
            defaults: None,
            env: Sealed::default(),
            no_env: false,
            environment: None,
            held_secrets: false,
            scrub: false,
            setup: None,
            network: NetworkRules::default(),
            hosted: BTreeMap::new(),
            subdomain: None,
            unmonitored: false,
            ephemeral: false,
            reset_at: None,
            forked_from: None,
            root: None,
            base: None,
            memory: None,
            snapshot: None,
            generation: 0,
            saved_at: None,
            save_error: None,
            ttl_seconds: Some(DEFAULT_TTL_SECONDS),
            stop_at: None,
            stops: Vec::new(),
            last_start: None,
            created_at: now,
            updated_at: now,
            stopped_at: None,
            due_at: None,
            erase_now: false,
            data_expired_at: None,
            hydration: None,
        }
    }

    /// A new sandbox with this one's disk, size and variables, and neither its labels nor its auto-stop.
    pub(crate) fn fork(&self, owner: &str, host: &str) -> Result<Self> {
        self.ensure_not_expired()?;
        self.ensure_snapshots()?;
        if self.root.is_none() || (self.state.is_starting() && self.snapshot.is_none()) {
            let message = format!("a fork needs a completed snapshot, and {} has not started yet", self.id);
            return Err(Error::conflict("fork_failed", message));
        }
        Ok(Self {
            state: State::Cloning,
            sharing: self.sharing.clone(),
            defaults: self.defaults.clone(),
            env: self.env.clone(),
            no_env: self.no_env,
            environment: self.environment.clone(),
            scrub: self.scrub,
            network: self.network.clone(),
            unmonitored: self.unmonitored,
            forked_from: Some(self.id.clone()),
            root: self.root,
            ..Self::new(owner, host, &self.image, self.size)
        })
    }

    fn ensure_not_expired(&self) -> Result<()> {
        let Some(at) = self.data_expired_at else { return Ok(()) };
        let (id, at) = (&self.id, at.strftime("%Y-%m-%d %H:%M UTC"));
        let message =
            format!("the disk of {id} expired or was deleted on {at}: all that is left is to delete it");
        Err(Error::conflict("snapshot_data_expired", message))
    }

    pub(crate) fn ensure_snapshots(&self) -> Result<()> {
        match self.ephemeral {
            true => Err(Error::conflict("snapshots_off", format!("{} was made with snapshots off", self.id))),
            false => Ok(()),
        }
    }

    /// The disk as it was last saved or given.
    pub(crate) fn saved_disk(&self) -> Result<Root> {
        self.ensure_not_expired()?;
        self.ensure_snapshots()?;
        self.root.ok_or_else(|| Error::conflict("sandbox_not_ready", format!("{} has no disk yet", self.id)))
    }

    /// Whether a host still has its machine, or an overlay that lies over `root`.
    pub(crate) fn is_held(&self) -> bool {
        self.state != State::Archived && self.host.is_some()
    }

    pub(crate) fn lose_disk(&mut self) {
        (self.root, self.snapshot, self.saved_at, self.memory) = (None, None, None, None);
        self.memory = None;
        self.data_expired_at = Some(now());
    }

    /// Dedup, cache and keys stop here.
    pub(crate) fn domain(&self) -> Domain {
        Domain::named(&self.owner)
    }

    /// What this epoch's overlay and machine are called on their host.
    pub(crate) fn incarnation(&self) -> String {
        format!("{}.{}", self.id, self.epoch)
    }

    /// The stop that is under way.
    pub fn stop(&self) -> Option<&Stop> {
        self.stops.last().filter(|_| self.state == State::Archiving)
    }

    fn stop_mut(&mut self) -> Option<&mut Stop> {
        self.stops.last_mut().filter(|_| self.state == State::Archiving)
    }

    /// Checks a request's variables, takes its network rules and auto-stop, and starts the clock.
    pub(crate) fn configure(&mut self, launch: &Launch) -> Result<()> {
        self.saved_memory().into_iter().try_for_each(|saved| saved.allow_without_env(launch.no_env))?;
        launch.env.iter().try_for_each(check_env)?;
        if let Some(rules) = &launch.network {
            self.network.apply(rules)?;
        }
        self.set_ttl(launch.ttl)
    }

    pub(crate) fn resize(&mut self, size: Size) -> Result<()> {
        self.root = self.root.map(|root| root.grown(size.disk_bytes())).transpose()?;
        self.size = size;
        Ok(())
    }

    /// Counts auto-stop from now: for the given time, or else for the stored one.
    pub(crate) fn set_ttl(&mut self, ttl: Option<Ttl>) -> Result<()> {
        if let Some(ttl) = ttl {
            self.ttl_seconds = ttl.checked()?;
        }
        let running_for = self.ttl_seconds.filter(|_| self.state.is_active());
        self.stop_at = running_for.map(|seconds| now() + SignedDuration::from_secs(seconds.into()));
        Ok(())
    }

    pub(crate) fn became_ready(&mut self, mut report: StartReport, unwritten: Option<String>) {
        if self.state.is_starting() {
            self.begin_setup(&mut report, unwritten);
            self.state = State::Ready;
            self.last_start = Some(report);
            self.memory.iter_mut().for_each(|saved| saved.used = true);
        }
    }

    pub(crate) fn rebooted(&mut self) {
        if self.state == State::Ready {
            self.state = State::Provisioning;
        }
    }

    /// The machine is gone, or never came. A stop that is under way goes on without it.
    pub(crate) fn failed(&mut self, why: String) {
        if self.state.is_active() {
            self.state = State::Error;
            self.error = Some(why);
            self.stop_at = None;
            self.stopped_at = Some(now());
        }
    }

    pub(crate) fn request_stop(&mut self, request: StopRequest, reason: &str) {
        let lacking = "its host was lost, so the disk is as it was last saved";
        let lacking = self.leave_lost_host().then(|| lacking.into());
        self.comeback = None;
        if self.state.is_active() || self.state == State::Error {
            self.state = State::Archiving;
            self.stop_at = None;
            self.stops.drain(..self.stops.len().saturating_sub(STOPS_KEPT - 1));
            self.stops.push(Stop {
                id: ids::hex::<8>("stop_"),
                status: StopStatus::Pending,
                requested_at: now(),
                last_attempt_at: None,
                ended_at: None,
                error: None,
                forced: false,
                shutdown: request.shutdown,
                memory: false,
                reason: reason.into(),
            });
        }
        if let Some(stop) = self.stop_mut() {
            stop.status = StopStatus::Pending;
            stop.forced |= request.force;
            if std::mem::take(&mut stop.memory) && reason == "requested" {
                stop.reason = reason.into();
            }
        } else if self.memory.take().is_some_and(|saved| !saved.used) {
            // A pause has become a stop.
            self.stops.last_mut().into_iter().for_each(|stop| stop.reason = reason.into());
        }
        // No host can add anything to the last save.
        if self.host.is_none() {
            self.end_stop(lacking);
        }
    }

    pub(crate) fn request_pause(&mut self) {
        if self.state.is_active() {
            self.request_stop(StopRequest::default(), "paused");
            self.stop_mut().into_iter().for_each(|stop| stop.memory = true);
        }
    }

    /// As [`stopped`](Self::stopped), keeping the memory if the stop still wants it.
    pub(crate) fn paused(&mut self, stop_id: &str, memory: SavedMemory) {
        let wanted = self.stop().is_some_and(|stop| stop.id == stop_id && stop.memory);
        self.stopped(stop_id, None);
        if wanted {
            self.memory = Some(memory);
        }
    }

    pub(crate) fn stop_failed(&mut self, stop_id: &str, why: String) {
        if let Some(stop) = self.stop_mut().filter(|stop| stop.id == stop_id) {
            stop.status = StopStatus::Failing;
            stop.last_attempt_at = Some(now());
            stop.error = Some(why);
        }
    }

    /// Only the stop that froze the guest may end it: after a resume the guest has written more.
    pub(crate) fn stopped(&mut self, stop_id: &str, lacking: Option<String>) {
        if self.stop().is_some_and(|stop| stop.id == stop_id) {
            self.end_stop(lacking);
        }
    }

    fn end_stop(&mut self, lacking: Option<String>) {
        let now = Some(now());
        let Some(stop) = self.stop_mut() else { return };
        stop.status = StopStatus::Completed;
        (stop.last_attempt_at, stop.ended_at, stop.error) = (now, now, lacking);
        self.state = State::Archived;
        self.memory = None;
        self.error = None;
        self.save_error = None;
        self.stopped_at = now;
        if self.ephemeral {
            self.lose_disk();
        }
    }

    pub(crate) fn resume(&mut self, host: &str, launch: &Launch) -> Result<()> {
        self.ensure_not_expired()?;
        let size = launch.size.for_disk_of(self.size)?;
        self.leave_lost_host();
        self.comeback = None;
        let held = self.is_held();
        if held && size != self.size {
            let message =
                format!("{} is {}: its size can change once it has stopped", self.id, self.state.label());
            return Err(Error::conflict("not_stopped", message));
        }
        if self.state.is_active() {
            launch.network.iter().try_for_each(|rules| self.network.apply(rules))?;
            return launch.ttl.map_or(Ok(()), |ttl| self.set_ttl(Some(ttl)));
        }
        if let Some(stop) = self.stop_mut() {
            (stop.status, stop.ended_at) = (StopStatus::Superseded, Some(now()));
        }
        if !held {
            self.epoch += 1;
            self.host = Some(host.into());
        }
        self.state = State::Provisioning;
        self.error = None;
        self.stopped_at = None;
        self.resize(size)?;
        self.configure(launch)
    }

    /// Some host has to erase it: the one that holds it, or else `host`.
    pub(crate) fn delete(&mut self, host: &str) {
        self.leave_lost_host();
        self.state = State::Deleted;
        self.host.get_or_insert_with(|| host.into());
    }

    /// Its host holds nothing of it any more.
    pub(crate) fn released(&mut self) {
        if matches!(self.state, State::Archived | State::Error) {
            self.host = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{SandboxType, SizeRequest};

    fn running() -> Sandbox {
        Sandbox { state: State::Ready, ..Sandbox::new("owner", "here", "base", SandboxType::Large.size()) }
    }

    fn stop(sandbox: &mut Sandbox) -> String {
        sandbox.request_stop(StopRequest::default(), "test");
        sandbox.stops.last().unwrap().id.clone()
    }

    #[test]
    fn the_save_of_a_superseded_stop_does_not_end_a_later_one() {
        let mut sandbox = running();
        let first = stop(&mut sandbox);
        assert_eq!(stop(&mut sandbox), first);
        sandbox.resume("here", &Launch::default()).unwrap();
        let second = stop(&mut sandbox);

        sandbox.stopped(&first, None);
        assert_eq!((sandbox.state, sandbox.stops[0].status), (State::Archiving, StopStatus::Superseded));
        sandbox.stopped(&second, None);
        assert_eq!((sandbox.state, sandbox.epoch), (State::Archived, 1));
    }

    #[test]
    fn a_resume_keeps_the_epoch_while_a_host_holds_unsaved_writes() {
        let mut sandbox = running();
        sandbox.failed("killed".into());
        sandbox.resume("there", &Launch::default()).unwrap();
        assert_eq!((sandbox.epoch, sandbox.host.as_deref()), (1, Some("here")));

        sandbox.failed("killed".into());
        sandbox.released();
        sandbox.resume("there", &Launch::default()).unwrap();
        assert_eq!((sandbox.epoch, sandbox.host.as_deref()), (2, Some("there")));
    }

    #[test]
    fn a_smaller_type_keeps_the_disk_and_a_smaller_disk_is_refused() {
        let mut sandbox = running();
        let id = stop(&mut sandbox);
        sandbox.stopped(&id, None);
        let sized = |size| Launch { size, ..Launch::default() };

        assert!(
            sandbox.resume("here", &sized(SizeRequest { disk_gib: Some(51), ..Default::default() })).is_err()
        );
        let small = SizeRequest { sandbox_type: Some(SandboxType::Small), ..Default::default() };
        sandbox.resume("here", &sized(small)).unwrap();
        assert_eq!(sandbox.size, Size { vcpus: 2, memory_mib: 4096, disk_gib: 111 });
    }
}
