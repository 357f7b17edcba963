//! The guest's network card (virtio 1.2, 5.1), with the user-mode stack behind it.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use slipway_net::{Connections, GUEST_MAC, HEADER_LEN, MTU, ReceiveQueue, Stack};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_TSO4, VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_F_MTU,
};
use vm_memory::VolatileSlice;

use super::buffers::MAX_SEGMENTS;
use super::transport::{Chain, Transport};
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
        let mut slices = Vec::new();
        while let Some(frame) = transport.pop(TRANSMIT)? {
            slices.clear();
            slices.extend(frame.readable.slices(transport.ram));
            self.stack.transmit(&slices);
            transport.complete(TRANSMIT, frame.head, 0)?;
        }
        let mut receiver = Receiver { transport, taken: VecDeque::new(), slices, outcome: Ok(()) };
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

struct Receiver<'a> {
    transport: &'a mut Transport,
    /// Buffers taken from the queue and not filled yet.
    taken: VecDeque<Chain>,
    slices: Vec<VolatileSlice<'static>>,
    outcome: Result<(), Fault>,
}

impl Receiver<'_> {
    fn take_another(&mut self) -> Result<bool, Fault> {
        let Some(buffer) = self.transport.pop(RECEIVE)? else { return Ok(false) };
        if buffer.writable.len() < HEADER_LEN {
            return Err(Fault);
        }
        self.taken.push_back(buffer);
        Ok(true)
    }
}

impl ReceiveQueue for Receiver<'_> {
    fn reserve(&mut self, want: usize) -> &[VolatileSlice<'_>] {
        self.slices.clear();
        let (mut room, mut buffers) = (0, 0);
        while room < want && self.slices.len() < MAX_SEGMENTS && self.outcome.is_ok() {
            if let Some(buffer) = self.taken.get(buffers) {
                self.slices.extend(buffer.writable.slices(self.transport.ram));
                room += buffer.writable.len();
                buffers += 1;
                continue;
            }
            match self.take_another() {
                Ok(true) => {}
                Ok(false) => break,
                Err(fault) => self.outcome = Err(fault),
            }
        }
        self.slices.truncate(MAX_SEGMENTS);
        &self.slices
    }

    fn commit(&mut self, mut len: usize) {
        let Some(mut header) = self.taken.front().map(|first| first.writable.clone()) else { return };
        let mut used = Vec::new();
        while len > 0
            && let Some(buffer) = self.taken.pop_front()
        {
            let filled = len.min(buffer.writable.len());
            used.push((buffer.head, filled));
            len -= filled;
        }
        // The header's last field counts the frame's buffers.
        header.take(HEADER_LEN - 2);
        header.copy_from(self.transport.ram, &(used.len() as u16).to_le_bytes());
        if let Err(fault) = self.transport.complete_together(RECEIVE, &used) {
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
