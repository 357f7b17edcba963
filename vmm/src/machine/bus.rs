//! Routes a guest's port and memory accesses to the UART, the power registers and PCI. Runs on vCPU threads.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use kvm_ioctls::VmFd;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use super::boot;
use crate::Exit;
use crate::console::Console;
use crate::error::{During, Result};
use crate::memory::Ram;
use crate::virtio::Functions;

pub(super) const SERIAL_PORT: u16 = 0x3f8;
pub(super) const SERIAL_IRQ: u32 = 4;
pub(super) const SLEEP_CONTROL_PORT: u16 = 0x600;
pub(super) const SLEEP_STATUS_PORT: u16 = 0x601;
pub(super) const RESET_PORT: u16 = 0x602;
/// The sleep type that the ACPI tables give for S5.
pub(super) const SOFT_OFF: u8 = 5;
const SLEEP_ENABLE: u8 = 1 << 5;
const SERIAL_LAST: u16 = SERIAL_PORT + 7;
const PCI_ADDRESS: u16 = 0xcf8;
const PCI_DATA: u16 = 0xcfc;
const PCI_DATA_LAST: u16 = PCI_DATA + 3;

pub(super) struct Bus {
    ram: Ram,
    serial: Mutex<Serial<SerialLine, NoEvents, Console>>,
    pci_address: AtomicU32,
    functions: Arc<Functions>,
    exit: OnceLock<Exit>,
    pub(super) ended: EventFd,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedBus {
    #[serde(with = "SavedSerial")]
    serial: SerialState,
    pci_address: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct SavedSerial {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

struct SerialLine(Arc<VmFd>);

impl Trigger for SerialLine {
    type E = kvm_ioctls::Error;

    fn trigger(&self) -> Result<(), Self::E> {
        self.0.set_irq_line(SERIAL_IRQ, true)?;
        self.0.set_irq_line(SERIAL_IRQ, false)
    }
}

impl Bus {
    pub(super) fn new(
        vm: Arc<VmFd>,
        ram: Ram,
        console: Console,
        functions: Arc<Functions>,
        saved: &SavedBus,
    ) -> Result<Self> {
        let serial = Serial::from_state(&saved.serial, SerialLine(vm), NoEvents, console);
        Ok(Self {
            ram,
            serial: Mutex::new(serial.during("creating the serial port")?),
            pci_address: saved.pci_address.into(),
            functions,
            exit: OnceLock::new(),
            ended: EventFd::new(libc::EFD_NONBLOCK).during("creating an eventfd")?,
        })
    }

    pub(super) fn save(&self) -> SavedBus {
        SavedBus { serial: self.serial.lock().state(), pci_address: self.pci_address.load(Ordering::Relaxed) }
    }

    pub(super) fn flush_console(&self) {
        self.serial.lock().writer_mut().write_out();
    }

    /// Records how the guest ended, unless that is known already, and wakes the main thread.
    pub(super) fn end(&self, exit: Exit) {
        let _ = self.exit.set(exit);
        let _ = self.ended.write(1);
    }

    pub(super) fn exit(&self) -> Option<&Exit> {
        self.exit.get()
    }

    pub(super) fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(0xff);
        match (port, data) {
            (SERIAL_PORT..=SERIAL_LAST, [byte]) => {
                *byte = self.serial.lock().read((port - SERIAL_PORT) as u8)
            }
            (SLEEP_STATUS_PORT, data) => data.fill(0),
            (PCI_ADDRESS, data @ [_, _, _, _]) => {
                data.copy_from_slice(&self.pci_address.load(Ordering::Relaxed).to_le_bytes());
            }
            (PCI_DATA..=PCI_DATA_LAST, data) => {
                if let Some((slot, offset)) = self.pci_target(port) {
                    self.functions.read_configuration(slot, offset, data);
                }
            }
            _ => {}
        }
    }

    /// Returns how the guest ended, if this write ends it.
    pub(super) fn write_port(&self, port: u16, data: &[u8]) -> Option<Exit> {
        match (port, data) {
            (SERIAL_PORT..=SERIAL_LAST, &[byte]) => {
                drop(self.serial.lock().write((port - SERIAL_PORT) as u8, byte))
            }
            (SLEEP_CONTROL_PORT, &[byte]) if byte == SOFT_OFF << 2 | SLEEP_ENABLE => {
                return Some(Exit::PowerOff);
            }
            (RESET_PORT, _) if boot::panicked(self.ram) => {
                return Some(Exit::Crashed("a kernel panic".into()));
            }
            (RESET_PORT, _) => return Some(Exit::Reboot),
            (PCI_ADDRESS, &[a, b, c, d]) => {
                self.pci_address.store(u32::from_le_bytes([a, b, c, d]), Ordering::Relaxed)
            }
            (PCI_DATA..=PCI_DATA_LAST, _) => {
                let (slot, offset) = self.pci_target(port)?;
                self.functions.write_configuration(slot, offset, data);
            }
            _ => self.functions.write_port(port),
        }
        None
    }

    pub(super) fn read_memory(&self, address: u64, data: &mut [u8]) {
        self.functions.read_memory(address, data);
    }

    pub(super) fn write_memory(&self, address: u64, data: &[u8]) {
        self.functions.write_memory(address, data);
    }

    /// The slot and register that a data port stands for, if they are enabled and of function 0 on bus 0.
    fn pci_target(&self, port: u16) -> Option<(usize, usize)> {
        let address = self.pci_address.load(Ordering::Relaxed) as usize;
        (address & 0xffff_0700 == 0x8000_0000)
            .then(|| (address >> 11 & 0x1f, address & 0xfc | usize::from(port - PCI_DATA)))
    }
}
