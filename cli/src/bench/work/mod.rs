//! What is measured. In each round both sides do the same work, one after the other, on a settled host.

mod idle;
mod running;
mod starts;

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Instant;

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use slipway_control::describe;

use super::firecracker::{Boot, Firecracker, Vm};
use super::ours::Ours;
use super::report::{Report, Row};
use super::{Plan, Shape};
use crate::client::Client;
use crate::output::Progress;
use crate::terminal::Signals;
use crate::{Error, Result};

const COMMAND: &str = "uname";
const SANDBOXES: &[&str] = &["sandboxes"];
/// The snapshot that Firecracker restores.
const WARM: &str = "warm";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub(super) enum Group {
    /// Create, with and without spare machines
    Create,
    /// Create from a much-used named snapshot
    Named,
    /// Resume and fork of a stopped sandbox
    Resume,
    /// A command on a running sandbox
    Exec,
    /// 20 creates at once, and 20 one after the other
    Burst,
    /// Stop and fork with 10 MiB unsaved
    Stop,
    /// Pause, resume from it, and a live fork
    Pause,
    /// The default machine size
    Size,
    /// Create with 100 variables and 20 secret files
    Environment,
    /// The base image, to its first command and to its services
    Base,
    /// Direct 4 KiB I/O in the guest
    Disk,
    /// Host memory for each of 50 idle sandboxes
    Memory,
    /// How often an idle sandbox's VMM and agent wake up
    Idle,
    /// Resume after the host's block cache is emptied, which slows other sandboxes too
    Cold,
}

struct Peer {
    firecracker: Firecracker,
    /// For machines that boot, one at a time.
    disk: PathBuf,
}

struct Work {
    ours: Ours,
    peer: Option<Peer>,
    plan: Plan,
    minimal: Value,
    report: RefCell<Report>,
    progress: RefCell<Progress>,
}

fn peer_failed(error: std::io::Error) -> Error {
    Error::io("running Firecracker")(error)
}

fn greeted(output: String) -> Result<()> {
    if output.trim() == "Linux" {
        Ok(())
    } else {
        Err(Error::Daemon(format!("{COMMAND} printed {output:?}")))
    }
}

pub(super) async fn measure(client: Client, mut plan: Plan) -> Result<Report> {
    let mut signals = Signals::new()?;
    let ours = Ours::new(client).await?;
    let mut report = Report::new(&ours.daemon, plan.shape);
    let mut peer = None;
    if let Some((files, folder)) = plan.firecracker.take() {
        let firecracker = Firecracker::new(files, &folder).map_err(peer_failed)?;
        report.firecracker = Some(firecracker.version().await.map_err(peer_failed)?);
        peer =
            Some(signals.or(async { Peer::new(firecracker, plan.shape).await.map_err(peer_failed) }).await?);
    }
    let minimal = Ours::request("minimal", plan.shape);
    let work = Work { ours, peer, plan, minimal, report: report.into(), progress: RefCell::default() };
    let outcome = signals.or(work.all()).await;
    work.ours.clear_up().await?;
    work.ours.remove_environment().await?;
    outcome.map(|()| work.report.into_inner().concluded())
}

impl Peer {
    /// Makes the snapshot that restores start from, with the disk mounted and the command run once.
    async fn new(firecracker: Firecracker, shape: Shape) -> std::io::Result<Self> {
        let shared = firecracker.disk("restored.ext4", false).await?;
        let vm = firecracker.boot(Boot { disk: &shared, shape, engine: "Sync", init: false }, true).await?;
        vm.run(&format!("{COMMAND}; sync")).await?;
        firecracker.snapshot(&vm, WARM).await?;
        vm.end().await?;
        firecracker.restore(WARM).await?.run(COMMAND).await?;
        Ok(Self { disk: firecracker.disk("booted.ext4", false).await?, firecracker })
    }

    async fn boot(&self, shape: Shape, engine: &str, api: bool) -> Result<Vm> {
        self.firecracker
            .boot(Boot { disk: &self.disk, shape, engine, init: false }, api)
            .await
            .map_err(peer_failed)
    }

    async fn restore(&self) -> Result<Vm> {
        self.firecracker.restore(WARM).await.map_err(peer_failed)
    }
}

async fn greet(vm: Vm) -> Result<Vm> {
    greeted(vm.run(COMMAND).await.map_err(peer_failed)?).map(|()| vm)
}

