//! What a sandbox may reach and what may reach it, and streams to its ports.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use slipway_guest_agent::protocol::{Command, Exit, Stdin};
use slipway_net::{Addresses, Network, Outside, Policy};
use tokio::net::UnixStream;
use url::Url;

use crate::database::now;
use crate::home::variable;
use crate::{Caller, Config, Control, Error, Guest, Refusal, Result, Sandbox, describe};

const MAX_RULES: usize = 100;
const CONNECT_LIMIT: Duration = Duration::from_secs(60);
const SCRIPT_LIMIT: Duration = Duration::from_secs(120);

/// Where guests keep the operator's certificate authorities.
const AUTHORITIES: &str = "/usr/local/share/ca-certificates/slipway.crt";
const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Does by hand what `update-ca-certificates` does in seconds, and only once for each disk.
const TRUST: &str = r#"set -e; new=$(cat)
[ -f "$1" ] && [ "$(cat "$1")" = "$new" ] && exit
mkdir -p "${1%/*}" "${2%/*}"; printf '\n%s\n' "$new" >>"$2"; printf '%s\n' "$new" >"$1""#;

/// A sandbox's own rules. Its forks inherit them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkRules {
    pub outbound: Policy,
    /// Refuses SSH and forwarded ports. Commands, files and hosted ports still work.
    pub inbound_closed: bool,
    pub updated_at: Option<Timestamp>,
    /// Its environment's policy, which is `outbound` unless it has been given its own.
    inherited: Policy,
    is_own: bool,
}

/// What is left out stays as it is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkChange {
    pub outbound: Option<Policy>,
    /// Goes back to the environment's policy.
    pub inherit: bool,
    pub inbound_closed: Option<bool>,
}

impl NetworkChange {
    /// With what it leaves out taken from an earlier one.
    pub fn over(self, earlier: Option<Self>) -> Self {
        let Self { outbound, inbound_closed, .. } = earlier.unwrap_or_default();
        Self {
            outbound: self.outbound.or(outbound.filter(|_| !self.inherit)),
            inherit: false,
            inbound_closed: self.inbound_closed.or(inbound_closed),
        }
    }
}

impl From<NetworkChange> for NetworkRules {
    fn from(change: NetworkChange) -> Self {
        let mut rules = Self::default();
        rules.inherit(Some(&change));
        rules
    }
}

impl NetworkRules {
    /// Takes an environment's rules. They can close the inbound side, and never open it.
    pub(crate) fn inherit(&mut self, rules: Option<&NetworkChange>) {
        self.inherited = rules.and_then(|rules| rules.outbound.clone()).unwrap_or_default();
        self.inbound_closed |= rules.is_some_and(|rules| rules.inbound_closed == Some(true));
        if !self.is_own {
            self.outbound = self.inherited.clone();
        }
    }

    pub(crate) fn apply(&mut self, change: &NetworkChange) -> Result<()> {
        if let Some(Policy::Allow(rules)) = &change.outbound
            && !(1..=MAX_RULES).contains(&rules.len())
        {
            let message = format!("an allow list has 1 to {MAX_RULES} entries, not {}", rules.len());
            return Err(Error::invalid("invalid_network_policy", message));
        }
        if let Some(outbound) = &change.outbound {
            (self.outbound, self.is_own) = (outbound.clone(), true);
        } else if change.inherit {
            (self.outbound, self.is_own) = (self.inherited.clone(), false);
        }
        self.inbound_closed = change.inbound_closed.unwrap_or(self.inbound_closed);
        self.updated_at = Some(now());
        Ok(())
    }
}

/// The daemon's network, as the operator has set it up.
pub(crate) fn open(config: &Config) -> Result<Network> {
    let proxy = config.settings.proxy.as_deref().map(|text| {
        Url::parse(text).ok().filter(|url| url.scheme() == "http").ok_or_else(|| Error::Settings {
            path: config.home.settings().display().to_string(),
            problem: "proxy must be a URL like http://host:3128".into(),
        })
    });
    let settings = slipway_net::Settings { proxy: proxy.transpose()?, ..config.settings.network.clone() };
    let service = |name: &str| {
        let url = Url::parse(&variable(name)?).ok()?;
        let port = url.port_or_known_default().unwrap_or(5432);
        Some((url.host_str()?.trim_matches(['[', ']']).to_owned(), port))
    };
    let services = ["SLIPWAY_DATABASE", "AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"];
    let outside = Outside {
        device: slipway_emulated_host::uplink(),
        host_addresses: slipway_emulated_host::host_addresses,
        services: services.into_iter().filter_map(service).collect(),
    };
    Ok(Network::new(settings, outside))
}

