//! `doctor`: checks this machine without starting anything, and says how to mend what it finds.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use rustix::io::Errno;
use serde::Serialize;
use slipway_api::wire::{Health, Jail};
use slipway_blockstore::ErrorKind;
use slipway_control::units::{GIB, format_size};
use slipway_control::{Config, HostMemory, Hypervisor, describe};
use slipway_emulated_host::{Virtualization, virtualization};

use crate::client::{Call, Client};
use crate::output::{Format, table};
use crate::{Result, local};

/// Enough to build the images, or for a few sandboxes to do real work.
const ROOM: u64 = 5 * GIB;
/// For a server that neither answers nor refuses.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(crate) struct Doctor {
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize, PartialEq, Clone, Copy)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    status: Verdict,
    detail: String,
    remedy: Option<String>,
}

fn ok(detail: impl Into<String>) -> Finding {
    Finding { status: Verdict::Ok, detail: detail.into(), remedy: None }
}

fn warning(detail: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding { status: Verdict::Warning, detail: detail.into(), remedy: Some(remedy.into()) }
}

fn failed(detail: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding { status: Verdict::Failed, ..warning(detail, remedy) }
}

#[derive(Serialize)]
struct Check {
    name: String,
    #[serde(flatten)]
    finding: Finding,
}

impl Check {
    fn rows(&self) -> impl Iterator<Item = [String; 3]> {
        let Finding { status, detail, remedy } = &self.finding;
        let word = ["ok", "warning", "FAILED"][*status as usize];
        let remedy = remedy.iter().map(|remedy| [String::new(), String::new(), format!("to mend: {remedy}")]);
        [[word.into(), self.name.clone(), detail.clone()]].into_iter().chain(remedy)
    }
}

impl Doctor {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let findings = match Config::from_environment() {
            Err(error) => vec![("settings", failed(describe(&error), "correct or remove that setting"))],
            Ok(config) => {
                let (bucket, database, daemon) = tokio::join!(bucket(&config), database(&config), daemon());
                vec![
                    ("settings", ok(format!("the home is {}", config.home.path().display()))),
                    ("virtualization", hypervisor(config.hypervisor)),
                    ("io_uring", io_uring(config.hypervisor)),
                    ("kernel and images", images(&config)),
                    ("memory", memory()),
                    ("space in the home", space(config.home.path(), "SLIPWAY_HOME")),
                    ("space in the cache", space(&config.cache, "SLIPWAY_CACHE")),
                    ("bucket", bucket),
                    ("database", database),
                    ("daemon", daemon.unwrap_or_else(|error| unanswered(&error))),
                ]
            }
        };
        let jail = jail().await.unwrap_or_else(|error| vec![("jail".into(), unanswered(&error))]);
        let findings = findings.into_iter().map(|(name, finding)| (name.to_owned(), finding)).chain(jail);
        let checks: Vec<Check> = findings.map(|(name, finding)| Check { name, finding }).collect();
        self.format.print(&checks, |checks| table(checks.iter().flat_map(Check::rows)))?;
        Ok(u8::from(checks.iter().any(|check| check.finding.status == Verdict::Failed)).into())
    }
}

fn unanswered(error: &crate::Error) -> Finding {
    failed(describe(error), "mend what else failed, or see the daemon's log")
}

/// Whether a daemon with this setting runs in an emulated host.
pub(crate) fn emulates(asked: Hypervisor) -> bool {
    asked == Hypervisor::Emulated
        || (asked == Hypervisor::Auto && virtualization() != Virtualization::Hardware)
}

fn hypervisor(asked: Hypervisor) -> Finding {
    let found = virtualization();
    let remedy = match found {
        Virtualization::Hardware => "unset SLIPWAY_HYPERVISOR",
        Virtualization::Absent => {
            "turn on VT-x or AMD-V in the firmware; in a cloud, choose a machine with nested virtualization or bare metal"
        }
        Virtualization::NoDevice => {
            "`sudo modprobe kvm_intel` or `kvm_amd`; give a container `--device /dev/kvm`"
        }
        Virtualization::NoPermission => "`sudo usermod --append --groups kvm $USER`, then log in again",
    };
    match (asked, found) {
        (Hypervisor::None, _) => ok("turned off: this home serves storage and the API only"),
        (Hypervisor::Emulated, _) => {
            warning("SLIPWAY_HYPERVISOR asks for the emulated host, which is slow", remedy)
        }
        (_, Virtualization::Hardware) => ok("KVM"),
        (Hypervisor::Kvm, _) => failed(
            found.to_string(),
            format!("{remedy}; or unset SLIPWAY_HYPERVISOR, to use an emulated host"),
        ),
        _ => warning(format!("{found}, so sandboxes run in an emulated host, about 15 times slower"), remedy),
    }
}

fn io_uring(asked: Hypervisor) -> Finding {
    match slipway_blockstore::Disk::new() {
        Ok(_) => ok("works"),
        Err(_) if emulates(asked) => ok("the emulated host has its own"),
        Err(error) => failed(
            describe(&error),
            "`sudo sysctl kernel.io_uring_disabled=0`; give a container a seccomp profile that allows io_uring",
        ),
    }
}

