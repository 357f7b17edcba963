//! `disk serve`: owns the socket, holds the disk's session, and brings the daemon each connection.
//!
//! A daemon on this kernel is handed the connection itself. Any other gets its bytes through the API.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use futures::StreamExt;
use reqwest::header;
use rustix::fs::Mode;
use slipway_api::wire::{NBD_PROTOCOL, SESSION_HEADER, SessionEvent};
use slipway_control::{Session, describe};
use slipway_ipc::{AsyncSender, NO_DESCRIPTORS};
use tokio::net::{UnixListener, UnixStream};
use tokio_util::codec::{FramedRead, LinesCodec};

use crate::client::{self, Call, Client};
use crate::output::{self, notice};
use crate::terminal::Signals;
use crate::{Error, Result};

const RELAY_BYTES: usize = 256 << 10;

#[derive(clap::Args)]
pub(crate) struct Serve {
    name: String,
    /// The Unix socket to make. Only this user can connect to it
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
}

impl Serve {
    pub(crate) async fn run(self) -> Result<()> {
        let client = Client::connect().await?;
        let session = client.post(&["disks", &self.name, "session"]).call().await?;
        let mut lines = FramedRead::new(client::reader(session), LinesCodec::new());
        let mut next_event = async || serde_json::from_str(&lines.next().await?.ok()?).ok();
        let Some(SessionEvent::Serving { disk, secret, handover }) = next_event().await else {
            return Err(Error::BrokeOff);
        };
        let mut direct = open_handover(&client, &handover, &secret).await;
        let (mut signals, path) = (Signals::new()?, self.socket.display());
        let socket = Socket::bind(&self.socket).map_err(Error::io(format!("listening on {path}")))?;
        if direct.is_none() {
            notice(
                "the daemon runs on another machine or in an emulated host, so requests are relayed, which is slower",
            );
        }
        output::bytes(format!("{}\n", uri(&self.socket)).as_bytes())?;

        let lost =
            || Error::Daemon("the daemon has gone; flushed writes are safe, so serve the disk again".into());
        loop {
            tokio::select! {
                accepted = socket.listener.accept() => {
                    let (connection, _) = accepted.map_err(Error::io(format!("accepting on {path}")))?;
                    match &mut direct {
                        // If this fails the session has ended, and its next event says how.
                        Some(direct) => drop(direct.send(&(), &[connection.as_fd()]).await),
                        None => drop(tokio::spawn(relay(client.clone(), disk.id.clone(), secret.clone(), connection))),
                    }
                }
                event = next_event() => match event.ok_or_else(lost)? {
                    SessionEvent::Trouble { message } => notice(message.as_deref().unwrap_or("all is well again")),
                    SessionEvent::Error { error } => return Err(Error::Api(error)),
                    SessionEvent::Serving { .. } => return Err(Error::BrokeOff),
                    SessionEvent::Saved => {
                        notice("the daemon has saved the disk and stopped serving it");
                        return Ok(());
                    }
                },
                _ = signals.next() => break,
            }
        }
        drop(socket);
        signals.or(super::stop(&client, &disk.id)).await
    }
}

/// In the form that qemu, libnbd and fio read.
fn uri(socket: &Path) -> String {
    let spell = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"/._-~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let path = std::path::absolute(socket).unwrap_or_else(|_| socket.into());
    format!(
        "nbd+unix:///?socket={}",
        path.as_os_str().as_encoded_bytes().iter().map(spell).collect::<String>()
    )
}

async fn open_handover(client: &Client, handover: &str, secret: &str) -> Option<AsyncSender> {
    client.url.host_str().filter(|host| ["127.0.0.1", "[::1]", "localhost"].contains(host))?;
    let socket =
        std::os::unix::net::UnixStream::connect_addr(&Session::handover_address(handover).ok()?).ok()?;
    let (mut sender, mut receiver) = slipway_ipc::asynchronous(socket.into()).ok()?;
    sender.send(&secret, NO_DESCRIPTORS).await.ok()?;
    receiver.recv::<()>().await.ok().map(|_| sender)
}

async fn relay(client: Client, disk: String, secret: String, mut connection: UnixStream) {
    let call = client.post(&["disks", &disk, "session", "connections"]).header(SESSION_HEADER, secret);
    let call = call.header(header::CONNECTION, "upgrade").header(header::UPGRADE, NBD_PROTOCOL);
    match async { Ok::<_, Error>(call.call().await?.upgrade().await?) }.await {
        Ok(mut daemon) => {
            let relayed = tokio::io::copy_bidirectional_with_sizes(
                &mut connection,
                &mut daemon,
                RELAY_BYTES,
                RELAY_BYTES,
            );
            let _ended_either_way = relayed.await;
        }
        Err(error) => notice(&format!("a connection was turned away: {}", describe(&error))),
    }
}

/// A listener whose file goes with it.
struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Socket {
    /// It replaces only a socket that nobody listens on, such as a killed server leaves.
    fn bind(path: &Path) -> io::Result<Self> {
        if let Ok(about) = path.symlink_metadata() {
            if !about.file_type().is_socket() {
                return Err(io::Error::other("something that is not a socket is there"));
            }
            match std::os::unix::net::UnixStream::connect(path) {
                Ok(_) => return Err(io::Error::other("another server listens there")),
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => std::fs::remove_file(path)?,
                Err(error) => return Err(error),
            }
        }
        // NBD has no password. This process makes no other file, so the mask can stay.
        rustix::process::umask(Mode::from_raw_mode(0o177));
        Ok(Self {
            listener: UnixListener::bind(path)?,
            inode: path.symlink_metadata()?.ino(),
            path: path.into(),
        })
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.path.symlink_metadata().is_ok_and(|about| about.ino() == self.inode) {
            let _only_tidying = std::fs::remove_file(&self.path);
        }
    }
}
