//! `apply` and `destroy`: making the snapshots and sandboxes that a `slipway.toml` declares.

mod build;
mod file;
mod plan;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use reqwest::Method;
use slipway_api::wire::{Goal, ImageList, Named, OneSandbox, StartRequest, StopRequest, Ttl, UpdateRequest};
use slipway_control::DEFAULT_TTL_SECONDS;

use self::file::{Recipe, SandboxEntry};
use self::plan::{Kind, PROJECT, STEP_OF, Step, Work, World};
use crate::client::{Call, Client};
use crate::lifecycle::delete;
use crate::output::{self, Format, table};
use crate::terminal::Signals;
use crate::{Error, Result, named};

pub(crate) fn is_step(named: &Named) -> bool {
    named.labels.contains_key(STEP_OF)
}

#[derive(clap::Args)]
pub(crate) struct Destroy {
    #[arg(default_value = "slipway.toml")]
    file: PathBuf,
    /// Show what would be done and why, and do nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before erasing a sandbox or a snapshot
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub(crate) struct Apply {
    #[command(flatten)]
    common: Destroy,
    /// Build every snapshot again, with no cached steps
    #[arg(long)]
    rebuild: bool,
}

impl Apply {
    pub(crate) async fn run(self) -> Result<()> {
        let recipe = Recipe::read(&self.common.file)?;
        self.common.carry_out(&recipe, |world| recipe.plan(world, self.rebuild), !self.rebuild).await
    }
}

impl Destroy {
    pub(crate) async fn run(self) -> Result<()> {
        let recipe = Recipe::read(&self.file)?;
        self.carry_out(&recipe, |world| Ok(recipe.deletions(world, "this file made it")), false).await
    }

    async fn carry_out<'a>(
        &self,
        recipe: &'a Recipe,
        plan: impl FnOnce(&World) -> Result<Vec<Step<'a>>>,
        use_cache: bool,
    ) -> Result<()> {
        let _alone = (!self.dry_run).then(|| lock(&self.file)).transpose()?;
        let client = Client::connect().await?;
        let world = survey(&client, recipe).await?;
        let steps = plan(&world)?;
        self.format.print(&steps, |steps| table(steps.iter().map(Step::row)))?;
        if steps.is_empty() {
            output::notice("there is nothing to do");
        }
        if self.dry_run {
            return Ok(());
        }
        let erased: Vec<String> = steps.iter().filter(|step| step.erases()).map(Step::subject).collect();
        output::confirm(&format!("erase {}", erased.join(", ")), self.yes || erased.is_empty())?;
        Session { recipe, client, world, signals: Signals::new()? }.follow(&steps, use_cache).await
    }
}

/// Two runs of one file would delete each other's builds.
fn lock(path: &Path) -> Result<File> {
    let locking = || Error::io(format!("locking {}", path.display()));
    let file = File::open(path).map_err(locking())?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            Err(Error::Daemon(format!("{} is being applied already", path.display())))
        }
        Err(TryLockError::Error(error)) => Err(locking()(error)),
    }
}

async fn survey(client: &Client, recipe: &Recipe) -> Result<World> {
    let mut sandboxes = client.sandboxes(&[("label", format!("{PROJECT}={}", recipe.project))]).await?;
    for (name, _) in &recipe.sandboxes {
        let alike = client.sandboxes(&[("name", name.get_ref().clone())]).await?;
        sandboxes.extend(alike.into_iter().filter(|sandbox| !recipe.owns(&sandbox.labels)));
    }
    let named = named::all(client).await?.into_iter().map(|named| (named.name.clone(), named)).collect();
    Ok(World { named, sandboxes, images: client.get(&["images"]).read::<ImageList>().await?.images })
}

/// One run. From its start a signal does not end the process before it has deleted what is half made.
struct Session<'a> {
    recipe: &'a Recipe,
    client: Client,
    world: World,
    signals: Signals,
}

