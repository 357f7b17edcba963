//! Named snapshots. A name has a root of its own, so it outlives its source and never expires, and it is swapped
//! for another in one commit, once that is whole.

mod shares;
mod start;

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
pub use shares::Share;
use slipway_blockstore::Root;
use slipway_images::Defaults;
pub(crate) use start::Uses;
use tokio::task::JoinHandle;

use crate::change::lock_record;
use crate::database::{Transaction, now};
use crate::request::check_labels;
use crate::save::Reason;
use crate::saved_memory::SavedMemory;
use crate::upkeep::Garbage;
use crate::{Caller, Control, Error, Pairs, Refusal, Result, Sealed, Size, Snapshot, catalog, describe, ids};

/// Words that follow `snapshot` in Boat's command line.
const RESERVED: [&str; 8] = ["latest", "tree", "pull", "rm", "save", "current", "self", "new"];

/// Stored as JSON, so a field that is added needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Named {
    id: String,
    owner: String,
    pub name: String,
    pub labels: Pairs,
    /// The sandbox that it was saved from, or first asked to be.
    pub source: String,
    pub created_at: Timestamp,
    /// What the last save that succeeded holds.
    pub disk: Option<NamedDisk>,
    /// The host that is saving it now.
    saving_on: Option<String>,
    /// Why the last save failed.
    pub error: Option<String>,
}

/// A disk, and what a sandbox that starts from it inherits.
#[derive(Clone, Serialize, Deserialize)]
pub struct NamedDisk {
    /// New at each save.
    pub snapshot: String,
    root: Root,
    /// Starts at this size carry on from it. A share code never gives it.
    pub memory: Option<SavedMemory>,
    generation: u32,
    pub size: Size,
    pub image: String,
    defaults: Defaults,
    #[serde(default, rename = "sealed_env")]
    env: Sealed,
    no_env: bool,
}

pub struct SaveRequest {
    pub name: String,
    pub labels: Pairs,
    /// Whether sandboxes that start from it take the source's variables, and its `no_env`.
    pub inherit_env: bool,
    /// Saves the memory too.
    pub live: bool,
}

pub fn check_snapshot_name(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    let problem = if RESERVED.contains(&name) {
        "it is a reserved word"
    } else if !(1..=63).contains(&name.len()) || name.starts_with('-') || !name.chars().all(allowed) {
        "a name is 1 to 63 lower-case letters, digits and -, from a letter or digit"
    } else {
        return Ok(());
    };
    Err(Error::invalid("invalid_name", format!("a snapshot cannot be named {name:?}: {problem}")))
}

fn unknown(name: &str) -> Error {
    Error::refused(Refusal::NotFound, "not_found", format!("there is no snapshot {name:?}"))
}

fn parse(record: Option<String>) -> Result<Option<Named>> {
    Ok(record.map(|record| serde_json::from_str(&record)).transpose()?)
}

impl Named {
    pub fn is_saving(&self) -> bool {
        self.saving_on.is_some()
    }

    fn ensure_settled(&self) -> Result<()> {
        match self.is_saving() {
            true => {
                Err(Error::conflict("save_in_progress", format!("the snapshot {} is being saved", self.name)))
            }
            false => Ok(()),
        }
    }

    fn whole(&self) -> Result<&NamedDisk> {
        let Some(disk) = &self.disk else {
            self.ensure_settled()?;
            let why = self.error.as_deref().unwrap_or_default();
            return Err(Error::conflict(
                "snapshot_failed",
                format!("the snapshot {} was never saved: {why}", self.name),
            ));
        };
        Ok(disk)
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        let disk = self.whole()?;
        let snapshot =
            Snapshot::new(&self.owner, &self.source, disk.generation, disk.root, Reason::Named.name());
        Ok(Snapshot { id: disk.snapshot.clone(), created_at: self.created_at, ..snapshot })
    }

    /// Reads it and holds its row until the transaction ends.
    async fn lock(transaction: &mut Transaction, owner: &str, name: &str) -> Result<Self> {
        let lock = sqlx::query_scalar(
            "UPDATE named_snapshots SET id = id WHERE owner = $1 AND name = $2 RETURNING record",
        );
        parse(lock.bind(owner).bind(name).fetch_optional(&mut **transaction).await?)?
            .ok_or_else(|| unknown(name))
    }

