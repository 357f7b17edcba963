//! SSH to a sandbox: authorizing a key, and a port of the host that leads to the guest's own server.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use slipway_emulated_host::Exposed;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::guest::START_LIMIT;
use crate::{Caller, Control, Error, Result, Sandbox};

const PORT: u16 = 22;
const MAX_KEY: usize = 8192;
const MAX_SESSIONS: usize = 256;

/// Keys are marked with their sandbox, so that those which came with a fork's disk can be dropped.
const AUTHORIZE: &str = r#"set -e; umask 077; mkdir -p ~/.ssh; cd ~/.ssh; : >>authorized_keys
if ! grep -qxF "$1 slipway:$2" authorized_keys; then
  exec 9<.; ! command -v flock >/dev/null || flock 9
  kept=$(sed "/ slipway:$2\$/b;/ slipway:bx_[a-z0-9]*\$/d" authorized_keys)
  printf '%s\n' ${kept:+"$kept"} "$1 slipway:$2" >authorized_keys
fi; id -un"#;

#[derive(Debug)]
pub struct SshAccess {
    pub sandbox: String,
    pub user: String,
    /// Like `ssh-ed25519 AAAA...`.
    pub host_key: String,
    /// The host and port for a client that cannot go through the API.
    pub endpoint: Option<(String, u16)>,
}

/// The open port of each sandbox that has one.
#[derive(Default)]
pub(crate) struct Endpoints(Mutex<HashMap<String, SocketAddr>>);

/// `TYPE BASE64`, if `line` starts with an OpenSSH public key. Options and comments are not kept.
fn public_key(line: &str) -> Option<String> {
    let mut words = line.split_whitespace();
    let (kind, encoded) = (words.next()?, words.next()?);
    let blob = base64::prelude::BASE64_STANDARD.decode(encoded).ok()?;
    let named = [&(kind.len() as u32).to_be_bytes(), kind.as_bytes()].concat();
    let plain = kind.bytes().all(|c| c.is_ascii_alphanumeric() || b"-@.".contains(&c));
    let one_line = line.len() <= MAX_KEY && line.trim().lines().count() == 1;
    (plain && one_line && blob.len() > named.len() && blob.starts_with(&named))
        .then(|| format!("{kind} {encoded}"))
}

impl Control {
    /// Lets the holder of a key in as the sandbox's default user. Returns when its server answers.
    pub async fn authorize_key(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        key: &str,
        endpoint: bool,
    ) -> Result<SshAccess> {
        let key = public_key(key).ok_or_else(|| {
            Error::invalid("invalid_ssh_key", "send one OpenSSH public key, like `ssh-ed25519 AAAA...`")
        })?;
        let sandbox = self.find(caller, id).await?;
        sandbox.check_inbound()?;
        let guest = self.guest_of(&sandbox).await?;
        let host_key = guest.ask("make its SSH host key", START_LIMIT, |agent| agent.ssh_host_key()).await?;
        let user =
            guest.script("authorize the key", None, AUTHORIZE, &[&key, &sandbox.id], Vec::new()).await?;
        guest.ask("start its services", 2 * START_LIMIT, |agent| agent.wait_services()).await?;
        // Both go into the caller's SSH configuration, and the guest may be hostile.
        let is_name =
            crate::request::is_word(&user, 64, |first| first.is_ascii_alphanumeric() || first == '_', "._-");
        let host_key = public_key(&host_key).filter(|_| is_name).ok_or_else(|| {
            Error::conflict("sandbox_direct_failed", "the guest gave an unusable host key or user name")
        })?;
        let endpoint = if endpoint { Some(self.ssh_endpoint(&sandbox).await?) } else { None };
        Ok(SshAccess { sandbox: sandbox.id, user, host_key, endpoint })
    }

    /// Listens beside the public URLs, for as long as the sandbox runs under this daemon.
    async fn ssh_endpoint(self: &Arc<Self>, sandbox: &Sandbox) -> Result<(String, u16)> {
        let hosting = &self.config.settings.hosting;
        let mut endpoints = self.ssh_endpoints.0.lock().await;
        let address = match endpoints.get(&sandbox.id) {
            Some(&address) => address,
            None => {
                let ip = hosting.listen.map_or(Ipv4Addr::LOCALHOST.into(), |address| address.ip());
                let exposed = tokio::task::spawn_blocking(move || slipway_emulated_host::expose(ip)).await?;
                let Exposed { listener, address, lease } = exposed.map_err(Error::Network)?;
                let listener = TcpListener::from_std(listener).map_err(Error::Network)?;
                let (control, id) = (self.clone(), sandbox.id.clone());
                tokio::spawn(async move {
                    tokio::select! {
                        () = control.inbound_ends(&id) => {}
                        () = control.accept_ssh(&id, listener) => {}
                    }
                    control.ssh_endpoints.0.lock().await.remove(&id);
                    drop(lease);
                });
                *endpoints.entry(sandbox.id.clone()).or_insert(address)
            }
        };
        let host = match address.ip() {
            // The domain of a fleet may lead to any of its hosts.
            ip if ip.is_unspecified() => {
                self.fleet_address().map_or_else(|| hosting.host_name(&sandbox.id, PORT), |ip| ip.to_string())
            }
            ip => ip.to_string(),
        };
        Ok((host, address.port()))
    }

    async fn accept_ssh(&self, id: &str, listener: TcpListener) {
        let mut sessions = JoinSet::new();
        loop {
            let Ok((mut client, _)) = listener.accept().await else {
                // Out of descriptors, until others are closed.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            while sessions.try_join_next().is_some() {}
            let guest = self.slot(id).and_then(|slot| slot.read(|held| held.guest.clone()));
            if let Some(guest) = guest.filter(|_| sessions.len() < MAX_SESSIONS) {
                sessions.spawn(async move {
                    client.set_nodelay(true).ok()?;
                    let mut server = guest.connect(PORT, false).await.ok()?;
                    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, 1 << 16, 1 << 16)
                        .await
                        .ok()
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_public_key_is_taken() {
        let key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";
        assert_eq!(public_key(&format!("{key} me@here\n")).unwrap(), key);
        let others =
            [format!("command=\"x\" {key}"), format!("{key}\n{key}"), key.replace("ssh-ed25519", "ssh-rsa")];
        for line in others.iter().map(String::as_str).chain(["", "-----BEGIN OPENSSH PRIVATE KEY-----"]) {
            assert_eq!(public_key(line), None, "{line}");
        }
    }
}
