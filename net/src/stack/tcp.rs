//! One TCP connection of the guest, spliced onto a socket.
//!
//! The link to the guest has no congestion and seldom loses anything, so this is far less than a TCP stack.
//! Each byte is copied once, by the kernel. Bytes for the guest are peeked straight into its buffers and
//! stay in the socket until it acknowledges them: the socket is the retransmission queue. Bytes from the
//! guest go straight to the socket, and only what a full socket turns down is held here.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};
use vm_memory::VolatileSlice;

use super::wire::{ACK, FIN, Header, MAX_SEGMENT, PSH, RST, SYN, Segment, TCP_HEADERS};
use super::{ReceiveQueue, deliver, memory};
use crate::MTU;
use crate::link::Ends;

/// The most unacknowledged bytes in either direction.
const WINDOW: usize = 2 << 20;
const WINDOW_SCALE: u8 = 7;
/// The most in flight where each peek has to copy all of it again.
const WINDOW_WITHOUT_PEEK_OFFSET: usize = 256 << 10;
/// The most that all of a guest's connections hold for full sockets.
const MAX_HELD: usize = 16 << 20;
/// The segment size that large frames claim. Linux delays its acknowledgement of a lone segment by 40 ms,
/// and the socket's window stays shut for as long, so a frame should count as several.
const MAX_CLAIMED_MSS: u16 = 8192;
/// An acknowledgement costs the guest an interrupt, so one covers this many bytes of a run of full frames.
const ACK_EVERY: usize = 192 << 10;
const FULL_FRAME: usize = 60_000;
/// How many bytes of such a run go to the socket in one call.
const MAX_RUN: usize = 512 << 10;
/// Frames in one turn, so that connections share the guest's buffers.
const TURN: usize = 16;
/// Ticks of the timer without progress after which the guest is taken to have forgotten the connection.
const PATIENCE: u32 = 256;

/// Whether `next` only adds to the bytes of `run`, so that the two can be taken as one segment.
pub(super) fn continues(run: &Segment, next: &Segment) -> bool {
    let is_full = |segment: &Segment| segment.flags & !PSH == ACK && segment.payload.len() >= FULL_FRAME;
    is_full(run)
        && is_full(next)
        && (run.ends, run.ack, run.window) == (next.ends, next.ack, next.window)
        && next.seq == run.seq.wrapping_add(run.payload.len() as u32)
        && run.payload.len() + next.payload.len() <= MAX_RUN
}

/// What a guest's connections have in common.
#[derive(Debug)]
pub(super) struct Shared {
    held: usize,
    /// Takes bytes that are skipped or discarded. The kernel mostly leaves it untouched.
    scratch: Vec<u8>,
}

impl Shared {
    pub(super) fn new() -> Self {
        Self { held: 0, scratch: vec![0; WINDOW] }
    }
}

/// How a connection's turn ended.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Idle,
    More,
    Starved,
    Finished,
    Broken,
}

#[derive(Debug, PartialEq, Eq)]
enum State {
    /// Waiting for the daemon's socket, or to tell the guest of it.
    Opening,
    SynAckSent,
    Established,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub ends: Ends,
    pub domain: Option<String>,
    state: State,
    socket: Option<OwnedFd>,
    readable: bool,
    writable: bool,
    hung_up: bool,
    write_failed: bool,
    peek_offset: bool,
    ack_due: bool,
    /// Bytes whose acknowledgement is being put off.
    ack_owed: usize,
    stalled_ticks: u32,
    mss: u16,
    guest_scale: Option<u8>,

    // From the guest.
    guest_syn: u32,
    expected: u32,
    held: VecDeque<u8>,
    guest_finished: bool,
    shut_down: bool,

    // To the guest, as offsets into the stream. The FIN counts as one byte, at `end`.
    syn: u32,
    discarded: u64,
    acked: u64,
    next: u64,
    highest: u64,
    end: Option<u64>,
    guest_window: usize,
    duplicate_acks: u32,
    rewind_due: bool,
    probe_due: bool,
}

