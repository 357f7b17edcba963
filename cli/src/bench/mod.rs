//! `bench`: times sandboxes through the public API, always to the end of a first real command, with the same
//! work on Firecracker interleaved if there is one. With an emulated host the whole harness runs inside it,
//! so that both sides pay the same for emulation.

mod chart;
mod firecracker;
mod ours;
mod report;
mod work;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use slipway_api::wire::DaemonStatus;
use slipway_control::units::MIB;
use slipway_control::{Config, Home};
use slipway_emulated_host::{self as emulated, EmulatedHost};
use slipway_images::BuiltIn;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use self::report::Report;
use self::work::Group;
use crate::client::{Call, Client};
use crate::create::in_units;
use crate::output::{self, Format};
use crate::terminal::Signals;
use crate::{Error, Result, local};

#[derive(clap::Args)]
pub(crate) struct Bench {
    /// Samples of each start. The slow groups take a fifth as many. p95 needs 20, p99 needs 100
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    samples: u32,
    /// Measure only these [default: all]
    #[arg(long, value_name = "GROUP", value_delimiter = ',')]
    only: Vec<Group>,
    /// A Firecracker binary to compare with
    #[arg(long, value_name = "PATH", env = "SLIPWAY_BENCH_FIRECRACKER")]
    firecracker: Option<PathBuf>,
    /// vCPUs of the machines on both sides
    #[arg(long, value_name = "N", default_value_t = 1)]
    cpus: u32,
    /// Their memory. `base` and the pause group get at least 1G
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = |text: &str| in_units(text, MIB, "MiB"))]
    memory: u32,
    /// Write every sample to NAME.json, and a chart to NAME.svg
    #[arg(long, value_name = "NAME", default_value = "slipway-bench")]
    output: String,
    #[command(flatten)]
    format: Format,
    /// Read a plan from standard input, and write its report to standard output
    #[arg(long, hide = true)]
    planned: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Shape {
    vcpus: u32,
    memory_mib: u32,
}

#[derive(Serialize, Deserialize)]
struct Plan {
    groups: Vec<Group>,
    samples: u32,
    shape: Shape,
    /// Whether the harness shares a machine with the daemon.
    beside_daemon: bool,
    /// With a folder for its disks and snapshots.
    firecracker: Option<(firecracker::Files, PathBuf)>,
}

impl Bench {
    pub(crate) async fn run(self) -> Result<()> {
        if self.planned {
            let plan = serde_json::from_reader(std::io::stdin())?;
            return output::bytes(&serde_json::to_vec(
                &work::measure(Client::connect().await?, plan).await?,
            )?);
        }
        let files = ["json", "svg"].map(|ending| format!("{}.{ending}", self.output));
        let write = |file: &String, contents: &[u8]| {
            std::fs::write(file, contents).map_err(Error::io(format!("writing {file}")))
        };
        // Better now than after the measuring.
        std::fs::File::options()
            .create(true)
            .append(true)
            .open(&files[0])
            .map_err(Error::io(format!("writing {}", files[0])))?;
        let report = self.measure().await?;
        write(&files[0], &serde_json::to_vec_pretty(&report)?)?;
        write(&files[1], chart::draw(&report).as_bytes())?;
        self.format.print(&report, Report::text)?;
        output::notice(&format!("wrote {}", files.join(" and ")));
        Ok(())
    }

    async fn measure(&self) -> Result<Report> {
        let groups =
            if self.only.is_empty() { clap::ValueEnum::value_variants().to_vec() } else { self.only.clone() };
        let shape = Shape { vcpus: self.cpus, memory_mib: self.memory };
        let mut plan = Plan { groups, samples: self.samples, shape, beside_daemon: false, firecracker: None };
        if let Some(client) = Client::remote()? {
            if self.firecracker.is_some() {
                return Err(Error::Usage(
                    "Firecracker has to run on the daemon's host: run this there, without SLIPWAY_URL".into(),
                ));
            }
            return work::measure(client, plan).await;
        }
        let (home, daemon) = local::find_or_start().await?;
        let client = Client::local(&home, &daemon.url)?;
        let work = tempfile::Builder::new().prefix("bench.").tempdir_in(home.path());
        let work = work.map_err(Error::io(format!("making a folder in {}", home.path().display())))?;
        plan.beside_daemon = true;
        if let Some(program) = &self.firecracker {
            let copy = work.path().join("firecracker");
            std::fs::copy(program, &copy).map_err(Error::io(format!("copying {}", program.display())))?;
            plan.firecracker =
                Some((peer_files(copy, plan.groups.contains(&Group::Base)).await?, work.path().into()));
        }
        match (client.get(&["daemon"]).read::<DaemonStatus>().await?.hypervisor.as_str(), daemon.inside) {
            ("emulated", Some(url)) => inside(&home, &url, &client.token, &plan).await,
            _ => work::measure(client, plan).await,
        }
    }
}

async fn peer_files(program: PathBuf, with_base: bool) -> Result<firecracker::Files> {
    let bar = std::sync::Mutex::new(output::Progress::default());
    let progress = slipway_images::Progress::new(move |step: slipway_images::Step| {
        bar.lock()
            .expect("showing progress does not panic")
            .show(&format!("{}: {}", step.what, step.doing), step.percent);
    });
    let images = Config::from_environment()?.editions().current()?;
    let files = async {
        let kernel = images.kernel(progress.clone()).await?;
        Ok(firecracker::Files {
            program,
            vmlinux: kernel.vmlinux,
            command_line: slipway_vmm::KERNEL_COMMAND_LINE.into(),
            initramfs: images.peer_initramfs(progress.clone()).await?,
            modules: kernel.initramfs,
            minimal: images.built_in_disk(BuiltIn::Minimal, progress.clone()).await?,
            base: if with_base { Some(images.built_in_disk(BuiltIn::Base, progress).await?) } else { None },
        })
    };
    files.await.map_err(|error| slipway_control::Error::Image(error).into())
}

async fn inside(home: &Home, url: &str, token: &str, plan: &Plan) -> Result<Report> {
    let host = EmulatedHost::attach(home.path()).await?.ok_or(emulated::Error::Stopped)?;
    let program = std::env::current_exe().map_err(Error::io("finding this program"))?;
    let command = emulated::Command::new(program)
        .args(["bench", "--planned"])
        .env("SLIPWAY_URL", url)
        .env("SLIPWAY_TOKEN", token);
    let emulated::Child { mut stdin, mut stdout, mut stderr, mut process } = host.spawn(&command).await?;
    let (plan, mut report, mut signals) = (serde_json::to_vec(plan)?, Vec::new(), Signals::new()?);
    let streams = async {
        stdin.write_all(&plan).await?;
        stdin.shutdown().await?;
        tokio::try_join!(stdout.read_to_end(&mut report), async {
            tokio::io::copy(&mut stderr, &mut tokio::io::stderr()).await
        })
    };
    let interrupted = async {
        loop {
            let signal = signals.next().await;
            process.signal(signal.into()).await?;
        }
    };
    tokio::select! {
        outcome = streams => outcome.map(drop).map_err(Error::io("following the benchmark")),
        outcome = interrupted => outcome,
    }?;
    match process.wait().await?.success() {
        true => Ok(serde_json::from_slice::<Report>(&report)?.emulated_on(report::cpu())),
        false => Err(Error::Daemon("the benchmark did not finish".into())),
    }
}
