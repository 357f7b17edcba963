//! The ACPI tables of a hardware-reduced platform: processors, a PCI bus, a UART, power-off and reset.

use acpi_tables::Aml;
use acpi_tables::aml::{
    AddressSpace, AddressSpaceCacheable, Device, EISAName, IO, Interrupt, Name, Package, ResourceTemplate,
};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{self, AccessSize, GAS};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};
use zerocopy::IntoBytes;

use super::bus::{RESET_PORT, SERIAL_IRQ, SERIAL_PORT, SLEEP_CONTROL_PORT, SLEEP_STATUS_PORT, SOFT_OFF};
use crate::memory::Ram;
use crate::virtio::{MEMORY_WINDOW, PORT_WINDOW};

const TABLES: u64 = 0xe_0000;
const OEM: [u8; 6] = *b"SLIPWY";
const OEM_TABLE: [u8; 8] = *b"SLIPWAY ";
const HEADER: u32 = 36;
const LOCAL_APIC: u32 = 0xfee0_0000;
const IO_APIC: u32 = 0xfec0_0000;
// IA-PC boot architecture flags. A clear bit 1 says that there is no keyboard controller either.
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// Writes the tables, and returns the address of their root pointer.
pub(super) fn write(ram: Ram, vcpus: u8) -> Result<u64, GuestMemoryError> {
    let mut area = Vec::new();
    let mut place = |table: &[u8]| {
        area.resize(area.len().next_multiple_of(16), 0);
        let address = TABLES + area.len() as u64;
        area.extend_from_slice(table);
        address
    };
    let dsdt = place(dsdt(vcpus).as_slice());
    let mut xsdt = XSDT::new(OEM, OEM_TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt)));
    xsdt.add_entry(place(madt(vcpus).as_slice()));
    let xsdt = place(&bytes(&xsdt));
    let root = place(Rsdp::new(OEM, xsdt).as_bytes());
    ram.write_slice(&area, GuestAddress(TABLES))?;
    Ok(root)
}

fn bytes(aml: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    aml.to_aml_bytes(&mut bytes);
    bytes
}

fn fadt(dsdt: u64) -> Vec<u8> {
    let port = |port: u16| GAS::new(gas::AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, OEM_TABLE, 1).dsdt_64(dsdt);
    for flag in [Flags::HwReducedAcpi, Flags::ResetRegSup, Flags::PwrButton, Flags::SlpButton] {
        fadt = fadt.flag(flag);
    }
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.reset_reg = port(RESET_PORT);
    fadt.reset_value = 1;
    fadt.sleep_control_reg = port(SLEEP_CONTROL_PORT);
    fadt.sleep_status_reg = port(SLEEP_STATUS_PORT);
    bytes(&fadt.finalize())
}

fn madt(vcpus: u8) -> Sdt {
    let mut madt = Sdt::new(*b"APIC", HEADER + 8, 5, OEM, OEM_TABLE, 1);
    madt.write_u32(HEADER as usize, LOCAL_APIC);
    for id in 0..vcpus {
        // A local APIC: type, length, processor, APIC id, and the flag "enabled".
        madt.append_slice(&[0, 8, id, id, 1, 0, 0, 0]);
    }
    // The I/O APIC: type, length, id, padding, address, and its first interrupt.
    madt.append_slice(&[[1, 12, 0, 0], IO_APIC.to_le_bytes(), [0; 4]].concat());
    madt
}

fn dsdt(vcpus: u8) -> Sdt {
    let mut dsdt = Sdt::new(*b"DSDT", HEADER, 2, OEM, OEM_TABLE, 1);
    let mut device = |name: &str, id: &dyn Aml, unit: u8, resources: Vec<&dyn Aml>| {
        let (id, unit) = (Name::new("_HID".into(), id), Name::new("_UID".into(), &unit));
        let mut children: Vec<&dyn Aml> = vec![&id, &unit];
        let resources =
            (!resources.is_empty()).then(|| Name::new("_CRS".into(), &ResourceTemplate::new(resources)));
        children.extend(resources.as_ref().map(|resources| resources as &dyn Aml));
        dsdt.append_slice(&bytes(&Device::new(format!("\\_SB_.{name}").as_str().into(), children)));
    };
    let buses = AddressSpace::new_bus_number(0_u16, 0);
    let ports = AddressSpace::new_io(PORT_WINDOW.start, PORT_WINDOW.end - 1, None);
    let (first, last) = (MEMORY_WINDOW.start, MEMORY_WINDOW.end - 1);
    let memory = AddressSpace::new_memory(AddressSpaceCacheable::NotCacheable, true, first, last, None);
    device("PCI0", &EISAName::new("PNP0A03"), 0, vec![&buses, &ports, &memory]);
    let edge = Interrupt::new(true, true, false, false, SERIAL_IRQ);
    device("COM1", &EISAName::new("PNP0501"), 0, vec![&edge, &IO::new(SERIAL_PORT, SERIAL_PORT, 1, 8)]);
    for id in 0..vcpus {
        device(&format!("C{id:03}"), &"ACPI0007", id, Vec::new());
    }
    dsdt.append_slice(&bytes(&Name::new("_S5_".into(), &Package::new(vec![&SOFT_OFF]))));
    dsdt
}
