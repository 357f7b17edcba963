//! `doctor`: checks this machine without starting anything, and says how to mend what it finds.

use std::path::Path;
use std::process::ExitCode;

use serde::Serialize;
use slipway_api::wire::Jail;
use slipway_control::units::{GIB, format_size};
use slipway_control::{Config, HostMemory, Hypervisor, describe};
use slipway_emulated_host::{Virtualization, virtualization};

use crate::client::{Call, Client};
use crate::output::{Format, table};
use crate::{Result, local};

/// Enough to build the images, or for a few sandboxes to do real work.
const ROOM: u64 = 5 * GIB;

#[derive(clap::Args)]
pub(crate) struct Doctor {
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize, PartialEq, Clone, Copy)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Check {
    name: String,
    status: Verdict,
    detail: String,
}

type Finding = (Verdict, String);

impl Doctor {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let findings = match Config::from_environment() {
            Err(error) => vec![("settings", (Verdict::Failed, describe(&error)))],
            Ok(config) => vec![
                ("settings", (Verdict::Ok, format!("the home is {}", config.home.path().display()))),
                ("virtualization", hypervisor(config.hypervisor)),
                ("io_uring", io_uring(config.hypervisor)),
                ("image builder", builder()),
                ("memory", memory()),
                ("space in the home", space(config.home.path())),
                ("space in the cache", space(&config.cache)),
                ("bucket", crate::bucket::examine(&config).await),
                ("daemon", daemon().await?),
            ],
        };
        let findings = findings.into_iter().map(|(name, finding)| (name.to_owned(), finding));
        let findings = findings.chain(
            jail().await.unwrap_or_else(|error| vec![("jail".into(), (Verdict::Failed, describe(&error)))]),
        );
        let checks: Vec<Check> =
            findings.map(|(name, (status, detail))| Check { name, status, detail }).collect();
        self.format.print(&checks, |checks| {
            let word = |status| ["ok", "warning", "FAILED"][status as usize];
            table(
                checks
                    .iter()
                    .map(|check| [word(check.status).into(), check.name.clone(), check.detail.clone()]),
            )
        })?;
        Ok(u8::from(checks.iter().any(|check| check.status == Verdict::Failed)).into())
    }
}

fn hypervisor(asked: Hypervisor) -> Finding {
    match (asked, virtualization()) {
        (Hypervisor::None, _) => {
            (Verdict::Ok, "turned off: this home serves storage and the API only".into())
        }
        (Hypervisor::Emulated, _) => {
            (Verdict::Warning, "SLIPWAY_HYPERVISOR asks for the emulated host, which is slow".into())
        }
        (_, Virtualization::Hardware) => (Verdict::Ok, "KVM".into()),
        (Hypervisor::Kvm, lacking) => {
            (Verdict::Failed, format!("{lacking}: unset SLIPWAY_HYPERVISOR to use an emulated host"))
        }
        (_, lacking) => (
            Verdict::Warning,
            format!("{lacking}, so sandboxes run in an emulated host, about 15 times slower"),
        ),
    }
}

fn io_uring(asked: Hypervisor) -> Finding {
    let native = asked == Hypervisor::None
        || (asked != Hypervisor::Emulated && matches!(virtualization(), Virtualization::Hardware));
    match slipway_blockstore::Disk::new() {
        Ok(_) => (Verdict::Ok, "works".into()),
        Err(_) if !native => (Verdict::Ok, "the emulated host has its own".into()),
        Err(error) => (
            Verdict::Failed,
            format!("{}: allow it with `sysctl kernel.io_uring_disabled=0`", describe(&error)),
        ),
    }
}

fn builder() -> Finding {
    let path = std::env::var_os("PATH").unwrap_or_default();
    match std::env::split_paths(&path)
        .map(|folder| folder.join("mmdebstrap"))
        .find(|program| program.is_file())
    {
        Some(program) => (Verdict::Ok, program.display().to_string()),
        None => {
            (Verdict::Failed, "the kernel and images are built with mmdebstrap: install that package".into())
        }
    }
}

fn memory() -> Finding {
    match HostMemory::find().and_then(|memory| Ok((memory.available()?, memory.total()))) {
        Ok((available, total)) => {
            let figures = format!("{} of {} available", format_size(available), format_size(total));
            if available < GIB {
                (Verdict::Warning, format!("{figures}: starts may be refused"))
            } else {
                (Verdict::Ok, figures)
            }
        }
        Err(error) => (Verdict::Failed, describe(&error)),
    }
}

fn space(folder: &Path) -> Finding {
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(folder);
    let writable = rustix::fs::access(existing, rustix::fs::Access::WRITE_OK);
    match writable.and_then(|()| rustix::fs::statvfs(existing)).map(|about| about.f_bavail * about.f_frsize) {
        Ok(free) if free < ROOM => (
            Verdict::Warning,
            format!("only {} free: make room, or move {}", format_size(free), folder.display()),
        ),
        Ok(free) => (Verdict::Ok, format!("{} free", format_size(free))),
        Err(errno) => (Verdict::Failed, format!("{} cannot be written: {errno}", existing.display())),
    }
}

/// The layers in force for the running daemon's VMMs, or else for those of one that this user would start.
async fn jail() -> Result<Vec<(String, Finding)>> {
    let jail: Jail = match local::find().await? {
        (home, Some(running)) => {
            match Client::local(&home, &running.address.url)?.get(&["daemon", "jail"]).read().await {
                Err(error) if error.code() == Some("no_hypervisor") => return Ok(Vec::new()),
                outcome => outcome?,
            }
        }
        _ if matches!(virtualization(), Virtualization::Hardware) => {
            let look = async { slipway_vmm::Launcher::new("/proc/self/exe")?.jail().await };
            look.await.map_err(slipway_control::Error::from)?.into()
        }
        _ => {
            return Ok(vec![(
                "jail".into(),
                (Verdict::Ok, "its layers are listed here while the daemon runs".into()),
            )]);
        }
    };
    let verdict = |in_force| if in_force { Verdict::Ok } else { Verdict::Warning };
    Ok(jail
        .layers
        .into_iter()
        .map(|layer| (format!("jail: {}", layer.name), (verdict(layer.in_force), layer.detail)))
        .collect())
}

async fn daemon() -> Result<Finding> {
    Ok(match local::find().await? {
        (_, Some(running)) => (Verdict::Ok, format!("running at {}", running.address.url)),
        (home, None) if local::has_machines(&home) => (
            Verdict::Warning,
            "not running, so running sandboxes are not being saved: `slipway daemon start`".into(),
        ),
        _ => (Verdict::Ok, "not running; the first command starts it".into()),
    })
}
