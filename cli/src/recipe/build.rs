//! Building one snapshot, in a sandbox that is deleted however the build ends.

use std::io::Write;

use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use reqwest::header;
use slipway_api::wire::exec::{ExecRequest, Frame, Frames, PROTOCOL};
use slipway_api::wire::{Goal, OneSandbox, Pairs, SaveRequest, StartRequest, Ttl};
use tokio_util::codec::Framed;

use super::Session;
use super::file::SnapshotEntry;
use super::plan::{PROJECT, STEP_OF};
use crate::client::Call;
use crate::{Error, Result, named, output};

/// Stops the sandbox of a build whose `apply` was killed outright. The next `apply` deletes it.
const LONGEST_BUILD_SECONDS: u32 = 24 * 3600;
/// How much of a failed command's output its error repeats.
const TAIL: usize = 2000;

impl Session<'_> {
    pub(super) async fn build(&mut self, name: &str, entry: &SnapshotEntry, use_cache: bool) -> Result<()> {
        let base = self.recipe.base(&self.world, &entry.image, &entry.from)?;
        let (steps, labels) =
            (self.recipe.step_names(name, entry, &base), self.recipe.snapshot_labels(entry, &base));
        let cached = if use_cache { self.world.cached(&steps) } else { 0 };
        let (image, from) = steps[..cached].last().map_or(base.source(), |step| (None, Some(step.clone())));
        let marks =
            Pairs::from([(PROJECT.into(), self.recipe.project.clone()), (STEP_OF.into(), name.into())]);
        let request = StartRequest {
            image,
            from,
            no_env: Some(true),
            keep_files: Some(true),
            labels: Some(marks.clone()),
            ttl_seconds: Some(Ttl::Seconds(LONGEST_BUILD_SECONDS)),
            ..entry.request()
        };
        // No signal cuts this short, or there would be a sandbox whose id nobody has.
        let id = self.client.post(&["sandboxes"]).json(&request).read::<OneSandbox>().await?.sandbox.id;
        let (client, recipe, world) = (&self.client, &self.recipe, &mut self.world);
        let work = async {
            let mut save = async |name: &str, labels: &Pairs| {
                let (sandbox_id, name, labels) = (id.clone(), name.to_owned(), Some(labels.clone()));
                let request =
                    SaveRequest { sandbox_id, name, labels, inherit_env: Some(false), ..Default::default() };
                let saved = named::save(client, request).await?;
                world.named.insert(saved.name.clone(), saved);
                Result::<()>::Ok(())
            };
            client.wait(&id, if cached < steps.len() { Goal::Services } else { Goal::Ready }).await?;
            for (at, (command, step)) in entry.run.iter().zip(&steps).enumerate() {
                let note = if at < cached { " (cached)" } else { "" };
                output::notice(&format!("{name} {}/{}{note}: {}", at + 1, steps.len(), command.trim_end()));
                if at >= cached {
                    run(client, &id, name, entry, command).await?;
                    save(step, &marks).await?;
                }
            }
            // A build can take hours, in which somebody else may have used the name.
            if named::all(client).await?.iter().any(|known| known.name == name && !recipe.owns(&known.labels))
            {
                return Err(Error::Daemon(format!(
                    "there is now a snapshot {name} that this file did not make: remove it, or use another name"
                )));
            }
            save(name, &labels).await
        };
        let outcome = self.signals.or(work).await;
        self.discard(&id).await;
        outcome?;
        self.drop_steps(|of, step| of == name && !steps.iter().any(|kept| kept == step)).await
    }
}

/// Shows the command's output on standard error as it comes.
async fn run(
    client: &crate::client::Client,
    id: &str,
    name: &str,
    entry: &SnapshotEntry,
    command: &str,
) -> Result<()> {
    let argv = ["bash", "-c", command].map(String::from).into();
    let request =
        ExecRequest { argv, cwd: entry.cwd.clone(), env: entry.env.clone(), ..ExecRequest::default() };
    let call = client
        .post(&["sandboxes", id, "exec"])
        .header(header::CONNECTION, "upgrade")
        .header(header::UPGRADE, PROTOCOL);
    let mut frames = Framed::new(call.json(&request).call().await?.upgrade().await?, Frames::default());
    // It may have ended already, and then its frames are still to be read.
    let _ = frames.send(Frame::Stdin(Bytes::new())).await;
    let mut tail = Vec::new();
    while let Some(Ok(frame)) = frames.next().await {
        match frame {
            Frame::Stdout(bytes) | Frame::Stderr(bytes) => {
                let _ = std::io::stderr().write_all(&bytes);
                tail.extend(&bytes[bytes.len().saturating_sub(TAIL)..]);
                tail.drain(..tail.len().saturating_sub(TAIL));
            }
            Frame::Exit(ending) if ending.exit_code == 0 => return Ok(()),
            Frame::Exit(ending) => {
                let (command, status, tail) =
                    (command.trim_end(), ending.exit_code, String::from_utf8_lossy(&tail));
                let said = if tail.trim().is_empty() {
                    String::new()
                } else {
                    format!(". Its output ended:\n{}", tail.trim_end())
                };
                return Err(Error::Daemon(format!(
                    "SnapshotSetupFailed: in snapshot {name}, `{command}` exited with status {status}{said}"
                )));
            }
            Frame::Error(problem) => return Err(Error::Api(problem)),
            Frame::Stdin(_) | Frame::Resize(_) => break,
        }
    }
    Err(Error::BrokeOff)
}
