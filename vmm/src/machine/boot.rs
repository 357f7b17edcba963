//! Loads a kernel and its initramfs for the PVH boot protocol (Xen's `docs/misc/pvh.pandoc`).

use std::fs::File;
use std::io::Seek;

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::loader::elf::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use linux_loader::loader::{Elf, KernelLoader, PvhBootCapability};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, ReadVolatile};

use super::acpi;
use crate::Shape;
use crate::error::{During, Error, Result};
use crate::memory::{LOW_END, PAGE, Ram, length};

/// What every guest's kernel is started with.
pub const KERNEL_COMMAND_LINE: &str = concat!(
    "console=ttyS0 8250.nr_uarts=1 quiet net.ifnames=0",
    // A panic resets at once, and leaves a mark that tells it from a reboot.
    " panic=-1 reboot=acpi,panic_warm",
    // Each of these would wake an idle guest.
    " nowatchdog tsc=nowatchdog mce=ignore_ce",
    // 64 MiB of bounce buffers that no device needs, and huge pages that nobody asked for.
    " swiotlb=noforce transparent_hugepage=madvise",
    " no_timer_check cryptomgr.notests rcupdate.rcu_expedited=1",
);

const START_INFO: u64 = 0x6000;
const MODULES: u64 = 0x6100;
const MEMORY_MAP: u64 = 0x6200;
const COMMAND_LINE: u64 = 0x7000;
/// From here to 1 MiB a PC has no RAM. The ACPI tables live there.
const BIOS_AREA: u64 = 0xa_0000;
const EXTENDED_MEMORY: u64 = 1 << 20;
const START_MAGIC: u32 = 0x336e_c578;
const E820_RAM: u32 = 1;

/// Fills the guest's memory, and returns where to enter it.
pub(super) fn load(ram: Ram, mut kernel: File, mut initramfs: File, shape: Shape) -> Result<GuestAddress> {
    let step = "loading the kernel";
    let loaded = Elf::load(ram, None, &mut kernel, Some(GuestAddress(EXTENDED_MEMORY))).during(step)?;
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else {
        return Err(Error::failed(step, "it has no PVH entry point"));
    };

    let step = "loading the initramfs";
    let size = length(&initramfs).during(step)?;
    let at = shape.memory_bytes().min(LOW_END).saturating_sub(size) / PAGE * PAGE;
    if at < loaded.kernel_end {
        return Err(Error::failed(step, format_args!("{size} bytes do not fit in memory beside the kernel")));
    }
    initramfs.rewind().during(step)?;
    let mut place = ram.get_slice(GuestAddress(at), size as usize).during(step)?;
    initramfs.read_exact_volatile(&mut place).during(step)?;

    let step = "writing the boot information";
    let regions = ram.iter().map(|region| (region.start_addr().0, region.start_addr().0 + region.len()));
    let usable = regions.map(|(start, end)| (start.max(EXTENDED_MEMORY), end));
    let mut entries = 0;
    for (start, end) in [(0, BIOS_AREA)].into_iter().chain(usable) {
        let entry = hvm_memmap_table_entry { addr: start, size: end - start, type_: E820_RAM, reserved: 0 };
        let place = MEMORY_MAP + u64::from(entries) * size_of_val(&entry) as u64;
        ram.write_obj(entry, GuestAddress(place)).during(step)?;
        entries += 1;
    }
    let start_info = hvm_start_info {
        magic: START_MAGIC,
        version: 1,
        nr_modules: 1,
        modlist_paddr: MODULES,
        cmdline_paddr: COMMAND_LINE,
        rsdp_paddr: acpi::write(ram, shape.vcpus).during(step)?,
        memmap_paddr: MEMORY_MAP,
        memmap_entries: entries,
        ..Default::default()
    };
    let module = hvm_modlist_entry { paddr: at, size, ..Default::default() };
    ram.write_obj(start_info, GuestAddress(START_INFO)).during(step)?;
    ram.write_obj(module, GuestAddress(MODULES)).during(step)?;
    ram.write_slice(KERNEL_COMMAND_LINE.as_bytes(), GuestAddress(COMMAND_LINE)).during(step)?;
    Ok(entry)
}

/// Puts the first vCPU in flat 32-bit protected mode at the kernel's entry point.
pub(super) fn enter(vcpu: &VcpuFd, entry: GuestAddress) -> Result<()> {
    let step = "setting the boot registers";
    let flat = kvm_segment { limit: u32::MAX, present: 1, db: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x10, type_: 0b0011, ..flat };
    let mut sregs = vcpu.get_sregs().during(step)?;
    sregs.cs = kvm_segment { selector: 0x08, type_: 0b1011, ..flat };
    (sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss) = (data, data, data, data, data);
    sregs.tr = kvm_segment { selector: 0x18, type_: 0b1011, limit: 0x67, present: 1, ..Default::default() };
    (sregs.cr0, sregs.cr4) = (1, 0);
    vcpu.set_sregs(&sregs).during(step)?;
    vcpu.set_regs(&kvm_regs { rip: entry.0, rbx: START_INFO, rflags: 2, ..Default::default() }).during(step)
}

/// After a reset: whether it came from a panic. Linux marks a warm reset in the BIOS data area, and the
/// command line asks for one after a panic alone.
pub(super) fn panicked(ram: Ram) -> bool {
    ram.read_obj::<u16>(GuestAddress(0x472)).is_ok_and(|mode| mode == 0x1234)
}
