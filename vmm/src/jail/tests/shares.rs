//! A machine with many busy threads gets no more of a CPU than one with a single thread.

use std::fs;
use std::io::{self, Read, Write};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Gid, Signal, Uid};
use rustix::thread::CpuSet;

use crate::jail::{Forked, Jail};

const THREADS: [usize; 2] = [6, 1];
const USER: u32 = 1000;
/// As a service manager would hand it to that user.
const DELEGATED: &str = "/sys/fs/cgroup/delegated";

/// Whether the machines had control groups, and whether their shares were about equal.
fn shares(daemon: &str) -> (bool, bool) {
    let printed = super::warm_parent(&["shares", daemon], Stdio::piped());
    let (grouped, ratio) = printed.trim().split_once(' ').unwrap();
    println!("{daemon}: {THREADS:?} threads got CPU time in the ratio {ratio}");
    (grouped == "true", ratio.parse::<f64>().unwrap() < 2.0)
}

#[test]
fn machines_share_a_cpu_equally_with_root_and_without() {
    if slipway_emulated_host::rerun_test_inside() {
        return;
    } else if !slipway_emulated_host::is_inside() {
        // This machine's scheduler is not the test's to set up.
        return assert_ne!(shares("as it is"), (true, false));
    }
    let group_sessions = |on| fs::write("/proc/sys/kernel/sched_autogroup_enabled", on).unwrap();
    group_sessions("0");
    assert_eq!(shares("as it is"), (true, true));
    fs::create_dir_all(format!("{DELEGATED}/daemon")).unwrap();
    for file in ["", "cgroup.procs", "cgroup.subtree_control"] {
        std::os::unix::fs::chown(format!("{DELEGATED}/{file}"), Some(USER), None).unwrap();
    }
    assert_eq!(shares("delegated"), (true, true));
    assert_eq!(shares("user"), (false, false));
    group_sessions("1");
    assert_eq!(shares("user"), (false, true));
}

fn cpu_time(pid: u32) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only the value that it is pointed at.
    unsafe {
        assert_eq!(libc::clock_getcpuclockid(pid as libc::pid_t, &raw mut clock), 0);
        assert_eq!(libc::clock_gettime(clock, &raw mut time), 0);
    }
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Has two jailed processes compete for one CPU.
pub(super) fn play(words: &[&str]) {
    if words == ["delegated"] {
        fs::write(format!("{DELEGATED}/daemon/cgroup.procs"), "0").unwrap();
    }
    if words != ["as it is"] {
        rustix::thread::set_thread_gid(Gid::from_raw(USER)).unwrap();
        rustix::thread::set_thread_uid(Uid::from_raw(USER)).unwrap();
    }
    let mut one = CpuSet::new();
    one.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &one).unwrap();
    let (mut news, mut tell) = io::pipe().unwrap();
    let mut jail = Some(Jail::new().unwrap());
    let machines = THREADS.map(|threads| match Jail::fork(&mut jail).unwrap() {
        Forked::Parent { pid, pidfd } => (pid, pidfd),
        Forked::Child(cell) => {
            let grouped = cell.close().unwrap().group.is_ok();
            for _ in 0..threads {
                std::thread::spawn(|| {
                    loop {
                        std::hint::black_box(())
                    }
                });
            }
            tell.write_all(&[grouped.into()]).unwrap();
            io::stdin().read_to_end(&mut Vec::new()).unwrap();
            std::process::exit(0);
        }
    });
    let mut grouped = [0; 2];
    news.read_exact(&mut grouped).unwrap();

    let times = || machines.each_ref().map(|(pid, _)| cpu_time(*pid));
    let before = times();
    let used = loop {
        std::thread::sleep(Duration::from_millis(100));
        let now = times();
        let used = [0, 1].map(|machine| now[machine] - before[machine]);
        if used[0] + used[1] > Duration::from_millis(700) {
            break used;
        }
    };
    for (_, pidfd) in machines {
        rustix::process::pidfd_send_signal(pidfd, Signal::KILL).unwrap();
    }
    println!("{} {:.2}", grouped == [1, 1], used[0].div_duration_f64(used[1]));
}
