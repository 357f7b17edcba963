//! Sandboxes that were stopped only because their host was: by a drain, a shutdown or a power cut.
//!
//! The record says that one is to start again, in the commit that stops it, so the host's next daemon finishes
//! what this one could not. A stop or a resume by anybody else takes that back.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Task;
use crate::admission::Starting;
use crate::{Control, Error, Goal, Launch, Result, Sandbox, State, describe};

/// Starts and stops that nobody is waiting for leave room for those that somebody is.
pub(super) const AT_ONCE: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Comeback {
    /// The host that sees to it.
    pub(crate) by: String,
    /// The auto-stop that it had.
    pub(super) stop_at: Option<Timestamp>,
}

impl Sandbox {
    /// What it is owed if its host goes down now.
    pub(crate) fn comeback_at_boot(&self, host: &str) -> Option<Comeback> {
        let always_on = self.state.is_active() && self.ttl_seconds.is_none() && !self.ephemeral;
        always_on.then(|| Comeback { by: host.into(), stop_at: None }).or(self.comeback.clone())
    }
}

impl Control {
    pub(super) async fn bring_all_back(self: Arc<Self>) {
        let owed = sqlx::query_scalar::<_, String>("SELECT id FROM sandboxes WHERE returns_by = $1");
        let ids = match owed.bind(&self.host).fetch_all(&self.database).await {
            Ok(ids) => ids,
            Err(error) => {
                return tracing::error!("finding the sandboxes to start again: {}", describe(&error));
            }
        };
        let each = |id: String| {
            let control = self.clone();
            async move {
                let Err(error) = control.bring_back(&id).await else { return };
                tracing::warn!(sandbox = id, "it was not started again: {}", describe(&error));
                if !control.closing.load(Ordering::SeqCst) {
                    let _else_at_the_next_start = control.apply(&id, |sandbox| sandbox.comeback = None).await;
                }
            }
        };
        stream::iter(ids).for_each_concurrent(AT_ONCE, each).await;
    }

    /// Starts it on the first host that has room, and returns once it is ready.
    pub(super) async fn bring_back(self: &Arc<Self>, id: &str) -> Result<()> {
        let is_held = self.slot(id).is_some_and(|slot| slot.read(|held| held.record.is_held()));
        let hosts = if is_held { vec![self.host.clone()] } else { self.placement(Some(&self.host)) };
        let mut refusals = Vec::new();
        for host in hosts {
            let outcome = match host == self.host {
                true => async { self.start_again(id, self.admit()?).await }.await,
                false => self.ask_host(&host, Task::BringBack, id).await,
            };
            match outcome {
                Err(Error::Refused { code: "out_of_capacity" | "host_unreachable", message, .. }) => {
                    refusals.push((host, message));
                }
                outcome => return outcome,
            }
        }
        Err(self.fleet_is_full(&refusals))
    }

    /// Starts it here, if it is still owed that, and returns once it is ready.
    pub(super) async fn start_again(self: &Arc<Self>, id: &str, admitted: Starting) -> Result<()> {
        let mut change = self.edit(id).await?;
        let was = change.state;
        let Some(comeback) = change.comeback.clone().filter(|_| was != State::Deleted) else { return Ok(()) };
        change.resume(&self.host, &Launch::default())?;
        change.equip_resumed(&Launch::default(), was).await?;
        change.stop_at = comeback.stop_at;
        change.count_no_start();
        let starting = change.commit().await?;
        drop(admitted);
        self.wait(starting, Goal::Ready, None, drop).await.map(drop)
    }
}
