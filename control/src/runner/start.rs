//! A start: find a machine, plug in the disk and the network, and have the agent make it this sandbox.

use std::io;
use std::time::{Duration, Instant, SystemTime};

use futures::FutureExt;
use slipway_blockstore::ErrorKind;
use slipway_guest_agent::protocol::{Environment, Identity, Network, Ready, Start};
use slipway_images::Progress;
use slipway_net::Addresses;
use slipway_vmm::Exit;

use super::Runner;
use crate::guest::{Guest, START_LIMIT};
use crate::machines::Found;
use crate::{Error, Phase, Result, Sandbox, StartReport, describe, ids};

/// Times the phases of a start.
struct Stopwatch {
    lap: Instant,
    phases: Vec<Phase>,
}

impl Stopwatch {
    fn add(&mut self, name: &str, took: Duration) {
        self.phases.push(Phase { name: name.into(), milliseconds: took.as_micros() as f64 / 1000.0 });
    }

    fn lap(&mut self, name: &str) {
        let began = std::mem::replace(&mut self.lap, Instant::now());
        self.add(name, self.lap - began);
    }

    /// The agent's own phases, and what the round trip took beside them.
    fn lap_with(&mut self, ready: &Ready) {
        let mut rest = self.lap.elapsed();
        for &(phase, took) in ready.phases.iter().take(16) {
            self.add(phase.name(), took);
            rest = rest.saturating_sub(took);
        }
        self.add("agent", rest);
    }
}

/// A guest in which commands work.
struct Up {
    guest: Guest,
    report: StartReport,
    /// Why a given file is missing.
    unwritten: Option<String>,
}

impl Runner {
    pub(super) async fn start(&mut self, record: Sandbox) -> Result<()> {
        let _starting = self.control.starts.begin();
        let ended = self.guest().is_some_and(|guest| guest.machine.exited().now_or_never().is_some());
        let reset = std::mem::replace(&mut self.reset_at, record.reset_at) != record.reset_at;
        if self.spent || ended || reset {
            // A shutdown that was cut short has not synced yet.
            if let Some(guest) = self.guest().filter(|_| self.spent && !ended) {
                drop(guest.machine.resume());
                let frozen = guest.ask("freeze its file system", START_LIMIT, |agent| agent.freeze()).await;
                let paused = guest.pause().await;
                if let Err(error) = frozen.and(paused) {
                    tracing::warn!(sandbox = self.id, "restarting it as it is: {}", describe(&error));
                }
            }
            self.end_machine().await?;
        }
        let had_machine = self.machine.is_some();
        let slot = self.slot.clone();
        let outcome = tokio::select! {
            biased;
            () = slot.until_record(|now| !now.state.is_starting()) => None,
            outcome = self.bring_up(record) => Some(outcome),
        };
        self.slot.set(|held| held.building = None);
        match outcome {
            Some(Ok(None)) => self.end_machine().await,
            Some(Ok(Some(Up { guest, mut report, unwritten }))) => {
                let lost = self.lost_memory.take();
                report.warnings.extend(
                    lost.map(|why| format!("it started from its disk alone, without its processes: {why}")),
                );
                let base = self.machine.as_ref().and_then(|launched| launched.base.clone());
                // Commands need not wait for the commit: a daemon that dies before it repeats the start.
                self.slot.set(|held| (held.guest, held.base) = (Some(guest), base));
                if report.machine == "memory" {
                    tokio::spawn(self.control.clone().find_lost_commands(self.id.clone()));
                }
                self.apply(|sandbox| sandbox.became_ready(report, unwritten)).await.map(drop)
            }
            Some(Err(error)) => {
                self.control.metrics.failed_starts.inc();
                let cause = self.unreadable().await.unwrap_or(error);
                self.fail(format!("it could not start: {}", describe(&cause))).await
            }
            // A machine that has run commands may hold writes that the stop must still get out of it.
            None if had_machine => Ok(()),
            None => self.end_machine().await,
        }
    }

    /// Why the store cannot give the first block of the disk, if it cannot. A guest sees only an I/O error.
    async fn unreadable(&self) -> Option<Error> {
        let disk = self.control.store.reader(self.slot.record().root?);
        tokio::time::timeout(Duration::from_secs(10), disk.read_at(0, 1)).await.ok()?.err().map(Error::from)
    }

