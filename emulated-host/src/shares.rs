//! Which of the outer machine's files the emulated host sees: shared folders, and copies of small files.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use slipway_bridge::{File, Mount, UPLINK_DNS};

use crate::{At, Error};

/// Programs and their libraries. Most systems have made all but the first into links.
const SYSTEM_FOLDERS: [&str; 5] = ["/usr", "/bin", "/sbin", "/lib", "/lib64"];
/// What the C library and TLS clients read.
const SYSTEM_FILES: &str = "/etc/hosts /etc/nsswitch.conf /etc/passwd /etc/group /etc/localtime \
    /etc/ld.so.cache /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/cert.pem";

#[derive(Clone, Debug)]
pub enum Share {
    /// A folder that both sides may change. Inside, opening a file drops what was cached of it.
    Folder(PathBuf),
    /// A folder that is fast inside. New files from outside show there at once, but changes to old ones only
    /// after the next [`EmulatedHost::start`](crate::EmulatedHost::start).
    Cached(PathBuf),
    /// A small file, copied in at each start if it exists.
    Copy(PathBuf),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    ReadOnly,
    Coherent,
    Cached,
}

pub(crate) struct Layout {
    /// A folder comes before those inside it.
    pub(crate) folders: Vec<(Mount, Access)>,
    pub(crate) files: Vec<(PathBuf, File)>,
}

impl Layout {
    /// Creates the shared folders that are missing.
    pub(crate) fn new(shares: impl IntoIterator<Item = Share>) -> Result<Self, Error> {
        let system = SYSTEM_FOLDERS.into_iter().map(PathBuf::from).filter(|path| path.exists());
        let mut folders: Vec<_> = system.map(|path| (path, Access::ReadOnly)).collect();
        let mut copies: Vec<_> = SYSTEM_FILES.split_whitespace().map(PathBuf::from).collect();
        for share in shares {
            match share {
                Share::Folder(path) => folders.push((path, Access::Coherent)),
                Share::Cached(path) => folders.push((path, Access::Cached)),
                Share::Copy(path) => copies.push(path),
            }
        }

        let mut layout = Self { folders: Vec::new(), files: Vec::new() };
        let mut real_folders = BTreeMap::new();
        let mut aliases = BTreeMap::new();
        for (path, access) in folders {
            let real = fs::create_dir_all(&path).and_then(|()| path.canonicalize()).at("sharing", &path)?;
            aliases.insert(std::path::absolute(&path).at("sharing", &path)?, real.clone());
            real_folders.insert(real, access);
        }
        for (path, access) in real_folders {
            if layout.access(&path) != Some(access) {
                let tag = format!("share{}", layout.folders.len());
                layout.folders.push((Mount { tag, path, read_only: access == Access::ReadOnly }, access));
            }
        }
        for (alias, real) in aliases {
            if !layout.shows(&alias) {
                layout.files.push((alias, File::Symlink(real)));
            }
        }
        for path in copies {
            let path = std::path::absolute(&path).at("sharing", &path)?;
            if path.exists() && !layout.shows(&path) {
                let mode = fs::metadata(&path).at("reading", &path)?.permissions().mode();
                let contents = fs::read(&path).at("reading", &path)?;
                layout.files.push((path, File::Regular { mode, contents }));
            }
        }
        let contents = resolver(&fs::read_to_string("/etc/resolv.conf").unwrap_or_default()).into_bytes();
        layout.files.push(("/etc/resolv.conf".into(), File::Regular { mode: 0o644, contents }));
        Ok(layout)
    }

    fn access(&self, path: &Path) -> Option<Access> {
        self.folders.iter().rfind(|(mount, _)| path.starts_with(&mount.path)).map(|&(_, access)| access)
    }

    /// Whether this path leads into a shared folder. Nothing may be put there: it would change the original.
    fn shows(&self, path: &Path) -> bool {
        self.access(path).is_some() || self.files.iter().any(|(alias, _)| path.starts_with(alias))
    }
}

/// A server on the outer loopback or on IPv6 is reached through QEMU's own relay.
fn resolver(outer: &str) -> String {
    let line = |line: &str| match line.strip_prefix("nameserver").map(|rest| rest.trim().parse::<Ipv4Addr>())
    {
        Some(Ok(server)) if !server.is_loopback() => format!("{line}\n"),
        Some(_) => format!("nameserver {UPLINK_DNS}\n"),
        None => format!("{line}\n"),
    };
    outer.lines().map(line).collect()
}
