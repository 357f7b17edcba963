//! What all virtio devices have in common: negotiation, queues and interrupts (virtio 1.2, 2 and 4.1.4.3).
//!
//! vCPU threads use the registers and the main thread the queues, under one lock.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{
    VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC, VRING_DESC_F_WRITE,
};
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, VolatileMemory};
use vmm_sys_util::eventfd::EventFd;

use super::buffers::{Buffers, MAX_SEGMENTS};
use super::msix::{Interrupts, Msix, VECTORS};
use super::{Fault, Model, features};
use crate::memory::Ram;

const NO_VECTOR: u16 = 0xffff;
const DRIVER_OK: u8 = VIRTIO_CONFIG_S_DRIVER_OK as u8;
const FEATURES_OK: u8 = VIRTIO_CONFIG_S_FEATURES_OK as u8;
const NEEDS_RESET: u8 = VIRTIO_CONFIG_S_NEEDS_RESET as u8;
const COMMON_FEATURES: u64 =
    features(&[VIRTIO_F_VERSION_1, VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC]);
/// How many descriptors a device may read before the others, and the client, have their turn.
const TURN: usize = 4096;

/// A request: what the device may read, then what it may write.
pub(super) struct Chain {
    pub(super) head: u16,
    pub(super) readable: Buffers,
    pub(super) writable: Buffers,
}

