//! A disk that is served over NBD. It has one session at a time, which lasts while its client holds it.
//!
//! The server runs in the daemon, and the client brings it connections. One on the same kernel passes their
//! descriptors over the session's handover socket, and is then out of the data path. Any other relays the bytes.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use slipway_blockstore::{Stall, Status, Volume, nbd};
use slipway_ipc::{AsyncReceiver, NO_DESCRIPTORS};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Disk;
use super::saving::{RETRY, Reason};
use crate::{Caller, Control, Error, Refusal, Result, describe, ids};

/// For the news that a session's client has just been killed, which may be relayed.
const LATE_HANG_UP: Duration = Duration::from_secs(1);
/// How long the handover socket waits for its client, and then for the secret.
const HANDOVER_OPEN: Duration = Duration::from_secs(30);
const HANDOVER_SECRET: Duration = Duration::from_secs(5);

pub struct Session {
    /// Whoever has it may bring connections.
    pub secret: String,
    /// The handover socket is [`Session::handover_address`] of this.
    pub handover: String,
    disk: Disk,
    status: watch::Receiver<Status>,
    server: nbd::Server,
    stop: CancellationToken,
    save_error: watch::Sender<Option<String>>,
    /// Set at the end, to whether everything was saved.
    outcome: watch::Sender<Option<Result<(), String>>>,
}

/// Keeps a session going. Dropping it ends the session, which then saves the disk.
pub struct Serving {
    session: Arc<Session>,
    _stop: DropGuard,
}

impl Serving {
    pub fn session(&self) -> &Session {
        &self.session
    }
}

impl Session {
    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    /// It is in the abstract namespace, so it needs no folder that both ends can reach, and leaves no file.
    pub fn handover_address(handover: &str) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("slipway-disk-{handover}"))
    }

    /// Waits until what keeps writes or saves waiting is no longer `known`, and gives it.
    pub async fn trouble(&self, known: Option<String>) -> Option<String> {
        let (mut status, mut save_error) = (self.status.clone(), self.save_error.subscribe());
        loop {
            let (stall, error) = (status.borrow_and_update().stalled, save_error.borrow_and_update().clone());
            let trouble = match (stall, error) {
                (Some(Stall::NoSpace), _) => {
                    Some("the host's disk is full: writes wait until there is room".into())
                }
                (Some(Stall::Unsaved), Some(why)) => {
                    Some(format!("writes wait for a save, which keeps failing: {why}"))
                }
                (_, error) => {
                    error.map(|why| format!("the disk was not saved, and that will be tried again: {why}"))
                }
            };
            if trouble != known {
                return trouble;
            }
            tokio::select! {
                Ok(()) = status.changed() => {}
                _ = save_error.changed() => {}
            }
        }
    }

    /// Returns once the session has ended and the disk is saved.
    pub async fn ended(&self) -> Result<()> {
        let outcome =
            self.outcome.subscribe().wait_for(Option::is_some).await.ok().and_then(|ended| ended.clone());
        outcome.expect("this is the sender").map_err(|why| {
            let name = &self.disk.name;
            let message =
                format!("the last writes to {name:?} are on this host only, until a save works: {why}");
            Error::conflict("save_failed", message)
        })
    }

    fn knows(&self, secret: &str) -> bool {
        // Hashes compare in constant time.
        blake3::hash(secret.as_bytes()) == blake3::hash(self.secret.as_bytes())
    }

    async fn take_handovers(&self, listener: UnixListener) {
        let first_with_secret = async move {
            loop {
                let (socket, _) = listener.accept().await.ok()?;
                if let Ok(Some(client)) = timeout(HANDOVER_SECRET, self.admit(socket)).await {
                    return Some(client);
                }
            }
        };
        let Ok(Some(mut client)) = timeout(HANDOVER_OPEN, first_with_secret).await else { return };
        while let Ok(((), sockets)) = client.recv().await {
            sockets.into_iter().for_each(|socket| self.server.serve(socket));
        }
    }

    async fn admit(&self, socket: UnixStream) -> Option<AsyncReceiver> {
        let (mut sender, mut receiver) = slipway_ipc::asynchronous(socket.into_std().ok()?.into()).ok()?;
        receiver.recv::<String>().await.ok().filter(|(secret, _)| self.knows(secret))?;
        sender.send(&(), NO_DESCRIPTORS).await.ok().map(|()| receiver)
    }
}

