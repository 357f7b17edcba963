//! A handle on a home's emulated host: starting, attaching, relaying ports and stopping.
//!
//! All its state is in `emulated-host/` in the home, a folder that only its owner can enter.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use slipway_bridge::{Address, HEADER, RUNNING_LOCK, Reply, Request, SOCKET};
use slipway_images::{BUILDER_SOCKET, Images, Progress};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::task::JoinSet;

use crate::shares::{Layout, Share};
use crate::{At, Error, boot};

const FOLDER: &str = "emulated-host";
/// Held while a process starts or stops the emulated host, so that nobody meets it half ready.
const CHANGING_LOCK: &str = "changing.lock";
const BUILDER: &str = "builder";
const BOOT_TIMEOUT: Duration = Duration::from_secs(180);
const RELAY_BUFFER: usize = 64 << 10;

#[derive(Clone, Debug)]
pub struct Config {
    pub home: PathBuf,
    /// Beside the home and the cache, which are [`Share::Cached`], and the system's programs and libraries.
    pub shares: Vec<Share>,
    /// In bytes. The default is half of the machine's.
    pub memory: Option<u64>,
    /// If false, the emulated host ends with the process that booted it.
    pub outlives_caller: bool,
}

impl Config {
    pub fn new(home: impl Into<PathBuf>) -> Self {
        Self { home: home.into(), shares: Vec::new(), memory: None, outlives_caller: true }
    }
}

/// Dropping it leaves the emulated host running.
#[derive(Clone)]
pub struct EmulatedHost(Arc<Handle>);

struct Handle {
    folder: PathBuf,
    opened: File,
    _builder: JoinSet<io::Error>,
}

impl Handle {
    fn open(folder: &Path) -> io::Result<Self> {
        Ok(Self { folder: folder.canonicalize()?, opened: File::open(folder)?, _builder: JoinSet::new() })
    }

    /// A socket's path may have only 107 bytes, and a home's may have more.
    fn socket(&self, name: &str) -> String {
        format!("/proc/self/fd/{}/{name}", self.opened.as_raw_fd())
    }

    fn listen(&self, name: &str) -> Result<std::os::unix::net::UnixListener, Error> {
        self.remove(name)?;
        std::os::unix::net::UnixListener::bind(self.socket(name)).at("listening at", self.folder.join(name))
    }

    fn remove(&self, name: &str) -> Result<(), Error> {
        match fs::remove_file(self.folder.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.at("removing", self.folder.join(name)),
        }
    }

    async fn lock(&self, name: &str) -> Result<File, Error> {
        let path = self.folder.join(name);
        let file = File::create(&path).at("creating", &path)?;
        let locked = tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await;
        locked.map_err(io::Error::other).flatten().at("locking", &path)
    }
}

impl EmulatedHost {
    /// Boots the home's emulated host, or attaches to the one that it has. While the handle lives, this
    /// process builds what an [`Images`] inside asks for.
    pub async fn start(config: Config, images: &Images, progress: Progress) -> Result<Self, Error> {
        Self::launch(config, images, progress, false).await
    }

    pub(crate) async fn launch(
        config: Config,
        images: &Images,
        progress: Progress,
        temporary_home: bool,
    ) -> Result<Self, Error> {
        let emulator = images.emulator(progress).await?;
        let folder = config.home.join(FOLDER);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder).at("creating", &folder)?;
        let always = [Share::Cached(config.home.clone()), Share::Cached(images.cache().into())];
        let layout = Layout::new(always.into_iter().chain(config.shares.clone()))?;
        let mut plan = boot::plan(&config, &emulator, &layout)?;
        plan.temporary_home = temporary_home.then_some(config.home);

        let mut handle = Handle::open(&folder).at("opening", &folder)?;
        let _changing = handle.lock(CHANGING_LOCK).await?;
        let builds = handle.listen(BUILDER)?;
        let builds = builds.set_nonblocking(true).and_then(|()| UnixListener::from_std(builds));
        let (builds, images) = (builds.at("listening in", &folder)?, images.clone());
        handle._builder.spawn(async move { images.serve(builds).await });
        let host = Self(Arc::new(handle));

