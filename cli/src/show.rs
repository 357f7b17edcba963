//! `ls`, `info` and `logs`.

use std::io::{IsTerminal, Write};

use slipway_api::wire::{CommandStatus, OneSandbox, Sandbox, StartReport, State};
use slipway_control::units::{MIB, format_size};

use crate::Result;
use crate::client::{Call, Client};
use crate::create::pair;
use crate::environment::{print_setup, setup_in_words};
use crate::lifecycle::label_filter;
use crate::output::{self, Format, moment, relative, table};

#[derive(clap::Args)]
pub(crate) struct List {
    /// Include stopped sandboxes
    #[arg(long, short)]
    all: bool,
    /// Only those that have all these labels
    #[arg(long, short, value_name = "K=V", value_parser = pair)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub(crate) async fn run(self) -> Result<()> {
        let mut filter = label_filter(&self.label);
        if !self.all {
            let shown = [State::Provisioning, State::Cloning, State::Ready, State::Archiving, State::Error];
            filter.push(("state", shown.map(State::name).join(",")));
        }
        let sandboxes = Client::connect().await?.sandboxes(&filter).await?;
        self.format.print(&sandboxes, |sandboxes| {
            let heading = ["ID", "NAME", "STATE", "IMAGE", "SIZE", "CREATED", "NEXT"].map(String::from);
            table([heading].into_iter().chain(sandboxes.iter().map(row)))
        })?;
        if !self.format.json && sandboxes.iter().any(|sandbox| sandbox.kernel_outdated) {
            output::notice("a sandbox on an old kernel gets the new one at `slipway stop` and `resume`");
        }
        Ok(())
    }
}

fn row(sandbox: &Sandbox) -> [String; 7] {
    [
        sandbox.id.clone(),
        if sandbox.name == sandbox.id { String::new() } else { sandbox.name.clone() },
        state(sandbox) + if sandbox.kernel_outdated { ", old kernel" } else { "" },
        sandbox.image.clone(),
        size(sandbox),
        relative(sandbox.created_at),
        next(sandbox).unwrap_or_default(),
    ]
}

fn next(sandbox: &Sandbox) -> Option<String> {
    let stops = sandbox.archive_after.map(|at| format!("stops {}", relative(at)));
    let expires =
        sandbox.data_expires_at.map(|at| format!("expires {} ({})", at.strftime("%Y-%m-%d"), relative(at)));
    stops.or(expires).or(sandbox.data_expired_at.map(|at| format!("expired {}", at.strftime("%Y-%m-%d"))))
}

fn state(sandbox: &Sandbox) -> String {
    if sandbox.state == State::Archived && sandbox.memory_saved { "paused" } else { sandbox.state.label() }
        .into()
}

fn size(sandbox: &Sandbox) -> String {
    format!(
        "{} vCPU, {}, {} GiB disk",
        sandbox.vcpu,
        format_size(u64::from(sandbox.memory_mib) * MIB),
        sandbox.disk_gib
    )
}

#[derive(clap::Args)]
pub(crate) struct Info {
    id: String,
    #[command(flatten)]
    format: Format,
}

impl Info {
    pub(crate) async fn run(self) -> Result<()> {
        let found: OneSandbox = Client::connect().await?.get(&["sandboxes", &self.id]).read().await?;
        self.format.print(&found.sandbox, describe)
    }
}