pub(super) struct Transport {
    pub(super) ram: Ram,
    pub(super) model: &'static Model,
    pub(super) interrupts: Arc<dyn Interrupts>,
    /// Wakes the main thread to serve this device.
    pub(super) wake: EventFd,
    pub(super) registers: Registers,
    queues: Vec<Queue>,
    /// Each queue's used index at the end of the last turn.
    told: [u16; VECTORS - 1],
    descriptors_read: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Registers {
    pub(super) pci_command: u16,
    /// A bit for each base address register that the guest is measuring.
    pub(super) pci_sizing: u8,
    pub(super) msix: Msix,
    pub(super) config: Vec<u8>,
    config_generation: u8,
    /// The guest has reset the device, and its backend has not heard yet.
    was_reset: bool,
    driver: Driver,
}

/// What a reset clears.
#[derive(Clone, Serialize, Deserialize)]
struct Driver {
    status: u8,
    offered_select: u32,
    accepted_select: u32,
    accepted: u64,
    queue_select: u16,
    config_vector: u16,
    queue_vectors: [u16; VECTORS - 1],
}

impl Default for Driver {
    fn default() -> Self {
        let (config_vector, queue_vectors) = (NO_VECTOR, [NO_VECTOR; VECTORS - 1]);
        Self {
            status: 0,
            offered_select: 0,
            accepted_select: 0,
            accepted: 0,
            queue_select: 0,
            config_vector,
            queue_vectors,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedFunction {
    registers: Registers,
    queues: Vec<SavedQueue>,
}

#[derive(Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Transport {
    pub(super) fn new(
        ram: Ram,
        model: &'static Model,
        interrupts: Arc<dyn Interrupts>,
        wake: EventFd,
    ) -> Self {
        let queues = model.queues.iter().map(|&size| Queue::new(size).expect("a power of two")).collect();
        let registers = Registers { config: (model.config)(), ..Registers::default() };
        Self { ram, model, interrupts, wake, registers, queues, told: [0; VECTORS - 1], descriptors_read: 0 }
    }

    pub(super) fn save(&self) -> SavedFunction {
        let queues = self.queues.iter().map(|queue| SavedQueue(queue.state())).collect();
        SavedFunction { registers: self.registers.clone(), queues }
    }

    pub(super) fn restore(&mut self, saved: SavedFunction) -> Result<(), virtio_queue::Error> {
        self.registers = saved.registers;
        for ((queue, told), SavedQueue(state)) in self.queues.iter_mut().zip(&mut self.told).zip(saved.queues)
        {
            *told = state.next_used;
            *queue = state.try_into()?;
        }
        Ok(())
    }

    /// The common configuration structure, as the guest would read it now.
    pub(super) fn common(&self) -> Vec<u8> {
        let driver = &self.registers.driver;
        let half = |bits: u64, select: u32| bits.checked_shr(select.saturating_mul(32)).unwrap_or(0) as u32;
        let selected = usize::from(driver.queue_select);
        let queue = self.queues.get(selected).map(Queue::state).unwrap_or_default();
        [
            &driver.offered_select.to_le_bytes()[..],
            &half(self.offered(), driver.offered_select).to_le_bytes(),
            &driver.accepted_select.to_le_bytes(),
            &half(driver.accepted, driver.accepted_select).to_le_bytes(),
            &driver.config_vector.to_le_bytes(),
            &(self.queues.len() as u16).to_le_bytes(),
            &[driver.status, self.registers.config_generation],
            &driver.queue_select.to_le_bytes(),
            &queue.size.to_le_bytes(),
            &driver.queue_vectors.get(selected).unwrap_or(&NO_VECTOR).to_le_bytes(),
            // Whether it is enabled, and its notification offset: all queues share one address.
            &[queue.ready.into(), 0, 0, 0],
            &queue.desc_table.to_le_bytes(),
            &queue.avail_ring.to_le_bytes(),
            &queue.used_ring.to_le_bytes(),
        ]
        .concat()
    }

    pub(super) fn write_common(&mut self, offset: u64, value: u32) {
        let driver = &mut self.registers.driver;
        let vector = if (value as usize) < VECTORS { value as u16 } else { NO_VECTOR };
        let selected = usize::from(driver.queue_select);
        match (offset, self.queues.get_mut(selected)) {
            (0x00, _) => driver.offered_select = value,
            (0x08, _) => driver.accepted_select = value,
            (0x0c, _) if driver.accepted_select < 2 && driver.status & FEATURES_OK == 0 => {
                let shift = driver.accepted_select * 32;
                driver.accepted =
                    driver.accepted & !(u64::from(u32::MAX) << shift) | u64::from(value) << shift;
            }
            (0x10, _) => driver.config_vector = vector,
            (0x14, _) => self.set_status(value as u8),
            (0x16, _) => driver.queue_select = value as u16,
            (0x1a, Some(_)) => driver.queue_vectors[selected] = vector,
            (_, Some(queue)) if !queue.ready() => match offset {
                0x18 => queue.set_size(value as u16),
                0x1c => {
                    queue.set_event_idx(driver.accepted & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
                    queue.set_ready(value == 1);
                }
                0x20 => queue.set_desc_table_address(Some(value), None),
                0x24 => queue.set_desc_table_address(None, Some(value)),
                0x28 => queue.set_avail_ring_address(Some(value), None),
                0x2c => queue.set_avail_ring_address(None, Some(value)),
                0x30 => queue.set_used_ring_address(Some(value), None),
                0x34 => queue.set_used_ring_address(None, Some(value)),
                _ => {}
            },
            _ => {}
        }
    }

    fn offered(&self) -> u64 {
        self.model.features | COMMON_FEATURES
    }

    fn set_status(&mut self, status: u8) {
        if status == 0 {
            self.registers.was_reset |= self.registers.driver.status & DRIVER_OK != 0;
            self.registers.driver = Driver::default();
            self.queues.iter_mut().for_each(Queue::reset);
            self.told.fill(0);
        } else {
            let accepted = self.registers.driver.accepted;
            let agreed = accepted & !self.offered() == 0 && accepted & 1 << VIRTIO_F_VERSION_1 != 0;
            self.registers.driver.status |= if agreed { status } else { status & !FEATURES_OK };
        }
        self.notify();
    }

    pub(super) fn notify(&self) {
        // The counter is never read, and takes 2^64 writes to fill.
        let _ = self.wake.write(1);
    }

    /// Whether the guest has reset the device since this was last asked.
    pub(super) fn take_reset(&mut self) -> bool {
        mem::take(&mut self.registers.was_reset)
    }

    pub(super) fn is_live(&self) -> bool {
        self.registers.driver.status & (DRIVER_OK | FEATURES_OK | NEEDS_RESET) == DRIVER_OK | FEATURES_OK
    }

    /// Changes the device's own configuration, and tells the guest if that is news.
    pub(super) fn set_config(&mut self, config: Vec<u8>) {
        if self.registers.config != config {
            self.registers.config = config;
            self.registers.config_generation = self.registers.config_generation.wrapping_add(1);
            self.registers.msix.raise(self.registers.driver.config_vector, &*self.interrupts);
        }
    }

    /// The next request. After `None`, the device is woken when there may be another.
    pub(super) fn pop(&mut self, queue: usize) -> Result<Option<Chain>, Fault> {
        let queue = &mut self.queues[queue];
        if !queue.ready() || self.descriptors_read >= TURN {
            return Ok(None);
        }
        let descriptors = match queue.iter(self.ram)?.next() {
            Some(descriptors) => descriptors,
            None if queue.enable_notification(self.ram)? => queue.iter(self.ram)?.next().ok_or(Fault)?,
            None => return Ok(None),
        };
        let head = descriptors.head_index();
        let mut chain = Chain { head, readable: Buffers::default(), writable: Buffers::default() };
        // The iterator just ends at a loop or a bad descriptor.
        let mut whole = false;
        for descriptor in descriptors.take(MAX_SEGMENTS) {
            let buffers = if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            buffers.push(self.ram, descriptor.addr(), descriptor.len())?;
            whole = !descriptor.has_next();
            self.descriptors_read += 1;
        }
        if whole { Ok(Some(chain)) } else { Err(Fault) }
    }

    /// Takes requests for as long as each is one writable descriptor and `take` wants another. A receive queue has
    /// thousands a second, and this finds its tables once where [`Self::pop`] would for every field.
    pub(super) fn pop_plain(
        &mut self,
        queue: usize,
        mut take: impl FnMut(u16, GuestAddress, usize) -> bool,
    ) -> Result<(), Fault> {
        let queue = &mut self.queues[queue];
        if !queue.ready() {
            return Ok(());
        }
        let size = usize::from(queue.size());
        let table = self.ram.get_slice(GuestAddress(queue.desc_table()), 16 * size).map_err(|_| Fault)?;
        let ring = self.ram.get_slice(GuestAddress(queue.avail_ring()), 4 + 2 * size).map_err(|_| Fault)?;
        let given = ring.load::<u16>(2, Ordering::Acquire).map_err(|_| Fault)?;
        let mut wanted = usize::from(given.wrapping_sub(queue.next_avail())) <= size;
        while wanted && queue.next_avail() != given && self.descriptors_read < TURN {
            let head = ring
                .get_ref::<u16>(4 + 2 * (usize::from(queue.next_avail()) % size))
                .map_err(|_| Fault)?
                .load();
            let [address, rest] =
                table.get_ref::<[u64; 2]>(16 * usize::from(head)).map_err(|_| Fault)?.load();
            let (len, flags) = (rest as u32, (rest >> 32) as u16);
            if u32::from(flags) != VRING_DESC_F_WRITE {
                break;
            }
            queue.set_next_avail(queue.next_avail().wrapping_add(1));
            self.descriptors_read += 1;
            wanted = take(head, GuestAddress(address), len as usize);
        }
        Ok(())
    }

    /// Puts back the last `count` requests that were taken.
    pub(super) fn unpop(&mut self, queue: usize, count: usize) {
        let queue = &mut self.queues[queue];
        queue.set_next_avail(queue.next_avail().wrapping_sub(count as u16));
    }

    /// Returns a request, of which `written` bytes were filled.
    pub(super) fn complete(&mut self, queue: usize, head: u16, written: usize) -> Result<(), Fault> {
        Ok(self.queues[queue].add_used(self.ram, head, written as u32)?)
    }

    /// Returns several requests so that the guest sees all of them or none (virtio 1.2, 5.1.6.4.1).
    pub(super) fn complete_together(&mut self, queue: usize, used: &[(u16, usize)]) -> Result<(), Fault> {
        let Some((&(head, written), earlier)) = used.split_last() else { return Ok(()) };
        let ring = &mut self.queues[queue];
        let size = usize::from(ring.size());
        let entries = self.ram.get_slice(GuestAddress(ring.used_ring()), 4 + 8 * size).map_err(|_| Fault)?;
        for &(head, written) in earlier {
            let entry = entries.get_ref(4 + 8 * (usize::from(ring.next_used()) % size)).map_err(|_| Fault)?;
            entry.store([u32::from(head), written as u32]);
            ring.set_next_used(ring.next_used().wrapping_add(1));
        }
        self.complete(queue, head, written)
    }

    /// Ends a device's turn with at most one interrupt for each queue, or takes it out of service.
    pub(super) fn end_turn(&mut self, outcome: Result<(), Fault>) {
        if mem::take(&mut self.descriptors_read) >= TURN {
            self.notify();
        }
        let Registers { msix, driver, .. } = &mut self.registers;
        for (index, queue) in self.queues.iter().enumerate() {
            let told = mem::replace(&mut self.told[index], queue.next_used());
            if told != queue.next_used() && wants_interrupt(self.ram, queue, told) {
                msix.raise(driver.queue_vectors[index], &*self.interrupts);
            }
        }
        if outcome.is_err() {
            driver.status |= NEEDS_RESET;
            msix.raise(driver.config_vector, &*self.interrupts);
        }
    }
}

/// Whether the used index has passed the one that the guest asked to hear of since it stood at `told`.
/// The queue's own count would miss what `complete_together` adds.
fn wants_interrupt(ram: Ram, queue: &Queue, told: u16) -> bool {
    fence(Ordering::SeqCst);
    let used_event = GuestAddress(queue.avail_ring().wrapping_add(4 + 2 * u64::from(queue.size())));
    let passed = |wanted: u16| wanted.wrapping_sub(told) < queue.next_used().wrapping_sub(told);
    !queue.event_idx_enabled() || ram.load(used_event, Ordering::Relaxed).is_ok_and(passed)
}