async fn end(vms: impl IntoIterator<Item = Vm>) -> Result<()> {
    try_join_all(vms.into_iter().map(Vm::end)).await.map(drop).map_err(peer_failed)
}

impl Work {
    async fn all(&self) -> Result<()> {
        for &group in &self.plan.groups {
            let name = format!("{group:?}").to_lowercase();
            self.progress.borrow_mut().show(&format!("measuring: {name}"), 0);
            self.report.borrow_mut().group = name;
            let outcome = match group {
                Group::Create => self.create().await,
                Group::Named => self.named().await,
                Group::Resume => self.resume().await,
                Group::Exec => self.exec().await,
                Group::Burst => self.burst().await,
                Group::Stop => self.stop().await,
                Group::Pause => self.pause().await,
                Group::Size => self.size().await,
                Group::Environment => self.environment().await,
                Group::Base => self.base().await,
                Group::Disk => self.disk().await,
                Group::Memory => self.memory().await,
                Group::Idle => self.wake_ups().await,
                Group::Cold => self.cold().await,
            };
            if let Err(error) = outcome {
                self.report.borrow_mut().unfinished.push(format!("{group:?}: {}", describe(&error)));
            }
            self.ours.clear_up().await?;
        }
        Ok(())
    }

    /// The rounds of a group, shown as progress. A slow one has a fifth as many.
    fn rounds(&self, slow: bool) -> impl Iterator<Item = ()> {
        let count = if slow { self.plan.samples.div_ceil(5) } else { self.plan.samples };
        (0..count).map(move |round| self.progress.borrow_mut().advance((100 * round / count) as u8))
    }

    /// Records how long `work` takes, or why it failed.
    async fn time<T>(&self, row: Row, work: impl Future<Output = Result<T>>) -> Option<T> {
        let began = Instant::now();
        let outcome = work.await;
        let sample =
            outcome.as_ref().map(|_| began.elapsed().as_secs_f64() * 1000.0).map_err(|error| describe(error));
        self.report.borrow_mut().add(row, sample);
        outcome.ok()
    }

    async fn greet(&self, id: String) -> Result<String> {
        greeted(self.ours.run(&id, COMMAND).await?).map(|()| id)
    }

    /// Times `start` and the first command after it, and notes the start's phases.
    async fn start(
        &self,
        row: Row,
        spares: bool,
        start: impl Future<Output = Result<String>>,
    ) -> Result<Option<String>> {
        self.ours.spares(spares).await?;
        let id = self.time(row, async { self.greet(start.await?).await }).await;
        if let Some(id) = &id
            && let Some(phases) = self.ours.last_start(id).await?
        {
            self.report.borrow_mut().add_phases(row, phases);
        }
        Ok(id)
    }

    /// The same for a new sandbox, which is then deleted.
    async fn make(&self, row: Row, spares: bool, path: &[&str], request: &Value) -> Result<()> {
        match self.start(row, spares, self.ours.make(path, request)).await? {
            Some(id) => self.ours.delete(&id).await,
            None => Ok(()),
        }
    }

    /// Has the image built and its template made, and uses them twice.
    async fn warm_up(&self, request: &Value) -> Result<()> {
        for _ in 0..2 {
            self.ours.delete(&self.greet(self.ours.ready(request).await?).await?).await?;
        }
        Ok(())
    }

    /// A stopped sandbox that has been resumed once.
    async fn stopped(&self) -> Result<String> {
        let id = self.ours.ready(&self.minimal).await?;
        self.ours.put_away(&id, "stop").await?;
        self.ours.put_away(&self.greet(self.resumed(&id).await?).await?, "stop").await?;
        Ok(id)
    }

    async fn resumed(&self, id: &str) -> Result<String> {
        self.ours.post(id, "resume").await.map(|()| id.into())
    }

    /// Firecracker's equal of a spare, which has run its shell once before it is needed.
    async fn peer_pool(&self) -> Result<()> {
        let Some(peer) = &self.peer else { return Ok(()) };
        self.ours.spares(true).await?;
        let waiting = greet(peer.restore().await?).await?;
        end(self.time(Row::PeerPool, greet(waiting)).await).await
    }

    async fn peer_restore(&self) -> Result<()> {
        let Some(peer) = &self.peer else { return Ok(()) };
        end(self.time(Row::PeerRestore, async { greet(peer.restore().await?).await }).await).await
    }
}
