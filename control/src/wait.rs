//! Waiting for a sandbox, on events, and reaching its guest.

use std::fs::File;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use slipway_images::Step;

use crate::guest::Guest;
use crate::slot::Held;
use crate::{Caller, Control, Deletion, Error, Result, Sandbox, Setup, State, StopStatus, home};

/// How long a command waits for a sandbox that is starting.
const HOLD: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    /// Commands work.
    Ready,
    /// The image's init has finished starting.
    Services,
    /// Its setup has ended, well or not, or it has none.
    Setup,
    /// The whole disk is on its host.
    Hydrated,
    /// The disk is safely stored, and the machine is gone.
    Stopped,
}

fn not_running(sandbox: &Sandbox) -> Error {
    let id = &sandbox.id;
    match sandbox.state {
        State::Deleted => Error::not_found("sandbox", id),
        State::Error => {
            let why = sandbox.error.as_deref().unwrap_or_default();
            Error::conflict(
                "sandbox_not_ready",
                format!("{id} is not running: {why}. Resume it to try again"),
            )
        }
        state if state.is_active() => {
            Error::conflict("boat_starting", format!("{id} has just started on another host: try again"))
        }
        state => {
            Error::conflict("machine_not_running", format!("{id} is {}: resume it first", state.label()))
        }
    }
}

/// The guest if commands work, nothing if they soon may, and otherwise why not.
fn reachable(held: &Held) -> Option<Result<Guest>> {
    let record = &held.record;
    let runs_on = record.stop().is_some_and(|stop| stop.status == StopStatus::Failing);
    match &held.guest {
        _ if !record.state.is_active() && !runs_on => Some(Err(not_running(record))),
        Some(guest) => Some(Ok(guest.clone())),
        None => runs_on.then(|| Err(not_running(record))),
    }
}

/// `stop` is the one that was under way when the wait began.
fn stopped(record: &Sandbox, closed: bool, stop: Option<&str>) -> Option<Result<()>> {
    let id = &record.id;
    let awaited = record.stops.iter().find(|known| Some(known.id.as_str()) == stop).or(record.stop());
    match (record.state, awaited.map(|stop| (stop.status, stop.error.as_deref().unwrap_or_default()))) {
        (State::Archived, _) => closed.then_some(Ok(())),
        (State::Deleted, _) => Some(Err(not_running(record))),
        (_, Some((StopStatus::Completed, _))) => Some(Ok(())),
        (_, Some((StopStatus::Superseded, _))) => {
            Some(Err(Error::conflict("stop_superseded", format!("{id} was resumed before it had stopped"))))
        }
        (_, Some((StopStatus::Failing, why))) => Some(Err(Error::conflict(
            "stop_failing",
            format!(
                "{id} has not stopped, since its disk could not be saved: {why}. It runs on, and the save is tried again"
            ),
        ))),
        (State::Error, _) => Some(Err(not_running(record))),
        _ => None,
    }
}

impl Control {
    /// The guest of a running sandbox. One that is starting is waited for.
    pub async fn guest(&self, caller: &Caller, id: &str) -> Result<Guest> {
        self.guest_of(&self.find(caller, id).await?).await
    }

    pub(crate) async fn guest_of(&self, sandbox: &Sandbox) -> Result<Guest> {
        let slot = self.slot(&sandbox.id).ok_or_else(|| not_running(sandbox))?;
        tokio::time::timeout(HOLD, slot.until(reachable)).await.unwrap_or_else(|_| {
            Err(Error::conflict("boat_starting", format!("{} is still starting", sandbox.id)))
        })
    }

    /// Waits for `goal`, or until it cannot come. `stop` names the stop to wait for, if it is not the one
    /// under way. `progress` hears of what a first start builds.
    pub async fn wait(
        &self,
        sandbox: Sandbox,
        goal: Goal,
        stop: Option<String>,
        mut progress: impl FnMut(Step),
    ) -> Result<Sandbox> {
        if goal == Goal::Setup
            && !sandbox.state.is_active()
            && sandbox.setup().is_some_and(|setup| setup.has_ended())
        {
            return Ok(sandbox);
        }
        let stop = stop.or_else(|| sandbox.stop().map(|stop| stop.id.clone()));
        let Some(slot) = self.slot(&sandbox.id) else {
            let sandbox =
                self.record(&sandbox.id).await?.ok_or_else(|| Error::not_found("sandbox", &sandbox.id))?;
            return match stopped(&sandbox, true, stop.as_deref()).filter(|_| goal == Goal::Stopped) {
                Some(outcome) => outcome.map(|()| sandbox),
                None => Err(not_running(&sandbox)),
            };
        };
        if goal == Goal::Stopped {
            let outcome = |held: &Held| {
                Some(stopped(&held.record, held.closed, stop.as_deref())?.map(|()| held.record.clone()))
            };
            return slot.until(outcome).await;
        }
        let ready = |held: &Held| {
            held.building.clone().map(&mut progress);
            reachable(held).filter(|_| !held.record.state.is_starting())
        };
        let guest = slot.until(ready).await?;
        if goal == Goal::Services {
            tokio::select! {
                biased;
                () = slot.until_record(|record| !record.state.is_active()) => return Err(not_running(&slot.record())),
                answer = guest.agent()?.wait_services() => answer?,
            }
        }
        if goal == Goal::Setup {
            let ended = |held: &Held| match &held.record {
                record if record.setup.as_ref().is_none_or(Setup::has_ended) => Some(Ok(())),
                record => (!record.state.is_active()).then(|| Err(not_running(record))),
            };
            slot.until(ended).await?;
        }
        if goal == Goal::Hydrated {
            tokio::select! {
                biased;
                () = slot.until_record(|record| !record.state.is_active()) => return Err(not_running(&slot.record())),
                hydrated = slot.hydrated(progress) => hydrated?,
            }
        }
        Ok(slot.record())
    }

    /// Waits until a deleted sandbox has been erased.
    pub async fn wait_for_deletion(&self, caller: &Caller, id: &str) -> Result<Deletion> {
        if let Some(slot) = self.slot(&self.deletion(caller, id).await?.target) {
            slot.closed().await;
        }
        self.deletion(caller, id).await
    }

    /// The serial console of a sandbox's present or last machine.
    pub async fn console(&self, caller: &Caller, id: &str) -> Result<Vec<u8>> {
        let path = self.console_of(&self.find(caller, id).await?.id);
        let log = home::if_present(File::open(&path).and_then(|file| slipway_vmm::read_console(&file)));
        Ok(log.map_err(Error::file("reading", &path))?.unwrap_or_default())
    }
}
