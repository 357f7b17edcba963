//! `stop`, `pause`, `delete`, `extend` and `wait`.

use futures::StreamExt;
use reqwest::Method;
use slipway_api::wire::{
    CONFIRM_HEADER, Deletion, Goal, OneDeletion, OneSandbox, Sandbox, State, StopRequest, UpdateRequest,
};

use crate::client::{Call, Client};
use crate::create::{AutoStop, pair};
use crate::output::{self, Format};
use crate::{Error, Result, error};

const AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub(crate) struct Stop {
    id: String,
    /// End commands and services first. Otherwise they are cut off, with all that they wrote kept
    #[arg(long)]
    shutdown: bool,
    /// Stop even if the disk cannot be saved, losing what was written since the last save
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: Format,
}

impl Stop {
    pub(crate) async fn run(self) -> Result<()> {
        let request = StopRequest { force: Some(self.force), shutdown: Some(self.shutdown), restart: None };
        self.format.print(&put_away(&self.id, "stop", &request).await?, |_| String::new())
    }
}

#[derive(clap::Args)]
pub(crate) struct Pause {
    id: String,
    #[command(flatten)]
    format: Format,
}

impl Pause {
    pub(crate) async fn run(self) -> Result<()> {
        let sandbox = put_away(&self.id, "pause", &serde_json::json!({})).await?;
        if sandbox.state == State::Archived && !sandbox.memory_saved {
            return Err(Error::Daemon(format!(
                "{} has stopped with its disk saved, but not its memory",
                sandbox.id
            )));
        }
        self.format.print(&sandbox, |_| String::new())
    }
}

/// Returns once the disk is safely stored.
async fn put_away(id: &str, verb: &str, request: &impl serde::Serialize) -> Result<Sandbox> {
    let client = Client::connect().await?;
    let sandbox = client.post(&["sandboxes", id, verb]).json(request).read::<OneSandbox>().await?.sandbox;
    if sandbox.state == State::Archived {
        return Ok(sandbox);
    }
    let call = client.get(&["sandboxes", &sandbox.id, "wait"]).query(&[("for", Goal::Stopped)]);
    let sandbox: Sandbox = call.query(&[("stop", sandbox.stop.map(|stop| stop.id))]).follow().await?;
    sandbox.stop.iter().filter_map(|stop| stop.error.as_deref()).for_each(output::notice);
    Ok(sandbox)
}

#[derive(clap::Args)]
pub(crate) struct Delete {
    #[arg(value_name = "ID", required_unless_present = "label", conflicts_with = "label")]
    ids: Vec<String>,
    /// Delete every sandbox that has all these labels
    #[arg(long, short, value_name = "K=V", value_parser = pair)]
    label: Vec<(String, String)>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    format: Format,
}

impl Delete {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let mut ids = self.ids;
        if !self.label.is_empty() {
            ids = client
                .sandboxes(&label_filter(&self.label))
                .await?
                .into_iter()
                .map(|sandbox| sandbox.id)
                .collect();
        }
        match ids.is_empty() {
            true => output::notice("no sandbox has those labels"),
            false => output::confirm(&format!("erase {}, disk and snapshots", ids.join(", ")), self.yes)?,
        }
        let one = async |id: &String| {
            // A header cannot carry every name.
            let found: OneSandbox = client.get(&["sandboxes", id]).read().await?;
            delete(&client, &found.sandbox.id).await
        };
        let mut done = Vec::new();
        let outcomes: Vec<Result<Deletion>> =
            futures::stream::iter(&ids).map(one).buffered(AT_ONCE).collect().await;
        let outcomes =
            outcomes.into_iter().map(|outcome| outcome.map(|deletion| done.push(deletion))).collect();
        self.format.print(&done, |_| String::new())?;
        error::all(outcomes)
    }
}

pub(crate) fn label_filter(labels: &[(String, String)]) -> Vec<(&'static str, String)> {
    labels.iter().map(|(key, value)| ("label", format!("{key}={value}"))).collect()
}

/// Returns once the sandbox has been erased.
pub(crate) async fn delete(client: &Client, id: &str) -> Result<Deletion> {
    let begun: OneDeletion =
        client.request(Method::DELETE, &["sandboxes", id]).header(CONFIRM_HEADER, id).read().await?;
    let call = client.get(&["deletion-operations", &begun.operation.id]).query(&[("wait", true)]);
    Ok(call.read::<OneDeletion>().await?.operation)
}

#[derive(clap::Args)]
pub(crate) struct Extend {
    id: String,
    #[command(flatten)]
    auto_stop: AutoStop,
    #[command(flatten)]
    format: Format,
}

impl Extend {
    pub(crate) async fn run(self) -> Result<()> {
        let ttl = self
            .auto_stop
            .ttl()
            .ok_or_else(|| Error::Usage("give --ttl DURATION or --no-auto-stop".into()))?;
        let request = UpdateRequest { ttl_seconds: Some(ttl), ..UpdateRequest::default() };
        let call = Client::connect().await?.request(Method::PATCH, &["sandboxes", &self.id]);
        self.format.print(&call.json(&request).read::<OneSandbox>().await?.sandbox, |_| String::new())
    }
}

#[derive(clap::Args)]
pub(crate) struct Wait {
    id: String,
    /// ready (commands work), services (the init has finished starting), setup (exits as the setup
    /// did), hydrated (the whole disk is on its
    /// host) or stopped
    #[arg(long = "for", value_name = "GOAL", default_value = "ready", value_parser = goal)]
    goal: Goal,
    /// Give up after this long
    #[arg(long, value_name = "DURATION", value_parser = slipway_control::units::parse_duration)]
    timeout: Option<std::time::Duration>,
    #[command(flatten)]
    format: Format,
}

fn goal(text: &str) -> serde_json::Result<Goal> {
    serde_json::from_value(text.into())
}

impl Wait {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let limit = self.timeout.unwrap_or(std::time::Duration::MAX);
        let waited = tokio::time::timeout(limit, client.wait(&self.id, self.goal)).await;
        let sandbox =
            waited.map_err(|_| Error::Daemon(format!("{} was not there after {limit:?}", self.id)))??;
        self.format.print(&sandbox, |_| String::new())?;
        if self.goal == Goal::Setup { crate::environment::setup_outcome(&sandbox) } else { Ok(()) }
    }
}
