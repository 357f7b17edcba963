//! What this host's KVM offers, asked once for all machines, and the making of an empty one.
#![allow(unsafe_code, reason = "adopts the KVM descriptor, and gives KVM the guest's memory")]

use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

use kvm_bindings::{
    CpuId, KVM_CAP_PMU_CAPABILITY, KVM_MAX_CPUID_ENTRIES, KVM_PMU_CAP_DISABLE, kvm_cpuid_entry2,
    kvm_enable_cap, kvm_msi, kvm_userspace_memory_region,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::{cpuid, registers, vcpu};
use crate::error::{During, Error, Result};
use crate::memory::Ram;
use crate::virtio::Interrupts;

/// Three pages outside RAM that Intel processors need for real mode. KVM's identity map is the page below.
const TSS: usize = 0xfffb_d000;

pub(crate) struct Host {
    kvm: Kvm,
    pub(super) cpuid: Vec<kvm_cpuid_entry2>,
    pub(super) msrs: Vec<u32>,
    can_disable_counters: bool,
}

impl Host {
    pub(crate) fn new(kvm: OwnedFd) -> Result<Self> {
        // SAFETY: the descriptor is open, and ours to give away.
        let kvm = unsafe { Kvm::from_raw_fd(kvm.into_raw_fd()) };
        let needed = [
            Cap::Irqchip,
            Cap::SignalMsi,
            Cap::Ioeventfd,
            Cap::ImmediateExit,
            Cap::TscDeadlineTimer,
            Cap::Xcrs,
        ];
        if let Some(missing) = needed.into_iter().find(|&capability| !kvm.check_extension(capability)) {
            return Err(Error::failed("checking KVM", format_args!("it lacks the capability {missing:?}")));
        }
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).during("asking KVM for its CPUID")?;
        let listed = kvm.get_msr_index_list().during("asking KVM for its MSRs")?;
        vcpu::handle_interruptions()?;
        Ok(Self {
            cpuid: cpuid::offered(supported.as_slice()),
            msrs: registers::msrs_to_save(listed.as_slice()),
            can_disable_counters: kvm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0,
            kvm,
        })
    }

    pub(super) fn create_vm(&self, ram: Ram) -> Result<VmFd> {
        let vm = loop {
            match self.kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                vm => break vm.during("creating a KVM machine")?,
            }
        };
        for (slot, region) in (0..).zip(ram.iter()) {
            let slot = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the region is mapped for the life of the process, and overlaps no other.
            unsafe { vm.set_user_memory_region(slot) }.during("giving KVM the guest's memory")?;
        }
        // CPUID cannot hide AMD's performance counters.
        if self.can_disable_counters {
            let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
            vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() })
                .during("turning off performance counters")?;
        }
        vm.set_tss_address(TSS).during("placing the task state segment")?;
        vm.create_irq_chip().during("creating the interrupt controllers")?;
        Ok(vm)
    }
}

pub(super) fn create_vcpu(vm: &VmFd, offered: &[kvm_cpuid_entry2], id: u8, vcpus: u8) -> Result<VcpuFd> {
    let vcpu = vm.create_vcpu(id.into()).during("creating a vCPU")?;
    let leaves =
        CpuId::from_entries(&cpuid::for_vcpu(offered, id, vcpus)).during("listing a vCPU's CPUID")?;
    vcpu.set_cpuid2(&leaves).during("setting a vCPU's CPUID")?;
    Ok(vcpu)
}

/// One system call, like an irqfd, but with no routes to restore and never still on its way at a save.
impl Interrupts for VmFd {
    fn send(&self, [address_lo, address_hi, data]: [u32; 3]) {
        // A guest that gives a bad address loses its own interrupt.
        let _ = self.signal_msi(kvm_msi { address_lo, address_hi, data, ..Default::default() });
    }
}
