//! What makes one sandbox differ from its copies: in the kernel, and in files.
//!
//! Each file is compared with what it should hold and written only if it differs, so a crash at any point
//! is repaired by the next start, and a resume writes nothing.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::time::ClockId;

use super::boot::set;
use crate::agent::commands::Commands;
use crate::agent::failure::{Context, Result, invalid, log};
use crate::agent::{lock, sys};
use crate::protocol::{Command, Exit, Identity, Network};

const OURS: &str = "# written by slipway";
const HOST_KEY: &str = "/etc/ssh/ssh_host_ed25519_key";
/// A link whose target is the id of the sandbox that the host keys belong to.
const KEY_OWNER: &str = "/etc/ssh/.slipway-owner";
const KEYGEN: &str = "/usr/bin/ssh-keygen";

/// The kernel's side of an identity, with its descriptors opened ahead of time.
pub(super) struct Kernel {
    random: File,
    socket: OwnedFd,
    network: Mutex<Option<Network>>,
}

impl Kernel {
    pub(super) fn new() -> Result<Self> {
        let socket =
            rustix::net::socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
                .context("opening a socket")?;
        sys::bring_up(&socket, c"lo").context("bringing up lo")?;
        // The network carries IPv4 alone, and looking for an IPv6 router would wake the guest for ever.
        log(set("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1"));
        log(sys::bring_up(&socket, c"eth0").context("bringing up eth0"));
        let random = File::open("/dev/urandom").context("opening /dev/urandom")?;
        Ok(Self { random, socket, network: Mutex::new(None) })
    }

    pub(super) fn apply(&self, identity: &Identity) -> Result {
        set_clock(identity.now)?;
        sys::reseed(&self.random, identity.entropy).context("reseeding the kernel's generator")?;
        let name = &identity.hostname;
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        {
            return Err(invalid(format!("{name:?} is no host name")));
        }
        rustix::system::sethostname(name.as_bytes()).context("setting the host name")?;
        let mut current = lock(&self.network);
        if let Some(network) = identity.network.filter(|network| Some(*network) != *current) {
            let mask = Ipv4Addr::from_bits(!u32::MAX.unbounded_shr(network.prefix.into()));
            sys::set_address(&self.socket, c"eth0", network.address, mask).context("setting the address")?;
            match sys::add_default_route(&self.socket, network.gateway) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                other => other.context("setting the default route")?,
            }
            *current = Some(network);
        }
        Ok(())
    }

    pub(super) fn address(&self) -> Option<Ipv4Addr> {
        lock(&self.network).map(|network| network.address)
    }
}

pub(super) fn set_clock(now: SystemTime) -> Result {
    let time = now.duration_since(SystemTime::UNIX_EPOCH).ok().and_then(|time| time.try_into().ok());
    rustix::time::clock_settime(ClockId::Realtime, time.ok_or_else(|| invalid("the time is out of range"))?)
        .context("setting the clock")
}

/// Gives a disk that no sandbox has used yet what every command counts on.
pub(super) fn adopt_image() -> Result {
    if fs::read("/etc/hosts").is_ok_and(|hosts| String::from_utf8_lossy(&hosts).contains(OURS)) {
        return Ok(());
    }
    for (folder, mode) in [("/etc", 0o755), ("/tmp", 0o1777), ("/root", 0o700)] {
        if fs::create_dir(folder).is_ok() {
            rustix::fs::chmod(folder, mode.into()).context(format_args!("making {folder}"))?;
        }
    }
    // It names the resolver of the machine that built the image.
    let _ = fs::remove_file("/etc/resolv.conf");
    Ok(())
}

/// Returns a result for each file, since none of them should keep the others from being written.
pub(super) fn write_files(
    hostname: &str,
    machine_id: Option<[u8; 16]>,
    dns: Option<Ipv4Addr>,
) -> [Result; 4] {
    let machine_id = machine_id.map(|id| format!("{:032x}\n", u128::from_be_bytes(id)));
    [
        update("/etc/machine-id", |_| machine_id.unwrap_or_else(|| format!("{:032}\n", 0))),
        update("/etc/hostname", |_| format!("{hostname}\n")),
        update("/etc/hosts", |old| hosts(old, hostname)),
        update("/etc/resolv.conf", |old| resolver(old, dns)),
    ]
}

