//! slipway as the machine's service: the package's settings, and what is said to systemd.
//!
//! The settings' file is root's alone, and every verb reads it, `serve` included. So root's commands mean the
//! service's home, bucket and database, and everyone else's mean their own.
#![allow(unsafe_code, reason = "sets variables before there is a second thread")]

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use slipway_control::dotenv;
use slipway_control::home::variable;

use crate::{Error, Result};

pub(crate) const HOME: &str = "/var/lib/slipway";
const CACHE: &str = "/var/cache/slipway";
const SETTINGS: &str = "/etc/default/slipway";
const UNIT: &str = "slipway.service";

static ADOPTED: AtomicBool = AtomicBool::new(false);

/// Takes the service's variables, unless a home or a daemon is named. The process must have one thread.
pub(crate) fn adopt_settings() -> Result<()> {
    if variable("SLIPWAY_HOME").or(variable("SLIPWAY_URL")).is_some() {
        return Ok(());
    }
    let text = match std::fs::read_to_string(SETTINGS) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            return Ok(());
        }
        text => text.map_err(Error::io(format!("reading {SETTINGS}")))?,
    };
    let given =
        dotenv::parse(&text, |_| None).map_err(|error| Error::Daemon(format!("{SETTINGS}: {error}")))?;
    let defaults = [("SLIPWAY_HOME", HOME), ("SLIPWAY_CACHE", CACHE)];
    for (name, value) in defaults.into_iter().chain(given.iter().map(|(name, value)| (&name[..], &value[..])))
    {
        // SAFETY: `main` calls this before it starts the runtime, so no other thread reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
    ADOPTED.store(true, Ordering::Relaxed);
    Ok(())
}

/// Whether this home's daemon is systemd's to start.
pub(crate) fn is_managed() -> bool {
    ADOPTED.load(Ordering::Relaxed) && Path::new("/run/systemd/system").exists()
}

/// Returns once the service is ready. It joins a start or a restart that is under way.
pub(crate) async fn start() -> Result<()> {
    crate::output::notice(&format!("waiting for {UNIT}"));
    let mut start = tokio::process::Command::new("systemctl");
    let status = start.args(["start", UNIT]).stdin(std::process::Stdio::null()).status().await;
    match status.map_err(Error::io("running systemctl"))?.success() {
        true => Ok(()),
        false => Err(Error::Daemon(format!("{UNIT} did not start: `journalctl -u slipway` says why"))),
    }
}

/// Tells systemd, if it started this daemon, that calls are answered.
pub(crate) fn say_ready() -> io::Result<()> {
    let Some(socket) = variable("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)
}
