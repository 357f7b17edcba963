//! The guest's network card (virtio 1.2, 5.1), with the user-mode stack behind it.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use slipway_net::{Connections, GUEST_MAC, HEADER_LEN, MTU, ReceiveQueue, Stack};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MTU,
};
use vm_memory::{Address, GuestAddress, GuestMemoryBackend, VolatileMemory, VolatileSlice};

use super::buffers::MAX_SEGMENTS;
use super::transport::Transport;
use super::{Device, Fault, Model, Slot, features};
use crate::error::{During, Result};
use crate::events::{Events, Source};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

pub(super) const MODEL: Model = Model {
    id: VIRTIO_ID_NET,
    features: features(&[
        VIRTIO_NET_F_CSUM,
        VIRTIO_NET_F_GUEST_CSUM,
        VIRTIO_NET_F_MTU,
        VIRTIO_NET_F_MAC,
        VIRTIO_NET_F_GUEST_TSO4,
        VIRTIO_NET_F_HOST_TSO4,
        VIRTIO_NET_F_MRG_RXBUF,
    ]),
    queues: &[512, 256],
    // Between the address and the MTU are a status and a count of queues, neither of them offered.
    config: || [&GUEST_MAC[..], &[0; 4], &MTU.to_le_bytes()].concat(),
};

pub(super) struct Net {
    stack: Stack,
}

impl Net {
    pub(super) fn new(events: &Events) -> Result<Self> {
        let stack = Stack::new().during("preparing the network")?;
        events.watch(&stack, Source::Device(Slot::Net)).during("watching the network")?;
        Ok(Self { stack })
    }

    pub(super) fn attach(&mut self, link: OwnedFd) -> Result<()> {
        self.stack.relink(link).during("attaching the network")
    }

    pub(super) fn save(&self) -> Connections {
        self.stack.connections()
    }

    pub(super) fn restore(&mut self, saved: Connections) {
        self.stack.restore(saved);
    }
}

impl Device for Net {
    fn serve(&mut self, transport: &mut Transport) -> Result<(), Fault> {
        let (mut slices, mut frames) = (Vec::new(), Vec::new());
        while let Some(frame) = transport.pop(TRANSMIT)? {
            let start = slices.len();
            slices.extend(frame.readable.slices(transport.ram));
            frames.push((frame.head, start..slices.len()));
        }
        self.stack.transmit_all(frames.iter().map(|(_, frame)| &slices[frame.clone()]));
        let mut used = frames.iter().map(|&(head, _)| (head, 0)).collect::<Vec<_>>();
        transport.complete_together(TRANSMIT, &used)?;
        used.clear();
        let mut receiver =
            Receiver { transport, taken: VecDeque::new(), room: 0, slices, used, outcome: Ok(()) };
        // If the stack is starved then a `pop` came up empty, and so the device will be woken.
        let _ = self.stack.process(&mut receiver);
        receiver.transport.unpop(RECEIVE, receiver.taken.len());
        receiver.outcome
    }

    fn idle(&mut self) {
        let _ = self.stack.process(&mut NoBuffers);
    }

    fn reset(&mut self) {
        self.stack.reset();
    }
}

/// Where the guest takes a frame, or a part of one.
struct Buffer {
    head: u16,
    address: GuestAddress,
    len: usize,
}

struct Receiver<'a> {
    transport: &'a mut Transport,
    /// Buffers taken from the queue and not filled yet, and their total length.
    taken: VecDeque<Buffer>,
    room: usize,
    slices: Vec<VolatileSlice<'static>>,
    used: Vec<(u16, usize)>,
    outcome: Result<(), Fault>,
}

impl Receiver<'_> {
    fn take_buffers(&mut self, want: usize) -> Result<(), Fault> {
        let Self { transport, taken, room, .. } = self;
        let mut wanted = *room < want && taken.len() < MAX_SEGMENTS;
        let mut take = |head, address, len| {
            taken.push_back(Buffer { head, address, len });
            *room += len;
            *room < want && taken.len() < MAX_SEGMENTS
        };
        if wanted {
            transport.pop_plain(RECEIVE, |head, address, len| {
                wanted = take(head, address, len);
                wanted
            })?;
        }
        // Linux gives no chains. Of another driver's, the first piece is used.
        while wanted && let Some(chain) = transport.pop(RECEIVE)? {
            let (address, len) = chain.writable.first().ok_or(Fault)?;
            wanted = take(chain.head, address, len);
        }
        Ok(())
    }

    /// Linux cuts its buffers from larger pages, so most join the one before, and the kernel copies in fewer steps.
    fn find_slices(&mut self) -> Result<(), Fault> {
        let mut buffers = self.taken.iter().peekable();
        while let Some(&Buffer { address, mut len, .. }) = buffers.next() {
            while let Some(next) =
                buffers.next_if(|next| address.checked_add(len as u64) == Some(next.address))
            {
                len += next.len;
            }
            self.slices.push(self.transport.ram.get_slice(address, len).map_err(|_| Fault)?);
        }
        if self.taken.iter().all(|buffer| buffer.len >= HEADER_LEN) { Ok(()) } else { Err(Fault) }
    }
}

impl ReceiveQueue for Receiver<'_> {
    fn reserve(&mut self, want: usize) -> &[VolatileSlice<'_>] {
        self.slices.clear();
        if self.outcome.is_ok() {
            self.outcome = self.take_buffers(want).and_then(|()| self.find_slices());
        }
        if self.outcome.is_ok() { &self.slices } else { &[] }
    }

    fn commit(&mut self, mut len: usize) {
        self.used.clear();
        while len > 0
            && let Some(buffer) = self.taken.pop_front()
        {
            let filled = len.min(buffer.len);
            self.used.push((buffer.head, filled));
            (len, self.room) = (len - filled, self.room - buffer.len);
        }
        // The header's last field counts the frame's buffers.
        if let Some(Ok(count)) = self.slices.first().map(|first| first.get_ref(HEADER_LEN - 2)) {
            count.store((self.used.len() as u16).to_le());
        }
        if let Err(fault) = self.transport.complete_together(RECEIVE, &self.used) {
            self.outcome = Err(fault);
        }
    }
}

struct NoBuffers;

impl ReceiveQueue for NoBuffers {
    fn reserve(&mut self, _: usize) -> &[VolatileSlice<'_>] {
        &[]
    }

    fn commit(&mut self, _: usize) {}
}
