//! The disk that a new sandbox begins with. Once for each image and size, a machine grows the image's file
//! system and runs its shell; that disk and that machine's memory are saved as a pair, and later creates
//! restore the pair.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use slipway_blockstore::{Domain, Root, SaveOptions, Ticket};
use slipway_images::{BuiltIn, Defaults, Images, Progress, Step};

use crate::change::Change;
use crate::guest::{Guest, START_LIMIT};
use crate::units::format_size;
use crate::{Control, Error, Result, Sandbox, catalog, describe, ids, images};

/// A row of `origins` or of `images`, with what its image says about commands.
#[derive(Clone)]
pub(crate) struct Origin {
    pub(crate) name: String,
    pub(crate) root: Root,
    pub(crate) defaults: Defaults,
    pub(crate) template: Option<String>,
}

/// Those that this daemon has used, by image and size.
#[derive(Default)]
pub(crate) struct Origins(Mutex<HashMap<String, Origin>>);

impl Origins {
    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

impl Origin {
    /// Makes this a sandbox's disk, unless its row has been replaced.
    pub(crate) async fn give(&self, change: &mut Change) -> Result<()> {
        let hold = match change.own_image.as_ref() == Some(&self.name) {
            true => "UPDATE images SET root = root WHERE id = $1 AND root = $2",
            false => "UPDATE origins SET root = root WHERE name = $1 AND root = $2",
        };
        let held = sqlx::query(hold).bind(&self.name).bind(self.root.to_string());
        if held.execute(&mut *change.transaction).await?.rows_affected() == 1 {
            change.root = Some(self.root.grown(change.size.disk_bytes())?);
            change.defaults = Some(self.defaults.clone());
        }
        Ok(())
    }
}

fn image_and_size(sandbox: &Sandbox) -> String {
    let size = sandbox.size;
    format!(
        "{} {}x{}x{}",
        sandbox.own_image.as_ref().unwrap_or(&sandbox.image),
        size.vcpus,
        size.memory_mib,
        size.disk_gib
    )
}

impl Control {
    pub(crate) fn ready_origin(&self, sandbox: &Sandbox) -> Option<Origin> {
        self.origins.0.lock().get(&image_and_size(sandbox)).filter(|origin| self.is_paired(origin)).cloned()
    }

    pub(crate) fn is_paired(&self, origin: &Origin) -> bool {
        origin.template.as_ref().is_some_and(|template| self.templates.has(template))
    }

    /// Builds and prepares whatever a sandbox's first disk needs, and commits it to the record.
    pub(crate) async fn give_origin(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        progress: Progress,
    ) -> Result<(Root, Sandbox)> {
        loop {
            // In a task of its own: others may be waiting for it when this sandbox is deleted.
            let origin = tokio::spawn(self.clone().origin(sandbox.clone(), progress.clone())).await??;
            let mut change = self.edit_held(&sandbox.id, sandbox.epoch).await?;
            origin.give(&mut change).await?;
            if let Some(root) = change.root {
                return Ok((root, change.commit().await?));
            }
            self.origins.0.lock().remove(&image_and_size(sandbox));
        }
    }

    async fn origin(self: Arc<Self>, sandbox: Sandbox, progress: Progress) -> Result<Origin> {
        let wanted = image_and_size(&sandbox);
        let _turn = self.templates.turn(&wanted).await;
        if let Some(origin) = self.ready_origin(&sandbox) {
            return Ok(origin);
        }
        let edition = self.edition();
        let image = match BuiltIn::named(&sandbox.image) {
            Some(image) => self.adopt_image(&edition.images, image, progress.clone()).await?,
            None => self.own_image(&sandbox).await?,
        };
        if image.root.size() > sandbox.size.disk_bytes() {
            let message =
                format!("the image {} needs a disk of {}", sandbox.image, format_size(image.root.size()));
            return Err(Error::invalid("invalid_size", message));
        }
        let name = format!("{} {wanted} on {}", image.name, self.host);
        let origin =
            match self.find_origin(&name, &image.defaults).await?.filter(|origin| self.is_paired(origin)) {
                Some(origin) => origin,
                None => {
                    let scratch = ids::hex::<8>("origin.");
                    let domain = if sandbox.own_image.is_some() { sandbox.domain() } else { Domain::PUBLIC };
                    let prepared = self.prepare(&scratch, name, domain, &image, &sandbox, progress).await;
                    self.store.discard(&scratch).await?;
                    // The agent can grow the file system during a start, only more slowly.
                    prepared
                        .inspect_err(|error| tracing::warn!("preparing {wanted}: {}", describe(error)))
                        .unwrap_or(image)
                }
            };
        {
            let mut origins = self.origins.0.lock();
            // An update may have replaced the image meanwhile.
            if Arc::ptr_eq(&edition, &self.edition()) {
                origins.insert(wanted, origin.clone());
            }
        }
        // It may have been removed while it was being prepared.
        if let Some(id) = &sandbox.own_image
            && let Err(removed @ Error::Refused { .. }) = self.own_image(&sandbox).await
        {
            return self.forget_origins_of(id).await.and(Err(removed));
        }
        Ok(origin)
    }

