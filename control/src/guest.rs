//! Talking to the agent of a machine. A guest may never answer, so what the daemon waits for is bounded.

use std::time::Duration;

use slipway_guest_agent::client::{self, Agent, Frozen};
use slipway_vmm::{AGENT_PORT, Machine};

use crate::{Error, Result};

/// For a boot, a start or the growth of a file system, on a crowded emulated host.
pub(crate) const START_LIMIT: Duration = Duration::from_secs(300);
/// A VMM pauses and resumes in milliseconds, unless it is hung.
pub(crate) const PAUSE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Guest {
    pub(crate) machine: Machine,
}

impl Guest {
    /// A stream to the agent, good for one operation.
    pub fn agent(&self) -> Result<Agent> {
        Ok(Agent::new(self.machine.connect(AGENT_PORT)?))
    }

    /// Keeps commands and services still until the result is thawed or, in a copy of this memory, until that
    /// has its own entropy and identity. A guest that does not answer is saved as it is.
    pub(crate) async fn hold(&self) -> Option<Frozen> {
        self.ask("hold still", Duration::from_secs(10), |agent| agent.hold()).await.ok()
    }

    /// After [`Error::Silent`] the request is still on its way.
    pub(crate) async fn pause(&self) -> Result<()> {
        let paused = tokio::time::timeout(PAUSE_LIMIT, self.machine.pause()).await;
        Ok(paused.map_err(|_| Error::Silent { task: "pause", seconds: PAUSE_LIMIT.as_secs() })??)
    }

    /// A hung VMM would take no part in a save either. Once it is dead, what it had flushed can be saved without it.
    pub(crate) async fn pause_or_kill(&self) -> Result<()> {
        let paused = self.pause().await;
        if matches!(paused, Err(Error::Silent { .. })) {
            self.machine.kill().await;
        }
        paused
    }

    /// Runs one operation, giving up when `limit` passes or the machine ends. `task` reads like "start".
    pub(crate) async fn ask<T, F>(
        &self,
        task: &'static str,
        limit: Duration,
        call: impl FnOnce(Agent) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, client::Error>>,
    {
        let answer = tokio::time::timeout(limit, call(self.agent()?));
        tokio::select! {
            biased;
            exit = self.machine.exited() => Err(Error::Ended(exit)),
            answer = answer => Ok(answer.map_err(|_| Error::Silent { task, seconds: limit.as_secs() })??),
        }
    }
}