    /// `None` if the saved memory turned out to be of no use, and the start is to begin again without it.
    async fn bring_up(&mut self, mut record: Sandbox) -> Result<Option<Up>> {
        let mut watch = Stopwatch { lap: Instant::now(), phases: Vec::new() };
        let slot = self.slot.clone();
        let progress = Progress::new(move |step| slot.set(|held| held.building = Some(step)));
        let root = match record.root {
            Some(root) => root,
            None => {
                let (root, given) = self.control.give_origin(&record, progress.clone()).await?;
                record = given;
                watch.lap("image");
                root
            }
        };
        let memory = record.saved_memory().filter(|_| self.lost_memory.is_none());
        if record.saved_memory().is_none() && record.memory.as_ref().is_some_and(|saved| !saved.used) {
            self.lost_memory = Some("its memory was saved at another size".into());
        }
        let mut kernel =
            memory.map_or(record.last_kernel(), |saved| saved.kernel.as_deref()).map(String::from);
        let (guest, source, warm, plugged) = match self.guest() {
            // A stop was called off, or the daemon died in the middle of this start.
            Some(guest) => {
                let resumed = guest.machine.resume().map(|outcome| outcome.map_err(Error::from));
                (guest, "kept", false, resumed.boxed())
            }
            None => {
                let (volume, disk) = self.link_disk(&record, root).await?;
                watch.lap("overlay");
                let untouched = (!volume.status().borrow().changed).then(|| volume.base());
                let found = match memory {
                    None => {
                        let current = self.control.kernel(progress.clone()).await?;
                        kernel = Some(current.release.clone());
                        self.control.machine_for(&current, record.size.shape(), untouched, progress).await?
                    }
                    Some(_) if untouched.is_none() => {
                        return self.without_memory("its disk has changed since".into());
                    }
                    Some(saved) => match self.control.wake(saved).await {
                        Ok(launched) => Found { launched, source: "memory", warm: false },
                        Err(error) if may_pass(&error) => return Err(error),
                        Err(error) => return self.without_memory(describe(&error)),
                    },
                };
                if found.warm || memory.is_some() {
                    volume.continues_start();
                }
                let machine = self.machine.insert(found.launched).machine.clone();
                let plugged = self.plug(&machine, disk).boxed();
                watch.lap("machine");
                (Guest { machine }, found.source, found.warm, plugged)
            }
        };
        let mut start = self.control.start_for(&record).await?;
        // Its own files go in only once the former owner's are gone, or the scrub would take the wrong ones.
        let mut after_scrub = None;
        if record.scrub {
            after_scrub = Some(start.clone());
            start.environment.secret_files.clear();
            start.files.clear();
        }
        let claim = async {
            let launched = self.machine.as_mut().expect("it was found or kept above");
            launched.claim(&self.incarnation, &self.control.console_of(&self.id))
        };
        let begin = async |start: Start| match memory {
            None => guest.ask("start", START_LIMIT, |agent| agent.start(start)).await,
            Some(_) => carry_on(&guest, start).await,
        };
        let mut ready = match tokio::try_join!(biased; begin(start), plugged, claim) {
            Err(error @ (Error::Agent(_) | Error::Ended(Exit::Crashed(_)))) if memory.is_some() => {
                return self.without_memory(describe(&error));
            }
            outcome => outcome?.0,
        };
        watch.lap_with(&ready);
        if let Some(start) = after_scrub {
            guest.scrub().await?;
            ready = begin(start).await?;
        }
        let distrust = self.control.trust_authorities(&guest).await;
        let warnings = distrust
            .into_iter()
            .chain(ready.unwritten.clone())
            .chain(ready.warnings)
            .take(16)
            .map(|text| text.chars().take(500).collect())
            .collect();
        // A daemon that died during a first start left a machine, and no word of its kernel.
        let kernel = kernel.or_else(|| self.control.kernel_release());
        let report = StartReport { machine: source.into(), warm, kernel, phases: watch.phases, warnings };
        self.control.metrics.started(&report);
        Ok(Some(Up { guest, report, unwritten: ready.unwritten }))
    }

    fn without_memory<T>(&mut self, why: String) -> Result<Option<T>> {
        self.lost_memory = Some(why);
        Ok(None)
    }
}

/// Whether a later resume could load the memory that this one could not.
fn may_pass(error: &Error) -> bool {
    match error {
        Error::Store(error) => {
            !matches!(error.kind(), ErrorKind::Damaged | ErrorKind::Refused | ErrorKind::Invalid)
        }
        Error::Memory(error) => !matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::NotFound),
        Error::Machine(error) => {
            use slipway_vmm::Error::{Damaged, Processor, StateVersion};
            !matches!(error, Damaged(_) | Processor(_) | StateVersion { .. })
        }
        _ => true,
    }
}

/// Makes a guest whose processes are alive into this sandbox, at this time.
async fn carry_on(guest: &Guest, start: Start) -> Result<Ready> {
    let (identity, environment) = (start.identity.clone(), start.environment.clone());
    let warnings = guest.ask("wake", START_LIMIT, |agent| agent.refresh(identity, environment)).await?;
    if !start.files.is_empty() {
        // Only a start writes them, and it does nothing that has been done.
        return guest.ask("start", START_LIMIT, |agent| agent.start(start)).await;
    }
    Ok(Ready { warnings, ..Ready::default() })
}

/// Without its secrets.
pub(crate) fn start_of(record: &Sandbox) -> Start {
    let Addresses { guest, prefix, gateway } = Addresses::of(&record.id);
    let seed = format!("{} {}", record.id, record.created_at);
    let machine_id = blake3::derive_key("slipway machine id", seed.as_bytes());
    let identity = Identity {
        sandbox: record.id.clone(),
        hostname: record.id.replace('_', "-"),
        machine_id: std::array::from_fn(|at| machine_id[at]),
        entropy: ids::random(),
        now: SystemTime::now(),
        network: Some(Network { address: guest, prefix, gateway, dns: gateway }),
    };
    let defaults = record.defaults.as_ref();
    let own = [("SLIPWAY_SANDBOX".to_owned(), record.id.clone())];
    let environment = Environment {
        user: defaults.map(|defaults| defaults.user.clone()),
        cwd: defaults.map(|defaults| defaults.cwd.clone()),
        variables: (defaults.into_iter().flat_map(|defaults| defaults.env.clone())).chain(own).collect(),
        secret_files: Vec::new(),
    };
    Start { identity, disk_bytes: record.size.disk_bytes(), environment, files: Vec::new() }
}
