//! Create, fork, resume, stop, update and delete. Each checks the request, records the intent and returns;
//! the sandbox's runner does the work.

use std::sync::Arc;

use jiff::Timestamp;

use crate::change::{Change, lock_record};
use crate::database::{now, timestamp};
use crate::fleet::Task;
use crate::request::{check_labels, check_name};
use crate::save::Reason;
use crate::{Caller, Control, Error, Launch, NewSandbox, Result, Sandbox, State, StopRequest, Update, ids};

pub const DEFAULT_IMAGE: &str = "base";

#[derive(Debug, Clone)]
pub struct Deletion {
    pub id: String,
    pub target: String,
    pub requested_at: Timestamp,
    pub completed_at: Option<Timestamp>,
}

impl Control {
    pub async fn create(
        self: &Arc<Self>,
        caller: &Caller,
        image: Option<&str>,
        new: NewSandbox,
    ) -> Result<Sandbox> {
        let mut seed = self.seed(caller, new.from.as_deref()).await?;
        let image = image.or(new.from.as_deref()).unwrap_or(DEFAULT_IMAGE);
        let mut sandbox = match &seed {
            Some(seed) => seed.sandbox(&caller.account, &self.host, &new.launch)?,
            None => Sandbox::new(&caller.account, &self.host, image, new.launch.size.for_new_disk()?),
        };
        describe(&mut sandbox, &new)?;
        match &mut seed {
            Some(seed) => self.derive(seed, &sandbox).await?,
            None => self.choose_image(&mut sandbox).await.map_err(|error| unknown_source(error, &new))?,
        }
        let _admitted = self.admit()?;
        let mut change = self.add(caller, sandbox).await?;
        if let Some(seed) = &seed {
            seed.give(&mut change).await?;
        } else if let Some(origin) = self.ready_origin(&change) {
            // When the image is ready, which is nearly always, the start needs no commit but this one.
            origin.give(&mut change).await?;
        }
        commit_new(change, &new).await
    }

    /// Makes all of them, or none.
    pub async fn create_many(
        self: &Arc<Self>,
        caller: &Caller,
        many: Vec<NewSandbox>,
    ) -> Result<Vec<Sandbox>> {
        drop(many.iter().map(|_| self.admit()).collect::<Result<Vec<_>>>()?);
        let (control, caller) = (self.clone(), caller.clone());
        // In a task of its own: a caller who hangs up must not be left with some.
        let create = async move {
            let mut made = Vec::new();
            for new in many {
                match control.create(&caller, None, new).await {
                    Ok(sandbox) => made.push(sandbox),
                    Err(error) => {
                        futures::future::join_all(
                            made.iter().map(|sandbox| control.delete(&caller, &sandbox.id)),
                        )
                        .await;
                        return Err(error);
                    }
                }
            }
            Ok(made)
        };
        tokio::spawn(create).await?
    }

    pub async fn fork(self: &Arc<Self>, caller: &Caller, source: &str, new: NewSandbox) -> Result<Sandbox> {
        let source = self.find(caller, source).await?;
        let mut sandbox = source.fork(&caller.account, &self.host)?;
        let size = new.launch.size.for_disk_of(source.size)?;
        describe(&mut sandbox, &new)?;
        let _admitted = self.admit()?;
        let at = match &new.at {
            Some(id) => Some(self.snapshot_of(caller, &source.id, id).await?),
            None => None,
        };
        if let Some(slot) = self.slot(&source.id).filter(|_| at.is_none()) {
            self.save(&slot, Reason::Fork).await?;
        } else if at.is_none() {
            self.ask_holder(&source, Task::Save).await?;
        }
        let mut change = self.add(caller, sandbox).await?;
        let source = lock_record(&mut change.transaction, &source.id).await?;
        if !caller.sees(&source) {
            return Err(Error::not_found("sandbox", &source.id));
        }
        change.root = Some(match at {
            Some(at) => at.hold(&mut change.transaction).await.map(|()| at.root)?,
            None => source.saved_disk()?,
        });
        change.resize(size)?;
        commit_new(change, &new).await
    }

    pub async fn resume(self: &Arc<Self>, caller: &Caller, id: &str, launch: Launch) -> Result<Sandbox> {
        let mut change = self.edit_for(caller, id).await?;
        let needs_machine = matches!(change.state, State::Archived | State::Error);
        let was = change.state;
        change.resume(&self.host, &launch)?;
        change.equip_resumed(&launch, was).await?;
        let _admitted = needs_machine.then(|| self.admit()).transpose()?;
        change.commit().await
    }

