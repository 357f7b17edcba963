//! Starting a sandbox from a named snapshot or a share code.
//!
//! Two kinds of disk are derived from a name, and kept in `origins` for as long as it holds the same snapshot: a
//! copy in another account's domain, and, once it is used often, a disk that is paired with a warm template as
//! an image's is.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use slipway_images::Progress;

use super::shares::{CODE_PREFIX, redeem};
use super::{Named, NamedDisk};
use crate::change::Change;
use crate::origins::Origin;
use crate::upkeep::Garbage;
use crate::{Caller, Control, Error, Launch, Result, Sandbox, describe, ids};

/// A template costs a few starts' work and 100 MiB, so a snapshot that is used once or twice gets none.
const USES_FOR_TEMPLATE: u32 = 3;
const MOST_COUNTED: usize = 4096;
const LULL: Duration = Duration::from_secs(1);

/// How often each snapshot has been started at each size without a template.
#[derive(Default)]
pub(crate) struct Uses(Mutex<HashMap<String, u32>>);

impl Uses {
    /// Call it when the templates are gone, so that names earn theirs again.
    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }

    /// True at the one use that earns a template.
    fn count(&self, name: &str) -> bool {
        let mut uses = self.0.lock();
        if uses.len() >= MOST_COUNTED {
            uses.clear();
        }
        let count = uses.entry(name.into()).or_default();
        *count = count.saturating_add(1);
        *count == USES_FOR_TEMPLATE
    }
}

/// A named snapshot that a create has asked for.
pub(crate) struct Seed {
    named: Named,
    disk: NamedDisk,
    code: Option<String>,
    /// The derived disk to give in place of the name's own.
    derived: Option<Origin>,
}

impl Seed {
    /// Labels are never inherited, and a share code carries the disk and its size alone.
    pub(crate) fn sandbox(&self, owner: &str, host: &str, launch: &Launch) -> Result<Sandbox> {
        let disk = &self.disk;
        let mut sandbox = Sandbox::new(owner, host, &disk.image, launch.size.for_disk_of(disk.size)?);
        sandbox.defaults = Some(disk.defaults.clone());
        sandbox.scrub = self.code.is_some() || (launch.no_env && !launch.keep_files);
        if self.code.is_none() {
            (sandbox.env, sandbox.no_env) = (disk.env.clone(), disk.no_env);
            sandbox.memory = disk.memory.clone();
            sandbox.memory.iter().try_for_each(|saved| saved.allow_without_env(launch.no_env))?;
        }
        Ok(sandbox)
    }

    pub(crate) async fn give(&self, change: &mut Change) -> Result<()> {
        if let Some(code) = &self.code {
            redeem(&mut change.transaction, &self.named, code).await?;
        }
        if let Some(derived) = &self.derived {
            derived.give(change).await?;
        }
        let changed = || {
            Error::conflict(
                "snapshot_changed",
                "the snapshot was saved again or removed meanwhile: try again",
            )
        };
        if change.root.is_some() {
            return Ok(());
        } else if change.owner != self.named.owner {
            return Err(changed());
        }
        self.named.snapshot()?.hold(&mut change.transaction).await.map_err(|error| match error {
            Error::Refused { .. } => changed(),
            error => error,
        })?;
        change.root = Some(self.disk.root.grown(change.size.disk_bytes())?);
        Ok(())
    }
}

impl Control {
    /// What `from` names, unless that is no named snapshot and no share code.
    pub(crate) async fn seed(&self, caller: &Caller, from: Option<&str>) -> Result<Option<Seed>> {
        let code = from.filter(|from| from.starts_with(CODE_PREFIX));
        let named = match (code, from) {
            (Some(code), _) => Some(self.shared_with(code).await?),
            // A limited key names no snapshot, so it may read none by starting from it.
            (None, Some(name)) if !caller.scope().is_limited() => self.find_named(caller, name).await?,
            (None, _) => None,
        };
        let Some(named) = named else { return Ok(None) };
        if code.is_some() {
            // The copy is charged to this account, so a start that will be refused must not make one.
            self.standing(caller).await?.check_start()?;
        }
        let mut disk = named.whole()?.clone();
        // An image's variables are not on its disk, and may be its owner's secrets.
        disk.defaults.env.retain(|(name, _)| code.is_none() || ["PATH", "LANG"].contains(&name.as_str()));
        Ok(Some(Seed { disk, named, code: code.map(Into::into), derived: None }))
    }

