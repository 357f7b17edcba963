//! An NBD server for one [`Disk`]: fixed newstyle, structured replies, flush, FUA, trim, write zeroes and block
//! status.
//!
//! One thread serves every connection and drives the Disk, so a flush on one connection covers the writes that
//! were answered on any. A turn of its loop costs one receive and one send for each busy connection, and one
//! entry to the ring, however many requests it moves. A client is not trusted: what it can make the server hold
//! is bounded, and a broken message ends only its own connection.

mod commands;
mod connection;
mod handshake;
mod pool;
mod wire;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::Errno;
use slab::Slab;
use tokio::sync::{oneshot, watch};

use self::commands::Commands;
use self::connection::Connection;
use self::handshake::Export;
use self::pool::Pool;
use crate::Disk;

/// One more is closed at once.
pub const MAX_CONNECTIONS: usize = 64;
const DISK: u64 = u64::MAX;
const BELL: u64 = u64::MAX - 1;
/// How long the server is quiet before it gives its spare buffers back.
const QUIET: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

enum Order {
    Serve(OwnedFd),
    Refuse(oneshot::Sender<()>),
    End,
}

/// A running server. Dropping it ends the thread and the Disk, soon after.
#[derive(Debug)]
pub struct Server {
    orders: mpsc::Sender<Order>,
    bell: Arc<OwnedFd>,
    /// Its sender lasts as long as the Disk does.
    running: watch::Receiver<()>,
}

impl Server {
    /// Serves `disk` as the export `name`, and as the default one.
    pub fn start(disk: Disk, name: &str) -> io::Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&poller, &bell, EventData::new_u64(BELL), EventFlags::IN)?;
        epoll::add(&poller, &disk, EventData::new_u64(DISK), EventFlags::IN)?;
        let ((orders, received), (alive, running)) = (mpsc::channel(), watch::channel(()));
        let thread = Thread {
            export: Export { name: name.into(), size: disk.size() },
            commands: Commands::new(disk),
            connections: Slab::new(),
            pool: Pool::default(),
            refusing: false,
            poller,
            bell: bell.clone(),
            orders: received,
        };
        std::thread::Builder::new().name("nbd".into()).spawn(move || {
            if let Err(error) = thread.run() {
                tracing::error!(%error, "an NBD server failed");
            }
            drop(alive);
        })?;
        Ok(Self { orders, bell, running })
    }

    /// Takes over a client's stream socket, from the handshake on.
    pub fn serve(&self, connection: impl Into<OwnedFd>) {
        self.order(Order::Serve(connection.into()));
    }

    /// Closes every connection, and later ones too. Nothing is answered after this, so a save that follows holds
    /// every write that a client was told of.
    pub async fn disconnect(&self) {
        let (done, closed) = oneshot::channel();
        self.order(Order::Refuse(done));
        let _ended_otherwise = closed.await;
    }

    /// Ends the server, and waits until its Disk is gone.
    pub async fn end(&self) {
        self.order(Order::End);
        self.ended().await;
    }

    /// Returns once the server has ended, or has failed.
    pub async fn ended(&self) {
        let _closed = self.running.clone().changed().await;
    }

    fn order(&self, order: Order) {
        if self.orders.send(order).is_ok() {
            rustix::io::write(&self.bell, &1u64.to_ne_bytes()).expect("the count is far from full");
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.order(Order::End);
    }
}

struct Thread {
    export: Export,
    commands: Commands,
    connections: Slab<Connection>,
    pool: Pool,
    refusing: bool,
    poller: OwnedFd,
    bell: Arc<OwnedFd>,
    orders: mpsc::Receiver<Order>,
}

impl Thread {
    fn run(mut self) -> io::Result<()> {
        let mut events = Vec::with_capacity(MAX_CONNECTIONS + 2);
        loop {
            let busy = self.turn();
            let timeout =
                if busy { Some(Timespec::default()) } else { self.pool.is_large().then_some(QUIET) };
            match epoll::wait(&self.poller, spare_capacity(&mut events), timeout.as_ref()) {
                Ok(0) if !busy => self.pool.clear(),
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            for event in events.drain(..) {
                match event.data.u64() {
                    DISK => {}
                    BELL if self.obey() => {}
                    BELL => return Ok(()),
                    key => self.connections[key as usize].notice(event.flags),
                }
            }
        }
    }

    /// Says whether to go on.
    fn obey(&mut self) -> bool {
        let _silent_now = rustix::io::read(&self.bell, &mut [0; 8]);
        for order in self.orders.try_iter() {
            match order {
                Order::Serve(socket) if !self.refusing && self.connections.len() < MAX_CONNECTIONS => {
                    self.connections.insert(Connection::new(socket));
                }
                Order::Serve(_) => {}
                Order::Refuse(done) => {
                    self.refusing = true;
                    self.connections.iter_mut().for_each(|(_, connection)| connection.abort());
                    let _may_have_gone = done.send(());
                }
                Order::End => return false,
            }
        }
        true
    }

    /// Moves what can be moved without waiting, and says whether there is more.
    fn turn(&mut self) -> bool {
        let Self { commands, connections, pool, .. } = self;
        for (key, connection) in connections.iter_mut() {
            connection.receive(&self.export, pool, |request, data| commands.start(key, request, data));
        }
        commands.drive(pool, |key, request, reply| connections[key].answer(request, reply));
        let (mut busy, mut wrote) = (false, false);
        connections.retain(|key, connection| {
            connection.send(pool);
            let over = connection.watch(&self.poller, key).is_none();
            busy |= connection.has_work();
            wrote |= over && connection.wrote;
            !over
        });
        if wrote {
            // Not every client flushes before it leaves, and its user takes the copy for done.
            commands.flush();
        }
        busy || wrote
    }
}
