//! One virtual machine, and the order in which it is built, paused, saved and restored. Runs on the
//! process's main thread.

mod acpi;
mod boot;
mod bus;
mod cpuid;
mod kvm;
mod registers;
mod state;
mod vcpu;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

pub use boot::KERNEL_COMMAND_LINE;
pub(crate) use kvm::Host;
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_cpuid_entry2,
    kvm_irqchip,
};
use kvm_ioctls::VmFd;

use self::bus::{Bus, SavedBus};
use self::registers::Registers;
use self::state::State;
use self::vcpu::Vcpu;
use crate::console::Console;
use crate::error::{During, Error, Result};
use crate::events::{Events, Source};
use crate::memory::{Memory, guest_address};
use crate::protocol::{Exit, Pages, Shape, WorkingSet};
use crate::virtio::{Devices, Functions};

pub(crate) fn fingerprint() -> String {
    let kernel = rustix::system::uname();
    let (release, build) = (kernel.release().to_string_lossy(), kernel.version().to_string_lossy());
    format!("{}; Linux {release} {build}; machine format {}", cpuid::host_model(), state::VERSION)
}

pub(crate) struct Vm {
    fd: Arc<VmFd>,
    pub(crate) shape: Shape,
    cpuid: Vec<kvm_cpuid_entry2>,
    memory: Memory,
    vcpus: Vec<Vcpu>,
    bus: Arc<Bus>,
    pub(crate) functions: Arc<Functions>,
}

/// What a machine needs from its process.
pub(crate) struct Surroundings<'a> {
    pub(crate) host: &'a Host,
    pub(crate) events: &'a Events,
    pub(crate) console: Console,
}

impl Vm {
    /// A machine at its kernel's entry point, paused.
    pub(crate) fn boot(
        around: Surroundings<'_>,
        [kernel, initramfs]: [File; 2],
        shape: Shape,
    ) -> Result<Self> {
        shape.check()?;
        let memory = Memory::new(shape.memory_bytes())?;
        let entry = boot::load(memory.ram(), kernel, initramfs, shape)?;
        let cpuid = around.host.cpuid.clone();
        let vm = Self::build(around, shape, memory, cpuid, &SavedBus::default())?;
        vm.vcpus.iter().try_for_each(|vcpu| registers::power_on(&vcpu.stopped()))?;
        boot::enter(&vm.vcpus[0].stopped(), entry)?;
        Ok(vm)
    }

    /// A saved machine, paused.
    pub(crate) fn restore(
        around: Surroundings<'_>,
        [state, memory]: [File; 2],
        changes: Option<(File, Vec<Range<u64>>)>,
        devices: &mut Devices,
    ) -> Result<Self> {
        let state: State = state::read(&state)?;
        state.shape.check()?;
        cpuid::check(&state.cpuid, &around.host.cpuid)?;
        let memory = Memory::restore(state.shape.memory_bytes(), &memory, state.data)?;
        changes.map_or(Ok(()), |(file, ranges)| memory.overwrite(&file, &ranges))?;
        let vm = Self::build(around, state.shape, memory, state.cpuid, &state.bus)?;

        let tsc = state.vcpus.iter().map(Registers::tsc).max().unwrap_or_default();
        for (vcpu, saved) in vm.vcpus.iter().zip(&state.vcpus) {
            let vcpu = vcpu.stopped();
            // KVM lets a difference within the error of calibration pass, and scales for a larger one.
            if vcpu.get_tsc_khz().during("reading the TSC's frequency")? != state.tsc_khz {
                vcpu.set_tsc_khz(state.tsc_khz)
                    .map_err(|_| Error::Processor(format!("a TSC at {} kHz", state.tsc_khz)))?;
            }
            saved.write(&vm.fd, &vcpu, tsc)?;
        }
        // After the local APICs, since the I/O APIC delivers what it has pending.
        for chip in &state.interrupt_controllers {
            vm.fd.set_irqchip(chip).during("restoring an interrupt controller")?;
        }
        // Without the real-time flag, so that no time has passed for the guest's timers.
        let clock = kvm_clock_data { clock: state.clock_ns, ..Default::default() };
        vm.fd.set_clock(&clock).during("restoring the clock")?;
        vm.functions.restore(state.functions)?;
        devices.restore(state.devices);
        Ok(vm)
    }

