//! The list of processes, from `/proc`.

use std::cmp::Reverse;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use super::failure::{Context, Result};
use super::users;
use crate::protocol::{MAX_PROCESSES, Process, Processes};

const MAX_COMMAND: u64 = 2048;
const KERNEL_THREAD: u64 = 0x0020_0000;

pub(super) fn list() -> Result<Processes> {
    let entries = fs::read_dir("/proc").context("listing processes")?;
    let mut processes: Vec<_> =
        entries.filter_map(|entry| read(entry.ok()?.file_name().to_str()?.parse().ok()?)).collect();
    let total = processes.len().try_into().unwrap_or(u32::MAX);
    processes.sort_by_key(|process| Reverse(process.resident_bytes));
    processes.truncate(MAX_PROCESSES);
    let names = users::names();
    for process in &mut processes {
        describe(process, &names);
    }
    Ok(Processes { total, processes })
}

/// `None` for a kernel thread, or a process that has ended. Fields are numbered as in proc_pid_stat(5).
fn read(pid: u32) -> Option<Process> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let fields: Vec<_> = rest.split(' ').collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    (field(9)? & KERNEL_THREAD == 0 && fields[0] != "Z").then_some(Process {
        pid,
        parent: field(4)?.try_into().ok()?,
        user: String::new(),
        command: name.into(),
        resident_bytes: field(24)? * rustix::param::page_size() as u64,
        cpu_time: Duration::from_millis(
            (field(14)? + field(15)?) * 1000 / rustix::param::clock_ticks_per_second(),
        ),
    })
}

fn describe(process: &mut Process, names: &[(u32, String)]) {
    if let Ok(uid) = fs::metadata(format!("/proc/{}", process.pid)).map(|folder| folder.uid()) {
        process.user =
            names.iter().find(|(id, _)| *id == uid).map_or(uid.to_string(), |(_, name)| name.clone());
    }
    let mut line = Vec::new();
    let file = fs::File::open(format!("/proc/{}/cmdline", process.pid));
    if let Ok(1..) = file.and_then(|file| file.take(MAX_COMMAND).read_to_end(&mut line)) {
        process.command = String::from_utf8_lossy(&line).trim_end_matches('\0').replace('\0', " ");
    }
}