impl Session<'_> {
    async fn follow(mut self, steps: &[Step<'_>], use_cache: bool) -> Result<()> {
        for left in &self.world.sandboxes {
            if self.recipe.owns(&left.labels) && left.labels.contains_key(STEP_OF) {
                self.signals.or(delete(&self.client, &left.id)).await?;
            }
        }
        for step in steps {
            match (&step.work, step.kind) {
                (Work::Keep, _) => {}
                (Work::Build { entry }, _) => self.build(&step.name, entry, use_cache).await?,
                (Work::Create { entry }, _) => self.create(&step.name, entry).await?,
                // The new one first: if it cannot start, the old disk is still there.
                (Work::Replace { entry, id }, _) => {
                    self.create(&step.name, entry).await?;
                    delete(&self.client, id).await?;
                }
                (Work::Restart { entry, id }, _) => self.restart(id, &step.name, entry).await?,
                (Work::Delete { id }, Kind::Sandbox) => {
                    drop(self.signals.or(delete(&self.client, id)).await?)
                }
                (Work::Delete { id }, Kind::Snapshot) => {
                    drop(self.signals.or(named::remove(&self.client, id)).await?)
                }
            }
        }
        let stays = |step: &Step, of: &str| step.kind == Kind::Snapshot && step.name == of && !step.erases();
        self.drop_steps(|of, _| !steps.iter().any(|step| stays(step, of))).await
    }

    async fn create(&mut self, name: &str, entry: &SandboxEntry) -> Result<()> {
        let base = self.recipe.base(&self.world, &entry.image, &entry.snapshot)?;
        let ((image, from), labels) = (base.source(), Some(self.recipe.sandbox_labels(name, entry, &base)));
        let request = StartRequest { image, from, name: Some(name.into()), labels, ..entry.request() };
        let id = self.client.post(&["sandboxes"]).json(&request).read::<OneSandbox>().await?.sandbox.id;
        let outcome = self.signals.or(self.client.wait(&id, Goal::Ready)).await;
        if outcome.is_err() {
            self.discard(&id).await;
        }
        outcome.map(drop)
    }

    async fn restart(&mut self, id: &str, name: &str, entry: &SandboxEntry) -> Result<()> {
        let base = self.recipe.base(&self.world, &entry.image, &entry.snapshot)?;
        let (client, mut request) = (&self.client, entry.request());
        // A resume keeps whatever it is not given.
        request.env.get_or_insert_default();
        request.ttl_seconds.get_or_insert(Ttl::Seconds(DEFAULT_TTL_SECONDS));
        let wanted = self.recipe.sandbox_labels(name, entry, &base);
        let stop = StopRequest { restart: Some(true), ..StopRequest::default() };
        let restart = async {
            client.post(&["sandboxes", id, "stop"]).json(&stop).call().await?;
            client.wait(id, Goal::Stopped).await?;
            client.post(&["sandboxes", id, "resume"]).json(&request).call().await?;
            let mut labels = client.wait(id, Goal::Ready).await?.labels;
            labels.extend(wanted);
            let update = UpdateRequest { labels: Some(Some(labels)), ..UpdateRequest::default() };
            client.request(Method::PATCH, &["sandboxes", id]).json(&update).call().await.map(drop)
        };
        self.signals.or(restart).await
    }

    /// Deletes a sandbox that nobody is to use. Only another signal gives up on that.
    async fn discard(&mut self, id: &str) {
        match self.signals.or(delete(&self.client, id)).await {
            Err(error) if error.code() != Some("not_found") => {
                output::notice(&format!("{id} may be left over: {error}"))
            }
            _ => {}
        }
    }

    /// Removes this file's cached steps for which `stale`, given a step's snapshot and its own name, is true.
    async fn drop_steps(&mut self, stale: impl Fn(&str, &str) -> bool) -> Result<()> {
        let is_stale = |name: &String, named: &mut Named| {
            self.recipe.owns(&named.labels) && named.labels.get(STEP_OF).is_some_and(|of| stale(of, name))
        };
        for (name, _) in self.world.named.extract_if(is_stale).collect::<Vec<_>>() {
            self.signals.or(named::remove(&self.client, &name)).await?;
        }
        Ok(())
    }
}