    pub async fn stop(self: &Arc<Self>, caller: &Caller, id: &str, request: StopRequest) -> Result<Sandbox> {
        let mut change = self.edit_for(caller, id).await?;
        if !request.force {
            change.ensure_not_stranded()?;
        }
        change.request_stop(request, if request.restart { "restart" } else { "requested" });
        change.commit().await
    }

    pub async fn update(self: &Arc<Self>, caller: &Caller, id: &str, update: Update) -> Result<Sandbox> {
        let mut change = self.edit_for(caller, id).await?;
        if let Some(name) = update.name {
            check_name(&name)?;
            change.name = name;
        }
        if let Some(labels) = update.labels {
            check_labels(&labels)?;
            change.labels = labels;
        }
        if let Some(subdomain) = update.subdomain {
            change.set_subdomain(subdomain).await?;
        }
        if update.ttl.is_some() {
            change.set_ttl(update.ttl)?;
        }
        change.commit().await
    }

    pub async fn delete(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Deletion> {
        let mut change = self.edit_for(caller, id).await?;
        change.delete(&self.host);
        let deletion = Deletion {
            id: ids::hex::<16>("bdop_"),
            target: change.id.clone(),
            requested_at: now(),
            completed_at: None,
        };
        sqlx::query("INSERT INTO deletions (id, owner, target, requested_at) VALUES ($1, $2, $3, $4)")
            .bind(&deletion.id)
            .bind(&caller.account)
            .bind(&deletion.target)
            .bind(deletion.requested_at.as_millisecond())
            .execute(&mut *change.transaction)
            .await?;
        change.commit().await?;
        self.acknowledge(&format!("{} was deleted", deletion.target)).await?;
        Ok(deletion)
    }

    pub async fn deletion(&self, caller: &Caller, id: &str) -> Result<Deletion> {
        let found: Option<(String, i64, Option<i64>)> = sqlx::query_as(
            "SELECT target, requested_at, completed_at FROM deletions WHERE id = $1 AND owner = $2",
        )
        .bind(id)
        .bind(&caller.account)
        .fetch_optional(&self.database)
        .await?;
        let (target, requested, completed) = found.ok_or_else(|| Error::not_found("deletion", id))?;
        Ok(Deletion {
            id: id.into(),
            target,
            requested_at: timestamp(requested),
            completed_at: completed.map(timestamp),
        })
    }

    /// Locks the record of a sandbox that a caller named.
    pub(crate) async fn edit_for(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<Change> {
        let change = match ids::is_sandbox(id) {
            true => self.edit(id).await?,
            false => self.edit(&self.find(caller, id).await?.id).await?,
        };
        if caller.sees(&change) { Ok(change) } else { Err(Error::not_found("sandbox", id)) }
    }
}

/// `from` is taken for an image's name only when it is no snapshot's.
fn unknown_source(error: Error, new: &NewSandbox) -> Error {
    match (error, &new.from) {
        (Error::Refused { code: "unknown_image", .. }, Some(from)) => {
            let message = format!("there is no named snapshot or image {from:?}");
            Error::refused(crate::Refusal::NotFound, "snapshot_not_found", message)
        }
        (error, _) => error,
    }
}

pub(crate) fn describe(sandbox: &mut Sandbox, new: &NewSandbox) -> Result<()> {
    if let Some(name) = &new.name {
        check_name(name)?;
        sandbox.name = name.clone();
    }
    check_labels(&new.labels)?;
    sandbox.labels = new.labels.clone();
    sandbox.unmonitored = new.monitoring.map_or(sandbox.unmonitored, |monitoring| !monitoring);
    sandbox.ephemeral = new.ephemeral;
    new.hosted.iter().try_for_each(|request| sandbox.host_port(request.clone()))?;
    sandbox.configure(&new.launch)
}

pub(crate) async fn commit_new(mut change: Change, new: &NewSandbox) -> Result<Sandbox> {
    if let Some(key) = &new.idempotency {
        key.claim(&mut change).await?;
    }
    change.equip_new(new).await?;
    if new.unique_name {
        let name = format!("name {} {}", change.owner, change.name);
        crate::database::lock(&mut change.transaction, &name).await?;
        let holder: Option<String> = sqlx::query_scalar(
            "SELECT id FROM sandboxes WHERE owner = $1 AND name = $2 AND state <> 'deleted' LIMIT 1",
        )
        .bind(change.owner.clone())
        .bind(change.name.clone())
        .fetch_optional(&mut *change.transaction)
        .await?;
        if let Some(holder) = holder {
            let message =
                format!("{holder} is already named {:?}: choose another name, or delete it", change.name);
            return Err(Error::conflict("name_taken", message));
        }
    }
    change.commit().await
}
