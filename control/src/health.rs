//! Whether this host can do its work. Anyone may ask, so what costs a request is looked at only every few seconds,
//! and never while nobody asks.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use crate::units::{GIB, format_size};
use crate::{Control, Error, Result, describe};

const FRESH_FOR: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(3);
const LEAST_SPACE: u64 = GIB;

#[derive(Debug, Clone)]
pub struct Check {
    pub name: &'static str,
    /// What is wrong, if anything. It may name paths and servers.
    pub problem: Option<String>,
}

#[derive(Default)]
struct Probe(Mutex<Option<(Instant, Option<String>)>>);

impl Probe {
    async fn check(&self, name: &'static str, probe: impl Future<Output = Result<()>>) -> Check {
        let mut last = self.0.lock().await;
        if last.as_ref().is_none_or(|(at, _)| at.elapsed() > FRESH_FOR) {
            let problem = match tokio::time::timeout(PATIENCE, probe).await {
                Ok(outcome) => outcome.err().map(|error| describe(&error)),
                Err(_) => Some(format!("the {name} did not answer within {PATIENCE:?}")),
            };
            *last = Some((Instant::now(), problem));
        }
        Check { name, problem: last.as_ref().and_then(|(_, problem)| problem.clone()) }
    }
}

#[derive(Default)]
pub(crate) struct Probes {
    database: Probe,
    bucket: Probe,
}

impl Control {
    /// What it takes to answer calls.
    pub async fn readiness(&self) -> Vec<Check> {
        let query = async { Ok(sqlx::query("SELECT 1").execute(&self.database).await.map(drop)?) };
        let database = self.probes.database.check("database", query).await;
        let problem = self.closing.load(Ordering::SeqCst).then(|| "it is stopping".into());
        let lease = self.holds_lease().map(|held| Check {
            name: "lease",
            problem: (!held).then(|| "it has run out, so other hosts may take its sandboxes".into()),
        });
        [Check { name: "daemon", problem }, database].into_iter().chain(lease).collect()
    }

    /// That, and what it takes to keep disks safe.
    pub async fn health(&self) -> Vec<Check> {
        let bucket = self.probes.bucket.check("bucket", async { Ok(self.store.still_owner().await?) });
        let (mut checks, bucket) = tokio::join!(self.readiness(), bucket);
        let space = match self.free_space() {
            Ok(free) if free < LEAST_SPACE => Some(format!("only {} is free in the home", format_size(free))),
            outcome => outcome.err().map(|error| describe(&error)),
        };
        let failing = self.failing_saves();
        let saves = failing.first().map(|first| format!("{} failing, such as {first}", failing.len()));
        checks.extend([
            bucket,
            Check { name: "space", problem: space },
            Check { name: "saves", problem: saves },
        ]);
        checks
    }

    pub(crate) fn free_space(&self) -> Result<u64> {
        let home = self.config.home.path();
        let disk = rustix::fs::statvfs(home).map_err(|errno| Error::file("examining", home)(errno.into()))?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// A line for each sandbox here whose last save failed.
    pub(crate) fn failing_saves(&self) -> Vec<String> {
        let failure = |held: &crate::slot::Held| {
            held.record.save_error.as_ref().map(|why| format!("{}: {why}", held.record.id))
        };
        self.slots.all().iter().filter_map(|slot| slot.read(failure)).collect()
    }
}