fn hosts(old: &str, hostname: &str) -> String {
    let mut hosts: String =
        old.lines().filter(|line| !line.ends_with(OURS)).flat_map(|line| [line, "\n"]).collect();
    if !hosts.split_whitespace().any(|word| word == "localhost") {
        hosts.insert_str(0, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n");
    }
    hosts + &format!("127.0.1.1\t{hostname} {OURS}\n")
}

/// Only our own line is replaced, and a file from which the user has removed it is left alone.
fn resolver(old: &str, dns: Option<Ipv4Addr>) -> String {
    let ours = |dns| format!("{OURS}: the next line is replaced at each start\nnameserver {dns}\n");
    let mut lines = old.splitn(3, '\n');
    match (lines.next(), lines.nth(1), dns) {
        _ if old.is_empty() => ours(dns.unwrap_or(Ipv4Addr::LOCALHOST)),
        (Some(first), rest, Some(dns)) if first.starts_with(OURS) => ours(dns) + rest.unwrap_or_default(),
        _ => old.into(),
    }
}

/// Writes in place: a new file or a truncated one would make ext4 allocate and flush on the way to ready.
pub(super) fn update(path: &str, change: impl FnOnce(&str) -> String) -> Result {
    let open = || OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path);
    let write = || {
        let file = open().or_else(|error| match error.kind() {
            // A link into a `/run` that only some service would fill.
            ErrorKind::NotFound => fs::remove_file(path).and_then(|()| open()),
            _ => Err(error),
        })?;
        let mut old = Vec::with_capacity(1024);
        (&file).take(u64::MAX).read_to_end(&mut old)?;
        let new = change(&String::from_utf8_lossy(&old));
        if new.as_bytes() != old {
            file.write_all_at(new.as_bytes(), 0)?;
        }
        if new.len() < old.len() { file.set_len(new.len() as u64) } else { io::Result::Ok(()) }
    };
    write().context(format_args!("writing {path}"))
}

/// Deletes the SSH host keys unless they are known to be this sandbox's own.
pub(super) fn drop_foreign_host_keys(sandbox: &str) -> Result {
    if fs::read_link(KEY_OWNER).is_ok_and(|owner| owner == Path::new(sandbox)) {
        return Ok(());
    }
    for entry in fs::read_dir("/etc/ssh").into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(b"ssh_host_") {
            fs::remove_file(entry.path()).context("deleting another sandbox's SSH host key")?;
        }
    }
    Ok(())
}

/// Makes the host key if there is none, and returns its public half; or `None` if the image has no SSH.
///
/// The key is on the disk before its owner is recorded, and until then every start deletes it. So whenever
/// the power goes, a key that is kept is whole and was made in this sandbox.
pub(super) fn ensure_host_key(commands: &Commands, sandbox: &str) -> Result<Option<String>> {
    if !Path::new(KEYGEN).exists() {
        return Ok(None);
    }
    let public = format!("{HOST_KEY}.pub");
    if !Path::new(HOST_KEY).exists() {
        let mut keygen =
            Command::argv([KEYGEN, "-q", "-t", "ed25519", "-N", "", "-C", sandbox, "-f", HOST_KEY]);
        keygen.timeout = Some(Duration::from_secs(60));
        match commands.run_quietly(keygen)? {
            Exit::Code(0) => {}
            exit => return Err(invalid(format!("ssh-keygen ended with status {}", exit.shell_status()))),
        }
    }
    if !fs::read_link(KEY_OWNER).is_ok_and(|owner| owner == Path::new(sandbox)) {
        for path in [HOST_KEY, &public] {
            File::open(path).and_then(|key| key.sync_all()).context(format_args!("writing {path}"))?;
        }
        let _ = fs::remove_file(KEY_OWNER);
        symlink(sandbox, KEY_OWNER).context("recording whose the SSH host key is")?;
    }
    let line = fs::read_to_string(&public).context(format_args!("reading {public}"))?;
    Ok(Some(line.split_whitespace().take(2).collect::<Vec<_>>().join(" ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_host_name_replaces_only_our_line() {
        let edited = hosts("", "first") + "192.0.2.7 db\n";
        let again = hosts(&edited, "second");
        assert!(again.contains("192.0.2.7 db\n") && again.contains("second") && !again.contains("first"));
        assert_eq!(again.matches("127.0.0.1").count(), 1);
        assert_eq!(hosts(&again, "second"), again);
    }

    #[test]
    fn the_users_resolver_settings_are_kept() {
        let (old, new) = (Some(Ipv4Addr::new(192, 0, 2, 1)), Some(Ipv4Addr::new(192, 0, 2, 2)));
        let edited = resolver("", old) + "search example.test\n";
        assert_eq!(resolver(&edited, new), resolver("", new) + "search example.test\n");
        assert_eq!(resolver("nameserver 192.0.2.9\n", new), "nameserver 192.0.2.9\n");
    }
}