    /// Finds the best disk for a sandbox. The first use of a share code by an account copies the snapshot.
    pub(crate) async fn derive(self: &Arc<Self>, seed: &mut Seed, sandbox: &Sandbox) -> Result<()> {
        let (disk, size) = (&seed.disk, sandbox.size);
        if sandbox.memory.is_some() && size == disk.size {
            return Ok(());
        }
        let name = format!("named {} for {}", disk.snapshot, sandbox.owner);
        let warm = format!("{name} {}x{}x{} on {}", size.vcpus, size.memory_mib, size.disk_gib, self.host);
        seed.derived = self.find_origin(&warm, &disk.defaults).await?.filter(|origin| self.is_paired(origin));
        if seed.derived.is_some() {
            return Ok(());
        }
        let mut cold = Origin { name, root: disk.root, defaults: disk.defaults.clone(), template: None };
        if sandbox.owner != seed.named.owner {
            // In a task of its own: others may be waiting for it when this caller hangs up.
            cold = tokio::spawn(self.clone().copy_across(cold, sandbox.clone())).await??;
            seed.derived = Some(cold.clone());
        }
        if self.named_uses.count(&warm) {
            tokio::spawn(self.clone().warm(warm, cold, sandbox.clone()));
        }
        Ok(())
    }

    /// Copies only what the file system has in use, so that files which were deleted do not cross.
    async fn copy_across(self: Arc<Self>, theirs: Origin, sandbox: Sandbox) -> Result<Origin> {
        let _turn = self.templates.turn(&theirs.name).await;
        if let Some(copy) = self.find_origin(&theirs.name, &theirs.defaults).await? {
            return Ok(copy);
        }
        let used = self.browse([theirs.root], |disks| Ok(disks[0].in_use()?)).await?;
        let stored = self.store.copy(theirs.root, sandbox.domain(), Some(&used)).await?;
        let copy = Origin { root: stored.root, ..theirs };
        self.keep_origin(&copy, &stored.ticket).await?;
        self.forget_derived().await?;
        Ok(copy)
    }

    async fn warm(self: Arc<Self>, name: String, cold: Origin, like: Sandbox) {
        let prepare = async {
            self.starts.lull(LULL).await;
            self.has_room()?;
            let scratch = ids::hex::<8>("origin.");
            let prepared =
                self.prepare(&scratch, name.clone(), like.domain(), &cold, &like, Progress::new(drop)).await;
            self.store.discard(&scratch).await?;
            prepared.and(self.forget_derived().await)
        };
        if let Err(error) = prepare.await {
            tracing::warn!("a named snapshot got no template: {}", describe(&error));
        }
        self.named_uses.0.lock().remove(&name);
    }

    /// Drops the disks and templates that were derived from snapshots which no name holds any more.
    pub(crate) async fn forget_derived(&self) -> Result<()> {
        let orphans = sqlx::query_as(
            "SELECT name, template FROM origins WHERE name LIKE 'named %' AND (host IS NULL OR host = $1) \
             AND NOT EXISTS (SELECT 1 FROM named_snapshots WHERE snapshot = substr(origins.name, 7, 36))",
        );
        let orphans: Vec<(String, Option<String>)> =
            orphans.bind(&self.host).fetch_all(&self.database).await?;
        for (name, template) in orphans {
            if let Some(template) = template {
                self.templates.remove_named(&template);
                self.spares.forget(&template);
            }
            sqlx::query("DELETE FROM origins WHERE name = $1").bind(name).execute(&self.database).await?;
            self.upkeep.expect(Garbage::Erased);
        }
        Ok(())
    }
}
