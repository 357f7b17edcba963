//! slipway's side of the benchmark: plain calls to the API. What it makes carries one label.

use reqwest::Method;
use serde_json::{Value, json};
use slipway_api::wire::{CommandFinished, DaemonStatus, Goal, OneSandbox, Pairs, StartReport};
use slipway_control::ids;

use super::Shape;
use crate::client::{Call, Client};
use crate::lifecycle::{delete, label_filter};
use crate::{Error, Result};

const LABEL: &str = "slipway-bench";

pub(super) struct Ours {
    pub(super) client: Client,
    /// The value of the label, and the name of anything that has one.
    pub(super) run: String,
    /// As the daemon was when the benchmark began.
    pub(super) daemon: DaemonStatus,
}

impl Ours {
    pub(super) async fn new(client: Client) -> Result<Self> {
        Ok(Self { daemon: client.get(&["daemon"]).read().await?, client, run: ids::hex::<4>("bench-") })
    }

    pub(super) fn request(image: &str, shape: Shape) -> Value {
        json!({"image": image, "vcpu": shape.vcpus, "memoryMiB": shape.memory_mib})
    }

    /// Posts a create or a fork, and returns as soon as it is accepted.
    pub(super) async fn make(&self, path: &[&str], request: &Value) -> Result<String> {
        let mut request = request.clone();
        request["labels"] = json!({ LABEL: self.run });
        Ok(self.client.post(path).json(&request).read::<OneSandbox>().await?.sandbox.id)
    }

    /// A sandbox that is ready, however long its image takes to build.
    pub(super) async fn ready(&self, request: &Value) -> Result<String> {
        Ok(self.client.wait(&self.make(&["sandboxes"], request).await?, Goal::Ready).await?.id)
    }

    /// The API holds a command until the sandbox has started.
    pub(super) async fn run(&self, id: &str, line: &str) -> Result<String> {
        let call = self
            .client
            .post(&["sandboxes", id, "commands"])
            .json(&json!({"command": line, "timeoutSeconds": 600}));
        let finished: CommandFinished = call.read().await?;
        if finished.ending.success {
            Ok(finished.stdout)
        } else {
            Err(Error::Daemon(format!("{line}: {}", finished.stderr)))
        }
    }

    pub(super) async fn post(&self, id: &str, verb: &str) -> Result<()> {
        self.client.post(&["sandboxes", id, verb]).call().await.map(drop)
    }

    /// `verb` is `stop` or `pause`.
    pub(super) async fn put_away(&self, id: &str, verb: &str) -> Result<()> {
        self.post(id, verb).await?;
        self.client.wait(id, Goal::Stopped).await.map(drop)
    }

    pub(super) async fn last_start(&self, id: &str) -> Result<Option<StartReport>> {
        Ok(self.client.wait(id, Goal::Ready).await?.last_start)
    }

    pub(super) async fn delete(&self, id: &str) -> Result<()> {
        delete(&self.client, id).await.map(drop)
    }

    /// Turns spare machines on or off, and waits until the daemon has as many as it keeps.
    pub(super) async fn spares(&self, on: bool) -> Result<()> {
        let count = if on { self.daemon.spares_per_template } else { 0 };
        self.client
            .request(Method::PUT, &["daemon", "spares"])
            .json(&json!({ "count": count }))
            .call()
            .await
            .map(drop)
    }

    /// Makes an environment with this many variables of 64 bytes and secret files of 2 KiB, and returns its name.
    pub(super) async fn environment(&self, variables: usize, files: usize) -> Result<&str> {
        let variables: Pairs =
            (0..variables).map(|at| (format!("SECRET_{at}"), ids::hex::<32>(""))).collect();
        let file = |at| json!({"path": format!(".secrets/{at}"), "contents": ids::hex::<1024>("")});
        let patch = json!({"variables": variables, "secretFiles": (0..files).map(file).collect::<Vec<_>>()});
        let new = json!({"name": self.run, "safeForThirdParties": false});
        self.client.post(&["environments"]).json(&new).call().await?;
        self.client.request(Method::PATCH, &["environments", &self.run]).json(&patch).call().await?;
        Ok(&self.run)
    }

    pub(super) async fn remove_environment(&self) -> Result<()> {
        match self.client.request(Method::DELETE, &["environments", &self.run]).call().await {
            Err(error) if error.code() != Some("not_found") => Err(error),
            _ => Ok(()),
        }
    }

    pub(super) async fn clear_up(&self) -> Result<()> {
        for sandbox in self.client.sandboxes(&label_filter(&[(LABEL.into(), self.run.clone())])).await? {
            self.delete(&sandbox.id).await?;
        }
        match self.client.request(Method::DELETE, &["saved-snapshots", &self.run]).call().await {
            Err(error) if error.code() != Some("not_found") => Err(error),
            _ => self.spares(true).await,
        }
    }
}