fn listen(handover: &str) -> io::Result<UnixListener> {
    let listener = std::os::unix::net::UnixListener::bind_addr(&Session::handover_address(handover)?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

impl Control {
    /// Holds a disk that has no session. One that is ending is waited for.
    pub(super) async fn hold_unserved(
        &self,
        caller: &Caller,
        name: &str,
    ) -> Result<(Disk, OwnedMutexGuard<()>)> {
        let id = self.find_disk(caller, name).await?.id;
        if let Some(session) = self.disks.session(&id)
            && timeout(LATE_HANG_UP, session.stop.cancelled()).await.is_ok()
        {
            let _saved_or_not = session.ended().await;
        }
        match self.hold_disk(&id).await? {
            (disk, _) if disk.served => {
                let message =
                    format!("the disk {:?} is being served: end that, or use `slipway disk stop`", disk.name);
                Err(Error::conflict("disk_in_use", message))
            }
            held => Ok(held),
        }
    }

    pub async fn serve_disk(self: &Arc<Self>, caller: &Caller, name: &str) -> Result<Serving> {
        let (mut disk, _turn) = self.hold_unserved(caller, name).await?;
        if self.closing.load(Ordering::SeqCst) {
            return Err(Error::refused(Refusal::Unavailable, "daemon_stopping", "the daemon is stopping"));
        }
        // With a claim from before, its unsaved writes are still here and are served as they are.
        if disk.host.is_none() {
            self.headroom.make_room();
            let claim =
                "UPDATE disks SET host = $2, epoch = epoch + 1 WHERE id = $1 AND host IS NULL RETURNING *";
            // Outside a transaction SQLite gives the row before it commits, and the commit can still fail.
            let mut transaction = self.database.begin().await?;
            let row =
                sqlx::query(claim).bind(&disk.id).bind(&self.host).fetch_optional(&mut *transaction).await?;
            transaction.commit().await?;
            let lost = || {
                Error::conflict("disk_in_use", format!("the disk {name:?} was just opened on another host"))
            };
            disk = self.disks.read(&row.ok_or_else(lost)?)?;
        }
        let (session, volume, listener) = self.open_session(disk.clone()).await.inspect_err(|_| {
            tokio::spawn(self.clone().salvage_disk(disk.id.clone()));
        })?;
        self.disks.served.lock().insert(disk.id, (session.clone(), volume.clone()));
        tokio::spawn(self.clone().run_session(session.clone(), volume, listener));
        Ok(Serving { _stop: session.stop.clone().drop_guard(), session })
    }

    async fn open_session(&self, disk: Disk) -> Result<(Arc<Session>, Volume, UnixListener)> {
        let (volume, link) = self.store.attach(&disk.volume(), disk.domain, disk.root).await?;
        let (name, handover) = (disk.name.clone(), ids::hex::<16>(""));
        let start = move || {
            nbd::Server::start(slipway_blockstore::Disk::attach(link).map_err(io::Error::other)?, &name)
        };
        let session = Session {
            server: tokio::task::spawn_blocking(start).await?.map_err(Error::Serving)?,
            secret: ids::hex::<16>(""),
            handover,
            disk: Disk { served: true, ..disk },
            status: volume.status(),
            stop: CancellationToken::new(),
            save_error: watch::Sender::default(),
            outcome: watch::Sender::default(),
        };
        let listener = listen(&session.handover).map_err(Error::Serving)?;
        Ok((Arc::new(session), volume, listener))
    }

    async fn run_session(self: Arc<Self>, session: Arc<Session>, volume: Volume, listener: UnixListener) {
        let Session { disk, server, stop, .. } = &*session;
        let serve = async {
            let mut status = volume.status();
            let mind_space = async {
                while status.changed().await.is_ok() {
                    status
                        .borrow()
                        .stalled
                        .filter(|&stall| stall == Stall::NoSpace)
                        .inspect(|_| self.upkeep.hurry());
                }
            };
            tokio::select! {
                _ = async { tokio::join!(session.take_handovers(listener), mind_space) } => {}
                () = server.ended() => stop.cancel(),
                () = stop.cancelled() => {}
            }
            server.disconnect().await;
        };
        tokio::join!(serve, self.keep_disk_saved(&session, &volume));

        let _turn = self.disks.turn(&disk.id).await;
        let saved = self.save_disk(disk, &volume, Reason::Stop).await;
        server.end().await;
        let outcome = match saved {
            Ok(_) => self.release_disk(disk).await,
            Err(error) => Err(error),
        };
        if outcome.is_err() {
            tokio::spawn(self.clone().salvage_disk(disk.id.clone()));
        }
        // Before the turn ends, since the next holder may open the volume again.
        drop((self.disks.served.lock().remove(&disk.id), volume));
        session.outcome.send_replace(Some(outcome.map_err(|error| describe(&error))));
    }

    /// Saves a disk each minute in which it changed, and sooner if much is unsaved, until it is to stop.
    async fn keep_disk_saved(&self, session: &Session, volume: &Volume) {
        let (every, mut status) = (self.config.settings.save_every, volume.status());
        let (mut earliest, mut due) = (Instant::now(), Instant::now() + every);
        loop {
            let wait = async {
                volume.changed().await;
                tokio::time::sleep_until(earliest).await;
                let _due_either_way = timeout_at(due, status.wait_for(|status| status.wants_save)).await;
            };
            if session.stop.run_until_cancelled(wait).await.is_none() {
                return;
            }
            due = Instant::now() + every;
            let failure = self.save_disk(&session.disk, volume, Reason::Minute).await.err();
            let failure = failure.map(|error| describe(&error));
            if let Some(why) = &failure {
                tracing::error!(disk = session.disk.id, "the disk was not saved: {why}");
                earliest = Instant::now() + every.min(RETRY);
                due = earliest;
            }
            session.save_error.send_replace(failure);
        }
    }

    /// A new NBD connection to the session that has this secret.
    pub async fn connect_disk(&self, caller: &Caller, name: &str, secret: &str) -> Result<UnixStream> {
        let session = self.disks.session(&self.find_disk(caller, name).await?.id);
        let over =
            || Error::conflict("disk_not_served", format!("this session of the disk {name:?} has ended"));
        let session = session.filter(|session| session.knows(secret)).ok_or_else(over)?;
        let (client, server) = UnixStream::pair().map_err(Error::Serving)?;
        session.server.serve(server.into_std().map_err(Error::Serving)?);
        Ok(client)
    }

    /// Ends a disk's session if it has one, and returns once the disk is saved.
    pub async fn stop_disk(&self, caller: &Caller, name: &str) -> Result<Disk> {
        let id = self.find_disk(caller, name).await?.id;
        if let Some(session) = self.disks.session(&id) {
            session.stop.cancel();
            session.ended().await?;
        } else {
            self.take_disk_from_lost_host(&id).await?;
            let (disk, _turn) = self.hold_disk(&id).await?;
            self.catch_up(&disk).await?;
            self.acknowledge(&format!("the disk {name:?} was saved")).await?;
        }
        self.find_disk(caller, &id).await
    }

    /// Ends the session that writes to an overlay which its disk has gone on without.
    pub(crate) async fn end_session_on(&self, id: &str, volume: &str) {
        if let Some(session) = self.disks.session(id).filter(|session| session.disk.volume() == volume) {
            session.stop.cancel();
            let _fenced = session.ended().await;
        }
    }

    pub(crate) async fn stop_all_disks(&self) -> Result<()> {
        let sessions: Vec<_> =
            self.disks.served.lock().values().map(|(session, _)| session.clone()).collect();
        sessions.iter().for_each(|session| session.stop.cancel());
        futures::future::join_all(sessions.iter().map(|session| session.ended())).await.into_iter().collect()
    }
}
