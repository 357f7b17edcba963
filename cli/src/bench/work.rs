//! What is measured. In each round both sides do the same work, one after the other, on a settled host.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use slipway_api::wire::Goal;
use slipway_control::{HostMemory, describe};

use super::firecracker::{Boot, Firecracker, Vm};
use super::ours::Ours;
use super::report::{Report, Row};
use super::{Plan, Shape};
use crate::client::{Call, Client};
use crate::output::Progress;
use crate::terminal::Signals;
use crate::{Error, Result};

const COMMAND: &str = "uname";
const TEN_MIB: &str = "head -c 10485760 /dev/urandom > unsaved";
const BURST: usize = 20;
const IDLE: usize = 50;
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
            self.progress.borrow_mut().show(&format!("measuring: {group:?}").to_lowercase(), 0);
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

    async fn peer_restore(&self) -> Result<()> {
        let Some(peer) = &self.peer else { return Ok(()) };
        end(self.time(Row::PeerRestore, async { greet(peer.restore().await?).await }).await).await
    }

    async fn create(&self) -> Result<()> {
        self.warm_up(&self.minimal).await?;
        for () in self.rounds(false) {
            self.make(Row::CreateNoSpares, false, SANDBOXES, &self.minimal).await?;
            self.peer_restore().await?;
            self.make(Row::Create, true, SANDBOXES, &self.minimal).await?;
            if let Some(peer) = &self.peer {
                self.ours.spares(true).await?;
                // Like a spare, it has run its shell once before it is needed.
                let waiting = greet(peer.restore().await?).await?;
                end(self.time(Row::PeerPool, greet(waiting)).await).await?;
            }
        }
        Ok(())
    }

    async fn named(&self) -> Result<()> {
        let save = json!({"sandboxId": self.stopped().await?, "name": self.ours.run, "wait": true});
        self.ours.client.post(&["saved-snapshots"]).json(&save).call().await?;
        let from = json!({"from": self.ours.run});
        // Its template is made after a few uses, once starts have paused.
        for _ in 0..30 {
            let id = self.greet(self.ours.make(SANDBOXES, &from).await?).await?;
            let warm = self.ours.last_start(&id).await?.is_some_and(|start| start.warm);
            self.ours.delete(&id).await?;
            if warm {
                break;
            }
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        for () in self.rounds(false) {
            self.make(Row::NamedNoSpares, false, SANDBOXES, &from).await?;
            self.peer_restore().await?;
            self.make(Row::Named, true, SANDBOXES, &from).await?;
        }
        Ok(())
    }

    async fn resume(&self) -> Result<()> {
        let id = self.stopped().await?;
        for () in self.rounds(false) {
            for (spares, resume, fork) in
                [(true, Row::Resume, Row::Fork), (false, Row::ResumeNoSpares, Row::ForkNoSpares)]
            {
                self.start(resume, spares, self.resumed(&id)).await?;
                self.ours.put_away(&id, "stop").await?;
                self.make(fork, spares, &["sandboxes", &id, "fork"], &json!({})).await?;
            }
            if let Some(peer) = &self.peer
                && let Some(vm) = self
                    .time(Row::PeerBoot, async {
                        greet(peer.boot(self.plan.shape, "Sync", false).await?).await
                    })
                    .await
            {
                vm.end_cleanly().await.map_err(peer_failed)?;
            }
        }
        Ok(())
    }

    async fn cold(&self) -> Result<()> {
        let id = self.stopped().await?;
        for () in self.rounds(true) {
            self.ours.client.post(&["store", "evict"]).call().await?;
            self.start(Row::ResumeCold, true, self.resumed(&id)).await?;
            self.ours.client.wait(&id, Goal::Hydrated).await?;
            self.ours.put_away(&id, "stop").await?;
        }
        Ok(())
    }

    async fn exec(&self) -> Result<()> {
        let id = self.greet(self.ours.ready(&self.minimal).await?).await?;
        let vm = match &self.peer {
            Some(peer) => Some(greet(peer.restore().await?).await?),
            None => None,
        };
        self.ours.spares(true).await?;
        for () in self.rounds(false) {
            self.time(Row::Exec, self.greet(id.clone())).await;
            if let Some(vm) = &vm {
                self.time(Row::PeerExec, async { greeted(vm.run(COMMAND).await.map_err(peer_failed)?) })
                    .await;
            }
        }
        end(vm).await
    }

    async fn burst(&self) -> Result<()> {
        self.warm_up(&self.minimal).await?;
        let one = async |_| self.greet(self.ours.make(SANDBOXES, &self.minimal).await?).await;
        for () in self.rounds(true) {
            for (row, spares) in [(Row::Burst, true), (Row::BurstNoSpares, false)] {
                self.ours.spares(spares).await?;
                self.time(row, try_join_all((0..BURST).map(one))).await;
                self.ours.clear_up().await?;
            }
            // It ends only when the spares that it used up are back.
            self.time(Row::Series, async { in_turn(one).await.and(self.ours.spares(true).await) }).await;
            self.ours.clear_up().await?;
            if let Some(peer) = &self.peer {
                let one = async |_| greet(peer.restore().await?).await;
                end(self.time(Row::PeerBurst, try_join_all((0..BURST).map(one))).await.unwrap_or_default())
                    .await?;
                end(self.time(Row::PeerSeries, in_turn(one)).await.unwrap_or_default()).await?;
            }
        }
        Ok(())
    }

    async fn stop(&self) -> Result<()> {
        let mut large = self.minimal.clone();
        large["diskGiB"] = 251.into();
        let busy = async |request: &Value| {
            let id = self.ours.ready(request).await?;
            self.ours.run(&id, TEN_MIB).await?;
            self.ours.spares(true).await.map(|()| id)
        };
        self.stopped().await?;
        for () in self.rounds(true) {
            for (row, request) in [(Row::Stop, &self.minimal), (Row::StopLarge, &large)] {
                let id = busy(request).await?;
                self.time(row, self.ours.put_away(&id, "stop")).await;
            }
            self.make(
                Row::ForkRunning,
                true,
                &["sandboxes", &busy(&self.minimal).await?, "fork"],
                &json!({}),
            )
            .await?;
            self.ours.clear_up().await?;
            if let Some(peer) = &self.peer {
                let vm = peer.boot(self.plan.shape, "Sync", true).await?;
                vm.run(TEN_MIB).await.map_err(peer_failed)?;
                self.time(Row::PeerSnapshot, async {
                    peer.firecracker.snapshot(&vm, "full").await.map_err(peer_failed)
                })
                .await;
                peer.firecracker
                    .remove_snapshot("full")
                    .and(vm.resume().await)
                    .and(vm.end_cleanly().await)
                    .map_err(peer_failed)?;
            }
        }
        Ok(())
    }

    async fn pause(&self) -> Result<()> {
        const LIGHT_WORK: &str = "ls -lR /usr/bin > listing";
        let shape = Shape { memory_mib: self.plan.shape.memory_mib.max(1024), ..self.plan.shape };
        let small = self.greet(self.ours.ready(&self.minimal).await?).await?;
        for () in self.rounds(false) {
            self.ours.put_away(&small, "pause").await?;
            self.start(Row::ResumePaused, true, self.resumed(&small)).await?;
            self.peer_restore().await?;
        }
        let id = self.greet(self.ours.ready(&Ours::request("minimal", shape)).await?).await?;
        self.ours.spares(true).await?;
        self.time(Row::FirstPause, self.ours.put_away(&id, "pause")).await;
        for () in self.rounds(true) {
            self.ours.run(&self.resumed(&id).await?, LIGHT_WORK).await?;
            self.make(Row::ForkLive, true, &["sandboxes", &id, "fork"], &json!({"live": true})).await?;
            self.ours.run(&id, LIGHT_WORK).await?;
            self.time(Row::PauseAgain, self.ours.put_away(&id, "pause")).await;
            let Some(peer) = &self.peer else { continue };
            let vm = peer.boot(shape, "Sync", true).await?;
            // The copy shares its source's disk, so neither may have anything left to write.
            vm.run(&format!("{LIGHT_WORK}; sync")).await.map_err(peer_failed)?;
            let copy = async {
                let snapshot = async { peer.firecracker.snapshot(&vm, "live").await.map_err(peer_failed) };
                self.time(Row::PeerLargeSnapshot, snapshot).await;
                greet(peer.firecracker.restore("live").await.map_err(peer_failed)?).await
            };
            end(self.time(Row::PeerCopy, copy).await).await?;
            let cleared = peer.firecracker.remove_snapshot("live").and(vm.resume().await);
            cleared.and(vm.end_cleanly().await).map_err(peer_failed)?;
        }
        Ok(())
    }

    async fn size(&self) -> Result<()> {
        let default = json!({"image": "minimal"});
        self.warm_up(&default).await?;
        self.warm_up(&self.minimal).await?;
        for () in self.rounds(false) {
            for (spares, large, small) in [
                (true, Row::CreateDefault, Row::Create),
                (false, Row::CreateDefaultNoSpares, Row::CreateNoSpares),
            ] {
                self.make(large, spares, SANDBOXES, &default).await?;
                self.make(small, spares, SANDBOXES, &self.minimal).await?;
            }
        }
        Ok(())
    }

    async fn environment(&self) -> Result<()> {
        let (mut bare, mut full) = (self.minimal.clone(), self.minimal.clone());
        bare["noEnv"] = true.into();
        full["environment"] = self.ours.environment(100, 20).await?.into();
        self.warm_up(&full).await?;
        for () in self.rounds(false) {
            self.make(Row::CreateSecrets, true, SANDBOXES, &full).await?;
            self.make(Row::CreateBare, true, SANDBOXES, &bare).await?;
        }
        Ok(())
    }

    async fn base(&self) -> Result<()> {
        let shape = Shape { memory_mib: self.plan.shape.memory_mib.max(1024), ..self.plan.shape };
        let base = Ours::request("base", shape);
        let services =
            async || self.ours.client.wait(&self.ours.make(SANDBOXES, &base).await?, Goal::Services).await;
        self.warm_up(&base).await?;
        self.warm_up(&self.minimal).await?;
        services().await?;
        let mut disk = None;
        if let Some(peer) = &self.peer {
            disk = Some(peer.firecracker.disk("base.ext4", true).await.map_err(peer_failed)?);
        }
        for () in self.rounds(true) {
            self.ours.clear_up().await?;
            self.make(Row::CreateBase, true, SANDBOXES, &base).await?;
            self.make(Row::Create, true, SANDBOXES, &self.minimal).await?;
            self.ours.spares(true).await?;
            self.time(Row::Services, services()).await;
            self.ours.clear_up().await?;
            if let (Some(peer), Some(disk)) = (&self.peer, &disk) {
                let boot = async {
                    let vm = peer
                        .firecracker
                        .boot(Boot { disk, shape, engine: "Sync", init: true }, false)
                        .await?;
                    vm.run(":services").await.map(|_| vm)
                };
                if let Some(vm) =
                    self.time(Row::PeerServices, async { boot.await.map_err(peer_failed) }).await
                {
                    vm.end_cleanly().await.map_err(peer_failed)?;
                }
            }
        }
        Ok(())
    }

    async fn disk(&self) -> Result<()> {
        const TIME: &str = "/usr/local/bin/slipway-runner io timed";
        let id = self.ours.ready(&self.minimal).await?;
        let upload = self.ours.client.request(reqwest::Method::PUT, &["sandboxes", &id, "copy"]);
        let upload =
            upload.query(&[("path", "/usr/local/bin/slipway-runner"), ("user", "root"), ("mode", "493")]);
        upload.body(slipway_images::RUNNER).call().await?;
        let record = |rows: [Row; 4], figures: String| {
            for (row, figure) in rows.into_iter().zip(figures.lines()) {
                self.report
                    .borrow_mut()
                    .add(row, figure.parse().map_err(|_| format!("it printed {figure:?}")));
            }
        };
        for () in self.rounds(true) {
            self.ours.spares(true).await?;
            // The first pass is not counted on either side: it makes the file and loads the program.
            self.ours.run(&id, TIME).await?;
            record(Row::DISK, self.ours.run(&id, TIME).await?);
            for (engine, rows) in [("Sync", Row::PEER_SYNC_DISK), ("Async", Row::PEER_ASYNC_DISK)] {
                let Some(peer) = &self.peer else { break };
                let vm = peer.boot(self.plan.shape, engine, false).await?;
                vm.run(TIME).await.map_err(peer_failed)?;
                record(rows, vm.run(TIME).await.map_err(peer_failed)?);
                vm.end_cleanly().await.map_err(peer_failed)?;
            }
        }
        Ok(())
    }

    async fn memory(&self) -> Result<()> {
        if !self.plan.beside_daemon {
            return Err(Error::Usage("it has to be measured on the daemon's host".into()));
        }
        let available = async || {
            // Guests report the pages that they have freed two seconds later.
            tokio::time::sleep(Duration::from_secs(4)).await;
            Result::<f64>::Ok(HostMemory::find()?.available()? as f64 / f64::from(1 << 20))
        };
        self.warm_up(&self.minimal).await?;
        self.ours.spares(false).await?;
        let before = available().await?;
        for _ in 0..IDLE {
            self.greet(self.ours.make(SANDBOXES, &self.minimal).await?).await?;
        }
        self.ours.spares(true).await?;
        let each = (before - available().await?) / IDLE as f64;
        self.report.borrow_mut().add(Row::Memory, Ok(each));
        self.ours.clear_up().await?;
        let Some(peer) = &self.peer else { return Ok(()) };
        let (before, mut vms) = (available().await?, Vec::new());
        for _ in 0..IDLE {
            vms.push(greet(peer.restore().await?).await?);
        }
        let each = (before - available().await?) / IDLE as f64;
        self.report.borrow_mut().add(Row::PeerMemory, Ok(each));
        end(vms).await
    }
}

async fn in_turn<T>(one: impl AsyncFn(usize) -> Result<T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    for number in 0..BURST {
        all.push(one(number).await?);
    }
    Ok(all)
}
