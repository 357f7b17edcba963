//! The samples, and what may be concluded from them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use slipway_api::wire::{DaemonStatus, StartReport};

use super::Shape;
use crate::output::table;

macro_rules! rows {
    ($($row:ident $unit:literal $label:literal,)*) => {
        /// What a series of samples is of, in the order of the table. Less is better in each.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub(super) enum Row { $($row),* }

        impl Row {
            pub(super) fn label(self) -> &'static str {
                match self { $(Self::$row => $label),* }
            }

            pub(super) fn unit(self) -> &'static str {
                match self { $(Self::$row => $unit),* }
            }
        }
    };
}

rows! {
    Create "ms" "create",
    CreateNoSpares "ms" "create, no spares",
    Named "ms" "create from a named snapshot",
    NamedNoSpares "ms" "create from a named snapshot, no spares",
    PeerRestore "ms" "Firecracker: restore",
    PeerPool "ms" "Firecracker: restored already, in a pool",
    CreateDefault "ms" "create at the default size",
    CreateDefaultNoSpares "ms" "create at the default size, no spares",
    CreateBare "ms" "create with no environment",
    CreateBareNoSpares "ms" "create with no environment, no spares",
    CreateSecrets "ms" "create with 100 variables and 20 secret files",
    CreateSecretsNoSpares "ms" "create with 100 variables and 20 secret files, no spares",
    Resume "ms" "resume",
    ResumeNoSpares "ms" "resume, no spares",
    ResumeCold "ms" "resume, block cache empty",
    ResumeColdNoSpares "ms" "resume, block cache empty, no spares",
    Fork "ms" "fork of a stopped sandbox",
    ForkNoSpares "ms" "fork of a stopped sandbox, no spares",
    ForkRunning "ms" "fork of a running one, 10 MiB unsaved",
    ForkRunningNoSpares "ms" "fork of a running one, 10 MiB unsaved, no spares",
    PeerBoot "ms" "Firecracker: cold boot",
    Exec "ms" "command",
    PeerExec "ms" "Firecracker: command",
    Burst "ms" "20 creates at once",
    BurstNoSpares "ms" "20 creates at once, no spares",
    PeerBurst "ms" "Firecracker: 20 restores at once",
    PeerBurstPool "ms" "Firecracker: 20 at once, the first from a pool",
    Series "ms" "20 creates in turn, and the refill",
    SeriesNoSpares "ms" "20 creates in turn, no spares",
    PeerSeries "ms" "Firecracker: 20 restores in turn",
    Stop "ms" "stop, 10 MiB unsaved",
    StopLarge "ms" "stop, 10 MiB unsaved, 251 GiB disk",
    PeerSnapshot "ms" "Firecracker: full snapshot",
    ResumePaused "ms" "resume of a paused sandbox",
    FirstPause "ms" "first pause, 1 GiB",
    PauseAgain "ms" "second pause after light work, 1 GiB",
    ForkLive "ms" "live fork, 1 GiB",
    PeerLargeSnapshot "ms" "Firecracker: full snapshot, 1 GiB",
    PeerCopy "ms" "Firecracker: snapshot and restore, 1 GiB",
    CreateBase "ms" "create from base",
    CreateBaseNoSpares "ms" "create from base, no spares",
    Services "ms" "create from base, to services",
    ServicesNoSpares "ms" "create from base, to services, no spares",
    PeerServices "ms" "Firecracker: cold boot of base, to services",
    RandomWrite "µs" "4 KiB random write",
    SyncRandomWrite "µs" "Firecracker, Sync: random write",
    AsyncRandomWrite "µs" "Firecracker, Async: random write",
    RandomRead "µs" "4 KiB random read",
    SyncRandomRead "µs" "Firecracker, Sync: random read",
    AsyncRandomRead "µs" "Firecracker, Async: random read",
    Write "µs" "4 KiB sequential write",
    SyncWrite "µs" "Firecracker, Sync: sequential write",
    AsyncWrite "µs" "Firecracker, Async: sequential write",
    Read "µs" "4 KiB sequential read",
    SyncRead "µs" "Firecracker, Sync: sequential read",
    AsyncRead "µs" "Firecracker, Async: sequential read",
    Memory "MiB" "host memory for each idle sandbox",
    PeerMemory "MiB" "Firecracker: host memory for each guest",
    VmmWakeUps "/s" "idle wake-ups of the VMM",
    AgentWakeUps "/s" "idle wake-ups of the agent",
}

