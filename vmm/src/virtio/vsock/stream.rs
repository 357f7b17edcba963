//! One connection: a Unix socket on the host joined to a vsock stream, with flow control each way.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use vmm_sys_util::epoll::EventSet;
use zerocopy::IntoBytes;

use super::packet::{self, Header, Ports, RECEIVING, SENDING};
use super::{RECEIVE, send};
use crate::events::{Events, Source};
use crate::memory::Ram;
use crate::virtio::Fault;
use crate::virtio::buffers::Buffers;
use crate::virtio::transport::Transport;

/// How much the guest may send that the host has not taken.
pub(crate) const WINDOW: u32 = 256 << 10;
/// How much follows the request without waiting for the answer, which saves a round trip. Linux accepts a
/// connection as it reads the request, with a window of 256 KiB.
const EARLY_WINDOW: u32 = 32 << 10;
/// The most receive buffers that one read fills.
const LARGEST_BURST: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The guest has not been told yet.
    Held,
    Open,
    /// The guest's side is gone. The stream stays until the host has taken what it sent.
    Closed,
}

/// What a stream needs after its turn.
pub(super) enum Next {
    Wait,
    /// There is more to send, after the other streams have had a turn.
    Turn,
    /// The guest has no receive buffer.
    Buffers,
}

pub(super) struct Stream {
    socket: OwnedFd,
    pub(super) ports: Ports,
    phase: Phase,
    pub(super) queued: bool,

    /// The socket may have bytes, or its end, to read.
    readable: bool,
    /// The end is coming, so a short read does not mean that there is no more to learn.
    ending: bool,
    at_end: bool,
    hung_up: bool,
    burst: usize,
    sent: u32,
    guest_window: u32,
    guest_forwarded: u32,
    shutdown_told: u32,

    /// From the guest, and not yet taken by the socket.
    backlog: VecDeque<u8>,
    watching_room: bool,
    forwarded: u32,
    forwarded_told: u32,
    credit_requested: bool,
    guest_shutdown: u32,
}

impl Stream {
    pub(super) fn new(socket: OwnedFd, ports: Ports) -> Self {
        Self {
            socket,
            ports,
            phase: Phase::Held,
            queued: false,
            readable: true,
            ending: false,
            at_end: false,
            hung_up: false,
            burst: 1,
            sent: 0,
            guest_window: EARLY_WINDOW,
            guest_forwarded: 0,
            shutdown_told: 0,
            backlog: VecDeque::new(),
            watching_room: false,
            forwarded: 0,
            forwarded_told: 0,
            credit_requested: false,
            guest_shutdown: 0,
        }
    }

    /// Whether the guest knows of this stream.
    pub(super) fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub(super) fn is_finished(&self) -> bool {
        self.phase == Phase::Closed && self.backlog.is_empty()
    }

    pub(super) fn close(&mut self) {
        self.phase = Phase::Closed;
    }

    /// Asks to hear of room in the socket only while there is a backlog for it.
    pub(super) fn watch_room(&mut self, events: &Events) {
        let wanted = !self.backlog.is_empty();
        if wanted != self.watching_room
            && events.watch_room(&self.socket, Source::Stream(self.ports.host), wanted).is_ok()
        {
            self.watching_room = wanted;
        }
    }