    async fn commit(self, mut transaction: Transaction) -> Result<Self> {
        sqlx::query(
            "UPDATE named_snapshots SET snapshot = $2, root = $3, saving_on = $4, record = $5, \
             memory_root = $6 WHERE id = $1",
        )
        .bind(&self.id)
        .bind(self.disk.as_ref().map(|disk| disk.snapshot.as_str()))
        .bind(self.disk.as_ref().map(|disk| disk.root.to_string()))
        .bind(self.saving_on.as_deref())
        .bind(serde_json::to_string(&self)?)
        .bind(self.disk.as_ref().and_then(|disk| Some(disk.memory.as_ref()?.root?.to_string())))
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(self)
    }
}

impl Control {
    /// By its name, or by the id of the snapshot that it holds.
    pub async fn named(&self, caller: &Caller, name: &str) -> Result<Named> {
        self.find_named(caller, name).await?.ok_or_else(|| unknown(name))
    }

    async fn find_named(&self, caller: &Caller, name: &str) -> Result<Option<Named>> {
        let find = sqlx::query_scalar(
            "SELECT record FROM named_snapshots WHERE (owner = $1 AND name = $2) OR (snapshot = $2 AND owner = $1)",
        );
        parse(find.bind(&caller.account).bind(name).fetch_optional(&self.database).await?)
    }

    /// In the order of their names.
    pub async fn all_named(&self, caller: &Caller) -> Result<Vec<Named>> {
        let all = sqlx::query_scalar("SELECT record FROM named_snapshots WHERE owner = $1 ORDER BY name");
        let records: Vec<String> = all.bind(&caller.account).fetch_all(&self.database).await?;
        records.iter().map(|record| Ok(serde_json::from_str(record)?)).collect()
    }

    /// Begins to save a sandbox's disk under a name. The save goes on whether or not its end is awaited.
    pub async fn save_named(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        request: SaveRequest,
    ) -> Result<(Named, JoinHandle<Result<Named>>)> {
        check_snapshot_name(&request.name)?;
        check_labels(&request.labels)?;
        let source = self.find(caller, sandbox).await?;
        source.saved_disk()?;
        source.ensure_not_stranded()?;
        if request.live {
            source.ensure_has_memory()?;
        }
        let (control, caller, owner) = (self.clone(), caller.clone(), caller.account.clone());
        // In a task of its own: a name that is marked as being saved must have its save.
        let begin = async move {
            let named = control.mark_saving(&owner, &source.id, &request).await?;
            Ok((named, tokio::spawn(control.finish_save(caller, owner, source.id, request))))
        };
        tokio::spawn(begin).await?
    }

