//! Streams from the host to the guest's vsock ports (virtio 1.2, 5.10). The guest can open none.
//!
//! A restore resets each old connection with a packet of its own. The transport-reset event would do it
//! at once, but it travels on another queue, and could overtake and kill the first new connection.

pub(super) mod packet;
pub(super) mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vmm_sys_util::epoll::EventSet;
use zerocopy::IntoBytes;

use self::packet::{GUEST_CID, HOST_CID, Header, Ports};
use self::stream::{Next, Stream};
use super::transport::Transport;
use super::{Device, Fault, Model};
use crate::DOORBELL_PORT;
use crate::events::{Events, Source};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;
/// More streams than this are refused.
const MAX_STREAMS: usize = 1024;
/// A guest that leaves this many resets unread is not listened to until it reads them.
const MAX_RESETS: usize = 4096;
const FIRST_PORT: u32 = 1 << 16;

pub(super) const MODEL: Model = Model {
    id: VIRTIO_ID_VSOCK,
    features: 0,
    queues: &[128, 128, 8],
    config: || GUEST_CID.to_le_bytes().to_vec(),
};

pub(super) struct Vsock {
    events: Events,
    rung: bool,
    /// Carried through a save, so that no new connection has the ports of an old one.
    next_port: u32,
    /// By the host's port.
    streams: BTreeMap<u32, Stream>,
    /// Streams that may have something for the guest.
    turns: VecDeque<u32>,
    resets: VecDeque<Ports>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedVsock {
    rung: bool,
    next_port: u32,
    resets: VecDeque<Ports>,
}

impl Vsock {
    pub(super) fn new(events: Events) -> Self {
        let (streams, turns, resets) = Default::default();
        Self { events, rung: false, next_port: FIRST_PORT, streams, turns, resets }
    }

    pub(super) fn save(&self) -> SavedVsock {
        let open = self.streams.values().filter(|stream| stream.is_open()).map(|stream| stream.ports);
        let resets = self.resets.iter().copied().chain(open).collect();
        SavedVsock { rung: self.rung, next_port: self.next_port, resets }
    }

    pub(super) fn restore(&mut self, saved: SavedVsock) {
        SavedVsock { rung: self.rung, next_port: self.next_port, resets: self.resets } = saved;
    }

    /// Joins a socket to a port of the guest, or closes it.
    pub(super) fn connect(&mut self, guest: u32, socket: OwnedFd) {
        let host = loop {
            let port = self.next_port;
            // The largest number means "any port".
            self.next_port = if port < u32::MAX - 1 { port + 1 } else { FIRST_PORT };
            if !self.streams.contains_key(&port) {
                break port;
            }
        };
        if self.streams.len() < MAX_STREAMS && self.events.watch_stream(&socket, Source::Stream(host)).is_ok()
        {
            self.streams.insert(host, Stream::new(socket, Ports { host, guest }));
            self.settle(host);
        }
    }

    pub(super) fn stream_changed(&mut self, port: u32, events: EventSet) {
        if let Some(stream) = self.streams.get_mut(&port) {
            stream.socket_changed(events);
            self.settle(port);
        }
    }

    pub(super) fn hang_up(&mut self) {
        self.close(|_| true);
    }

    fn close(&mut self, which: fn(&Stream) -> bool) {
        self.streams.values_mut().filter(|stream| which(stream)).for_each(Stream::close);
        self.streams.retain(|_, stream| !stream.is_finished());
    }

    /// After a change to a stream: drops it if it is finished, and otherwise lines it up for a turn.
    fn settle(&mut self, port: u32) {
        let Some(stream) = self.streams.get_mut(&port) else { return };
        if stream.is_finished() {
            return drop(self.streams.remove(&port));
        }
        stream.watch_room(&self.events);
        if !std::mem::replace(&mut stream.queued, true) {
            self.turns.push_back(port);
        }
    }

    fn take_packets(&mut self, transport: &mut Transport) -> Result<(), Fault> {
        while self.resets.len() < MAX_RESETS
            && let Some(mut chain) = transport.pop(TRANSMIT)?
        {
            let header: Header = chain.readable.read(transport.ram).ok_or(Fault)?;
            if (header.source_cid, header.destination_cid) == (GUEST_CID, HOST_CID) {
                let ports = Ports { host: header.destination_port, guest: header.source_port };
                self.rung |= header.op == packet::REQUEST && ports.host == DOORBELL_PORT;
                let known = |stream: &&mut Stream| {
                    stream.is_open() && stream.ports.guest == ports.guest && header.kind == packet::STREAM
                };
                let accepted = self.streams.get_mut(&ports.host).filter(known).is_some_and(|stream| {
                    let accepted = stream.take(transport.ram, &header, chain.readable);
                    if !accepted {
                        stream.close();
                    }
                    accepted
                });
                if !accepted && header.op != packet::RESET {
                    self.resets.push_back(ports);
                }
                self.settle(ports.host);
            }
            transport.complete(TRANSMIT, chain.head, 0)?;
        }
        Ok(())
    }

    fn give_packets(&mut self, transport: &mut Transport) -> Result<(), Fault> {
        while let Some(ports) = self.resets.front() {
            if !send(transport, &ports.header(packet::RESET))? {
                return Ok(());
            }
            self.resets.pop_front();
        }
        while self.rung
            && let Some(&port) = self.turns.front()
        {
            if let Some(stream) = self.streams.get_mut(&port) {
                match stream.give(transport)? {
                    Next::Buffers => break,
                    Next::Turn => self.turns.push_back(port),
                    Next::Wait if stream.is_finished() => drop(self.streams.remove(&port)),
                    Next::Wait => stream.queued = false,
                }
            }
            self.turns.pop_front();
        }
        Ok(())
    }
}

impl Device for Vsock {
    fn serve(&mut self, transport: &mut Transport) -> Result<(), Fault> {
        let served = self.take_packets(transport).and_then(|()| {
            let was_deaf = self.resets.len() >= MAX_RESETS;
            self.give_packets(transport)?;
            if was_deaf && self.resets.len() < MAX_RESETS {
                transport.notify();
            }
            Ok(())
        });
        if served.is_err() {
            self.hang_up();
        }
        served
    }

    fn reset(&mut self) {
        self.close(Stream::is_open);
        self.resets.clear();
    }
}

/// Sends a packet without data. False if the guest has no buffer for it.
fn send(transport: &mut Transport, header: &Header) -> Result<bool, Fault> {
    let Some(chain) = transport.pop(RECEIVE)? else { return Ok(false) };
    if chain.writable.copy_from(transport.ram, header.as_bytes()) < size_of::<Header>() {
        return Err(Fault);
    }
    transport.complete(RECEIVE, chain.head, size_of::<Header>())?;
    Ok(true)
}
