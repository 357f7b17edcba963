//! A guest's driver, played by a test: it programs the devices through their PCI registers, without KVM.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use vm_memory::{Bytes, GuestAddress};
use zerocopy::{FromBytes, IntoBytes};

use super::pci::{MEMORY_BAR, MSIX_CONTROL, MSIX_TABLE};
use super::vsock::packet::{self, GUEST_CID, HOST_CID, Header};
use super::{Devices, Functions, Interrupts, MEMORY_WINDOW, Slot};
use crate::events::{Events, Source};
use crate::memory::{Memory, Ram};

pub(super) const RAM: u64 = 4 << 20;
/// Rings lie below this, and buffers above.
pub(super) const HEAP: u64 = 1 << 20;
pub(super) const NEXT: u16 = 1;
pub(super) const WRITE: u16 = 2;

#[derive(Default)]
pub(super) struct Counter(pub(super) AtomicUsize);

impl Interrupts for Counter {
    fn send(&self, _: [u32; 3]) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy, Default)]
struct Ring {
    descriptors: u16,
    offered: u16,
    seen: u16,
}

pub(super) struct Driver {
    pub(super) ram: Ram,
    pub(super) functions: Functions,
    pub(super) devices: Devices,
    pub(super) interrupts: Arc<Counter>,
    events: Events,
    rings: [[Ring; 3]; 5],
    heap: u64,
}

impl Driver {
    pub(super) fn new() -> Self {
        let mut driver = Self::on(Memory::new(RAM).unwrap().ram());
        Slot::ALL.into_iter().for_each(|slot| driver.start(slot));
        driver
    }

    fn on(ram: Ram) -> Self {
        let (events, interrupts) = (Events::new().unwrap(), Arc::new(Counter::default()));
        let functions = Functions::new(ram, interrupts.clone(), &events).unwrap();
        let devices = Devices::new(&events).unwrap();
        Self { ram, functions, devices, interrupts, events, rings: Default::default(), heap: 0 }
    }

    /// The same guest on new devices, by way of their saved bytes.
    pub(super) fn restored(self) -> Self {
        let saved = postcard::to_stdvec(&(self.functions.save(), self.devices.save())).unwrap();
        let (functions, devices) = postcard::from_bytes(&saved).unwrap();
        let mut driver = Self { rings: self.rings, heap: self.heap, ..Self::on(self.ram) };
        driver.functions.restore(functions).unwrap();
        driver.devices.restore(devices);
        driver.devices.wake_all();
        driver
    }

    pub(super) fn register(slot: Slot, offset: u64) -> u64 {
        u64::from(MEMORY_WINDOW.start + slot as u32 * MEMORY_BAR) + offset
    }

    pub(super) fn read(&self, slot: Slot, offset: u64) -> u32 {
        let mut value = 0_u32;
        self.functions.read_memory(Self::register(slot, offset), value.as_mut_bytes());
        value
    }

    /// Resets a device and sets it up with all its features.
    pub(super) fn start(&mut self, slot: Slot) {
        let write =
            |offset, value: u32| self.functions.write_memory(Self::register(slot, offset), value.as_bytes());
        write(0x14, 0);
        for half in 0..2 {
            write(0x00, half);
            write(0x08, half);
            write(0x0c, self.read(slot, 0x04));
        }
        write(0x14, 0b1011);
        self.functions.write_configuration(slot as usize + 1, MSIX_CONTROL, &[0, 0x80]);
        write(MSIX_TABLE + 12, 0);
        write(0x10, 0);
        for queue in 0..slot.model().queues.len() {
            let [descriptors, available, used] = ring(slot, queue).map(|address| address as u32);
            self.ram.write_slice(&[0; 0x4000], GuestAddress(available.into())).unwrap();
            let fields = [
                (0x16, queue as u32),
                (0x1a, 0),
                (0x20, descriptors),
                (0x28, available),
                (0x30, used),
                (0x1c, 1),
            ];
            fields.into_iter().for_each(|(offset, value)| write(offset, value));
        }
        write(0x14, 0b1111);
        self.rings[slot as usize] = Default::default();
    }

    /// Puts bytes in memory that is reused only after some megabytes.
    pub(super) fn allocate(&mut self, bytes: &[u8]) -> u64 {
        if HEAP + self.heap + bytes.len() as u64 > RAM {
            self.heap = 0;
        }
        let address = HEAP + self.heap;
        self.heap += bytes.len() as u64;
        self.ram.write_slice(bytes, GuestAddress(address)).unwrap();
        address
    }

