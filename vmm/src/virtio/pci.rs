//! The PCI bus: a host bridge, and one virtio function in each following slot (virtio 1.2, 4.1).
//!
//! A function has its registers in a memory BAR, and its doorbell in an I/O BAR, because KVM handles a port
//! write without decoding the instruction. Their addresses are fixed: Linux keeps what firmware assigned.

use std::ops::Range;
use std::sync::Arc;

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use parking_lot::{Mutex, MutexGuard};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use vmm_sys_util::eventfd::EventFd;
use zerocopy::IntoBytes;

use super::Slot;
use super::msix::Interrupts;
use super::transport::{SavedFunction, Transport};
use crate::error::{During, Result};
use crate::events::{Events, Source};
use crate::memory::Ram;

pub(crate) const MEMORY_WINDOW: Range<u32> = 0xe000_0000..0xe010_0000;
pub(crate) const PORT_WINDOW: Range<u16> = 0xc000..0xc100;
pub(super) const MEMORY_BAR: u32 = 0x2000;
const PORT_BAR: u16 = 0x10;

// Offsets in the memory BAR.
const COMMON: u64 = 0;
const ISR: u64 = 0x100;
const DEVICE: u64 = 0x200;
pub(super) const MSIX_TABLE: u64 = 0x1000;
const MSIX_PENDING: u64 = 0x1800;

// Offsets in configuration space.
const COMMAND: usize = 0x04;
const BAR_0: usize = 0x10;
const BAR_1: usize = 0x14;
pub(super) const MSIX_CONTROL: usize = 0x42;

/// The identity of the host bridge: Red Hat's generic one, for which no driver has quirks.
const HOST_BRIDGE: [u32; 3] = [0x0008_1b36, 0, 0x0600_0000];

/// The devices as the guest sees them, shared by vCPU threads and the main thread.
pub(crate) struct Functions(Vec<Mutex<Transport>>);

impl Functions {
    pub(crate) fn new(ram: Ram, interrupts: Arc<dyn Interrupts>, events: &Events) -> Result<Self> {
        let function = |slot: Slot| {
            let wake = EventFd::new(libc::EFD_NONBLOCK).during("creating an eventfd")?;
            events.watch_edges(&wake, Source::Device(slot)).during("watching a device")?;
            Ok(Mutex::new(Transport::new(ram, slot.model(), interrupts.clone(), wake)))
        };
        Slot::ALL.into_iter().map(function).collect::<Result<_>>().map(Self)
    }

    /// Has KVM answer the busy devices' doorbells. Each costs a start one grace period, so not the others'.
    pub(crate) fn notify_in_kernel(&self, vm: &VmFd) -> Result<()> {
        [Slot::Block, Slot::Vsock, Slot::Net].into_iter().try_for_each(|slot| {
            let port = IoEventAddress::Pio(port_base(slot as usize).into());
            vm.register_ioevent(&self.lock(slot).wake, &port, NoDatamatch).during("registering a doorbell")
        })
    }

