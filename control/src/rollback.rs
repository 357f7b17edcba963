//! Taking a sandbox's disk back to one of its snapshots: stop it, which saves the present, then swap the disk and
//! resume in one commit. A daemon that dies in between leaves it stopped, with nothing lost.

use std::sync::Arc;

use crate::database::now;
use crate::save::Reason;
use crate::{Caller, Control, Error, Goal, Launch, Result, Sandbox, Snapshot, State, StopRequest, describe};

pub struct RolledBack {
    pub sandbox: Sandbox,
    /// The snapshot of the disk as it was just before.
    pub undo: String,
}

impl Control {
    /// A sandbox that was running starts again, with the same auto-stop. Any other is left stopped.
    pub async fn rollback(self: &Arc<Self>, caller: &Caller, id: &str, snapshot: &str) -> Result<RolledBack> {
        let sandbox = self.find(caller, id).await?;
        let target = self.snapshot_of(caller, &sandbox.id, snapshot).await?;
        // In a task of its own: a caller who hangs up must not leave it stopped.
        tokio::spawn(self.clone().stop_and_swap(caller.clone(), target)).await?
    }

    async fn stop_and_swap(self: Arc<Self>, caller: Caller, target: Snapshot) -> Result<RolledBack> {
        let mut change = self.edit_for(&caller, &target.of).await?;
        change.ensure_not_stranded()?;
        let (was_running, stop_at) = (change.state.is_active(), change.stop_at);
        let restart = |sandbox: &mut Sandbox| {
            if was_running {
                sandbox.resume(&self.host, &Launch::default())?;
                sandbox.stop_at = stop_at;
            }
            Result::<()>::Ok(())
        };
        if change.state != State::Archived {
            change.request_stop(StopRequest::default(), "rollback");
        }
        let stopping = change.commit().await?;
        let swap = async {
            self.wait(stopping, Goal::Stopped, None, drop).await?;
            let mut change = self.edit_for(&caller, &target.of).await?;
            if change.state != State::Archived {
                return Err(Error::conflict("stop_superseded", "it was resumed meanwhile"));
            }
            target.hold(&mut change.transaction).await?;
            let undo = self.present_snapshot(&mut change).await?;
            let root = target.root.grown(change.size.disk_bytes())?;
            let snapshot = change.next_snapshot(root, Reason::Rollback);
            self.add_snapshot(&mut change.transaction, &snapshot).await?;
            (change.saved_at, change.memory) = (Some(now()), None);
            restart(&mut change)?;
            Ok(RolledBack { sandbox: change.commit().await?, undo })
        };
        let error = match swap.await {
            Ok(done) => {
                return self.acknowledge(&format!("{} was rolled back", target.of)).await.map(|()| done);
            }
            Err(error) => error,
        };
        let mut change = self.edit_for(&caller, &target.of).await?;
        restart(&mut change)?;
        change.commit().await?;
        Err(Error::conflict(
            "rollback_failed",
            format!("{} was not rolled back: {}", target.of, describe(&error)),
        ))
    }
}
