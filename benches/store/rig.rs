//! A home with its daemon, the two NBD servers, and what they cost.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use serde_json::Value;

use crate::nbd::Nbd;

pub(crate) const BLOCK: usize = 4096;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;
/// The unit of the times in `/proc`.
const TICK: f64 = 0.01;

#[track_caller]
pub(crate) fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

pub(crate) fn noise(seed: &str, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Blocks of noise, each with a random offset in a disk of `size` bytes.
pub(crate) fn scatter(seed: &str, count: usize, size: usize) -> Vec<(usize, Vec<u8>)> {
    let place = |block: &[u8]| usize::from_le_bytes(block[..8].try_into().unwrap()) % (size / BLOCK) * BLOCK;
    noise(seed, count * BLOCK).chunks(BLOCK).map(|block| (place(block), block.into())).collect()
}

/// Seconds of CPU: with `first` 0 a process's own, with 2 those of the children that it has waited for.
fn times(pid: u32, first: usize) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(11 + first).take(2).map(|ticks| ticks.parse::<f64>().unwrap() * TICK).sum()
}

/// A line of a process's status, in MiB.
pub(crate) fn memory(pid: u32, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
}

/// So that no contender pays for what another left to be written.
pub(crate) fn settle() {
    output(Command::new("sync").args(["--file-system", env!("CARGO_TARGET_TMPDIR")]));
}

pub(crate) struct Rig {
    pub(crate) folder: tempfile::TempDir,
    hypervisor: &'static str,
    daemon: OnceLock<u32>,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with_hypervisor("none")
    }

    pub(crate) fn with_hypervisor(hypervisor: &'static str) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self { folder, hypervisor, daemon: OnceLock::new() }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn tool(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        let own = |name: &String| ["SLIPWAY_", "AWS_", "RESTIC_"].iter().any(|start| name.starts_with(start));
        for name in std::env::vars().map(|(name, _)| name).filter(|name| own(name) && name != "SLIPWAY_CACHE")
        {
            command.env_remove(name);
        }
        command.args(args).current_dir(self.folder.path());
        command
    }

    fn command(&self, args: &[&str]) -> Command {
        let binary = std::env::var("SLIPWAY_BENCH_BINARY").unwrap_or(env!("CARGO_BIN_EXE_slipway").into());
        let mut command = self.tool(&binary, args);
        command.env("SLIPWAY_HOME", self.path("home")).env("SLIPWAY_HYPERVISOR", self.hypervisor);
        command
    }

    #[track_caller]
    pub(crate) fn slipway(&self, args: &[&str]) -> String {
        output(&mut self.command(args))
    }

    pub(crate) fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.slipway(&[args, &["--json"]].concat())).unwrap()
    }

    pub(crate) fn stored_mib(&self) -> f64 {
        self.json(&["store", "stats"])["storedBytes"].as_f64().unwrap() / MIB as f64
    }

    pub(crate) fn daemon(&self) -> u32 {
        *self.daemon.get_or_init(|| self.json(&["daemon", "start"])["pid"].as_u64().unwrap() as u32)
    }

    /// The CPU that the daemon, and every program that has ended, have used so far.
    pub(crate) fn cpu(&self) -> f64 {
        times(self.daemon(), 0) + times(std::process::id(), 2)
    }

    /// Starts each contender that writes from the same state. In a virtual machine, the first touch of a page that
    /// has been free for a while can cost ten times the write, and would fall on whoever ran after a pause.
    pub(crate) fn level(&self) {
        settle();
        output(&mut self.tool("dd", &["if=/dev/zero", "of=ballast", "bs=1M", "count=1024"]));
        std::fs::remove_file(self.path("ballast")).unwrap();
    }

    pub(crate) fn serve(&self, disk: &str) -> Server {
        let (daemon, folder) = (Some(self.daemon()), tempfile::tempdir().unwrap());
        let mut command = self.command(&["disk", "serve", disk, "--socket"]);
        let mut process = command.arg(folder.path().join("nbd")).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(process.stdout.take().unwrap()).lines().next().expect("it serves").unwrap();
        Server { process, daemon, folder }
    }

    /// A new qcow2 overlay, with the options that make qemu fastest.
    pub(crate) fn overlay(&self, name: &str, backing: &str) {
        let format = Path::new(backing).extension().unwrap().to_str().unwrap();
        let options = "extended_l2=on,cluster_size=128k";
        output(
            &mut self.tool(
                "qemu-img",
                &["create", "-f", "qcow2", "-o", options, "-b", backing, "-F", format, name],
            ),
        );
    }

    pub(crate) fn qemu(&self, image: &str) -> Server {
        let folder = tempfile::tempdir().unwrap();
        let options =
            ["--format=qcow2", "--aio=io_uring", "--cache=writeback", "--persistent", "--shared=8", image];
        let mut process =
            self.tool("qemu-nbd", &options).arg("--socket").arg(folder.path().join("nbd")).spawn().unwrap();
        while Nbd::connect(&folder.path().join("nbd")).is_err() {
            assert!(process.try_wait().unwrap().is_none(), "qemu-nbd ended");
            std::thread::sleep(Duration::from_millis(2));
        }
        Server { process, daemon: None, folder }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let _stopped_if_it_ran = self.command(&["daemon", "stop"]).output();
    }
}

/// Dropping it ends it, and waits for that.
pub(crate) struct Server {
    pub(crate) process: Child,
    daemon: Option<u32>,
    folder: tempfile::TempDir,
}

impl Server {
    pub(crate) fn uri(&self) -> String {
        format!("nbd+unix:///?socket={}/nbd", self.folder.path().display())
    }

    pub(crate) fn client(&self) -> Nbd {
        Nbd::connect(&self.folder.path().join("nbd")).unwrap()
    }

    pub(crate) fn write(&self, blocks: &[(usize, Vec<u8>)]) {
        let mut client = self.client();
        blocks.iter().for_each(|(offset, bytes)| client.write(*offset, bytes).unwrap());
        client.flush().unwrap();
    }

    /// Of all its processes and threads, the kernel's io_uring workers among them.
    pub(crate) fn cpu(&self) -> f64 {
        self.daemon.into_iter().chain([self.process.id()]).map(|pid| times(pid, 0)).sum()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        output(Command::new("kill").arg(self.process.id().to_string()));
        self.process.wait().unwrap();
    }
}