    async fn own_image(&self, sandbox: &Sandbox) -> Result<Origin> {
        let image = self.find_image(&sandbox.owner, &sandbox.image).await?;
        let image = image.filter(|image| sandbox.own_image.as_ref() == Some(&image.id));
        let image = image.ok_or_else(|| images::unknown(&sandbox.image))?;
        Ok(Origin { name: image.id, root: image.root, defaults: image.defaults, template: None })
    }

    /// Erases the disks and the templates that this host prepared from one of an account's own images.
    pub(crate) async fn forget_origins_of(&self, image: &str) -> Result<()> {
        self.origins.0.lock().retain(|wanted, _| !wanted.starts_with(image));
        let templates: Vec<Option<String>> =
            sqlx::query_scalar("DELETE FROM origins WHERE name LIKE $1 AND host = $2 RETURNING template")
                .bind(format!("{image} %"))
                .bind(&self.host)
                .fetch_all(&self.database)
                .await?;
        templates.iter().flatten().for_each(|template| self.templates.remove_named(template));
        templates.iter().flatten().for_each(|template| self.spares.forget(template));
        Ok(())
    }

    async fn adopt_image(&self, from: &Images, image: BuiltIn, progress: Progress) -> Result<Origin> {
        let built = from.built_in(image, progress).await?;
        let name = format!("image {}", built.id);
        let _turn = self.templates.turn(&name).await;
        if let Some(origin) = self.find_origin(&name, &built.defaults).await? {
            return Ok(origin);
        }
        let stored = self.store.adopt(&built.bundle).await?;
        let origin = Origin { name, root: stored.root, defaults: built.defaults, template: None };
        self.keep_origin(&origin, &stored.ticket).await?;
        Ok(origin)
    }

    pub(crate) async fn prepare(
        self: &Arc<Self>,
        scratch: &str,
        name: String,
        domain: Domain,
        image: &Origin,
        sandbox: &Sandbox,
        progress: Progress,
    ) -> Result<Origin> {
        let (shape, disk_bytes) = (sandbox.size.shape(), sandbox.size.disk_bytes());
        let kernel = &*self.kernel(progress.clone()).await?;
        let launched = self.machine_for(kernel, shape, None, progress.clone()).await?.launched;
        let doing = format!("fitting it to a disk of {}", format_size(disk_bytes));
        progress.report(Step { what: format!("image {}", sandbox.image), doing, percent: 75 });

        let (volume, link) = self.store.attach(scratch, domain, image.root.grown(disk_bytes)?).await?;
        let guest = Guest { machine: launched.machine.clone() };
        guest.machine.attach_disk(link).await?;
        let user = Some(image.defaults.user.clone());
        guest.ask("prepare its disk", START_LIMIT, |agent| agent.prepare(disk_bytes, user)).await?;
        guest.machine.pause().await?;
        let saved = volume.save(SaveOptions::LAST).await?;
        let key = self.template_key(kernel, shape, Some(saved.root()))?;
        self.templates.save(&key, &guest.machine).await?;
        launched.end().await?;
        let origin = Origin {
            name,
            root: saved.root(),
            defaults: image.defaults.clone(),
            template: Some(key.name().into()),
        };
        self.keep_origin(&origin, saved.ticket()).await?;
        saved.committed().await?;
        let model = Sandbox { defaults: Some(image.defaults.clone()), ..sandbox.clone() };
        self.rehearse(&key, &model, domain, origin.root).await;
        // Everyone shares the diskless template, so no account's disk may shape its working set.
        if domain == Domain::PUBLIC {
            self.rehearse(&self.template_key(kernel, shape, None)?, &model, domain, origin.root).await;
        }
        Ok(origin)
    }

    pub(crate) async fn find_origin(&self, name: &str, defaults: &Defaults) -> Result<Option<Origin>> {
        let found: Option<(String, Option<String>)> =
            sqlx::query_as("SELECT root, template FROM origins WHERE name = $1")
                .bind(name)
                .fetch_optional(&self.database)
                .await?;
        let Some((root, template)) = found else { return Ok(None) };
        Ok(Some(Origin { name: name.into(), root: root.parse()?, defaults: defaults.clone(), template }))
    }

    pub(crate) async fn keep_origin(&self, origin: &Origin, ticket: &Ticket) -> Result<()> {
        let mut transaction = self.database.begin().await?;
        catalog::commit(&mut transaction, ticket).await?;
        sqlx::query(
            "INSERT INTO origins (name, root, host, template) VALUES ($1, $2, $3, $4) \
             ON CONFLICT (name) DO UPDATE SET root = $2, template = $4",
        )
        .bind(&origin.name)
        .bind(origin.root.to_string())
        .bind(origin.template.as_ref().map(|_| self.host.as_str()))
        .bind(origin.template.as_deref())
        .execute(&mut *transaction)
        .await?;
        Ok(transaction.commit().await?)
    }

    /// Forgets prepared disks whose template is gone.
    pub(crate) async fn prune_origins(&self) -> Result<()> {
        let paired: Vec<(String, String)> =
            sqlx::query_as("SELECT name, template FROM origins WHERE host = $1")
                .bind(&self.host)
                .fetch_all(&self.database)
                .await?;
        for (name, _) in paired.iter().filter(|(_, template)| !self.templates.has(template)) {
            sqlx::query("DELETE FROM origins WHERE name = $1").bind(name).execute(&self.database).await?;
        }
        Ok(())
    }
}