    pub(super) fn socket_changed(&mut self, events: EventSet) {
        self.hung_up |= events.intersects(EventSet::HANG_UP | EventSet::ERROR);
        self.ending |= self.hung_up || events.contains(EventSet::READ_HANG_UP);
        self.readable |= self.ending || events.contains(EventSet::IN);
        while !self.backlog.is_empty() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let taken = match rustix::net::send(&self.socket, self.backlog.as_slices().0, flags) {
                Ok(taken) => taken,
                Err(Errno::AGAIN) => return,
                // Nobody is reading.
                Err(_) => self.backlog.len(),
            };
            self.backlog.drain(..taken);
            self.forwarded = self.forwarded.wrapping_add(taken as u32);
            if self.backlog.is_empty() {
                self.backlog = VecDeque::new();
                self.pass_on_shutdown();
            }
        }
    }

    /// Takes a packet from the guest. False if the connection is to be reset.
    pub(super) fn take(&mut self, ram: Ram, header: &Header, mut payload: Buffers) -> bool {
        (self.guest_window, self.guest_forwarded) = (header.window, header.forwarded);
        match header.op {
            packet::RESPONSE | packet::CREDIT_UPDATE => {}
            packet::CREDIT_REQUEST => self.credit_requested = true,
            packet::DATA => return self.forward(ram, payload.take(header.len as usize)),
            packet::SHUTDOWN => {
                self.guest_shutdown |= header.flags & (RECEIVING | SENDING);
                if self.guest_shutdown == RECEIVING | SENDING {
                    return false;
                }
                self.pass_on_shutdown();
            }
            _ => return false,
        }
        true
    }

    fn forward(&mut self, ram: Ram, mut data: Buffers) -> bool {
        if self.backlog.len() + data.len() > WINDOW as usize {
            return false;
        }
        if self.backlog.is_empty() {
            let taken = match data.send(ram, self.socket.as_fd()) {
                Ok(taken) => taken,
                Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
                Err(_) => return false,
            };
            data.take(taken);
            self.forwarded = self.forwarded.wrapping_add(taken as u32);
        }
        let mut rest = vec![0; data.len()];
        data.copy_to(ram, &mut rest);
        self.backlog.extend(&rest);
        true
    }

    fn pass_on_shutdown(&mut self) {
        // These fail only if the host's end has gone, which the socket's events report.
        if self.guest_shutdown & SENDING != 0 && self.backlog.is_empty() {
            let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
        }
        if self.guest_shutdown & RECEIVING != 0 {
            let _ = rustix::net::shutdown(&self.socket, Shutdown::Read);
            self.at_end = true;
        }
    }

    /// Sends the guest what is due: the request, data, the end of the data, or credit.
    pub(super) fn give(&mut self, transport: &mut Transport) -> Result<Next, Fault> {
        if self.phase == Phase::Held {
            if !self.tell(transport, packet::REQUEST, 0)? {
                return Ok(Next::Buffers);
            }
            self.phase = Phase::Open;
        }
        if self.phase == Phase::Closed {
            return Ok(Next::Wait);
        }
        if self.can_read() && !self.read(transport)? {
            return Ok(Next::Buffers);
        }
        // A host that closes outright does not wait for a guest that has stopped reading.
        let abandoned = self.hung_up && !self.at_end && self.credit() == 0 && self.guest_shutdown == 0;
        let shutdown = if self.at_end { SENDING | if self.hung_up { RECEIVING } else { 0 } } else { 0 };
        let owed = self.forwarded.wrapping_sub(self.forwarded_told);
        let told = if abandoned {
            self.tell(transport, packet::RESET, 0)?
        } else if shutdown != self.shutdown_told {
            self.tell(transport, packet::SHUTDOWN, shutdown)?
        } else if self.credit_requested || owed > WINDOW.min(self.guest_window) / 4 {
            self.tell(transport, packet::CREDIT_UPDATE, 0)?
        } else {
            true
        };
        if !told {
            return Ok(Next::Buffers);
        }
        self.shutdown_told = shutdown;
        if abandoned || shutdown == RECEIVING | SENDING {
            self.close();
        }
        Ok(if self.can_read() { Next::Turn } else { Next::Wait })
    }

    fn credit(&self) -> usize {
        self.guest_window.saturating_sub(self.sent.wrapping_sub(self.guest_forwarded)) as usize
    }

    /// Without credit there is still the end to find.
    fn can_read(&mut self) -> bool {
        if self.ending && !self.at_end && self.credit() == 0 {
            self.at_end = rustix::io::ioctl_fionread(&self.socket).is_ok_and(|unread| unread == 0);
        }
        self.is_open() && self.readable && !self.at_end && self.credit() > 0
    }

    /// Reads the socket straight into the guest's buffers. False if it has none.
    fn read(&mut self, transport: &mut Transport) -> Result<bool, Fault> {
        let (mut packets, mut room) = (Vec::new(), 0);
        while packets.len() < self.burst
            && room < self.credit()
            && let Some(mut chain) = transport.pop(RECEIVE)?
        {
            let header = chain.writable.take(size_of::<Header>());
            let payload = chain.writable.take((self.credit() - room).min(64 << 10));
            if payload.len() == 0 {
                return Err(Fault);
            }
            room += payload.len();
            packets.push((chain.head, header, payload));
        }
        if packets.is_empty() {
            return Ok(false);
        }
        let payloads = packets.iter().map(|(_, _, payload)| payload);
        let mut left = match Buffers::receive(payloads, transport.ram, self.socket.as_fd()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Ok(0) | Err(_) => {
                self.at_end = true;
                0
            }
            Ok(read) => read,
        };
        self.readable = left == room || (left > 0 && self.ending);
        self.burst = if left == room { LARGEST_BURST.min(self.burst * 4) } else { self.burst.div_ceil(2) };
        self.sent = self.sent.wrapping_add(left as u32);
        let mut unused = packets.len();
        for (head, header, payload) in packets {
            if left == 0 {
                break;
            }
            let len = left.min(payload.len());
            let packet = Header { len: len as u32, ..self.header(packet::DATA) };
            header.copy_from(transport.ram, packet.as_bytes());
            transport.complete(RECEIVE, head, size_of::<Header>() + len)?;
            self.credit_given();
            (left, unused) = (left - len, unused - 1);
        }
        transport.unpop(RECEIVE, unused);
        Ok(true)
    }

    /// Sends a packet without data. False if the guest has no buffer for it.
    fn tell(&mut self, transport: &mut Transport, op: u16, flags: u32) -> Result<bool, Fault> {
        let sent = send(transport, &Header { flags, ..self.header(op) })?;
        if sent {
            self.credit_given();
        }
        Ok(sent)
    }

    fn header(&self, op: u16) -> Header {
        Header { window: WINDOW, forwarded: self.forwarded, ..self.ports.header(op) }
    }

    fn credit_given(&mut self) {
        (self.forwarded_told, self.credit_requested) = (self.forwarded, false);
    }
}
