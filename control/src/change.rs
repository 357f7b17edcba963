//! The one way to write a sandbox's record: lock it, change it, commit, and tell its runner.

use std::hash::{BuildHasher, RandomState};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};
use tracing::Instrument;

use crate::database::{Transaction, now};
use crate::fleet::{Holding, News};
use crate::teams::Before;
use crate::{Caller, Control, Error, Pairs, Result, Sandbox, State};

/// Keeps a commit and the news of it in one order, so that no runner is left with an older record.
pub(crate) struct Locks {
    hasher: RandomState,
    stripes: Vec<Arc<Mutex<()>>>,
}

impl Default for Locks {
    fn default() -> Self {
        Self { hasher: RandomState::new(), stripes: std::iter::repeat_with(Arc::default).take(256).collect() }
    }
}

impl Locks {
    async fn lock(&self, id: &str) -> OwnedMutexGuard<()> {
        self.stripes[self.hasher.hash_one(id) as usize % self.stripes.len()].clone().lock_owned().await
    }
}

/// A record in a transaction. Dropping it changes nothing. Do nothing slow while holding one.
pub(crate) struct Change {
    pub(crate) control: Arc<Control>,
    pub(crate) transaction: Transaction,
    sandbox: Sandbox,
    stored_labels: Pairs,
    stored_state: Option<State>,
    before: Before,
    /// What another host had of it.
    elsewhere: Option<Holding>,
    _lock: OwnedMutexGuard<()>,
}

impl Control {
    /// In a fleet, this host has caught up with the record by the time that it is given.
    pub(crate) async fn edit(self: &Arc<Self>, id: &str) -> Result<Change> {
        loop {
            let change = self.lock_for_change(id).await;
            let mut change = match change {
                _ if self.fleet.is_none() => return change,
                Err(error @ Error::Refused { code: "not_found", .. }) => {
                    self.slots.evict(id, None);
                    return Err(error);
                }
                change => change?,
            };
            if change.stranded.is_none() || change.host.as_ref() != Some(&self.host) {
                self.learn(&change);
                return Ok(change);
            }
            change.carry_on();
            change.count_no_start();
            change.commit().await?;
        }
    }

    /// For whatever acts on behalf of a machine or an overlay. It fails once the sandbox has gone on without them.
    pub(crate) async fn edit_held(self: &Arc<Self>, id: &str, epoch: u32) -> Result<Change> {
        let change = self.edit(id).await?;
        match change.epoch == epoch && change.host.as_ref() == Some(&self.host) {
            true => Ok(change),
            false => Err(Error::Fenced { id: id.into() }),
        }
    }

    pub(crate) async fn apply_held(
        self: &Arc<Self>,
        id: &str,
        epoch: u32,
        event: impl FnOnce(&mut Sandbox),
    ) -> Result<Sandbox> {
        let mut change = self.edit_held(id, epoch).await?;
        event(&mut change);
        change.commit().await
    }

    async fn lock_for_change(self: &Arc<Self>, id: &str) -> Result<Change> {
        let lock = self.locks.lock(id).await;
        self.headroom.make_room();
        let mut transaction = self.database.begin().await?;
        let sandbox = lock_record(&mut transaction, id).await?;
        Ok(Change {
            control: self.clone(),
            transaction,
            stored_labels: sandbox.labels.clone(),
            stored_state: Some(sandbox.state),
            before: Before::of(&sandbox),
            elsewhere: self.held_elsewhere(&sandbox),
            sandbox,
            _lock: lock,
        })
    }

    /// Applies one event to a record.
    pub(crate) async fn apply(
        self: &Arc<Self>,
        id: &str,
        event: impl FnOnce(&mut Sandbox),
    ) -> Result<Sandbox> {
        let mut change = self.edit(id).await?;
        event(&mut change);
        change.commit().await
    }

    /// Starts the transaction that adds a record.
    pub(crate) async fn add(self: &Arc<Self>, caller: &Caller, mut sandbox: Sandbox) -> Result<Change> {
        caller.sign(&mut sandbox);
        let lock = self.locks.lock(&sandbox.id).await;
        let mut transaction = self.database.begin().await?;
        sqlx::query(
            "INSERT INTO sandboxes (id, owner, name, state, epoch, created_at, record) VALUES ($1, $2, '', '', 0, $3, '')",
        )
        .bind(&sandbox.id)
        .bind(&sandbox.owner)
        .bind(sandbox.created_at.as_millisecond())
        .execute(&mut *transaction)
        .await?;
        Ok(Change {
            control: self.clone(),
            transaction,
            stored_labels: Pairs::new(),
            stored_state: None,
            before: Before::NOTHING,
            elsewhere: None,
            sandbox,
            _lock: lock,
        })
    }
}