        let mounts = layout.folders.into_iter().map(|(mount, _)| mount).collect();
        let prepare = Request::Prepare { mounts, files: layout.files };
        if host.is_running().await? {
            host.ask::<()>(&prepare).await?;
        } else {
            boot::spawn_keeper(&emulator.bridge, &plan, &folder, host.0.listen(SOCKET)?.into())?;
            let failure = match tokio::time::timeout(BOOT_TIMEOUT, host.ask::<()>(&prepare)).await {
                Ok(Ok(())) => None,
                Ok(Err(Error::Stopped)) | Err(_) => Some(Error::Boot(boot::last_words(&folder))),
                Ok(Err(error)) => Some(error),
            };
            if let Some(error) = failure {
                host.0.remove(SOCKET)?;
                return Err(error);
            }
        }
        host.listen_inside(Address::Unix(BUILDER_SOCKET.into()), Address::Unix(BUILDER.into())).await?;
        Ok(host)
    }

    /// The home's emulated host, if it is running. It may be of another release, and then can only be stopped.
    pub async fn attach(home: &Path) -> Result<Option<Self>, Error> {
        let folder = home.join(FOLDER);
        if !folder.exists() {
            return Ok(None);
        }
        let host = Self(Arc::new(Handle::open(&folder).at("opening", &folder)?));
        let _changing = host.0.lock(CHANGING_LOCK).await?;
        match host.is_running().await {
            Ok(true) | Err(Error::OtherVersion(_)) => Ok(Some(host)),
            Ok(false) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Kills everything inside, and returns once the emulated host is gone.
    pub async fn stop(&self) -> Result<(), Error> {
        let _changing = self.0.lock(CHANGING_LOCK).await?;
        self.0.remove(SOCKET)?;
        self.0.lock(RUNNING_LOCK).await.map(drop)
    }

    /// Leads each connection to an address inside, until this is dropped or the listener fails.
    pub async fn relay_outward(&self, listener: TcpListener, inside: SocketAddr) -> Error {
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(self.clone().relay(client, inside))),
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return Error::Link(error),
                // The client has gone, or descriptors have run out until others do.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    }

    /// A stream to an address inside. It ends at once if nobody listens there.
    pub async fn connect(&self, inside: SocketAddr) -> Result<UnixStream, Error> {
        self.open(&Request::Connect(Address::Tcp(inside))).await
    }

    async fn relay(self, mut client: TcpStream, inside: SocketAddr) -> Result<(), Error> {
        client.set_nodelay(true).map_err(Error::Link)?;
        let mut server = self.connect(inside).await?;
        let copy =
            tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, RELAY_BUFFER, RELAY_BUFFER);
        copy.await.map(drop).map_err(Error::Link)
    }

    /// From now on, this loopback address inside leads to the same address outside.
    pub async fn relay_inward(&self, loopback: SocketAddr) -> Result<(), Error> {
        self.listen_inside(Address::Tcp(loopback), Address::Tcp(loopback)).await
    }

    async fn listen_inside(&self, inside: Address, outside: Address) -> Result<(), Error> {
        self.ask(&Request::Listen { inside, outside }).await
    }

    async fn is_running(&self) -> Result<bool, Error> {
        match self.ask::<()>(&Request::Ping).await {
            Err(Error::Stopped) => Ok(false),
            result => result.map(|()| true),
        }
    }

    async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Error> {
        reply(&mut self.open(request).await?, &mut Vec::new()).await
    }

    pub(crate) async fn open(&self, request: &Request) -> Result<UnixStream, Error> {
        let request = slipway_bridge::encode(request).map_err(Error::Link)?;
        let mut stream = UnixStream::connect(self.0.socket(SOCKET)).await.map_err(Error::link)?;
        stream.write_all(&request).await.map_err(Error::link)?;
        Ok(stream)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0.folder
    }
}

/// Reads one reply. What has arrived is kept in `inbox`, so cancelling this loses nothing.
pub(crate) async fn reply<T: DeserializeOwned>(
    stream: &mut UnixStream,
    inbox: &mut Vec<u8>,
) -> Result<T, Error> {
    loop {
        if let Some((header, rest)) = inbox.split_first_chunk()
            && let Some(body) = rest.get(..slipway_bridge::body_length(header).map_err(Error::link)?)
        {
            let reply: Reply<T> = slipway_bridge::decode(body).map_err(Error::Link)?;
            inbox.drain(..HEADER + body.len());
            return reply.map_err(Error::Refused);
        }
        if stream.read_buf(inbox).await.map_err(Error::link)? == 0 {
            return Err(Error::Stopped);
        }
    }
}
