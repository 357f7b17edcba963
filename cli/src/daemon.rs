//! `daemon` and `connect`.

use serde::Serialize;
use slipway_api::wire::DaemonStatus;
use slipway_control::units::format_size;
use slipway_emulated_host::EmulatedHost;

use crate::client::{Call, Client};
use crate::output::{self, Format, table};
use crate::{Error, Result, local};

#[derive(clap::Subcommand)]
pub(crate) enum Daemon {
    /// Say whether it runs, and where. Exits 1 if it does not
    Status(Format),
    /// Start it in the background, as any other verb would
    Start(Format),
    /// Save and stop every sandbox, then end it
    Stop,
}

#[derive(Serialize)]
struct Status {
    url: String,
    pid: Option<u32>,
    #[serde(flatten)]
    daemon: DaemonStatus,
}

impl Daemon {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Status(format) => status(format).await,
            Self::Start(format) => {
                Client::connect().await?;
                status(format).await
            }
            Self::Stop => stop().await,
        }
    }
}

async fn status(format: Format) -> Result<()> {
    let (client, pid) = match Client::remote()? {
        Some(client) => (client, None),
        None => match local::find().await? {
            (home, Some(running)) => (Client::local(&home, &running.address.url)?, Some(running.address.pid)),
            (home, None) => {
                let home = home.path().display();
                return Err(Error::Daemon(format!(
                    "no daemon serves {home}: `slipway daemon start` starts one"
                )));
            }
        },
    };
    let status = Status { url: client.url.to_string(), pid, daemon: client.get(&["daemon"]).read().await? };
    format.print(&status, |Status { url, daemon, .. }| {
        let [available, reserve] =
            [daemon.memory_available_bytes, daemon.memory_reserve_bytes].map(format_size);
        let facts = [
            ("url", url.clone()),
            ("version", daemon.version.clone()),
            ("hypervisor", daemon.hypervisor.clone()),
            ("kernel", daemon.kernel.clone().unwrap_or("not fetched yet".into())),
            (
                "sandboxes",
                format!("{} running, {} spare machines", daemon.running_sandboxes, daemon.spare_machines),
            ),
            ("memory", format!("{available} available, {reserve} in reserve")),
        ];
        table(facts.map(|(name, value)| [name.into(), value]))
    })
}

async fn stop() -> Result<()> {
    if let Some(client) = Client::remote()? {
        return client.post(&["daemon", "stop"]).call().await.map(drop);
    }
    let (home, mut running) = local::find().await?;
    if running.is_none() && local::has_machines(&home) {
        // Guests have outlived their daemon, and it takes one to save them.
        local::start_unless_running().await?;
        running = local::find_in(&home).await;
    }
    match running {
        Some(running) => {
            Client::local(&home, &running.address.url)?.post(&["daemon", "stop"]).call().await?;
            running.ended().await;
        }
        None => match EmulatedHost::attach(home.path()).await? {
            Some(host) => host.stop().await?,
            None => output::notice("no daemon was running"),
        },
    }
    Ok(())
}

#[derive(clap::Args)]
pub(crate) struct Connect {
    #[command(flatten)]
    format: Format,
}

impl Connect {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let variables = std::collections::BTreeMap::from([
            ("BOAT_API_BASE", client.url.as_str()),
            ("BOAT_API_KEY", &client.token),
        ]);
        self.format.print(&variables, |variables| {
            let line =
                |(name, value): (&&str, &&str)| format!("export {name}='{}'", value.replace('\'', r"'\''"));
            variables.iter().map(line).collect::<Vec<_>>().join("\n")
        })
    }
}
