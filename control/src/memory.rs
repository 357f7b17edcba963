//! How much memory the host really has left: the machine's, or less where a cgroup limits the daemon.

use std::path::{Path, PathBuf};

use crate::{Error, Result};

const MEMINFO: &str = "/proc/meminfo";
const CGROUPS: &str = "/sys/fs/cgroup";

pub struct HostMemory {
    /// The daemon's cgroups that have a limit, with that limit.
    limits: Vec<(PathBuf, u64)>,
    total: u64,
}

impl HostMemory {
    pub fn find() -> Result<Self> {
        let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = Path::new(CGROUPS)
            .join(membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
        let limited = |group: &Path| Some((group.to_owned(), number(&group.join("memory.max"), "").ok()??));
        let limits: Vec<_> =
            own.ancestors().take_while(|group| group.starts_with(CGROUPS)).filter_map(limited).collect();
        let machine = number(Path::new(MEMINFO), "MemTotal:")?.unwrap_or(0) << 10;
        Ok(Self { total: limits.iter().map(|&(_, limit)| limit).fold(machine, u64::min), limits })
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn available(&self) -> Result<u64> {
        let mut available = number(Path::new(MEMINFO), "MemAvailable:")?.unwrap_or(0) << 10;
        for (group, limit) in &self.limits {
            let stat = |key| Result::<u64>::Ok(number(&group.join("memory.stat"), key)?.unwrap_or(0));
            let reclaimable = stat("inactive_file ")? + stat("active_file ")?;
            let used = number(&group.join("memory.current"), "")?.unwrap_or(0).saturating_sub(reclaimable);
            available = available.min(limit.saturating_sub(used));
        }
        Ok(available)
    }
}

/// The memory that would come back if a process ended.
pub(crate) fn private_bytes(pid: u32) -> u64 {
    number(Path::new(&format!("/proc/{pid}/status")), "RssAnon:").ok().flatten().unwrap_or(0) << 10
}

/// The number on the first line of a kernel file that starts with `key`.
fn number(file: &Path, key: &str) -> Result<Option<u64>> {
    let text = std::fs::read_to_string(file).map_err(Error::file("reading", file))?;
    Ok(text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok()))
}