impl Connection {
    pub(super) fn new(guest_syn: &Segment, syn: u32) -> Self {
        Self {
            ends: guest_syn.ends,
            domain: None,
            state: State::Opening,
            socket: None,
            readable: false,
            writable: true,
            hung_up: false,
            write_failed: false,
            peek_offset: false,
            ack_due: false,
            ack_owed: 0,
            stalled_ticks: 0,
            mss: guest_syn.mss.unwrap_or(536).clamp(64, MAX_CLAIMED_MSS),
            guest_scale: guest_syn.window_scale,
            guest_syn: guest_syn.seq,
            expected: guest_syn.seq.wrapping_add(1),
            held: VecDeque::new(),
            guest_finished: false,
            shut_down: false,
            syn,
            discarded: 0,
            acked: 0,
            next: 0,
            highest: 0,
            end: None,
            guest_window: 0,
            duplicate_acks: 0,
            rewind_due: false,
            probe_due: false,
        }
    }

    pub(super) fn opened(&mut self, socket: OwnedFd, domain: Option<String>) {
        self.peek_offset = memory::rewind_peek(socket.as_fd());
        self.socket = Some(socket);
        self.domain = domain;
    }

    pub(super) fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(AsFd::as_fd)
    }

    pub(super) fn began_with(&self, syn: &Segment) -> bool {
        syn.seq == self.guest_syn
    }

    pub(super) fn is_half_closed(&self) -> bool {
        self.shut_down
    }

    pub(super) fn release(self, shared: &mut Shared) {
        shared.held -= self.held.len();
    }

    fn seq(&self, offset: u64) -> u32 {
        self.syn.wrapping_add(1).wrapping_add(offset as u32)
    }

    /// A reset that the guest accepts in any state. If it missed some bytes it asks again, and is then
    /// answered as for any unknown connection.
    pub(super) fn reset(&self) -> Header {
        Header::bare(self.ends, self.seq(self.highest), self.expected, RST | ACK)
    }

    fn header(&self, offset: u64, flags: u8, shared: &Shared) -> Header {
        // Windows close as the common allowance runs out, but never on a socket that is keeping up.
        let floor = if self.held.is_empty() { 2 * MAX_SEGMENT } else { 0 };
        let room = (WINDOW - self.held.len()).min((MAX_HELD - shared.held) / 8).max(floor);
        let scale = if self.guest_scale.is_some() { WINDOW_SCALE } else { 0 };
        let window = u16::try_from(room >> scale).unwrap_or(u16::MAX);
        Header { ends: self.ends, seq: self.seq(offset), ack: self.expected, flags, window }
    }

    pub(super) fn on_socket(&mut self, events: EventFlags) {
        self.hung_up |= events.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
        self.readable |= self.hung_up || events.contains(EventFlags::IN);
        self.writable |= self.hung_up || events.contains(EventFlags::OUT);
    }

    pub(super) fn on_segment(&mut self, segment: &Segment, frame: &[VolatileSlice<'_>], shared: &mut Shared) {
        if segment.has(SYN) {
            if self.state == State::SynAckSent {
                self.state = State::Opening;
            }
            return;
        }
        if self.state == State::SynAckSent && segment.has(ACK) && segment.ack == self.seq(0) {
            self.state = State::Established;
            self.stalled_ticks = 0;
        }
        if self.state == State::Established && segment.has(ACK) {
            self.on_ack(segment);
            self.on_data(segment, frame, shared);
        }
    }

    fn on_ack(&mut self, segment: &Segment) {
        let newly = u64::from(segment.ack.wrapping_sub(self.seq(self.acked)));
        if self.acked + newly > self.highest {
            return;
        }
        let window = usize::from(segment.window) << self.guest_scale.unwrap_or(0);
        if newly > 0 || window == 0 {
            self.stalled_ticks = 0;
        }
        if newly > 0 {
            self.acked += newly;
            // Bytes that were about to be sent again have arrived, so the peek offset is behind.
            self.rewind_due |= self.next < self.acked;
            self.next = self.next.max(self.acked);
            self.duplicate_acks = 0;
            // Without a peek offset, the end of the stream shows only once all before it is discarded.
            self.readable |= self.hung_up;
        } else if self.next > self.acked && segment.payload.is_empty() && window == self.guest_window {
            self.duplicate_acks = self.duplicate_acks.saturating_add(1);
            self.rewind_due |= self.duplicate_acks == 3;
        }
        self.guest_window = window;
    }

    fn on_data(&mut self, segment: &Segment, frame: &[VolatileSlice<'_>], shared: &mut Shared) {
        let seen = self.expected.wrapping_sub(segment.seq) as usize;
        // A segment from before `expected` is a repeat or a probe, and one from after it follows a loss.
        self.ack_due |= seen != 0 || (1..FULL_FRAME).contains(&segment.payload.len()) || segment.has(FIN);
        if seen > segment.payload.len() || self.guest_finished {
            return;
        }
        let fresh = segment.payload.start + seen..segment.payload.end;
        let mut rest = fresh.clone();
        if let Some(socket) = &self.socket
            && self.held.is_empty()
            && !rest.is_empty()
        {
            match memory::send(socket.as_fd(), frame, rest.clone()) {
                Ok(sent) => rest.start += sent,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(_) => (self.write_failed, self.readable) = (true, true),
            }
        }
        self.ack_owed += fresh.len();
        self.ack_due |= self.ack_owed >= ACK_EVERY || !rest.is_empty();
        let hold = rest.len().min(WINDOW - self.held.len()).min(MAX_HELD - shared.held);
        if hold > 0 {
            self.held.extend(&memory::to_vec(frame, rest.start..rest.start + hold));
            shared.held += hold;
            rest.start += hold;
        }
        self.guest_finished = segment.has(FIN) && rest.is_empty();
        let taken = (fresh.len() - rest.len()) as u32 + u32::from(self.guest_finished);
        self.expected = self.expected.wrapping_add(taken);
    }

    pub(super) fn owes_ack(&self) -> bool {
        self.ack_owed > 0
    }

    pub(super) fn hasten_ack(&mut self) {
        self.ack_due |= self.owes_ack();
    }

    /// Whether the guest owes us something that it could have lost.
    pub(super) fn needs_timer(&self) -> bool {
        let shut_out = self.state == State::Established && self.readable && self.end.is_none();
        self.state == State::SynAckSent || self.highest > self.acked || shut_out
    }

    /// Repeats what is unanswered after 2, 4, 8... ticks. False once it is time to give up.
    pub(super) fn on_tick(&mut self) -> bool {
        self.stalled_ticks += 1;
        if self.stalled_ticks > 1 && self.stalled_ticks.is_power_of_two() {
            if self.state == State::SynAckSent {
                self.state = State::Opening;
            }
            self.rewind_due = self.highest > self.acked;
            self.probe_due = self.state == State::Established && self.guest_window == 0;
        }
        self.stalled_ticks < PATIENCE
    }

    /// Does what the socket and the guest's window allow.
    pub(super) fn turn(&mut self, queue: &mut impl ReceiveQueue, shared: &mut Shared) -> Turn {
        let Some(socket) = self.socket.take() else { return Turn::Idle };
        let turn = match self.state {
            State::Opening => self.accept(queue),
            State::SynAckSent => Turn::Idle,
            State::Established => self.exchange(socket.as_fd(), queue, shared).unwrap_or(Turn::Broken),
        };
        self.socket = Some(socket);
        turn
    }

    fn accept(&mut self, queue: &mut impl ReceiveQueue) -> Turn {
        let [high, low] = (MTU - 40).to_be_bytes();
        let options = [2, 4, high, low, 1, 3, 3, WINDOW_SCALE];
        let options = if self.guest_scale.is_some() { &options[..] } else { &options[..4] };
        let header =
            Header { ends: self.ends, seq: self.syn, ack: self.expected, flags: SYN | ACK, window: u16::MAX };
        if !deliver(queue, &header.encode(options, 0, 0)) {
            return Turn::Starved;
        }
        self.state = State::SynAckSent;
        // A SYN's window cannot be scaled, so the real one follows the handshake.
        self.ack_due = true;
        Turn::Idle
    }

    fn exchange(
        &mut self,
        socket: BorrowedFd<'_>,
        queue: &mut impl ReceiveQueue,
        shared: &mut Shared,
    ) -> io::Result<Turn> {
        self.flush(socket, shared);
        // Each discard wakes the sender, so they wait until half of what was peeked is acknowledged.
        if !self.peek_offset || self.rewind_due || self.acked - self.discarded >= self.highest - self.acked {
            self.discard(socket, shared)?;
        }
        if std::mem::take(&mut self.rewind_due) {
            self.peek_offset = self.peek_offset && memory::rewind_peek(socket);
            self.next = self.acked;
            self.readable = true;
        }
        let turn = self.forward(socket, queue, shared)?;
        if turn != Turn::Idle {
            return Ok(turn);
        }
        // Only now, so that a server's last words arrive before its reset.
        if self.write_failed {
            return Ok(Turn::Broken);
        }
        let fin_due = self.end == Some(self.next);
        if fin_due || self.probe_due || self.ack_due {
            let header = match (fin_due, self.probe_due) {
                (true, _) => self.header(self.next, FIN | ACK, shared),
                (_, true) => self.header(self.acked.wrapping_sub(1), ACK, shared),
                _ => self.header(self.highest, ACK, shared),
            };
            if !deliver(queue, &header.frame()) {
                return Ok(Turn::Starved);
            }
            self.sent(u64::from(fin_due));
        }
        let finished = self.shut_down && self.end.is_some_and(|end| self.acked > end);
        Ok(if finished { Turn::Finished } else { Turn::Idle })
    }

    fn sent(&mut self, len: u64) {
        self.next += len;
        self.highest = self.highest.max(self.next);
        (self.ack_due, self.ack_owed, self.probe_due) = (false, 0, false);
    }

    /// Passes held bytes on to the socket, and then the guest's FIN.
    fn flush(&mut self, socket: BorrowedFd<'_>, shared: &mut Shared) {
        while self.writable && !self.held.is_empty() && !self.write_failed {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match rustix::net::send(socket, self.held.as_slices().0, flags) {
                Ok(sent) => {
                    self.held.drain(..sent);
                    shared.held -= sent;
                    self.ack_due = true;
                }
                Err(Errno::AGAIN) => self.writable = false,
                Err(_) => (self.write_failed, self.readable) = (true, true),
            }
        }
        if self.held.capacity() > 4 * self.held.len() {
            self.held.shrink_to_fit();
        }
        if self.held.is_empty() && self.guest_finished && !self.shut_down {
            self.shut_down = true;
            // It fails only on a dead socket, which reading then reports.
            let _ = rustix::net::shutdown(socket, Shutdown::Write);
        }
    }

    /// Drops from the socket what the guest has acknowledged.
    fn discard(&mut self, socket: BorrowedFd<'_>, shared: &mut Shared) -> io::Result<()> {
        let upto = self.acked.min(self.end.unwrap_or(u64::MAX));
        while self.discarded < upto {
            let buffer = &mut shared.scratch[..((upto - self.discarded) as usize).min(WINDOW)];
            match rustix::net::recv(socket, buffer, RecvFlags::TRUNC | RecvFlags::DONTWAIT)? {
                (0, _) => return Err(io::ErrorKind::UnexpectedEof.into()),
                (dropped, _) => self.discarded += dropped as u64,
            }
        }
        Ok(())
    }

    /// Peeks bytes from the socket into the guest's buffers.
    fn forward(
        &mut self,
        socket: BorrowedFd<'_>,
        queue: &mut impl ReceiveQueue,
        shared: &mut Shared,
    ) -> io::Result<Turn> {
        for _ in 0..TURN {
            let in_flight = (self.next - self.acked) as usize;
            let limit = if self.peek_offset { WINDOW } else { WINDOW_WITHOUT_PEEK_OFFSET };
            let usable = self.guest_window.min(limit).saturating_sub(in_flight);
            let worthwhile = if in_flight == 0 { 1 } else { usize::from(self.mss) };
            if !self.readable || usable < worthwhile || self.end.is_some_and(|end| self.next >= end) {
                return Ok(Turn::Idle);
            }
            let want = TCP_HEADERS + usable.min(MAX_SEGMENT);
            let buffers = queue.reserve(want);
            let room = memory::len(buffers).min(want);
            if room <= TCP_HEADERS {
                return Ok(Turn::Starved);
            }
            let skip = if self.peek_offset { 0 } else { in_flight };
            let len = match memory::peek(socket, &mut shared.scratch[..skip], buffers, TCP_HEADERS..room) {
                Ok(0) if self.write_failed => return Ok(Turn::Broken),
                Ok(0) => {
                    self.end = Some(self.next);
                    0
                }
                Ok(peeked) => peeked.saturating_sub(skip),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
                Err(error) => return Err(error),
            };
            if len == 0 {
                self.readable = false;
                return Ok(Turn::Idle);
            }
            memory::write(buffers, &self.header(self.next, ACK | PSH, shared).encode(&[], len, self.mss));
            queue.commit(TCP_HEADERS + len);
            self.sent(len as u64);
        }
        Ok(Turn::More)
    }
}