/// Reads a record and holds its row until the transaction ends. A root may be copied only from a held
/// row, or collection could miss it.
pub(crate) async fn lock_record(transaction: &mut Transaction, id: &str) -> Result<Sandbox> {
    let record: Option<String> =
        sqlx::query_scalar("UPDATE sandboxes SET epoch = epoch WHERE id = $1 RETURNING record")
            .bind(id)
            .fetch_optional(&mut **transaction)
            .await?;
    Ok(serde_json::from_str(&record.ok_or_else(|| Error::not_found("sandbox", id))?)?)
}

impl Change {
    /// It only goes on running, so its owner's limits on starts do not apply.
    pub(crate) fn count_no_start(&mut self) {
        self.before = self.before.returning();
    }

    pub(crate) async fn commit(self) -> Result<Sandbox> {
        // In a task of its own: a commit that its caller stopped waiting for must still reach the runner.
        tokio::spawn(self.write().in_current_span()).await?
    }

    async fn write(mut self) -> Result<Sandbox> {
        // It tells one version of the record from the next, whichever host's clock gave it.
        self.sandbox.updated_at = now().max(self.sandbox.updated_at + Duration::from_millis(1));
        self.sandbox.follow_data_policy(&mut self.transaction, self.before).await?;
        self.sandbox.due_at = self.control.retention().due(&self.sandbox);
        let taken = self
            .control
            .tell_holder(&mut self.transaction, self.elsewhere.as_ref(), &mut self.sandbox)
            .await?;
        let sandbox = &self.sandbox;
        let aftermath = self.control.account_for(&mut self.transaction, self.before, sandbox).await?;
        let update = sqlx::query(
            "UPDATE sandboxes SET name = $2, state = $3, host = $4, epoch = $5, root = $6, \
             memory_root = $7, stopped_at = $8, due_at = $9, expired_at = $10, record = $11, \
             environment = $12, environment_version = $13, base_root = $14, stranded = $15, returns_by = $16 \
             WHERE id = $1",
        );
        update
            .bind(&sandbox.id)
            .bind(&sandbox.name)
            .bind(sandbox.state.name())
            .bind(sandbox.host.as_deref())
            .bind(i64::from(sandbox.epoch))
            .bind(sandbox.root.map(|root| root.to_string()))
            .bind(sandbox.memory_root().map(|root| root.to_string()))
            .bind(sandbox.stopped_at.map(|at| at.as_millisecond()))
            .bind(sandbox.due_at.map(|at| at.as_millisecond()))
            .bind(sandbox.data_expired_at.map(|at| at.as_millisecond()))
            .bind(serde_json::to_string(sandbox)?)
            .bind(sandbox.environment.as_ref().map(|pin| pin.id.as_str()))
            .bind(sandbox.environment.as_ref().map(|pin| i64::from(pin.version)))
            .bind(sandbox.base.map(|root| root.to_string()))
            .bind(i64::from(sandbox.stranded.is_some()))
            .bind(sandbox.comeback.as_ref().map(|comeback| comeback.by.as_str()))
            .execute(&mut *self.transaction)
            .await?;
        if sandbox.labels != self.stored_labels {
            sqlx::query("DELETE FROM labels WHERE sandbox = $1")
                .bind(&sandbox.id)
                .execute(&mut *self.transaction)
                .await?;
            for (name, value) in &sandbox.labels {
                sqlx::query("INSERT INTO labels (sandbox, name, value, owner, created_at) VALUES ($1, $2, $3, $4, $5)")
                    .bind(&sandbox.id)
                    .bind(name)
                    .bind(value).bind(&sandbox.owner).bind(sandbox.created_at.as_millisecond())
                    .execute(&mut *self.transaction)
                    .await?;
            }
        }
        // A commit may have been made though its answer was lost.
        self.transaction
            .commit()
            .await
            .inspect_err(|_| self.control.hear(News::Sandbox(sandbox.id.clone())))?;
        if taken {
            tokio::spawn(self.control.clone().lose_commands(sandbox.id.clone(), now()));
        }
        self.control.follow(sandbox);
        if self.stored_state != Some(sandbox.state) {
            tracing::info!(sandbox = sandbox.id, state = sandbox.state.label(), "changed state");
        }
        self.control.follow_up(aftermath, sandbox);
        self.control.alarm.no_later_than(sandbox.due_at);
        self.control.record_soon();
        Ok(self.sandbox)
    }
}

impl Deref for Change {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

impl DerefMut for Change {
    fn deref_mut(&mut self) -> &mut Sandbox {
        &mut self.sandbox
    }
}
