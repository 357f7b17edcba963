//! This host's metrics, as Prometheus reads them. Events are counted as they happen, and levels are read when
//! someone asks. No label holds anything that a user chose, so the number of series is bounded.

use std::collections::HashSet;
use std::time::Duration;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;
use slipway_blockstore::Stall;

use crate::save::Reason;
use crate::{Control, Result, StartReport, State};

type Labels = Vec<(&'static str, String)>;
type Timings = Family<Labels, Histogram>;

fn label(name: &'static str, value: impl Into<String>) -> Labels {
    vec![(name, value.into())]
}

pub struct Metrics {
    starts: Timings,
    phases: Timings,
    saves: Timings,
    replies: Timings,
    requests: Family<Labels, Counter>,
    pub(crate) failed_starts: Counter,
    pub(crate) lost_machines: Counter,
    pub(crate) failed_saves: Counter,
    pub(crate) failed_collections: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        // From half a millisecond to a minute.
        let timings =
            || Timings::new_with_constructor(|| Histogram::new(exponential_buckets(0.0005, 2.0, 18)));
        Self {
            starts: timings(),
            phases: timings(),
            saves: timings(),
            replies: timings(),
            requests: Family::default(),
            failed_starts: Counter::default(),
            lost_machines: Counter::default(),
            failed_saves: Counter::default(),
            failed_collections: Counter::default(),
        }
    }
}

impl Metrics {
    pub(crate) fn started(&self, report: &StartReport) {
        let mut total = 0.0;
        for phase in &report.phases {
            total += phase.milliseconds;
            self.phases.get_or_create(&label("phase", &phase.name)).observe(phase.milliseconds / 1000.0);
        }
        self.starts.get_or_create(&label("machine", &report.machine)).observe(total / 1000.0);
    }

    pub(crate) fn saved(&self, reason: Reason, took: Duration) {
        self.saves.get_or_create(&label("reason", reason.name())).observe(took.as_secs_f64());
    }

    /// `route` is a method and a pattern of paths, and `took` ends where the reply begins.
    pub fn answered(&self, route: &str, status: u16, took: Duration) {
        self.requests.get_or_create(&vec![("route", route.into()), ("status", status.to_string())]).inc();
        self.replies.get_or_create(&label("route", route)).observe(took.as_secs_f64());
    }

    fn register(&self, all: &mut Registry) {
        for (name, help, timings) in [
            ("start_seconds", "Starts, by where the machine came from", &self.starts),
            ("start_phase_seconds", "The phases of starts", &self.phases),
            ("save_seconds", "Saves of sandboxes, from the instant to the commit", &self.saves),
            ("http_reply_seconds", "From a request to the start of its reply", &self.replies),
        ] {
            all.register(name, help, timings.clone());
        }
        for (name, help, counter) in [
            ("start_failures", "Starts that failed", &self.failed_starts),
            ("machines_lost", "Machines that ended under a running sandbox", &self.lost_machines),
            ("save_failures", "Saves of sandboxes that failed", &self.failed_saves),
            ("collection_failures", "Background collections that failed", &self.failed_collections),
        ] {
            all.register(name, help, counter.clone());
        }
        all.register("http_requests", "Calls of the API", self.requests.clone());
    }
}

fn levels<'a>(by: &'static str, values: impl IntoIterator<Item = (&'a str, usize)>) -> Family<Labels, Gauge> {
    let family = Family::<Labels, Gauge>::default();
    for (value, level) in values {
        family.get_or_create(&label(by, value)).set(level as i64);
    }
    family
}

