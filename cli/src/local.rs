//! Finding the daemon of a home, and starting one.
//!
//! A daemon tells whoever connects to the home's socket where its API is. The socket is as private as the
//! home, so the token is never sent to a port that someone else took while the daemon was down.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde::{Deserialize, Serialize};
use slipway_control::home::{remove_if_present, variable};
use slipway_control::{Config, Home};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::output::{self, Progress};
use crate::{Error, Result, service};

const SOCKET: &str = "daemon.sock";
const MAX_LOG: u64 = 16 << 20;

/// What a daemon tells the process that started it, a JSON line each.
#[derive(Serialize, Deserialize)]
pub(crate) enum News {
    Notice(String),
    Progress { message: String, percent: u8 },
    Ready(Address),
    Failed(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Address {
    pub(crate) url: String,
    pub(crate) pid: u32,
    /// The URL from inside the emulated host, if there is one.
    pub(crate) inside: Option<String>,
}

pub(crate) fn log_file(home: &Home) -> PathBuf {
    home.path().join("daemon.log")
}

/// Calls `with` on a name for the home's socket that fits in a socket address, however long the home's is.
fn at_socket<T>(home: &Home, with: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(home.path())?;
    with(Path::new(&format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())))
}

/// A running daemon. The connection reads as closed once its process has ended.
pub(crate) struct Running {
    pub(crate) address: Address,
    connection: BufReader<UnixStream>,
}

impl Running {
    pub(crate) async fn ended(mut self) {
        let _ = self.connection.read_u8().await;
    }
}

/// The home's daemon. One that is still starting is waited for.
pub(crate) async fn find_in(home: &Home) -> Option<Running> {
    let socket = at_socket(home, |path| std::os::unix::net::UnixStream::connect(path)).ok()?;
    socket.set_nonblocking(true).ok()?;
    let (mut connection, mut line) = (BufReader::new(UnixStream::from_std(socket).ok()?), String::new());
    connection.read_line(&mut line).await.ok()?;
    Some(Running { address: serde_json::from_str(&line).ok()?, connection })
}

/// The home in use, and its daemon. With no `SLIPWAY_HOME`, a system daemon that this user can reach comes first.
pub(crate) async fn find() -> Result<(Home, Option<Running>)> {
    if variable("SLIPWAY_HOME").is_none() {
        let system = Home::at(Path::new(service::HOME))?;
        if let Some(running) = find_in(&system).await {
            return Ok((system, Some(running)));
        }
    }
    let home = Home::from_environment()?;
    let running = find_in(&home).await;
    Ok((home, running))
}

/// The settings, for a verb that works on the home itself.
pub(crate) async fn own_config() -> Result<Config> {
    if variable("SLIPWAY_URL").is_some() {
        return Err(Error::Daemon(
            "this works on a home, not through the API: run it on the daemon's host".into(),
        ));
    }
    let config = Config::from_environment()?;
    if find().await?.0 != config.home {
        return Err(Error::Daemon(
            "a system daemon is running: set SLIPWAY_HOME to the home that is meant".into(),
        ));
    }
    Ok(config)
}

pub(crate) async fn find_or_start() -> Result<(Home, Address)> {
    if let (home, Some(running)) = find().await? {
        return Ok((home, running.address));
    }
    if service::is_managed() {
        service::start().await?;
    }
    start_unless_running().await
}

/// Starts the daemon itself, even where that is systemd's job. A machine that is going down starts no service.
pub(crate) async fn start_unless_running() -> Result<(Home, Address)> {
    let config = Config::from_environment()?;
    config.home.create()?;
    let _turn = config.home.lock("start.lock")?;
    let address = match find_in(&config.home).await {
        Some(running) => running.address,
        None => start(&config).await?,
    };
    Ok((config.home, address))
}

async fn start(config: &Config) -> Result<Address> {
    let path = log_file(&config.home);
    let spawn = || {
        if path.metadata().is_ok_and(|about| about.len() > MAX_LOG) {
            std::fs::rename(&path, path.with_extension("log.old"))?;
        }
        tokio::process::Command::new(std::env::current_exe()?)
            .args(["serve", "--detached"])
            .envs(config.environment())
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(&path)?)
            .spawn()
    };
    let mut daemon = spawn().map_err(Error::io("starting the daemon"))?;
    let mut progress = Progress::default();
    let show = |news: News| match news {
        News::Notice(text) => output::notice(&text),
        News::Progress { message, percent } => progress.show(&message, percent),
        News::Ready(_) | News::Failed(_) => {}
    };
    let ready = until_ready(daemon.stdout.take().expect("it was piped"), show).await?;
    ready.ok_or_else(|| Error::Daemon(format!("the daemon ended as it started: see {}", path.display())))
}

/// Reads a starting daemon's news. `None` if it ended without a word.
pub(crate) async fn until_ready(
    news: impl AsyncRead + Unpin,
    mut other: impl FnMut(News),
) -> Result<Option<Address>> {
    let mut lines = BufReader::new(news).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        match serde_json::from_str(&line)? {
            News::Ready(address) => return Ok(Some(address)),
            News::Failed(why) => return Err(Error::Daemon(why)),
            news => other(news),
        }
    }
    Ok(None)
}

/// A daemon's hold on its home.
pub(crate) struct Claim {
    listener: UnixListener,
    _lock: File,
}

impl Claim {
    pub(crate) async fn take(home: &Home) -> Result<Self> {
        if let Some(running) = find_in(home).await {
            let Address { url, pid, .. } = running.address;
            return Err(Error::Daemon(format!(
                "process {pid} already serves {} at {url}",
                home.path().display()
            )));
        }
        // Nobody answered, so whoever holds this is on the way out.
        let lock = home.lock("daemon.lock")?;
        let claim = || {
            remove_if_present(&home.path().join(SOCKET)).map_err(io::Error::other)?;
            Ok(Self { listener: at_socket(home, |path| UnixListener::bind(path))?, _lock: lock })
        };
        claim().map_err(Error::io(format!("claiming {}", home.path().display())))
    }

    /// Gives each caller the address, and holds its connection until either side ends.
    pub(crate) async fn announce(&self, address: &Address) -> Error {
        let line = format!("{}\n", serde_json::to_string(address).expect("it is plain data"));
        loop {
            let (mut connection, line) = match self.listener.accept().await {
                Ok((connection, _)) => (connection, line.clone()),
                Err(error) => return Error::io("answering on the home's socket")(error),
            };
            tokio::spawn(async move {
                connection.write_all(line.as_bytes()).await?;
                connection.read_u8().await
            });
        }
    }
}

/// Whether a sandbox's machine may be running, with or without a daemon.
pub(crate) fn has_machines(home: &Home) -> bool {
    let of_sandbox = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().starts_with("bx_");
    home.machines().read_dir().is_ok_and(|entries| entries.flatten().any(of_sandbox))
}

/// Whether a VMM of this home is listening on this kernel.
pub(crate) fn has_native_machines(home: &Home) -> bool {
    let Ok(folder) = File::open(home.machines()) else { return false };
    let listens = |entry: std::fs::DirEntry| std::os::unix::net::UnixStream::connect(entry.path()).is_ok();
    std::fs::read_dir(format!("/proc/self/fd/{}", folder.as_raw_fd()))
        .is_ok_and(|all| all.flatten().any(listens))
}