fn describe(sandbox: &Sandbox) -> String {
    let labels =
        sandbox.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ");
    let stop = sandbox.stop.as_ref().filter(|_| matches!(sandbox.state, State::Archiving | State::Archived));
    let always_on = (sandbox.state.is_active() && sandbox.ttl_seconds.is_none()).then(|| "never".into());
    let environment =
        sandbox.environment.as_ref().zip(sandbox.environment_version.filter(|&version| version > 0));
    let facts = [
        ("id", Some(sandbox.id.clone())),
        ("name", Some(sandbox.name.clone()).filter(|name| *name != sandbox.id)),
        ("state", Some(state(sandbox))),
        ("error", sandbox.error.clone()),
        ("image", Some(sandbox.image.clone())),
        (
            "kernel",
            sandbox.kernel.clone().map(|kernel| kernel + if sandbox.kernel_outdated { " (old)" } else { "" }),
        ),
        ("host", sandbox.host.clone()),
        ("forked from", sandbox.forked_from.clone()),
        ("size", Some(size(sandbox))),
        ("environment", environment.map(|(name, version)| format!("{name}, version {version}"))),
        ("setup", sandbox.setup_status.map(|status| setup_in_words(status, sandbox.setup_error.as_deref()))),
        ("labels", Some(labels).filter(|labels| !labels.is_empty())),
        ("created", Some(moment(sandbox.created_at))),
        ("auto-stop", sandbox.archive_after.map(moment).or(always_on)),
        ("stopped", sandbox.stopped_at.map(moment)),
        ("stop reason", stop.map(|stop| stop.reason.clone())),
        ("stop problem", stop.and_then(|stop| stop.error.clone())),
        (
            "saved up to",
            sandbox.stored_up_to.map(moment).or(sandbox.state.is_active().then(|| "not saved yet".into())),
        ),
        ("save failing", sandbox.save_error.clone()),
        ("disk expires", sandbox.data_expires_at.map(moment)),
        ("disk expired", sandbox.data_expired_at.map(moment)),
        ("hydrated", sandbox.hydration_percent.map(|percent| format!("{percent}%"))),
        ("last start", sandbox.last_start.as_ref().map(start)),
    ];
    table(facts.into_iter().filter_map(|(name, value)| Some([name.into(), value?])))
}

fn start(report: &StartReport) -> String {
    let total: f64 = report.phases.iter().map(|phase| phase.milliseconds).sum();
    let phases = report
        .phases
        .iter()
        .map(|phase| format!("{} {:.1}", phase.name, phase.milliseconds))
        .collect::<Vec<_>>();
    format!(
        "{total:.1} ms, {}{} ({})",
        if report.warm { "warm " } else { "" },
        report.machine,
        phases.join(", ")
    )
}

#[derive(clap::Args)]
pub(crate) struct Logs {
    id: String,
    /// The number that `exec --detach` printed
    #[arg(long, value_name = "N")]
    command: Option<u64>,
    /// The output of its setup
    #[arg(long, conflicts_with = "command")]
    setup: bool,
    #[command(flatten)]
    format: Format,
}

impl Logs {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        if self.setup {
            return print_setup(&client, &self.id, self.format).await;
        }
        let Some(command) = self.command else {
            let console = client.get(&["sandboxes", &self.id, "console"]).call().await?.bytes().await?;
            if self.format.json {
                return self
                    .format
                    .print(&serde_json::json!({ "console": String::from_utf8_lossy(&console) }), |_| {
                        String::new()
                    });
            }
            return print_log(&console);
        };
        let status: CommandStatus =
            client.get(&["sandboxes", &self.id, "commands", &command.to_string()]).read().await?;
        if self.format.json {
            return self.format.print(&status, |_| String::new());
        }
        print_log(status.stdout.as_bytes())?;
        std::io::stderr().write_all(output::clean(&status.stderr).as_bytes()).map_err(output::unwritable)?;
        if status.stdout_truncated || status.stderr_truncated {
            output::notice("earlier output is no longer kept");
        }
        output::notice(
            &status.exit_code.map_or("it is still running".into(), |code| format!("it exited with {code}")),
        );
        Ok(())
    }
}

fn print_log(log: &[u8]) -> Result<()> {
    match std::io::stdout().is_terminal() {
        true => output::bytes(output::clean(&String::from_utf8_lossy(log).replace('\r', "")).as_bytes()),
        false => output::bytes(log),
    }
}
