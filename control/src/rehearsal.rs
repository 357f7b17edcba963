//! Learning which pages of a template a start uses, so that later restores can map them all at once. It is
//! done on a throw-away copy of a built-in start, so it says nothing about any sandbox.

use slipway_blockstore::{Domain, Root};
use slipway_guest_agent::protocol::{Command, File};

use crate::guest::{Guest, START_LIMIT};
use crate::runner::start_of;
use crate::templates::Key;
use crate::{Control, Result, Sandbox, describe, ids};

impl Control {
    /// Starts a sandbox like `model` from a template and a disk, unless the template has its working set.
    pub(crate) async fn rehearse(&self, key: &Key, model: &Sandbox, domain: Domain, root: Root) {
        if self.templates.working_set(key).is_some() {
            return;
        }
        let scratch = ids::hex::<8>("origin.");
        let rehearsed = self.start_once(key, model, &scratch, domain, root).await;
        if let Err(error) = rehearsed.and(self.store.discard(&scratch).await.map_err(Into::into)) {
            tracing::warn!("starts from {} will fault in their memory: {}", key.name(), describe(&error));
        }
    }

    async fn start_once(
        &self,
        key: &Key,
        model: &Sandbox,
        scratch: &str,
        domain: Domain,
        root: Root,
    ) -> Result<()> {
        let Some(launched) = self.restore(key).await else { return Ok(()) };
        let (_volume, link) = self.store.attach(scratch, domain, root).await?;
        let guest = Guest { machine: launched.machine.clone() };
        guest.machine.record_working_set().await?;
        guest.machine.attach_disk(link).await?;
        let blank = Sandbox::new(&model.owner, &self.host, &model.image, model.size);
        let mut start = start_of(&Sandbox { defaults: model.defaults.clone(), ..blank });
        let secret = File { path: ".slipway/rehearsal".into(), contents: vec![0; 2048], mode: 0o600 };
        start.environment.secret_files.push(secret);
        guest.ask("start", START_LIMIT, |agent| agent.start(start)).await?;
        // An image may have no shell, and then the start alone is what is learned.
        let _ = guest.ask("run a command", START_LIMIT, |agent| agent.run(Command::shell("uname"), 0)).await;
        self.templates.set_working_set(key, guest.machine.working_set().await?)?;
        launched.end().await
    }
}
