//! Starts machines' processes, by having a warm parent fork them.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use slipway_ipc::{AsyncReceiver, AsyncSender};
use tokio::process::{Child, Command};
use tokio::sync::Mutex;

use super::{Machine, check_version, heard, socket};
use crate::error::{During, Error, Result};
use crate::machine::fingerprint;
use crate::protocol::{Fork, JailLayer, Launched};

/// Launches machines. They keep running when it is dropped.
#[derive(Debug)]
pub struct Launcher {
    shared: Arc<Shared>,
    fingerprint: String,
}

#[derive(Debug)]
struct Shared {
    program: PathBuf,
    kvm: File,
    parent: Mutex<Parent>,
}

impl Launcher {
    /// Opens `/dev/kvm` and starts `program vmm`, which must call [`main`](crate::main). Needs a runtime.
    pub fn new(program: impl Into<PathBuf>) -> Result<Self> {
        let program = program.into();
        let kvm = File::options().read(true).write(true).open("/dev/kvm").during("opening /dev/kvm")?;
        let parent = Mutex::new(Parent::start(&program, &kvm)?);
        Ok(Self { shared: Arc::new(Shared { program, kvm, parent }), fingerprint: fingerprint() })
    }

    /// Names the processor, the host's kernel and the format of saved machines: a key for caches of them.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// Starts a process with no guest in it yet.
    ///
    /// It listens at `socket`, which must not exist, for [`Machine::reconnect`]. `console` is an empty file,
    /// not opened for appending, to be read with [`read_console`](crate::read_console).
    pub async fn launch(&self, socket: &Path, console: File) -> Result<Machine> {
        let listener = socket::bind(socket).during(format_args!("creating {}", socket.display()))?;
        let launched = self.start(listener, console.into()).await;
        if launched.is_err() {
            let _ = std::fs::remove_file(socket);
        }
        launched
    }

    /// Which layers of the jail are in force on this host, as found by a process that is launched to see.
    pub async fn jail(&self) -> Result<Vec<JailLayer>> {
        let step = "looking at the jail";
        let console = File::options().write(true).open("/dev/null").during(step)?;
        self.start(socket::new().during(step)?, console.into()).await?.jail().await
    }

    async fn start(&self, listener: OwnedFd, console: OwnedFd) -> Result<Machine> {
        let shared = self.shared.clone();
        // A task of its own, since a cancelled exchange would leave its answer for the next caller.
        let launch = tokio::spawn(async move {
            let (ours, theirs) = slipway_ipc::pair().during("creating a machine's channel")?;
            let (pid, pidfd) = shared.fork([theirs, listener, console]).await?;
            Machine::new(slipway_ipc::asynchronous(ours).during("watching a machine's channel")?, pid, pidfd)
        });
        launch.await.during("launching a machine")?
    }
}

impl Shared {
    async fn fork(&self, descriptors: [OwnedFd; 3]) -> Result<(u32, OwnedFd)> {
        let mut parent = self.parent.lock().await;
        match parent.fork(&descriptors).await {
            Err(Error::Gone) => {
                *parent = Parent::start(&self.program, &self.kvm)?;
                parent.fork(&descriptors).await
            }
            forked => forked,
        }
    }
}

/// The warm parent. It ends when its channel closes.
#[derive(Debug)]
struct Parent {
    process: Child,
    sender: AsyncSender,
    receiver: AsyncReceiver,
    /// Whether it speaks our version, once it has said.
    greeting: Option<Result<()>>,
}

impl Parent {
    fn start(program: &Path, kvm: &File) -> Result<Self> {
        let step = format!("starting {} vmm", program.display());
        let (ours, theirs) = slipway_ipc::pair().during(&step)?;
        slipway_ipc::split(ours.try_clone().during(&step)?).0.send(&Fork, &[kvm.as_fd()]).during(&step)?;
        // The environment may hold credentials, which a machine must not find in its memory.
        let mut command = Command::new(program);
        command.arg("vmm").env_clear().current_dir("/").stdin(theirs).stdout(Stdio::null());
        let process = command.spawn().during(&step)?;
        let (sender, receiver) = slipway_ipc::asynchronous(ours).during(&step)?;
        Ok(Self { process, sender, receiver, greeting: None })
    }

    async fn fork(&mut self, descriptors: &[OwnedFd; 3]) -> Result<(u32, OwnedFd)> {
        let greeting = match self.greeting.take() {
            Some(greeting) => greeting,
            None => check_version(&mut self.receiver, self.process.id().unwrap_or_default()).await,
        };
        self.greeting.insert(greeting).clone()?;
        heard(self.sender.send(&Fork, &descriptors.each_ref().map(AsFd::as_fd)).await)?;
        let (pid, mut pidfd) = heard(self.receiver.recv::<Launched>().await)?;
        Ok((pid?, pidfd.pop().ok_or(Error::Gone)?))
    }
}