impl Row {
    pub(super) const DISK: [Self; 4] = [Self::RandomWrite, Self::RandomRead, Self::Write, Self::Read];
    pub(super) const PEER_SYNC_DISK: [Self; 4] =
        [Self::SyncRandomWrite, Self::SyncRandomRead, Self::SyncWrite, Self::SyncRead];
    pub(super) const PEER_ASYNC_DISK: [Self; 4] =
        [Self::AsyncRandomWrite, Self::AsyncRandomRead, Self::AsyncWrite, Self::AsyncRead];

    pub(super) fn is_peer(self) -> bool {
        self.label().starts_with("Firecracker")
    }

    /// What it is compared with. Of several in one group, the best counts.
    fn rivals(self) -> &'static [&'static [Self]] {
        use Row::*;
        match self {
            Create | Resume | Fork => &[&[PeerRestore], &[PeerPool], &[PeerBoot]],
            CreateNoSpares | ResumeNoSpares | ForkNoSpares => &[&[PeerRestore], &[PeerBoot]],
            CreateDefault | CreateBase => &[&[Create]],
            CreateSecrets => &[&[CreateBare]],
            CreateSecretsNoSpares => &[&[CreateBareNoSpares]],
            CreateDefaultNoSpares | CreateBaseNoSpares => &[&[CreateNoSpares]],
            Named => &[&[PeerRestore], &[PeerPool]],
            NamedNoSpares | ResumePaused => &[&[PeerRestore]],
            PauseAgain => &[&[PeerLargeSnapshot], &[PeerCopy]],
            ForkLive => &[&[PeerCopy]],
            Exec => &[&[PeerExec]],
            Burst => &[&[PeerBurst], &[PeerBurstPool]],
            BurstNoSpares => &[&[PeerBurst]],
            Series | SeriesNoSpares => &[&[PeerSeries]],
            Stop | StopLarge => &[&[PeerSnapshot]],
            Services | ServicesNoSpares => &[&[PeerServices]],
            RandomWrite => &[&[SyncRandomWrite, AsyncRandomWrite]],
            RandomRead => &[&[SyncRandomRead, AsyncRandomRead]],
            Write => &[&[SyncWrite, AsyncWrite]],
            Read => &[&[SyncRead, AsyncRead]],
            Memory => &[&[PeerMemory]],
            _ => &[],
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Series {
    unit: String,
    /// In the order in which they were taken.
    pub(super) samples: Vec<f64>,
    /// The group that took each of them.
    groups: Vec<String>,
    failures: Vec<String>,
    starts: Vec<StartReport>,
}

impl Series {
    /// The samples that took turns with those of `other`, or all if none did. A host's speed drifts from one group
    /// to the next, which a ratio must not include.
    fn beside(&self, other: &Self) -> Vec<f64> {
        let shared = self.samples.iter().zip(&self.groups).filter(|(_, group)| other.groups.contains(group));
        let shared: Vec<f64> = shared.map(|(sample, _)| *sample).collect();
        if shared.is_empty() { self.samples.clone() } else { shared }
    }
}

/// By nearest rank. `None` unless enough samples lie beyond it for it to be more than the maximum.
pub(super) fn percentile(samples: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    let supported = percent == 50 || sorted.len() * (100 - percent) >= 100;
    sorted.get((sorted.len() * percent).div_ceil(100).checked_sub(1)?).copied().filter(|_| supported)
}

/// How many times less `row` takes than `against`.
#[derive(Serialize, Deserialize)]
struct Ratio {
    row: Row,
    against: Row,
    /// Of the samples that are compared: `row`'s, then those of `against`.
    medians: [f64; 2],
    p50: f64,
    p95: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    taken_at: jiff::Timestamp,
    slipway: String,
    pub(super) firecracker: Option<String>,
    /// Of the machine that the harness ran on.
    hardware: String,
    hypervisor: String,
    shape: Shape,
    spares_per_template: usize,
    pub(super) series: BTreeMap<Row, Series>,
    ratios: Vec<Ratio>,
    /// Groups that broke off, and why.
    pub(super) unfinished: Vec<String>,
    /// The one that is being measured.
    #[serde(skip)]
    pub(super) group: String,
}

pub(super) fn cpu() -> String {
    let about = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let models: Vec<_> = about
        .lines()
        .filter(|line| line.starts_with("model name"))
        .filter_map(|line| line.split_once(": "))
        .collect();
    format!("{} x {}", models.len(), models.first().map_or("unknown CPU", |(_, model)| model))
}

impl Report {
    pub(super) fn new(daemon: &DaemonStatus, shape: Shape) -> Self {
        let memory = slipway_control::HostMemory::find().map_or(0, |memory| memory.total());
        let (memory, system) = (slipway_control::units::format_size(memory), rustix::system::uname());
        Self {
            taken_at: jiff::Timestamp::now(),
            slipway: daemon.version.clone(),
            firecracker: None,
            hardware: format!("{}, {memory}, Linux {}", cpu(), system.release().to_string_lossy()),
            hypervisor: daemon.hypervisor.clone(),
            shape,
            spares_per_template: daemon.spares_per_template,
            series: BTreeMap::new(),
            ratios: Vec::new(),
            unfinished: Vec::new(),
            group: String::new(),
        }
    }

    pub(super) fn emulated_on(mut self, cpu: String) -> Self {
        self.hardware = format!("{}, emulated on {cpu}", self.hardware);
        self
    }

    pub(super) fn add(&mut self, row: Row, sample: Result<f64, String>) {
        let series =
            self.series.entry(row).or_insert_with(|| Series { unit: row.unit().into(), ..Series::default() });
        match sample {
            Ok(sample) => {
                series.samples.push(sample);
                series.groups.push(self.group.clone());
            }
            Err(why) => series.failures.push(why),
        }
    }

    pub(super) fn add_phases(&mut self, row: Row, start: StartReport) {
        self.series.entry(row).or_default().starts.push(start);
    }

    fn at(&self, row: Row, percent: usize) -> Option<f64> {
        percentile(&self.series.get(&row)?.samples, percent)
    }

    fn ratio(&self, row: Row, against: Row) -> Option<Ratio> {
        let (ours, theirs) = (self.series.get(&row)?, self.series.get(&against)?);
        let (ours, theirs) = (ours.beside(theirs), theirs.beside(ours));
        let both = |percent| Some([percentile(&ours, percent)?, percentile(&theirs, percent)?]);
        let (medians, times) = (both(50)?, |[ours, theirs]: [f64; 2]| theirs / ours);
        Some(Ratio { row, against, medians, p50: times(medians), p95: both(95).map(times) })
    }

    pub(super) fn concluded(mut self) -> Self {
        let compare = |row: Row, rivals: &[Row]| {
            rivals.iter().filter_map(|&rival| self.ratio(row, rival)).min_by(|a, b| a.p50.total_cmp(&b.p50))
        };
        let ratios = self
            .series
            .keys()
            .flat_map(|&row| row.rivals().iter().filter_map(move |rivals| compare(row, rivals)));
        self.ratios = ratios.collect();
        self
    }

    /// What a reader has to know before trusting a figure.
    pub(super) fn conditions(&self) -> Vec<String> {
        let Shape { vcpus, memory_mib } = self.shape;
        let peer = self.firecracker.as_ref().map(|version| format!(" and {version}")).unwrap_or_default();
        let emulated =
            "Measured in an emulated host, about 15 times slower than hardware: only ratios mean anything.";
        let mut lines = vec![
            format!(
                "slipway {}{peer}, {} on {}",
                self.slipway,
                self.taken_at.strftime("%Y-%m-%d"),
                self.hardware
            ),
            format!(
                "Guests: minimal, {vcpus} vCPU, {memory_mib} MiB; {} spares for each template; caches warm unless said. Starts end with a first command.",
                self.spares_per_template
            ),
        ];
        lines.extend((self.hypervisor == "emulated").then(|| emulated.into()));
        lines
    }

    pub(super) fn text(&self) -> String {
        let figure = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.1}"));
        let figures = self.series.iter().map(|(&row, series)| {
            let [p50, p90, p95, p99] = [50, 90, 95, 99].map(|percent| figure(self.at(row, percent)));
            let (count, failed) = (series.samples.len().to_string(), series.failures.len().to_string());
            [row.label().into(), row.unit().into(), p50, p90, p95, p99, count, failed]
        });
        let times = |ratio: Option<f64>| ratio.map_or("-".into(), |ratio| format!("{ratio:.2}x"));
        let ratios = self.ratios.iter().map(|one| {
            let medians = format!("{:.1} against {:.1}", one.medians[0], one.medians[1]);
            [
                one.row.label().into(),
                one.against.label().into(),
                times(Some(one.p50)),
                times(one.p95),
                medians,
            ]
        });
        let phases = self.series.iter().filter(|(_, series)| !series.starts.is_empty());
        let phases = phases.map(|(row, series)| [row.label().into(), median_phases(&series.starts)]);
        let failures = self
            .series
            .iter()
            .filter_map(|(row, series)| Some(format!("{}: {}", row.label(), series.failures.first()?)));
        let problems: Vec<String> =
            failures.chain(self.unfinished.clone()).map(|problem| format!("FAILED {problem}")).collect();
        let sections = [
            self.conditions().join("\n"),
            section(["", "", "p50", "p90", "p95", "p99", "samples", "failed"], figures),
            section(["times better", "than", "p50", "p95", "medians, where they took turns"], ratios),
            section(["before the command", "median ms in each phase"], phases),
            problems.join("\n"),
        ];
        sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
    }
}

fn section<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        String::new()
    } else {
        table([heading.map(String::from)].into_iter().chain(rows))
    }
}

