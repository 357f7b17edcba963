//! The machine that QEMU emulates, and the start of the keeper that runs it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use slipway_bridge::{PLAN, Plan, UPLINK_ADDRESS, UPLINK_DNS, UPLINK_GATEWAY, UPLINK_NETWORK, UPLINK_PREFIX};
use slipway_images::Emulator;

use crate::shares::{Access, Layout};
use crate::{At, Config, Error};

const LOG: &str = "log";
const CONSOLE: &str = "console";
const MINIMUM_MIB: u64 = 512;

/// One CPU, because with two the emulator has races that crash or hang guests. Mitigations would protect
/// nothing: an emulated CPU does not speculate.
const MACHINE: &str = "-nodefaults -no-user-config -no-reboot -display none -accel tcg -smp 1 \
    -machine q35,memory-backend=ram,sata=off,smbus=off,i8042=off,smm=off -cpu EPYC,+svm,+npt \
    -chardev socket,id=link,fd=0 -device virtio-serial-pci,max_ports=2 -device virtserialport,chardev=link \
    -device virtio-net-pci,netdev=uplink,romfile=";
/// The emulator does not see virtiofsd write to memory. Unless the kernel clears each page that it reuses, the
/// emulator goes on running its translation of the code that the page held before.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable \
    nowatchdog init_on_alloc=1 cryptomgr.notests -- init";

pub(crate) fn plan(config: &Config, emulator: &Emulator, layout: &Layout) -> Result<Plan, Error> {
    let mebibytes = config.memory.unwrap_or_else(default_memory) >> 20;
    if mebibytes < MINIMUM_MIB {
        return Err(Error::TooLittleMemory { minimum: MINIMUM_MIB, given: mebibytes });
    }
    let mut options = format!(
        "{MACHINE} -serial file:{CONSOLE} -m {mebibytes}M \
         -object memory-backend-memfd,id=ram,size={mebibytes}M,share=on \
         -netdev user,id=uplink,ipv6=off,net={UPLINK_NETWORK}/{UPLINK_PREFIX},host={UPLINK_GATEWAY},\
         dns={UPLINK_DNS},dhcpstart={UPLINK_ADDRESS}"
    );
    let mut file_servers = Vec::new();
    for (mount, access) in &layout.folders {
        let tag = &mount.tag;
        options += &format!(
            " -chardev socket,id={tag},path={tag} -device vhost-user-fs-pci,chardev={tag},tag={tag}"
        );
        file_servers.push((tag.into(), file_server(emulator, &mount.path, *access)));
    }
    let mut qemu = words(&emulator.qemu, &options);
    qemu.extend(["-append".into(), format!("tsc_early_khz={} {KERNEL_ARGUMENTS}", tsc_khz()).into()]);
    qemu.extend(["-kernel".into(), emulator.vmlinux.clone().into()]);
    qemu.extend(["-initrd".into(), emulator.initramfs.clone().into()]);
    let ends_with_process = (!config.outlives_caller).then(std::process::id);
    Ok(Plan { qemu, file_servers, ends_with_process, temporary_home: None })
}

/// The rate of this machine's time stamp counter, which the emulated CPU shares. The kernel's own first measurement
/// can be 500 ppm off, and KVM keeps that one: guests' timers then stall, and saved memory is refused.
#[expect(unsafe_code, reason = "reads the time stamp counter")]
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 CPU has the instruction.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    let reading = || {
        let tries = (0..16).map(|_| (ticks(), Instant::now(), ticks()));
        tries.min_by_key(|(before, _, after)| after.abs_diff(*before)).expect("there are tries")
    };
    let (first, began, _) = reading();
    std::thread::sleep(Duration::from_millis(20));
    let (last, ended, _) = reading();
    u128::from(last.abs_diff(first)) * 1_000_000 / (ended - began).as_nanos()
}

fn file_server(emulator: &Emulator, folder: &Path, access: Access) -> Vec<OsString> {
    let mode = match access {
        Access::ReadOnly => "--cache=always --readonly",
        Access::Coherent => "--cache=auto",
        Access::Cached => "--cache=always",
    };
    // Root inside is this user outside. virtiofsd's own sandbox would need user namespaces.
    let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let all = u32::MAX;
    let options = format!(
        "--fd=0 --sandbox=none --log-level=error --rlimit-nofile=0 --no-announce-submounts {mode} \
         --translate-uid=squash-guest:0:{uid}:{all} --translate-uid=host:{uid}:0:1 \
         --translate-gid=squash-guest:0:{gid}:{all} --translate-gid=host:{gid}:0:1 --shared-dir"
    );
    let mut command = words(&emulator.virtiofsd, &options);
    command.push(folder.into());
    command
}

fn words(launcher: &[PathBuf], options: &str) -> Vec<OsString> {
    launcher.iter().map(OsString::from).chain(options.split_whitespace().map(OsString::from)).collect()
}

/// Half of what this machine or container has. It is taken only as the emulated host touches it.
fn default_memory() -> u64 {
    let info = rustix::system::sysinfo();
    let machine = info.totalram * u64::from(info.mem_unit);
    let container = fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    container.and_then(|limit| limit.trim().parse().ok()).map_or(machine, |limit| machine.min(limit)) / 2
}

pub(crate) fn spawn_keeper(
    bridge: &Path,
    plan: &Plan,
    folder: &Path,
    listener: OwnedFd,
) -> Result<(), Error> {
    slipway_bridge::encode(plan)
        .and_then(|plan| fs::write(folder.join(PLAN), plan))
        .at("writing in", folder)?;
    File::create(folder.join(CONSOLE)).at("writing in", folder)?;
    let log = File::create(folder.join(LOG)).at("writing in", folder)?;
    let mut keeper = tokio::process::Command::new(bridge);
    keeper.arg("keeper").current_dir(folder).env_clear().stdin(listener).stdout(Stdio::null()).stderr(log);
    keeper.spawn().map(drop).at("starting", bridge)
}

/// The last that QEMU, the keeper and the kernel said.
pub(crate) fn last_words(folder: &Path) -> String {
    let mut words = format!("see {}", folder.display());
    for name in [LOG, CONSOLE] {
        let said = fs::read(folder.join(name)).unwrap_or_default();
        let said = String::from_utf8_lossy(&said);
        let lines: Vec<_> = said.lines().filter(|line| !line.contains("TCG doesn't support")).collect();
        words.extend(lines[lines.len().saturating_sub(30)..].iter().flat_map(|line| ["\n", line]));
    }
    words
}

#[cfg(test)]
mod tests {
    #[test]
    fn two_hosts_are_told_rates_that_kvm_takes_for_the_same() {
        const TOLERANCE_PPM: u128 = 250;
        let (first, second) = (super::tsc_khz(), super::tsc_khz());
        assert!(first > 0 && first.abs_diff(second) * 1_000_000 / first < TOLERANCE_PPM, "{first}, {second}");
    }
}
