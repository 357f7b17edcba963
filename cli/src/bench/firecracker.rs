//! Drives Firecracker at its best: a configuration file for a boot, one API call for a restore, its files in
//! the page cache, and no polling.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rustix::fs::inotify;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, Command};

use super::Shape;

/// Room for the disk benchmark's file.
const ROOM: u64 = 1 << 30;

/// The program, and the same kernel and images that slipway's guests get.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Files {
    pub(super) program: PathBuf,
    pub(super) vmlinux: PathBuf,
    pub(super) command_line: String,
    /// The runner and the modules that it needs.
    pub(super) initramfs: PathBuf,
    /// slipway's own, for the modules that Docker loads.
    pub(super) modules: PathBuf,
    pub(super) minimal: PathBuf,
    pub(super) base: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub(super) struct Boot<'a> {
    pub(super) disk: &'a Path,
    pub(super) shape: Shape,
    /// `Sync` or `Async`.
    pub(super) engine: &'a str,
    /// Hands PID 1 to the image's init.
    pub(super) init: bool,
}

pub(super) struct Firecracker {
    files: Files,
    /// On the file system of slipway's home.
    work: PathBuf,
    with_modules: PathBuf,
}

pub(super) struct Vm {
    process: Child,
    /// Its sockets, in a place with a short path.
    folder: TempDir,
}

impl Firecracker {
    pub(super) fn new(files: Files, work: &Path) -> io::Result<Self> {
        // The kernel unpacks archives one after the other, so the runner replaces the agent.
        let with_modules = work.join("initramfs");
        std::fs::write(
            &with_modules,
            [std::fs::read(&files.modules)?, std::fs::read(&files.initramfs)?].concat(),
        )?;
        Ok(Self { files, work: work.into(), with_modules })
    }

    pub(super) async fn version(&self) -> io::Result<String> {
        let output = Command::new(&self.files.program).arg("--version").output().await?;
        Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().into())
    }

    /// A copy of an image, with room to write in it.
    pub(super) async fn disk(&self, name: &str, base: bool) -> io::Result<PathBuf> {
        let image = self.files.base.as_ref().filter(|_| base).unwrap_or(&self.files.minimal);
        let disk = self.work.join(name);
        let size = std::fs::copy(image, &disk)?;
        std::fs::set_permissions(&disk, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        std::fs::File::options().write(true).open(&disk)?.set_len(size + ROOM)?;
        let boot =
            Boot { disk: &disk, shape: Shape { vcpus: 1, memory_mib: 256 }, engine: "Sync", init: false };
        self.start(boot, " runner_grow=1", false).await?.end_cleanly().await?;
        Ok(disk)
    }

    /// Returns once the runner listens. `api` lets it be snapshotted.
    pub(super) async fn boot(&self, boot: Boot<'_>, api: bool) -> io::Result<Vm> {
        self.start(boot, if boot.init { " runner_init=1" } else { "" }, api).await
    }

    async fn start(&self, boot: Boot<'_>, words: &str, api: bool) -> io::Result<Vm> {
        let folder = TempDir::new()?;
        let config = json!({
            "boot-source": {
                "kernel_image_path": self.files.vmlinux,
                "initrd_path": if boot.init { &self.with_modules } else { &self.files.initramfs },
                "boot_args": format!("{} pci=off i8042.noaux i8042.nomux i8042.dumbkbd{words}", self.files.command_line),
            },
            // Like slipway's disk, it honours the guest's flushes.
            "drives": [{"drive_id": "disk", "path_on_host": boot.disk, "is_root_device": false,
                        "cache_type": "Writeback", "io_engine": boot.engine}],
            "machine-config": {"vcpu_count": boot.shape.vcpus, "mem_size_mib": boot.shape.memory_mib},
            "vsock": {"guest_cid": 3, "uds_path": "vsock"},
        });
        std::fs::write(folder.path().join("config"), config.to_string())?;
        let doorbell = UnixListener::bind(folder.path().join("vsock_1"))?;
        let api: &[&str] = if api { &["--api-sock", "api"] } else { &["--no-api"] };
        let mut vm = self.spawn(folder, &[&["--config-file", "config"], api].concat())?;
        vm.unless_it_ends(doorbell.accept()).await?;
        Ok(vm)
    }

    /// Starts a process and loads a snapshot, with its memory mapped from the file.
    pub(super) async fn restore(&self, snapshot: &str) -> io::Result<Vm> {
        let folder = TempDir::new()?;
        let watch = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
        inotify::add_watch(
            &watch,
            folder.path(),
            inotify::WatchFlags::CREATE | inotify::WatchFlags::ONESHOT,
        )?;
        let watch = slipway_ipc::watched(watch.into())?;
        let mut vm = self.spawn(folder, &["--api-sock", "api"])?;
        drop(vm.unless_it_ends(watch.readable()).await?);
        let (state, memory) = self.snapshot_files(snapshot);
        let memory = json!({"backend_type": "File", "backend_path": memory});
        vm.call(
            "PUT /snapshot/load",
            json!({"snapshot_path": state, "mem_backend": memory, "resume_vm": true}),
        )
        .await?;
        // Closing an inotify descriptor waits for the kernel, which is no part of a restore.
        tokio::task::spawn_blocking(move || drop(watch));
        Ok(vm)
    }

    /// A full snapshot. The machine stays paused.
    pub(super) async fn snapshot(&self, vm: &Vm, name: &str) -> io::Result<()> {
        let (state, memory) = self.snapshot_files(name);
        vm.call("PATCH /vm", json!({"state": "Paused"})).await?;
        vm.call(
            "PUT /snapshot/create",
            json!({"snapshot_type": "Full", "snapshot_path": state, "mem_file_path": memory}),
        )
        .await
    }

    pub(super) fn remove_snapshot(&self, name: &str) -> io::Result<()> {
        let (state, memory) = self.snapshot_files(name);
        std::fs::remove_file(state).and(std::fs::remove_file(memory))
    }

    fn snapshot_files(&self, name: &str) -> (PathBuf, PathBuf) {
        (self.work.join(format!("{name}.state")), self.work.join(format!("{name}.memory")))
    }

    fn spawn(&self, folder: TempDir, arguments: &[&str]) -> io::Result<Vm> {
        let mut command = Command::new(&self.files.program);
        command.args(arguments).args(["--level", "Error"]).current_dir(&folder).kill_on_drop(true);
        let process = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        Ok(Vm { process, folder })
    }
}

