//! `recover`: replaces a machine that has stopped answering. Its disk keeps every write that it had flushed.

use std::sync::Arc;
use std::time::Duration;

use crate::database::now;
use crate::{Caller, Control, Error, Launch, Result, Sandbox, State};

/// A guest that is only busy answers within this.
const PATIENCE: Duration = Duration::from_secs(15);

impl Control {
    /// A sandbox whose machine was lost is resumed.
    pub async fn recover_sandbox(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Sandbox> {
        let sandbox = self.find(caller, id).await?;
        let id = &sandbox.id;
        if sandbox.state == State::Error {
            return self.resume(caller, id, Launch::default()).await;
        } else if !sandbox.state.is_active() {
            let message =
                format!("{id} is {}, so it has no machine to recover: resume it", sandbox.state.label());
            return Err(Error::conflict("no_machine", message));
        }
        let guest = self.guest(caller, id).await?;
        if guest.ask("answer", PATIENCE, |agent| agent.ping()).await.is_ok() {
            return Err(Error::conflict(
                "sandbox_is_reachable",
                format!("{id} answers, so it was left as it is"),
            ));
        }
        let mut change = self.edit_for(caller, id).await?;
        if change.state == State::Ready
            && (change.epoch, change.reset_at) == (sandbox.epoch, sandbox.reset_at)
        {
            change.reset_at = Some(now());
            change.rebooted();
        } else if !change.state.is_active() {
            return Err(Error::conflict(
                "reset_failed",
                format!("{id} became {} meanwhile", change.state.label()),
            ));
        }
        change.commit().await
    }
}