    async fn mark_saving(&self, owner: &str, source: &str, request: &SaveRequest) -> Result<Named> {
        let fresh = Named {
            id: ids::hex::<12>("ns_"),
            owner: owner.into(),
            name: request.name.clone(),
            labels: request.labels.clone(),
            source: source.into(),
            created_at: now(),
            disk: None,
            saving_on: None,
            error: None,
        };
        let mut transaction = self.database.begin().await?;
        sqlx::query("INSERT INTO named_snapshots (id, owner, name, record) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
            .bind(&fresh.id)
            .bind(owner)
            .bind(&fresh.name)
            .bind(serde_json::to_string(&fresh)?)
            .execute(&mut *transaction)
            .await?;
        let known = Named::lock(&mut transaction, owner, &fresh.name).await?;
        known.ensure_settled()?;
        let named = if known.disk.is_some() { known } else { Named { id: known.id, ..fresh } };
        Named { saving_on: Some(self.host.clone()), error: None, ..named }.commit(transaction).await
    }

    async fn finish_save(
        self: Arc<Self>,
        caller: Caller,
        owner: String,
        source: String,
        request: SaveRequest,
    ) -> Result<Named> {
        let name = request.name.clone();
        let outcome = self.capture(&caller, &owner, &source, request).await;
        self.upkeep.expect(Garbage::Aged);
        let tidied = match &outcome {
            Ok(_) => self.forget_derived().await,
            Err(error) => self.fail_save(&owner, &name, describe(error)).await,
        };
        if let Err(error) = tidied {
            tracing::error!("after saving the snapshot {name}: {}", describe(&error));
        }
        let named = outcome?;
        self.acknowledge(&format!("the snapshot {name} was saved")).await?;
        Ok(named)
    }

    async fn capture(
        self: &Arc<Self>,
        caller: &Caller,
        owner: &str,
        source: &str,
        request: SaveRequest,
    ) -> Result<Named> {
        let mut running = None;
        match self.slot(source) {
            Some(slot) if request.live && slot.read(|held| held.record.state.is_active()) => {
                let (snapshot, captured) = self.capture_running(caller, source).await?;
                running = Some((
                    captured.store(&self.store, snapshot.domain(), None).await?,
                    snapshot,
                    captured.image,
                ));
            }
            Some(slot) => self.save(&slot, Reason::Named).await?,
            None => {}
        }
        let mut transaction = self.database.begin().await?;
        let source = lock_record(&mut transaction, source).await?;
        let (root, memory) = match &running {
            Some((stored, snapshot, image)) => {
                snapshot.hold(&mut transaction).await?;
                catalog::commit(&mut transaction, &stored.ticket).await?;
                let (id, root) = (self.memories.add(image), snapshot.root.grown(source.size.disk_bytes())?);
                self.keep_image(&id, image.clone());
                (root, Some(source.memory_with(&id, Some(stored.root), root)))
            }
            None if request.live => (source.saved_disk()?, Some(source.paused_memory()?.clone())),
            None => (source.saved_disk()?, None),
        };
        let defaults = source.defaults.filter(|_| source.state != crate::State::Deleted);
        let disk = NamedDisk {
            snapshot: uuid::Uuid::new_v4().to_string(),
            root,
            memory,
            generation: source.generation,
            size: source.size,
            image: source.image,
            defaults: defaults.ok_or_else(|| Error::not_found("sandbox", &source.id))?,
            env: if request.inherit_env { source.env } else { Sealed::default() },
            no_env: request.inherit_env && source.no_env,
        };
        let named = Named::lock(&mut transaction, owner, &request.name).await?;
        let (labels, disk) = (request.labels, Some(disk));
        Named { labels, source: source.id, created_at: now(), disk, saving_on: None, error: None, ..named }
            .commit(transaction)
            .await
    }

    async fn fail_save(&self, owner: &str, name: &str, why: String) -> Result<()> {
        self.headroom.make_room();
        let mut transaction = self.database.begin().await?;
        let named = Named::lock(&mut transaction, owner, name).await?;
        Named { saving_on: None, error: Some(why), ..named }.commit(transaction).await.map(drop)
    }

    /// Removes a name and its share codes. Sandboxes that started from it are not touched.
    pub async fn remove_named(&self, caller: &Caller, name: &str) -> Result<()> {
        self.headroom.make_room();
        let mut transaction = self.database.begin().await?;
        let named = Named::lock(&mut transaction, &caller.account, name).await?;
        named.ensure_settled()?;
        for statement in ["DELETE FROM shares WHERE named = $1", "DELETE FROM named_snapshots WHERE id = $1"]
        {
            sqlx::query(statement).bind(&named.id).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
        self.upkeep.expect(Garbage::Erased);
        self.forget_derived().await?;
        self.acknowledge(&format!("the snapshot {name} was removed")).await
    }

    /// Ends the saves that an earlier daemon on this host left. Each name keeps the disk that it had.
    pub(crate) async fn recover_named(&self) -> Result<()> {
        self.fail_saves(Some(&self.host)).await?;
        self.forget_derived().await
    }

    /// Those of `host`, and of every host that is not up.
    pub(crate) async fn fail_saves(&self, host: Option<&str>) -> Result<()> {
        let left = sqlx::query_as(
            "SELECT owner, name FROM named_snapshots WHERE saving_on = $1 OR (saving_on IS NOT NULL \
             AND NOT EXISTS (SELECT 1 FROM hosts WHERE hosts.id = saving_on AND state = 'up'))",
        );
        let left: Vec<(String, String)> = left.bind(host).fetch_all(&self.database).await?;
        for (owner, name) in left {
            self.fail_save(&owner, &name, "the daemon ended during the save".into()).await?;
        }
        Ok(())
    }
}
