//! `hosts`: the hosts of a fleet.

use reqwest::Method;
use slipway_api::wire::{Drained, FleetHost, FleetHosts, HostInfo, HostState};
use slipway_control::units::format_size;

use crate::client::{Call, Client};
use crate::output::{self, Format, relative, table};
use crate::{Error, Result};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Hosts {
    #[command(subcommand)]
    verb: Option<Verb>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Have nothing more start on a host, and move its sandboxes to others. Exits 1 if any stays
    Drain(One),
    /// Let sandboxes start on a host again
    Undrain(One),
    /// Forget a host that is stopped or lost, and give up what it had not saved
    Rm {
        #[command(flatten)]
        one: One,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Args)]
struct One {
    /// Its id or name
    host: String,
    #[command(flatten)]
    format: Format,
}

impl One {
    fn among(&self, hosts: &[HostInfo]) -> Result<String> {
        let mut named = hosts.iter().filter(|host| host.id == self.host || host.name == self.host);
        match (named.next(), named.next()) {
            (Some(host), None) => Ok(host.id.clone()),
            (None, _) => Err(Error::Daemon(format!("there is no host {:?}: see `slipway hosts`", self.host))),
            _ => Err(Error::Daemon(format!("several hosts are named {:?}: use an id", self.host))),
        }
    }
}

impl Hosts {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let FleetHosts { hosts } = client.get(&["hosts"]).read().await?;
        let (request, format) = match self.verb {
            None => return self.format.print(&hosts, |hosts| list(hosts)),
            Some(Verb::Drain(one)) => return drain(&client, &one.among(&hosts)?, one.format).await,
            Some(Verb::Undrain(one)) => (client.post(&["hosts", &one.among(&hosts)?, "undrain"]), one.format),
            Some(Verb::Rm { one, yes }) => {
                let id = one.among(&hosts)?;
                output::confirm(&format!("forget {id}, and any writes that only it has"), yes)?;
                (client.request(Method::DELETE, &["hosts", &id]), one.format)
            }
        };
        format.print(&request.read::<FleetHost>().await?.host, |_| String::new())
    }
}

async fn drain(client: &Client, id: &str, format: Format) -> Result<()> {
    let drained: Drained = client.post(&["hosts", id, "drain"]).follow().await?;
    format.print(&drained, |drained| drained.moved.join("\n"))?;
    drained.left.iter().for_each(|left| output::notice(&format!("{} was not moved: {}", left.id, left.why)));
    match drained.left.len() {
        0 => Ok(()),
        left => Err(Error::Daemon(format!("nothing more starts on {id}, but {left} could not be moved"))),
    }
}

fn list(hosts: &[HostInfo]) -> String {
    let row = |host: &HostInfo| {
        let is_up = host.state == HostState::Up;
        let memory = [host.memory_free_bytes, host.memory_total_bytes].map(format_size).join(" of ");
        [
            host.id.clone(),
            host.name.clone(),
            if is_up && host.draining { "draining" } else { host.state.name() }.into(),
            host.sandboxes.to_string(),
            if is_up { memory } else { String::new() },
            host.hypervisor.clone(),
            host.address.clone().unwrap_or_default(),
            if host.current { "this host".into() } else { relative(host.seen_at) },
        ]
    };
    let head = ["ID", "NAME", "STATE", "SANDBOXES", "FREE MEMORY", "HYPERVISOR", "ADDRESS", "SEEN"];
    table([head.map(String::from)].into_iter().chain(hosts.iter().map(row)))
}
