//! Real guests: Debian's kernel, the agent, and the `minimal` image in a block store.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

use slipway_blockstore::{Bucket, Config, Domain, MemoryCatalog, Root, Store, Stored, Volume};
use slipway_guest_agent::client::Agent;
use slipway_guest_agent::protocol::{Command, Environment, Identity, Start};
use slipway_images::{BuiltIn, Images, Kernel, Progress, Settings, default_cache};
use slipway_vmm::{AGENT_PORT, Launcher, Machine, Shape};
use tempfile::TempDir;

/// Makes this binary its own VMM, before the test harness starts a thread.
#[allow(unsafe_code, reason = "the harness owns `main`")]
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn run_vmm() {
        if std::env::args().nth(1).is_some_and(|mode| mode == "vmm") {
            std::process::exit((slipway_vmm::main() != std::process::ExitCode::SUCCESS).into());
        }
    }
    run_vmm
};

/// Runs a test where there is KVM, and fails it if it hangs.
pub(crate) fn on_kvm(test: impl AsyncFnOnce(&Bench)) {
    if slipway_emulated_host::rerun_test_inside() {
        return;
    }
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let bench = Bench::new().await;
        let outcome = tokio::time::timeout(Duration::from_secs(600), test(&bench)).await;
        outcome.expect("the test hangs");
    });
}

pub(crate) struct Bench {
    pub(crate) launcher: Launcher,
    pub(crate) image: Stored,
    store: Store,
    kernel: Kernel,
    folder: TempDir,
    names: AtomicU32,
}

pub(crate) struct Launched {
    pub(crate) machine: Machine,
    pub(crate) socket: PathBuf,
    pub(crate) console: File,
}

#[derive(Clone)]
pub(crate) struct Saved {
    state: PathBuf,
    memory: PathBuf,
}

impl Bench {
    async fn new() -> Self {
        let images = Images::new(default_cache().unwrap(), Settings::default());
        let kernel = images.kernel(Progress::none()).await.unwrap();
        let minimal = images.built_in(BuiltIn::Minimal, Progress::none()).await.unwrap();
        // Longer than a socket's address can be.
        let folder = tempfile::Builder::new().prefix(&"long".repeat(30)).tempdir().unwrap();
        let bucket = Bucket::folder(&folder.path().join("bucket")).unwrap();
        let config = Config::new(folder.path().join("store"), bucket);
        let store = Store::open(config, Arc::new(MemoryCatalog::default())).await.unwrap();
        let image = store.adopt(&minimal.bundle).await.unwrap();
        let launcher = Launcher::new(std::env::current_exe().unwrap()).unwrap();
        Self { launcher, image, store, kernel, folder, names: AtomicU32::new(0) }
    }

    fn name(&self) -> String {
        self.names.fetch_add(1, Ordering::Relaxed).to_string()
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join(self.name())
    }

    pub(crate) async fn launch(&self) -> Launched {
        let (socket, console) = (self.path(), tempfile::tempfile().unwrap());
        let machine = self.launcher.launch(&socket, console.try_clone().unwrap()).await.unwrap();
        Launched { machine, socket, console }
    }

    pub(crate) fn boot(&self, machine: &Machine, shape: Shape) -> slipway_vmm::Pending<()> {
        let [kernel, initramfs] =
            [&self.kernel.vmlinux, &self.kernel.initramfs].map(|path| File::open(path).unwrap());
        machine.boot(kernel, initramfs, shape)
    }

    pub(crate) async fn save(&self, machine: &Machine) -> Saved {
        let saved = Saved { state: self.path(), memory: self.path() };
        machine
            .save(File::create(&saved.state).unwrap(), File::create(&saved.memory).unwrap())
            .await
            .unwrap();
        saved
    }

    pub(crate) async fn restore(&self, saved: &Saved) -> Launched {
        let launched = self.launch().await;
        let (state, memory) = (File::open(&saved.state).unwrap(), File::open(&saved.memory).unwrap());
        launched.machine.restore(state, memory).await.unwrap();
        launched
    }

    pub(crate) async fn attach(&self, machine: &Machine, root: Root) -> Volume {
        let (volume, link) = self.store.attach(&self.name(), Domain::named("test"), root).await.unwrap();
        machine.attach_disk(link).await.unwrap();
        volume
    }

    /// Gives a diskless machine the image, and has its agent mount it.
    pub(crate) async fn start(&self, machine: &Machine) -> Volume {
        let volume = self.attach(machine, self.image.root).await;
        let identity = Identity {
            sandbox: "test".into(),
            hostname: "test".into(),
            machine_id: [1; 16],
            entropy: [2; 32],
            now: SystemTime::now(),
            network: None,
        };
        let (disk_bytes, environment) = (self.image.root.size(), Environment::default());
        agent(machine).start(Start { identity, disk_bytes, environment, files: Vec::new() }).await.unwrap();
        volume
    }
}

/// A machine with a disk would outlive a test that fails.
impl Drop for Bench {
    fn drop(&mut self) {
        let sockets: Vec<_> =
            (0..*self.names.get_mut()).map(|name| self.folder.path().join(name.to_string())).collect();
        let kill = async {
            for socket in sockets {
                if let Ok(machine) = Machine::reconnect(&socket).await {
                    machine.kill().await;
                }
            }
        };
        tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(kill));
    }
}

pub(crate) fn agent(machine: &Machine) -> Agent {
    Agent::new(machine.connect(AGENT_PORT).unwrap())
}

/// The output of a line of shell that must succeed.
pub(crate) async fn shell(machine: &Machine, line: &str) -> String {
    let finished = agent(machine).run(Command::shell(line), 1 << 20).await.unwrap();
    assert_eq!(finished.exit.shell_status(), 0, "{line}: {}", String::from_utf8_lossy(&finished.stderr));
    String::from_utf8(finished.stdout).unwrap()
}

/// The number after `field` in a file under `/proc/PID`.
pub(crate) fn proc_number(machine: &Machine, file: &str, field: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/{}/{file}", machine.pid())).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Waits for what announces itself to nobody.
pub(crate) async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !condition().await {
        assert!(Instant::now() < deadline, "still waiting until {what}");
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
