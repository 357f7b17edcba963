//! The guest's side of its network, run by the VMM's event loop.
//!
//! It opens nothing, never blocks and keeps no timer while idle. Whatever the guest sends, it holds at most
//! [`MAX_FLOWS`] connections and a bounded number of bytes.

mod memory;
mod tcp;
mod uplink;
mod wire;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::mem::MaybeUninit;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use serde::{Deserialize, Serialize};
use vm_memory::VolatileSlice;

use self::tcp::{Connection, Turn};
use self::uplink::Uplink;
use self::wire::{ACK, Header, Packet, RST, SYN, Segment};
use crate::link::{Ends, FlowId, Reply, Request};
use crate::{GATEWAY, MAX_FLOWS};

const TIMER: u64 = uplink::TOKEN - 1;
const TICK: Duration = Duration::from_millis(250);
const ACK_DELAY: Duration = Duration::from_millis(2);
const SOON: Duration = Duration::from_nanos(1);
/// How many events, replies and turns one call of [`Stack::process`] takes on.
const BATCH: usize = 64;
const MAX_WAITING_BYTES: usize = 1 << 20;

/// The guest's receive queue, as the virtio device offers it.
pub trait ReceiveQueue {
    /// Room for one frame, header included: the next buffers in order until they hold `want` bytes, or as
    /// many as the guest has given. Nothing is consumed before [`commit`](Self::commit).
    fn reserve(&mut self, want: usize) -> &[VolatileSlice<'_>];

    /// The first `len` bytes of the last reservation are a frame. The device fills in `num_buffers`.
    fn commit(&mut self, len: usize);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Nothing more to do until the stack's descriptor is readable or the guest transmits.
    Idle,
    /// Frames wait for the guest to give more receive buffers.
    Starved,
}

/// The connections that a guest had when its memory was saved, each with the numbers that reset it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connections(Vec<(Ends, u32, u32)>);

/// A datagram whose fragments are arriving. Linux sends them in order, one datagram at a time.
#[derive(Debug)]
struct Fragments {
    of: (Ipv4Addr, Ipv4Addr, u8, u16),
    payload: Vec<u8>,
}

/// Ends a guest's TCP and UDP, and carries them on over sockets that a [`Gateway`](crate::Gateway) opens.
#[derive(Debug)]
pub struct Stack {
    epoll: OwnedFd,
    timer: OwnedFd,
    /// What the timer was last set to, until it fires.
    alarm: Option<Duration>,
    uplink: Uplink,
    // Ordered maps, because hashed ones ask the kernel for a seed and a guest could aim at a fixed one.
    connections: BTreeMap<FlowId, Connection>,
    ids: BTreeMap<Ends, FlowId>,
    next_id: FlowId,
    /// Connections that may have work, served in rotation from `cursor`.
    ready: BTreeSet<FlowId>,
    cursor: FlowId,
    timed: BTreeSet<FlowId>,
    last_tick: Instant,
    owing_acks: BTreeSet<FlowId>,
    shared: tcp::Shared,
    /// Finished frames for the guest: all but those of open connections.
    waiting: VecDeque<Vec<u8>>,
    waiting_bytes: usize,
    fragments: Option<Fragments>,
    datagram_id: u16,
}

impl Stack {
    /// A stack with no link yet: new connections wait for one.
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        // Edge-triggered, so that it need not be read.
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            epoll,
            timer,
            alarm: None,
            uplink: Uplink::default(),
            connections: BTreeMap::new(),
            ids: BTreeMap::new(),
            next_id: 0,
            ready: BTreeSet::new(),
            cursor: 0,
            timed: BTreeSet::new(),
            last_tick: Instant::now(),
            owing_acks: BTreeSet::new(),
            shared: tcp::Shared::new(),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            fragments: None,
            datagram_id: 0,
        })
    }

    pub fn attach(link: OwnedFd) -> io::Result<Self> {
        let mut stack = Self::new()?;
        stack.relink(link)?;
        Ok(stack)
    }

    /// Takes a link from [`Network::gateway`](crate::Network::gateway). Open connections go on, under the
    /// new gateway's policy.
    pub fn relink(&mut self, link: OwnedFd) -> io::Result<()> {
        self.uplink.connect(self.epoll.as_fd(), link)?;
        for (&id, connection) in &self.connections {
            let to = connection.ends.remote;
            self.uplink.push(match connection.socket() {
                Some(_) => Request::Keep { id, to, domain: connection.domain.clone() },
                None => Request::Open { id, to },
            });
        }
        self.uplink.watch(self.epoll.as_fd());
        Ok(())
    }

    /// Aborts every connection, for a guest that has reset its device.
    pub fn reset(&mut self) {
        while let Some((&id, _)) = self.connections.first_key_value() {
            self.close(id, true);
        }
        self.waiting.clear();
        self.waiting_bytes = 0;
        self.uplink.watch(self.epoll.as_fd());
    }

    /// To be saved with the guest's memory.
    pub fn connections(&self) -> Connections {
        let resets = self.connections.values().map(Connection::reset);
        Connections(resets.map(|reset| (reset.ends, reset.seq, reset.ack)).collect())
    }

    /// Resets a restored guest's connections, so that nothing in it waits for bytes that will never come.
    pub fn restore(&mut self, saved: Connections) {
        for (ends, seq, ack) in saved.0 {
            self.queue(Header::bare(ends, seq, ack, RST | ACK).frame());
        }
        if !self.waiting.is_empty() {
            self.set_alarm(SOON);
        }
    }

    /// Takes one frame from the guest, virtio-net header first. One that makes no sense is dropped.
    /// Call [`process`](Self::process) after a batch of them.
    pub fn transmit(&mut self, frame: &[VolatileSlice<'_>]) {
        self.transmit_all([frame]);
    }

    /// As [`transmit`](Self::transmit) for each, but a run of one connection's full frames is one write to its socket.
    pub fn transmit_all<'a>(&mut self, frames: impl IntoIterator<Item = &'a [VolatileSlice<'a>]>) {
        let (mut run, mut payload) = (None::<Segment>, Vec::new());
        for frame in frames {
            let Some(segment) = self.on_frame(frame) else { continue };
            if let Some(ended) = run.take_if(|run| !tcp::continues(run, &segment)) {
                self.on_segment(&ended, &payload);
                payload.clear();
            }
            payload.extend(memory::parts(frame, segment.payload.clone()));
            let len = segment.payload.len();
            run.get_or_insert(Segment { payload: 0..0, ..segment }).payload.end += len;
        }
        if let Some(ended) = run {
            self.on_segment(&ended, &payload);
        }
    }

    /// Deals with any frame but a TCP segment, which it returns.
    fn on_frame(&mut self, frame: &[VolatileSlice<'_>]) -> Option<Segment> {
        let mut headers = [0; wire::MAX_HEADERS];
        let copied = memory::read(frame, 0, &mut headers);
        let headers = &headers[..copied];
        match Packet::parse(headers, memory::len(frame)) {
            Some(packet) if packet.to.is_multicast() || packet.to.is_broadcast() => {}
            Some(packet) if packet.protocol != wire::TCP => self.on_packet(&packet, headers, frame),
            Some(packet) if packet.more_fragments || packet.fragment_offset > 0 => {}
            Some(packet) => return Segment::parse(headers, &packet),
            None => {
                if let Some(reply) = wire::arp_reply(headers) {
                    self.queue(reply);
                }
            }
        }
        None
    }

    /// Does a bounded amount of waiting work. Call it when the stack's descriptor is readable, after the
    /// guest has transmitted, and when a starved guest gives more buffers.
    pub fn process(&mut self, queue: &mut impl ReceiveQueue) -> Progress {
        self.uplink.watch(self.epoll.as_fd());
        self.poll();
        let progress = self.serve(queue);
        self.uplink.watch(self.epoll.as_fd());
        let needs = [(&self.ready, SOON), (&self.owing_acks, ACK_DELAY), (&self.timed, TICK)];
        if let Some(&(_, after)) = needs.iter().find(|(connections, _)| !connections.is_empty())
            && progress == Progress::Idle
            && self.alarm.is_none_or(|set| after < set)
        {
            self.set_alarm(after);
        }
        progress
    }

    fn set_alarm(&mut self, after: Duration) {
        let it_value = Timespec { tv_sec: 0, tv_nsec: after.subsec_nanos().into() };
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        if rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once).is_ok() {
            self.alarm = Some(after);
        }
    }

    fn poll(&mut self) {
        let mut events = [MaybeUninit::uninit(); BATCH];
        // Interrupted, the descriptor stays readable.
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) else {
            return;
        };
        for event in events {
            match (event.data.u64(), event.flags) {
                (uplink::TOKEN, flags) => self.on_link(flags),
                (TIMER, _) => self.on_alarm(),
                (id, flags) => {
                    if let Some(connection) = self.connections.get_mut(&id) {
                        connection.on_socket(flags);
                        self.ready.insert(id);
                    }
                }
            }
        }
    }

    fn on_alarm(&mut self) {
        self.alarm = None;
        for id in std::mem::take(&mut self.owing_acks) {
            if let Some(connection) = self.connections.get_mut(&id) {
                connection.hasten_ack();
                self.ready.insert(id);
            }
        }
        if self.last_tick.elapsed() < TICK {
            return;
        }
        self.last_tick = Instant::now();
        for id in std::mem::take(&mut self.timed) {
            if self.connections.get_mut(&id).is_some_and(Connection::on_tick) {
                self.ready.insert(id);
            } else {
                self.abort(id);
            }
        }
    }

    fn on_link(&mut self, flags: EventFlags) {
        if flags.contains(EventFlags::OUT) {
            self.uplink.send(self.epoll.as_fd(), |id| self.connections.get(&id)?.socket());
        }
        if flags == EventFlags::OUT {
            return;
        }
        for _ in 0..BATCH {
            let Some((reply, mut sockets)) = self.uplink.receive(self.epoll.as_fd()) else { return };
            match reply {
                Reply::Opened { id, domain } => self.on_opened(id, sockets.pop(), domain),
                Reply::Reset { id } => self.abort(id),
                Reply::Datagram { ends, payload } if payload.len() <= wire::MAX_DATAGRAM => {
                    self.datagram_id = self.datagram_id.wrapping_add(1);
                    self.queue(wire::datagram(ends, self.datagram_id, &payload));
                }
                Reply::Datagram { .. } => {}
                Reply::Unreachable { ends } => self.queue(wire::port_unreachable(ends)),
            }
        }
    }

    fn on_opened(&mut self, id: FlowId, socket: Option<OwnedFd>, domain: Option<String>) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        match socket {
            Some(socket) if epoll::add(&self.epoll, &socket, EventData::new_u64(id), flags).is_ok() => {
                connection.opened(socket, domain);
                self.ready.insert(id);
            }
            _ => self.abort(id),
        }
    }

    fn serve(&mut self, queue: &mut impl ReceiveQueue) -> Progress {
        for _ in 0..BATCH {
            if !self.deliver_waiting(queue) {
                return Progress::Starved;
            }
            let Some(&id) = self.ready.range(self.cursor..).next().or(self.ready.first()) else { break };
            self.cursor = id + 1;
            let Some(connection) = self.connections.get_mut(&id) else { continue };
            let turn = connection.turn(queue, &mut self.shared);
            if connection.needs_timer() {
                self.timed.insert(id);
            } else {
                self.timed.remove(&id);
            }
            if connection.owes_ack() {
                self.owing_acks.insert(id);
            } else {
                self.owing_acks.remove(&id);
            }
            match turn {
                Turn::Idle => drop(self.ready.remove(&id)),
                Turn::More => {}
                Turn::Starved => return Progress::Starved,
                Turn::Finished => self.close(id, false),
                Turn::Broken => self.abort(id),
            }
        }
        if self.deliver_waiting(queue) { Progress::Idle } else { Progress::Starved }
    }

    fn deliver_waiting(&mut self, queue: &mut impl ReceiveQueue) -> bool {
        while let Some(frame) = self.waiting.pop_front_if(|frame| deliver(queue, frame)) {
            self.waiting_bytes -= frame.capacity();
        }
        self.waiting.is_empty()
    }

    /// Like any network, drops the frame if too much waits already.
    fn queue(&mut self, frame: Vec<u8>) {
        if self.waiting_bytes < MAX_WAITING_BYTES {
            self.waiting_bytes += frame.capacity();
            self.waiting.push_back(frame);
        }
    }

    fn on_segment(&mut self, segment: &Segment, frame: &[VolatileSlice<'_>]) {
        let opening = segment.flags & (SYN | ACK | RST) == SYN;
        if let Some(&id) = self.ids.get(&segment.ends)
            && let Some(connection) = self.connections.get_mut(&id)
        {
            let superseded = opening && !connection.began_with(segment);
            if !segment.has(RST) && !superseded {
                connection.on_segment(segment, frame, &mut self.shared);
                self.ready.insert(id);
                return;
            }
            self.close(id, true);
        }
        if opening && self.make_room() {
            let id = self.next_id;
            self.next_id += 1;
            // Spread out, so that a stray segment of one connection does not fit the next.
            let syn = (id as u32).wrapping_mul(0x9e37_79b9) ^ segment.seq;
            self.connections.insert(id, Connection::new(segment, syn));
            self.ids.insert(segment.ends, id);
            self.uplink.push(Request::Open { id, to: segment.ends.remote });
        } else if !segment.has(RST) {
            self.queue(segment.reset());
        }
    }

    /// A guest silently forgets a connection that it has closed and the server has not, so those give way.
    fn make_room(&mut self) -> bool {
        if self.connections.len() >= MAX_FLOWS
            && let Some((&id, _)) =
                self.connections.iter().find(|(_, connection)| connection.is_half_closed())
        {
            self.abort(id);
        }
        self.connections.len() < MAX_FLOWS && !self.uplink.is_full()
    }

    /// Resets a connection at both ends.
    fn abort(&mut self, id: FlowId) {
        if let Some(connection) = self.connections.get(&id) {
            self.queue(connection.reset().frame());
            self.close(id, true);
        }
    }

    fn close(&mut self, id: FlowId, abort: bool) {
        let Some(connection) = self.connections.remove(&id) else { return };
        if let Some(socket) = connection.socket() {
            // Closing would not do this, as the daemon holds the socket too.
            let _ = epoll::delete(&self.epoll, socket);
        }
        self.ids.remove(&connection.ends);
        self.ready.remove(&id);
        self.timed.remove(&id);
        self.owing_acks.remove(&id);
        self.uplink.push(Request::Close { id, abort });
        connection.release(&mut self.shared);
    }

    /// Anything but TCP.
    fn on_packet(&mut self, packet: &Packet, headers: &[u8], frame: &[VolatileSlice<'_>]) {
        let Some(mut payload) = self.reassemble(packet, memory::to_vec(frame, packet.payload.clone())) else {
            return;
        };
        match (packet.protocol, payload.as_slice()) {
            (wire::UDP, [_, _, _, _, high, low, ..]) => {
                let len = usize::from(u16::from_be_bytes([*high, *low]));
                if let Some(ends) = packet.ends(&payload)
                    && (8..=payload.len()).contains(&len)
                    && !self.uplink.is_full()
                {
                    payload = payload[8..len].to_vec();
                    self.uplink.push(Request::Datagram { ends, payload });
                }
            }
            (wire::ICMP, [8, 0, _, _, echo @ ..]) if packet.to == GATEWAY => {
                self.queue(wire::echo_reply(packet, echo));
            }
            // An error is never answered with another.
            (wire::ICMP, [kind, ..]) if *kind != 8 => {}
            _ if packet.fragment_offset > 0 => {}
            _ => self.queue(wire::prohibited(GATEWAY, packet.from, packet.quote(headers))),
        }
    }

    /// The whole payload, once `piece` completes it.
    fn reassemble(&mut self, packet: &Packet, piece: Vec<u8>) -> Option<Vec<u8>> {
        let of = (packet.from, packet.to, packet.protocol, packet.id);
        let payload = if packet.fragment_offset == 0 {
            piece
        } else {
            let follows = |earlier: &mut Fragments| {
                earlier.of == of
                    && earlier.payload.len() == packet.fragment_offset
                    && packet.fragment_offset + piece.len() <= 8 + wire::MAX_DATAGRAM
            };
            let mut payload = self.fragments.take_if(follows)?.payload;
            payload.extend(piece);
            payload
        };
        if packet.more_fragments {
            self.fragments = Some(Fragments { of, payload });
            return None;
        }
        Some(payload)
    }
}

/// Readable when [`Stack::process`] has work.
impl AsFd for Stack {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// False if the guest has no room for the frame.
fn deliver(queue: &mut impl ReceiveQueue, frame: &[u8]) -> bool {
    let buffers = queue.reserve(frame.len());
    if memory::len(buffers) < frame.len() {
        return false;
    }
    memory::write(buffers, frame);
    queue.commit(frame.len());
    true
}