    pub(super) fn lock(&self, slot: Slot) -> MutexGuard<'_, Transport> {
        self.0[slot as usize].lock()
    }

    pub(crate) fn save(&self) -> Vec<SavedFunction> {
        self.0.iter().map(|function| function.lock().save()).collect()
    }

    pub(crate) fn restore(&self, saved: Vec<SavedFunction>) -> Result<()> {
        let mut functions = self.0.iter().zip(saved);
        functions.try_for_each(|(function, saved)| function.lock().restore(saved)).during("restoring a queue")
    }

    /// Leaves `data` alone if the slot is empty.
    pub(crate) fn read_configuration(&self, slot: usize, offset: usize, data: &mut [u8]) {
        let Some(index) = slot.checked_sub(1) else {
            return read(HOST_BRIDGE.as_bytes(), offset as u64, data);
        };
        if let Some(function) = self.0.get(index) {
            read(configuration(&function.lock(), index).as_bytes(), offset as u64, data);
        }
    }

    pub(crate) fn write_configuration(&self, slot: usize, offset: usize, data: &[u8]) {
        let Some(function) = slot.checked_sub(1).and_then(|index| self.0.get(index)) else { return };
        let Transport { registers, interrupts, .. } = &mut *function.lock();
        let value = word(data);
        match offset {
            COMMAND => registers.pci_command = value as u16,
            BAR_0 | BAR_1 => {
                let bar = 1 << ((offset - BAR_0) / 4);
                let sizing = value | 0xf == u32::MAX;
                registers.pci_sizing = registers.pci_sizing & !bar | if sizing { bar } else { 0 };
            }
            MSIX_CONTROL => registers.msix.set_control(value as u16, &**interrupts),
            _ => {}
        }
    }

    pub(crate) fn write_port(&self, port: u16) {
        let index = port.checked_sub(PORT_WINDOW.start).map(|offset| usize::from(offset / PORT_BAR));
        if let Some(function) = index.and_then(|index| self.0.get(index)) {
            function.lock().notify();
        }
    }

    pub(crate) fn read_memory(&self, address: u64, data: &mut [u8]) {
        let Some((function, offset)) = self.at(address) else { return data.fill(0xff) };
        let registers = &function.registers;
        match offset {
            COMMON..ISR => read(&function.common(), offset, data),
            // With MSI-X, nothing reads the interrupt status.
            ISR..DEVICE => data.fill(0),
            DEVICE..MSIX_TABLE => read(&registers.config, offset - DEVICE, data),
            MSIX_TABLE..MSIX_PENDING => read(registers.msix.table().as_bytes(), offset - MSIX_TABLE, data),
            MSIX_PENDING.. => read(&[registers.msix.pending()], offset - MSIX_PENDING, data),
        }
    }

    pub(crate) fn write_memory(&self, address: u64, data: &[u8]) {
        let Some((mut function, offset)) = self.at(address) else { return };
        for (offset, value) in (offset..).step_by(4).zip(data.chunks(4).map(word)) {
            match offset {
                COMMON..ISR => function.write_common(offset, value),
                MSIX_TABLE..MSIX_PENDING => {
                    let Transport { registers, interrupts, .. } = &mut *function;
                    registers.msix.set_table((offset - MSIX_TABLE) as usize / 4, value, &**interrupts);
                }
                _ => {}
            }
        }
    }

    fn at(&self, address: u64) -> Option<(MutexGuard<'_, Transport>, u64)> {
        let offset = address.checked_sub(MEMORY_WINDOW.start.into())?;
        let function = self.0.get((offset / u64::from(MEMORY_BAR)) as usize)?;
        Some((function.lock(), offset % u64::from(MEMORY_BAR)))
    }
}

fn port_base(index: usize) -> u16 {
    PORT_WINDOW.start + index as u16 * PORT_BAR
}

/// A function's configuration space, up to the end of its capabilities.
fn configuration(function: &Transport, index: usize) -> Vec<u32> {
    const HAS_CAPABILITIES: u32 = 1 << 20;
    let registers = &function.registers;
    let bar = |number: u8, base: u32, size: u32| {
        if registers.pci_sizing & 1 << number == 0 { base } else { !(size - 1) }
    };
    let identity = (0x1040 + function.model.id) << 16 | 0x1af4;
    let class = if function.model.id == VIRTIO_ID_NET { 0x0200_0000 } else { 0xff00_0000 };
    // A vendor's capability: its id, the next one's offset, its length and what it locates.
    let virtio = |next: u8, length: u8, kind: u8| u32::from_le_bytes([0x09, next, length, kind]);
    [
        &[identity, HAS_CAPABILITIES | u32::from(registers.pci_command), class | 1, 0][..],
        &[bar(0, MEMORY_WINDOW.start + index as u32 * MEMORY_BAR, MEMORY_BAR)],
        &[bar(1, port_base(index).into(), PORT_BAR.into()) | 1],
        // No more BARs, the subsystem, no ROM, the first capability and no interrupt pin.
        &[0, 0, 0, 0, 0, identity, 0, 0x40, 0, 0],
        &[u32::from(registers.msix.control()) << 16 | 0x4c11, MSIX_TABLE as u32, MSIX_PENDING as u32],
        // Each of these goes on with a BAR, an offset and a length.
        &[virtio(0x5c, 16, 1), 0, COMMON as u32, 0x38],
        &[virtio(0x6c, 16, 3), 0, ISR as u32, 1],
        &[virtio(0x7c, 16, 4), 0, DEVICE as u32, 0x100],
        &[virtio(0, 20, 2), 1, 0, 2, 0],
    ]
    .concat()
}

/// Reads from a block of registers, with zeros past its end.
fn read(registers: &[u8], offset: u64, data: &mut [u8]) {
    for (at, byte) in (offset as usize..).zip(data) {
        *byte = registers.get(at).copied().unwrap_or(0);
    }
}

fn word(data: &[u8]) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|at| data.get(at).copied().unwrap_or(0)))
}