    /// Each step here that waits for a grace period in KVM is quickest before any vCPU exists.
    fn build(
        around: Surroundings<'_>,
        shape: Shape,
        memory: Memory,
        cpuid: Vec<kvm_cpuid_entry2>,
        saved: &SavedBus,
    ) -> Result<Self> {
        let fd = Arc::new(around.host.create_vm(memory.ram())?);
        let functions = Arc::new(Functions::new(memory.ram(), fd.clone(), around.events)?);
        functions.notify_in_kernel(&fd)?;
        let bus = Arc::new(Bus::new(fd.clone(), memory.ram(), around.console, functions.clone(), saved)?);
        around.events.watch_edges(&bus.ended, Source::Ended).during("watching the vCPUs")?;
        let vcpus = (0..shape.vcpus).map(|id| kvm::create_vcpu(&fd, &cpuid, id, shape.vcpus).map(Vcpu::new));
        Ok(Self { vcpus: vcpus.collect::<Result<_>>()?, fd, shape, cpuid, memory, bus, functions })
    }

    pub(crate) fn exit(&self) -> Option<&Exit> {
        self.bus.exit()
    }

    /// Ends the guest because the machine cannot go on.
    pub(crate) fn fail(&self, error: &Error) {
        self.bus.end(Exit::Crashed(error.to_string()));
    }

    pub(crate) fn pause(&self) {
        self.vcpus.iter().for_each(Vcpu::interrupt);
        for vcpu in &self.vcpus {
            // Tells the guest that the gap is no lock-up. It fails until the guest has set up its clock.
            let _ = vcpu.stopped().kvmclock_ctrl();
        }
        self.bus.flush_console();
    }

    pub(crate) fn resume(&mut self) -> Result<()> {
        self.vcpus.iter_mut().try_for_each(|vcpu| vcpu.resume(&self.bus))
    }

    /// Saves a paused machine, and returns the ranges of memory that have changed.
    pub(crate) fn save(
        &self,
        host: &Host,
        devices: &Devices,
        page_map: &File,
        [state, memory]: [File; 2],
        pages: Pages,
    ) -> Result<Vec<Range<u64>>> {
        if self.exit().is_some() {
            return Err(Error::Ended);
        }
        let vcpus = self.vcpus.iter().map(|vcpu| Registers::read(&self.fd, &vcpu.stopped(), &host.msrs));
        let vcpus = vcpus.collect::<Result<_>>()?;
        // Straight after the TSCs, so that the guest's two clocks agree.
        let clock_ns = self.fd.get_clock().during("saving the clock")?.clock;
        let mut interrupt_controllers = Vec::new();
        for chip_id in [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC] {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            self.fd.get_irqchip(&mut chip).during("saving an interrupt controller")?;
            interrupt_controllers.push(chip);
        }
        let tsc_khz = self.vcpus[0].stopped().get_tsc_khz().during("reading the TSC's frequency")?;
        // Last, because KVM may write to the guest's memory while it gives up a vCPU's state.
        let written = self.memory.save(page_map, &memory, pages)?;
        let saved = State {
            shape: self.shape,
            data: written.data,
            cpuid: self.cpuid.clone(),
            tsc_khz,
            vcpus,
            interrupt_controllers,
            clock_ns,
            bus: self.bus.save(),
            functions: self.functions.save(),
            devices: devices.save(),
        };
        state::write(&saved, &state)?;
        Ok(written.changed)
    }

    pub(crate) fn record_working_set(&self) {
        self.memory.fault_singly();
    }

    pub(crate) fn working_set(&self, page_map: &File) -> Result<WorkingSet> {
        self.memory.working_set(page_map)
    }

    /// Maps pages for the host and then for the guest, which saves an exit on each. The machine is paused.
    pub(crate) fn prefault(&self, pages: &WorkingSet) {
        self.memory.populate(pages);
        let vcpu = self.vcpus[0].stopped();
        for range in pages.written.iter().chain(&pages.read).filter(|range| !range.is_empty()) {
            vcpu::prefault(&vcpu, guest_address(range.start).0, range.end - range.start);
        }
    }
}