    /// Offers a request, with room for `writable` bytes of answer, and rings the doorbell.
    pub(super) fn offer(&mut self, slot: Slot, queue: usize, readable: &[u8], writable: usize) {
        let readable = (self.allocate(readable), readable.len() as u32, NEXT);
        let writable = (self.allocate(&vec![0xaa; writable]), writable as u32, WRITE);
        self.offer_chain(slot, queue, &[readable, writable]);
    }

    pub(super) fn offer_chain(&mut self, slot: Slot, queue: usize, chain: &[(u64, u32, u16)]) {
        let ([descriptors, available, _], size) = (ring(slot, queue), slot.model().queues[queue]);
        let state = &mut self.rings[slot as usize][queue];
        let head = state.descriptors;
        for (address, len, flags) in chain {
            let at = GuestAddress(descriptors + 16 * u64::from(state.descriptors));
            state.descriptors = (state.descriptors + 1) % size;
            let fields = [address.as_bytes(), len.as_bytes(), flags.as_bytes(), state.descriptors.as_bytes()];
            self.ram.write_slice(&fields.concat(), at).unwrap();
        }
        self.ram.write_obj(head, GuestAddress(available + 4 + 2 * u64::from(state.offered % size))).unwrap();
        state.offered = state.offered.wrapping_add(1);
        self.ram.write_obj(state.offered, GuestAddress(available + 2)).unwrap();
        self.functions.lock(slot).notify();
    }

    /// What the device wrote for the next request that it has returned, of those made by `offer`.
    pub(super) fn collect(&mut self, slot: Slot, queue: usize) -> Option<Vec<u8>> {
        let ([descriptors, available, used], size) = (ring(slot, queue), slot.model().queues[queue]);
        let seen = &mut self.rings[slot as usize][queue].seen;
        if self.ram.read_obj::<u16>(GuestAddress(used + 2)).unwrap() == *seen {
            return None;
        }
        let [head, len]: [u32; 2] =
            self.ram.read_obj(GuestAddress(used + 4 + 8 * u64::from(*seen % size))).unwrap();
        *seen = seen.wrapping_add(1);
        self.ram.write_obj(*seen, GuestAddress(available + 4 + 2 * u64::from(size))).unwrap();
        let writable = descriptors + 16 * u64::from((head + 1) % u32::from(size));
        let mut written = vec![0; len as usize];
        let address = GuestAddress(self.ram.read_obj(GuestAddress(writable)).unwrap());
        self.ram.read_slice(&mut written, address).unwrap();
        Some(written)
    }

    /// One turn of a machine's main loop.
    pub(super) fn turn(&mut self) {
        // So that the wait has something to return.
        self.functions.lock(Slot::Entropy).notify();
        for (source, readiness) in self.events.next().unwrap() {
            match source {
                Source::Device(slot) => self.devices.wake(slot),
                Source::Stream(port) => self.devices.stream_changed(port, readiness),
                other => panic!("nothing here is a source of {other:?}"),
            }
        }
        self.devices.serve(Some(&self.functions));
    }

    pub(super) fn connect(&mut self) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        self.devices.connect(crate::AGENT_PORT, OwnedFd::from(theirs));
        ours
    }

    /// Sends a packet from the agent's port.
    pub(super) fn send_packet(&mut self, host_port: u32, header: Header, data: &[u8]) {
        let header = Header {
            source_cid: GUEST_CID,
            destination_cid: HOST_CID,
            source_port: crate::AGENT_PORT,
            destination_port: host_port,
            len: data.len() as u32,
            kind: packet::STREAM,
            ..header
        };
        self.offer(Slot::Vsock, 1, &[header.as_bytes(), data].concat(), 0);
    }

    /// Takes a turn and returns the packets that came, putting a new buffer in the place of each.
    pub(super) fn packets(&mut self) -> Vec<(Header, Vec<u8>)> {
        self.turn();
        let mut packets = Vec::new();
        while let Some(packet) = self.collect(Slot::Vsock, 0) {
            let (header, data) = Header::read_from_prefix(&packet).unwrap();
            packets.push((header, data.to_vec()));
            self.offer(Slot::Vsock, 0, &[], 4096);
        }
        packets
    }
}

/// Where a queue's descriptors, available ring and used ring are.
fn ring(slot: Slot, queue: usize) -> [u64; 3] {
    let base = (slot as u64 * 3 + queue as u64) << 16;
    [base, base + 0x4000, base + 0x6000]
}
