//! Emptying a host. Each running sandbox is paused, and resumed elsewhere with its processes alive. One that cannot
//! be moved goes on running here.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use slipway_images::Step;

use super::comeback::{AT_ONCE, Comeback};
use crate::slot::{Held, Slot};
use crate::{Control, Error, Goal, Result, Sandbox, State, StopRequest, describe};

const DRAINED: &str = "its host was drained";

#[derive(Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Drained {
    pub moved: Vec<String>,
    pub left: Vec<Left>,
}

/// A sandbox or a disk that was not moved.
#[derive(Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Left {
    pub id: String,
    pub why: String,
}

fn stays(why: impl Into<String>) -> Error {
    Error::conflict("not_moved", why)
}

impl Control {
    /// Moves the sandboxes of a host that has been set to draining. Only a host itself can.
    pub async fn drain(
        self: Arc<Self>,
        host: String,
        mut progress: impl FnMut(Step) + Send,
    ) -> Result<Drained> {
        let (mut drained, mut seen) = (Drained::default(), HashSet::new());
        if host != self.host {
            let held =
                "SELECT id FROM sandboxes WHERE host = $1 UNION ALL SELECT id FROM disks WHERE host = $1";
            for id in sqlx::query_scalar(held).bind(&host).fetch_all(&self.database).await? {
                drained.left.push(Left { id, why: "its host is not up, and has its last writes".into() });
            }
            return Ok(drained);
        }
        // A start that was admitted a moment ago may have no slot yet.
        loop {
            let mut slots = self.slots.all();
            slots.retain(|slot| seen.insert(slot.read(|held| held.record.id.clone())));
            if slots.is_empty() {
                break;
            }
            let (all, mut done) = (slots.len(), 0);
            let moves: Vec<_> = slots.into_iter().map(|slot| self.clone().move_away(slot)).collect();
            let mut moves = stream::iter(moves).buffer_unordered(AT_ONCE);
            while let Some((id, outcome)) = moves.next().await {
                done += 1;
                let doing = format!("moving {all} sandboxes");
                progress(Step { what: host.clone(), doing, percent: (100 * done / all) as u8 });
                match outcome {
                    Ok(true) => drained.moved.push(id),
                    Ok(false) => {}
                    Err(error) => drained.left.push(Left { id, why: describe(&error) }),
                }
            }
        }
        let disks = sqlx::query_scalar::<_, String>("SELECT id FROM disks WHERE host = $1").bind(&host);
        for id in disks.fetch_all(&self.database).await? {
            drained.left.push(Left {
                id,
                why: "it is a disk that is being served: `slipway disk stop` ends that".into(),
            });
        }
        Ok(drained)
    }

    /// Gives its id, and false if it was on its way out already.
    async fn move_away(self: Arc<Self>, slot: Slot) -> (String, Result<bool>) {
        let settled = |held: &Held| match &held.record {
            _ if held.closed => Some(Ok(false)),
            record if record.state == State::Ready => Some(Ok(true)),
            record if record.state.is_starting() => None,
            record => record.save_error.as_ref().map(|why| Err(stays(format!("it cannot be saved: {why}")))),
        };
        let outcome = match slot.until(settled).await {
            Ok(true) => self.move_running(&slot).await.map(|()| true),
            outcome => outcome,
        };
        (slot.record().id, outcome)
    }

    async fn move_running(self: &Arc<Self>, slot: &Slot) -> Result<()> {
        let (record, guest) = slot.read(|held| (held.record.clone(), held.guest.clone()));
        if record.ephemeral {
            return Err(stays("it has snapshots off, so a stop would erase its disk"));
        } else if self.placement(None).is_empty() {
            return Err(self.fleet_is_full(&[]));
        }
        let with_memory = guest.is_some_and(|guest| self.room_to_capture(&guest).is_ok());
        let stop = |sandbox: &mut Sandbox| {
            if sandbox.state == State::Ready {
                let comeback = Comeback { by: self.host.clone(), stop_at: sandbox.stop_at };
                sandbox.request_stop(StopRequest::default(), DRAINED);
                sandbox.stops.last_mut().into_iter().for_each(|stop| stop.memory = with_memory);
                sandbox.comeback = Some(comeback);
            }
        };
        let stopping = self.apply(&record.id, stop).await?;
        let moved = async {
            self.wait(stopping, Goal::Stopped, None, drop).await?;
            self.bring_back(&record.id).await
        };
        let Err(error) = moved.await else { return Ok(()) };
        // This calls off a stop that is failing, too.
        self.start_again(&record.id, self.starts.begin()).await?;
        Err(error)
    }
}