fn median_phases(starts: &[StartReport]) -> String {
    let median = |name: &str| {
        let phases = starts.iter().flat_map(|start| &start.phases).filter(|phase| phase.name == name);
        percentile(&phases.map(|phase| phase.milliseconds).collect::<Vec<_>>(), 50).unwrap_or_default()
    };
    starts[0]
        .phases
        .iter()
        .map(|phase| format!("{} {:.1}", phase.name, median(&phase.name)))
        .collect::<Vec<_>>()
        .join(", ")
}

#[cfg(test)]
mod tests {
    use super::{Series, percentile};

    #[test]
    fn a_ratio_compares_the_samples_that_took_turns() {
        let series = |taken: &[(f64, &str)]| {
            let (samples, groups) = taken.iter().map(|&(sample, group)| (sample, group.to_owned())).unzip();
            Series { samples, groups, ..Series::default() }
        };
        let create = series(&[(1.0, "create"), (2.0, "size"), (3.0, "size")]);
        assert_eq!(create.beside(&series(&[(4.0, "create"), (5.0, "named")])), [1.0]);
        assert_eq!(create.beside(&series(&[(6.0, "size")])), [2.0, 3.0]);
        assert_eq!(create.beside(&series(&[(7.0, "resume")])), [1.0, 2.0, 3.0]);
    }

    #[test]
    fn a_percentile_is_given_only_when_there_are_samples_beyond_it() {
        let samples = |count: u32| (1..=count).rev().map(f64::from).collect::<Vec<_>>();
        assert_eq!(
            [50, 90, 95, 99].map(|percent| percentile(&samples(20), percent)),
            [Some(10.0), Some(18.0), Some(19.0), None]
        );
        assert_eq!([50, 90].map(|percent| percentile(&samples(1), percent)), [Some(1.0), None]);
        assert_eq!(percentile(&[], 50), None);
    }
}
