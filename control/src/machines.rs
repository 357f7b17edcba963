//! Where a start gets its machine: a spare, else a restored template, else a cold boot that leaves a template.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use slipway_blockstore::Root;
use slipway_images::{Kernel, Progress, Step};
use slipway_vmm::{JailLayer, Launcher, Machine, Shape};

use crate::guest::{Guest, START_LIMIT};
use crate::memory_image::{Base, MemoryImage};
use crate::templates::Key;
use crate::{Control, Error, Refusal, Result, describe, home, ids};

/// The start of the name of a socket and a console that belong to no sandbox yet.
pub(crate) const UNCLAIMED: &str = "new.";

/// A VMM and its files. One that no sandbox has claimed is ended when this is dropped.
pub(crate) struct Launched {
    pub(crate) machine: Machine,
    socket: PathBuf,
    /// Its console, until a sandbox claims it.
    unclaimed: Option<PathBuf>,
    pub(crate) base: Option<Base>,
    /// Lets other copies share the image that it maps.
    pub(crate) image: Option<Arc<MemoryImage>>,
}

impl Launched {
    /// Gives the files the names under which a later daemon looks for them.
    pub(crate) fn claim(&mut self, name: &str, console: &Path) -> Result<()> {
        let Some(unclaimed) = &self.unclaimed else { return Ok(()) };
        let socket = self.socket.with_file_name(name);
        std::fs::rename(unclaimed, console).map_err(Error::file("renaming", unclaimed))?;
        std::fs::rename(&self.socket, &socket).map_err(Error::file("renaming", &self.socket))?;
        (self.socket, self.unclaimed) = (socket, None);
        Ok(())
    }

    pub(crate) async fn end(mut self) -> Result<()> {
        let console = self.unclaimed.take();
        self.machine.kill().await;
        [Some(&self.socket), console.as_ref()]
            .into_iter()
            .flatten()
            .try_for_each(|file| home::remove_if_present(file))
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        let (Some(console), Ok(runtime)) = (self.unclaimed.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let (machine, socket) = (self.machine.clone(), self.socket.clone());
        runtime.spawn(async move {
            machine.kill().await;
            let _ = (std::fs::remove_file(socket), std::fs::remove_file(console));
        });
    }
}

pub(crate) struct Found {
    pub(crate) launched: Launched,
    /// `spare`, `restore`, `boot` or `memory`.
    pub(crate) source: &'static str,
    /// It has the disk mounted already.
    pub(crate) warm: bool,
}

impl Control {
    pub(crate) fn launcher(&self) -> Result<&Launcher> {
        self.launcher.as_ref().ok_or_else(|| {
            let message = "this daemon runs no sandboxes, since it was started with SLIPWAY_HYPERVISOR=none";
            Error::refused(Refusal::Unavailable, "no_hypervisor", message)
        })
    }

    pub async fn jail(&self) -> Result<Vec<JailLayer>> {
        Ok(self.launcher()?.jail().await?)
    }

    pub(crate) fn console_of(&self, id: &str) -> PathBuf {
        self.config.home.consoles().join(id)
    }

    /// A running machine whose agent waits for a start. `disk` is given if the disk is exactly that root.
    pub(crate) async fn machine_for(
        self: &Arc<Self>,
        kernel: &Kernel,
        shape: Shape,
        disk: Option<Root>,
        progress: Progress,
    ) -> Result<Found> {
        if disk.is_some()
            && let Some(found) = self.copy_of(&self.template_key(kernel, shape, disk)?).await
        {
            return Ok(Found { warm: true, ..found });
        }
        let key = self.template_key(kernel, shape, None)?;
        if let Some(found) = self.copy_of(&key).await {
            return Ok(found);
        }
        // Of starts that come together, one boots and the rest restore what it saved.
        let _turn = self.templates.turn(key.name()).await;
        if let Some(found) = self.copy_of(&key).await {
            return Ok(found);
        }
        progress.report(Step {
            what: "a machine of this size".into(),
            doing: "booting it once".into(),
            percent: 50,
        });
        let launched = self.launch().await?;
        let open = |path: &Path| File::open(path).map_err(Error::file("opening", path));
        launched.machine.boot(open(&kernel.vmlinux)?, open(&kernel.initramfs)?, shape).await?;
        Guest { machine: launched.machine.clone() }.ask("boot", START_LIMIT, |agent| agent.warm()).await?;
        match self.templates.save(&key, &launched.machine).await {
            Ok(()) => self.spares.wanted(&key),
            Err(error) => tracing::warn!("no template was saved: {}", describe(&error)),
        }
        launched.machine.resume().await?;
        Ok(Found { launched, source: "boot", warm: false })
    }

    async fn copy_of(&self, key: &Key) -> Option<Found> {
        if !self.templates.touch(key) {
            return None;
        }
        self.spares.wanted(key);
        match self.spares.take(key) {
            Some(launched) => Some(Found { launched, source: "spare", warm: false }),
            None => Some(Found { launched: self.restore(key).await?, source: "restore", warm: false }),
        }
    }

    /// A template that does not load is removed, to be made again.
    pub(crate) async fn restore(&self, key: &Key) -> Option<Launched> {
        let mut launched =
            self.launch().await.inspect_err(|error| tracing::warn!("{}", describe(error))).ok()?;
        let restore = async {
            let (state, memory) = self.templates.open(key)?;
            let pages = self.templates.working_set(key);
            let base = |memory: File| Base { memory: memory.into(), root: None, pages: pages.clone() };
            launched.base = memory.try_clone().ok().map(base);
            let restored = launched.machine.restore(state, memory);
            drop(pages.map(|pages| launched.machine.prefault(pages)));
            Result::<()>::Ok(restored.await?)
        };
        if let Err(error) = restore.await {
            tracing::warn!("removing the template {}: {}", key.name(), describe(&error));
            self.templates.remove(key);
            return None;
        }
        Some(launched)
    }

    pub(crate) async fn launch(&self) -> Result<Launched> {
        let name = ids::hex::<8>(UNCLAIMED);
        let (socket, console) = (self.config.home.machines().join(&name), self.console_of(&name));
        // Removes the files if this is cancelled or fails. The VMM then ends with its connection.
        let guards =
            [&socket, &console].map(|path| tempfile::TempPath::try_from_path(path).expect("it is absolute"));
        let log = File::create(&console).map_err(Error::file("creating", &console))?;
        let machine = self.launcher()?.launch(&socket, log).await?;
        guards.into_iter().for_each(|mut guard| guard.disable_cleanup(true));
        Ok(Launched { machine, socket, unclaimed: Some(console), base: None, image: None })
    }

    /// The machine behind a socket that an earlier daemon left. The socket of a dead one is removed.
    pub(crate) async fn reconnect_machine(&self, name: &str) -> Result<Option<Launched>> {
        let socket = self.config.home.machines().join(name);
        match Machine::reconnect(&socket).await {
            Ok(machine) => Ok(Some(Launched { machine, socket, unclaimed: None, base: None, image: None })),
            Err(slipway_vmm::Error::Gone) => home::remove_if_present(&socket).map(|()| None),
            // It may be running, so it must not be taken for lost.
            Err(error) => Err(error.into()),
        }
    }
}