impl Control {
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Everything, in the OpenMetrics text format.
    pub async fn scrape(&self) -> Result<String> {
        let mut all = Registry::with_prefix("slipway");
        let health = self.health().await;
        let passing = health.iter().map(|check| (check.name, check.problem.is_none().into()));
        all.register("healthy", "Whether each health check passes", levels("check", passing));
        self.metrics.register(&mut all);
        self.register_host(&mut all)?;
        self.register_store(&mut all);
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &all).expect("a string takes anything");
        Ok(text)
    }

    fn register_host(&self, all: &mut Registry) -> Result<()> {
        let status = self.status()?;
        let build = vec![
            ("version", env!("CARGO_PKG_VERSION").to_owned()),
            ("host", status.host),
            ("hypervisor", status.hypervisor.name().into()),
            ("kernel", self.kernel_release().unwrap_or_default()),
        ];
        all.register("build", "This daemon, and the kernel that starts get", Info::new(build));

        let of = |held: &crate::slot::Held| (held.record.state, self.has_old_kernel(&held.record));
        let here: Vec<(State, bool)> = self.slots.all().iter().map(|slot| slot.read(of)).collect();
        let states = [State::Provisioning, State::Cloning, State::Ready, State::Archiving, State::Error];
        let count = |state: State| (state.label(), here.iter().filter(|held| held.0 == state).count());
        all.register("sandboxes", "Sandboxes that this host holds", levels("state", states.map(count)));
        let old = here.iter().filter(|held| held.1).count();
        for (name, help, level) in [
            ("sandboxes_on_old_kernel", "Running sandboxes that a restart gives a newer kernel", old as u64),
            ("saves_failing", "Sandboxes whose last save failed", self.failing_saves().len() as u64),
            ("spare_machines", "Restored machines that wait for a start", status.spares as u64),
            ("memory_available_bytes", "Memory that the host has left", status.memory_available),
            ("memory_reserve_bytes", "Memory that starts leave free", status.memory_reserve),
            ("home_free_bytes", "Space left on the file system of the home", self.free_space()?),
        ] {
            all.register(name, help, ConstGauge::new(level as i64));
        }
        Ok(())
    }

    fn register_store(&self, all: &mut Registry) {
        let activity = self.store.activity();
        let (made, failed) = (Family::<Labels, Counter>::default(), Family::<Labels, Counter>::default());
        for requests in &activity.requests {
            made.get_or_create(&label("operation", requests.operation)).inc_by(requests.made);
            failed.get_or_create(&label("operation", requests.operation)).inc_by(requests.failed);
        }
        all.register("bucket_requests", "Requests to the bucket", made);
        all.register("bucket_errors", "Requests to the bucket that failed, retries and all", failed);
        let (read, missed) =
            (ConstCounter::new(activity.read_bytes), ConstCounter::new(activity.missed_bytes));
        all.register("cache_read_bytes", "What disks have read of their snapshots, hit or miss", read);
        all.register("cache_miss_bytes", "The part of that which waited for the bucket", missed);

        // The disk of a sandbox without snapshots is not meant to be saved.
        let exempt = |held: &crate::slot::Held| held.record.ephemeral.then(|| held.record.incarnation());
        let exempt: HashSet<String> = self.slots.all().iter().filter_map(|slot| slot.read(exempt)).collect();
        let kept = || activity.volumes.iter().filter(|volume| !exempt.contains(&volume.id));
        let oldest =
            kept().filter_map(|volume| volume.unsaved_since?.elapsed().ok()).max().unwrap_or_default();
        let help = "The age of the oldest write that the bucket lacks";
        all.register("oldest_unsaved_write_seconds", help, ConstGauge::new(oldest.as_secs_f64()));
        let unsaved = kept().map(|volume| volume.status.unsaved_bytes).fold(0, u64::saturating_add);
        for (name, help, level) in [
            ("unsaved_bytes", "Writes that the bucket lacks", unsaved),
            ("cache_bytes", "The blocks in the cache", activity.cached_bytes),
            ("cache_limit_bytes", "The bound on the cache", activity.cache_limit),
        ] {
            all.register(name, help, ConstGauge::new(level as f64));
        }
        let stalled = [("no_space", Stall::NoSpace), ("unsaved", Stall::Unsaved)].map(|(name, why)| {
            (name, activity.volumes.iter().filter(|volume| volume.status.stalled == Some(why)).count())
        });
        all.register("stalled_disks", "Disks whose writes are waiting", levels("reason", stalled));
    }
}