impl Guest {
    /// A stream to a TCP port, at the guest's address or else on its loopback.
    pub(crate) async fn connect(&self, port: u16, loopback_only: bool) -> Result<UnixStream> {
        self.ask("accept a connection", CONNECT_LIMIT, |agent| agent.connect(port, loopback_only)).await
    }

    /// Runs a script of ours with `sh`, and returns what it printed. `task` reads like "add the key".
    pub(crate) async fn script(
        &self,
        task: &'static str,
        user: Option<&str>,
        script: &str,
        arguments: &[&str],
        input: Vec<u8>,
    ) -> Result<String> {
        let argv = ["/bin/sh", "-c", script, "sh"].into_iter().chain(arguments.iter().copied());
        let command =
            Command { user: user.map(Into::into), stdin: Stdin::Bytes(input), ..Command::argv(argv) };
        let finished = self.ask(task, SCRIPT_LIMIT, |agent| agent.run(command, 500)).await?;
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if !matches!(finished.exit, Exit::Code(0)) {
            let message = format!("the guest could not {task}: {}", text(&finished.stderr));
            return Err(Error::conflict("sandbox_direct_failed", message));
        }
        Ok(text(&finished.stdout))
    }
}

impl Sandbox {
    pub fn address(&self) -> Ipv4Addr {
        Addresses::of(&self.id).guest
    }

    pub(crate) fn check_inbound(&self) -> Result<()> {
        if !self.network.inbound_closed {
            return Ok(());
        }
        let message = format!("the network policy of {} lets neither SSH nor forwarded ports in", self.id);
        Err(Error::refused(Refusal::Forbidden, "inbound_closed", message))
    }
}

impl Control {
    /// When this returns, a running sandbox has lost the connections that the new rules forbid.
    pub async fn set_network(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        rules: NetworkChange,
    ) -> Result<Sandbox> {
        let mut change = self.edit_for(caller, id).await?;
        change.network.apply(&rules)?;
        change.commit().await
    }

    /// A stream to one of a sandbox's ports, and a future that ends when the stream must be cut.
    pub async fn forward(
        &self,
        caller: &Caller,
        id: &str,
        port: u16,
    ) -> Result<(UnixStream, impl Future<Output = ()> + use<>)> {
        let sandbox = self.find(caller, id).await?;
        sandbox.check_inbound()?;
        let stream = self.guest_of(&sandbox).await?.connect(port, false).await?;
        Ok((stream, self.inbound_ends(&sandbox.id)))
    }

    /// Ends when the sandbox closes its inbound side or leaves this host.
    pub(crate) fn inbound_ends(&self, id: &str) -> impl Future<Output = ()> + use<> {
        let slot = self.slot(id);
        async move {
            if let Some(slot) = slot {
                slot.until(|held| (held.closed || held.record.network.inbound_closed).then_some(())).await;
            }
        }
    }

    /// For programs that bring authorities of their own, and would ignore the system's.
    pub(crate) fn trust_variables(&self) -> Vec<(String, String)> {
        let variables =
            [("NODE_EXTRA_CA_CERTS", AUTHORITIES), ("REQUESTS_CA_BUNDLE", BUNDLE), ("SSL_CERT_FILE", BUNDLE)];
        let wanted = variables.into_iter().filter(|_| self.config.settings.ca_file.is_some());
        wanted.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// Has a guest trust the operator's certificate authorities. What went wrong is a warning, because an
    /// image need not have a shell.
    pub(crate) async fn trust_authorities(&self, guest: &Guest) -> Option<String> {
        let file = self.config.settings.ca_file.as_ref()?;
        let trust = async {
            let pem = tokio::fs::read_to_string(file).await.map_err(Error::file("reading", file))?;
            let task = "trust the operator's certificate authorities";
            guest.script(task, Some("0"), TRUST, &[AUTHORITIES, BUNDLE], certificates(&pem).into()).await
        };
        trust.await.err().map(|error| describe(&error))
    }
}

/// Leaves out all else in a PEM file, which could be a private key.
fn certificates(pem: &str) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let bodies = pem.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    bodies.map(|body| format!("{BEGIN}{body}{END}\n")).collect()
}