impl Vm {
    async fn unless_it_ends<T>(&mut self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let status = tokio::select! {
            outcome = work => return outcome,
            status = self.process.wait() => status?,
        };
        let mut words = String::new();
        self.process.stderr.as_mut().expect("it was piped").read_to_string(&mut words).await?;
        Err(io::Error::other(format!("Firecracker ended with {status}: {}", words.trim())))
    }

    async fn call(&self, request: &str, body: Value) -> io::Result<()> {
        let mut stream = loop {
            match UnixStream::connect(self.folder.path().join("api")).await {
                // It has made its socket and is one system call short of listening.
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused && self.is_alive() => {
                    std::thread::yield_now()
                }
                outcome => break outcome?,
            }
        };
        let body = body.to_string();
        stream
            .write_all(
                format!("{request} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
            )
            .await?;
        let mut reply = Vec::with_capacity(4096);
        stream.read_buf(&mut reply).await?;
        match reply.starts_with(b"HTTP/1.1 204") {
            true => Ok(()),
            false => Err(io::Error::other(format!("{request}: {}", String::from_utf8_lossy(&reply)))),
        }
    }

    fn is_alive(&self) -> bool {
        let stat =
            self.process.id().and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/stat")).ok());
        stat.is_some_and(|stat| !stat.contains(") Z "))
    }

    pub(super) async fn resume(&self) -> io::Result<()> {
        self.call("PATCH /vm", json!({"state": "Resumed"})).await
    }

    /// The output of a line for the runner.
    pub(super) async fn run(&self, line: &str) -> io::Result<String> {
        let mut stream = BufReader::new(UnixStream::connect(self.folder.path().join("vsock")).await?);
        stream.write_all(format!("CONNECT 52\n{line}\n").as_bytes()).await?;
        let mut reply = String::new();
        stream.read_line(&mut String::new()).await?;
        stream.read_to_string(&mut reply).await?;
        reply.strip_suffix("ok").map(Into::into).ok_or_else(|| io::Error::other(format!("{line}: {reply:?}")))
    }

    /// Leaves no journal to replay, as slipway's stop does.
    pub(super) async fn end_cleanly(self) -> io::Result<()> {
        self.run(":freeze").await?;
        self.end().await
    }

    pub(super) async fn end(mut self) -> io::Result<()> {
        self.process.kill().await
    }
}
