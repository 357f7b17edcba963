//! Running programs in the emulated host, as root there.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Output};
use std::{fs, io};

use slipway_bridge::{PROGRAMS, Request};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::host::reply;
use crate::{At, EmulatedHost, Error};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Starts in `/`, with only `PATH` set.
#[derive(Clone, Debug)]
pub struct Command(slipway_bridge::Command);

impl Command {
    /// A program outside the system's folders is brought in, as it is when it is spawned.
    pub fn new(program: impl Into<OsString>) -> Self {
        let program = program.into();
        let environment = vec![("PATH".into(), PATH.into())];
        let name = program.clone();
        Self(slipway_bridge::Command { program, name, arguments: Vec::new(), environment, folder: None })
    }

    pub fn arg(self, argument: impl Into<OsString>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.0.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    pub fn env(self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.envs([(name, value)])
    }

    pub fn envs(mut self, all: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>) -> Self {
        self.0.environment.extend(all.into_iter().map(|(name, value)| (name.into(), value.into())));
        self
    }

    pub fn current_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.0.folder = Some(folder.into());
        self
    }
}

/// Dropping it, or the end of this process, kills the program but not its children.
#[derive(Debug)]
pub struct Child {
    pub stdin: UnixStream,
    pub stdout: UnixStream,
    pub stderr: UnixStream,
    pub process: Process,
}

/// A [`Child`] without its pipes.
#[derive(Debug)]
pub struct Process {
    id: u32,
    control: UnixStream,
    inbox: Vec<u8>,
    status: Option<ExitStatus>,
}

impl std::ops::Deref for Child {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl std::ops::DerefMut for Child {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Process {
    /// As processes inside see it.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Does nothing once the process has ended.
    pub async fn signal(&mut self, signal: i32) -> Result<(), Error> {
        let signal = u8::try_from(signal).map_err(|_| Error::Refused(format!("{signal} is not a signal")))?;
        match self.control.write_u8(signal).await.map_err(Error::link) {
            Err(Error::Stopped) => Ok(()),
            result => result,
        }
    }

    pub async fn kill(&mut self) -> Result<(), Error> {
        self.signal(rustix::process::Signal::KILL.as_raw()).await?;
        self.wait().await.map(drop)
    }

    /// Cancelling this loses nothing.
    pub async fn wait(&mut self) -> Result<ExitStatus, Error> {
        let status = match self.status {
            Some(status) => status,
            None => ExitStatus::from_raw(reply(&mut self.control, &mut self.inbox).await?),
        };
        Ok(*self.status.insert(status))
    }
}

impl EmulatedHost {
    pub async fn spawn(&self, command: &Command) -> Result<Child, Error> {
        let mut command = command.0.clone();
        if let Some(program) = self.bring_in(Path::new(&command.program)).at("bringing in", &command.name)? {
            command.program = program.into();
        }
        let token = uuid::Uuid::new_v4().as_u128();
        let stdin = self.open(&Request::Stdio { token, descriptor: 0 }).await?;
        let mut stdout = self.open(&Request::Stdio { token, descriptor: 1 }).await?;
        let mut stderr = self.open(&Request::Stdio { token, descriptor: 2 }).await?;
        for output in [&mut stdout, &mut stderr] {
            output.shutdown().await.map_err(Error::link)?;
        }
        let mut control = self.open(&Request::Spawn { token, command }).await?;
        let mut inbox = Vec::new();
        let id = reply(&mut control, &mut inbox).await?;
        Ok(Child { stdin, stdout, stderr, process: Process { id, control, inbox, status: None } })
    }

    /// Runs a command with no input, and collects its output.
    pub async fn output(&self, command: &Command) -> Result<Output, Error> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let status = self.run_into(command, &mut stdout, &mut stderr).await?;
        Ok(Output { status, stdout, stderr })
    }

    /// Runs a command with no input, on this process's standard output and error.
    pub async fn run(&self, command: &Command) -> Result<ExitStatus, Error> {
        self.run_into(command, &mut tokio::io::stdout(), &mut tokio::io::stderr()).await
    }

    async fn run_into(
        &self,
        command: &Command,
        out: &mut (impl AsyncWrite + Unpin),
        err: &mut (impl AsyncWrite + Unpin),
    ) -> Result<ExitStatus, Error> {
        let Child { stdin, mut stdout, mut stderr, mut process } = self.spawn(command).await?;
        drop(stdin);
        tokio::try_join!(tokio::io::copy(&mut stdout, out), tokio::io::copy(&mut stderr, err))
            .map_err(Error::Link)?;
        process.wait().await
    }

    /// Links a program into the home under a name for this build of it. There it can stay in the page cache
    /// from one run to the next, and a rebuild does not disturb what runs the old one.
    fn bring_in(&self, program: &Path) -> io::Result<Option<PathBuf>> {
        let Some(real) = program.canonicalize().ok().filter(|_| program.components().count() > 1) else {
            return Ok(None);
        };
        // After an upgrade in place, machines that run the old slipway keep its name cached inside.
        if real.starts_with("/usr") && std::env::current_exe().is_ok_and(|own| own != real) {
            return Ok(Some(real));
        }
        let file = fs::metadata(&real)?;
        let build = format!("{:x}-{:x}-{:x}.{:x}", file.dev(), file.ino(), file.mtime(), file.mtime_nsec());
        let folder = self.folder().join(PROGRAMS).join(build);
        let link = folder.join(real.file_name().unwrap_or_default());
        fs::create_dir_all(&folder)?;
        if !link.exists() && fs::hard_link(&real, &link).is_err() {
            let copy = tempfile::NamedTempFile::new_in(&folder)?;
            fs::copy(&real, &copy)?;
            copy.persist(&link)?;
        }
        Ok(Some(link))
    }
}