fn images(config: &Config) -> Finding {
    const REMEDY: &str =
        "install the package mmdebstrap, or take a bundle: `slipway image update --from FILE`";
    let images = match config.editions().current() {
        Ok(images) => images,
        Err(error) => return failed(describe(&error), "delete that file, and run `slipway image update`"),
    };
    let path = std::env::var_os("PATH").unwrap_or_default();
    let can_build = std::env::split_paths(&path).any(|folder| folder.join("mmdebstrap").is_file());
    match images.fetched_release() {
        Some(release) => ok(format!("Linux {release}")),
        None if can_build => ok("they are fetched from Debian on first use"),
        None if config.hypervisor == Hypervisor::None => ok("not needed"),
        None => failed("there are none yet, and nothing to build them with", REMEDY),
    }
}

fn memory() -> Finding {
    match HostMemory::find().and_then(|memory| Ok((memory.available()?, memory.total()))) {
        Ok((available, total)) => {
            let figures = format!("{} of {} available", format_size(available), format_size(total));
            if available < GIB {
                warning(format!("{figures}: starts may be refused"), "stop some sandboxes, or add memory")
            } else {
                ok(figures)
            }
        }
        Err(error) => failed(describe(&error), "mount /proc"),
    }
}

fn space(folder: &Path, setting: &str) -> Finding {
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
    let writable = match existing.is_dir() {
        true => rustix::fs::access(existing, rustix::fs::Access::WRITE_OK),
        false => Err(Errno::NOTDIR),
    };
    let folder = folder.display();
    match writable.and_then(|()| rustix::fs::statvfs(existing)).map(|about| about.f_bavail * about.f_frsize) {
        Ok(free) if free < ROOM => warning(
            format!("only {} free at {folder}", format_size(free)),
            format!("make room (`slipway store evict` and `store gc` help), or move it and set {setting}"),
        ),
        Ok(free) => ok(format!("{} free at {folder}", format_size(free))),
        Err(errno) => failed(
            format!("{} cannot be written: {errno}", existing.display()),
            format!("give it to this user, or set {setting} to another folder"),
        ),
    }
}

async fn bucket(config: &Config) -> Finding {
    const REACH: &str = "check SLIPWAY_BUCKET, AWS_ENDPOINT_URL and AWS_REGION, that the bucket exists, and that the \
                         access key may get, put, list and delete in it";
    if !config.has_remote_bucket() {
        return space(Path::new(&config.bucket), "SLIPWAY_BUCKET");
    }
    match (tokio::time::timeout(PATIENCE, config.probe_bucket()).await, config.key_warning()) {
        (Err(_), _) => failed(format!("{} did not answer within {PATIENCE:?}", config.bucket), REACH),
        (Ok(Err(slipway_control::Error::Store(error))), _) if error.kind() == ErrorKind::Refused => {
            let remedy =
                format!("put the output of `slipway store key export` in {}", config.key_file.display());
            failed(describe(&error), remedy)
        }
        (Ok(Err(error)), _) => failed(describe(&error), REACH),
        (Ok(Ok(())), Some(_)) => warning(
            format!("nothing in {} can be read without {}", config.bucket, config.key_file.display()),
            "keep the output of `slipway store key export` somewhere else",
        ),
        (Ok(Ok(())), None) => ok(&config.bucket),
    }
}

async fn database(config: &Config) -> Finding {
    let remedy = match (config.check_database(), &config.database) {
        (Err(_), _) => "do as that says",
        (_, Some(_)) => {
            "start the server, and check the host, user, password and database in SLIPWAY_DATABASE, and pg_hba.conf"
        }
        (_, None) => "rebuild it from the bucket, with `slipway store restore --replace`",
    };
    config.probe_database().await.map_or_else(|error| failed(describe(&error), remedy), ok)
}

/// The layers in force for the running daemon's VMMs, or else for those of one that this user would start.
async fn jail() -> Result<Vec<(String, Finding)>> {
    let jail: Jail = match local::find().await? {
        (home, Some(running)) => {
            let call = Client::local(&home, &running.address.url)?.get(&["daemon", "jail"]);
            match call.timeout(PATIENCE).read().await {
                Err(error) if error.code() == Some("no_hypervisor") => return Ok(Vec::new()),
                outcome => outcome?,
            }
        }
        _ if matches!(virtualization(), Virtualization::Hardware) => {
            let look = async { slipway_vmm::Launcher::new("/proc/self/exe")?.jail().await };
            look.await.map_err(slipway_control::Error::from)?.into()
        }
        _ => return Ok(vec![("jail".into(), ok("its layers are listed here while the daemon runs"))]),
    };
    let finding = |in_force, detail| match in_force {
        true => ok(detail),
        false => warning(detail, "run the daemon as root, on a kernel with Landlock and cgroup v2"),
    };
    let layers = jail.layers.into_iter();
    Ok(layers.map(|layer| (format!("jail: {}", layer.name), finding(layer.in_force, layer.detail))).collect())
}

/// The running daemon may have other settings than this process, so it is asked too.
async fn daemon() -> Result<Finding> {
    let (home, url) = match local::find().await? {
        (home, Some(running)) => (home, running.address.url),
        (home, None) if local::has_machines(&home) => {
            return Ok(warning(
                "not running, so running sandboxes are not being saved",
                "`slipway daemon start`",
            ));
        }
        _ => return Ok(ok("not running; the first command starts it")),
    };
    let health: Health =
        Client::local(&home, &url)?.get(&["daemon", "health"]).timeout(PATIENCE).read().await?;
    let problems =
        health.checks.into_iter().filter_map(|check| Some(format!("{}: {}", check.name, check.problem?)));
    Ok(match health.ok {
        true => ok(format!("running at {url}")),
        false => failed(
            problems.collect::<Vec<_>>().join("; "),
            "mend what else failed; if nothing did, restart the daemon so that it has these settings",
        ),
    })
}
