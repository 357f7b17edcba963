//! Reads and writes all that KVM holds for a vCPU. No vCPU of the machine may be running.
#![allow(unsafe_code, reason = "the size of the XSAVE area is known only at run time")]

use kvm_bindings::{
    KVM_MAX_MSR_ENTRIES, KVM_VCPUEVENT_VALID_NMI_PENDING, Msrs, Xsave, kvm_debugregs, kvm_lapic_state,
    kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use crate::error::{During, Error, Result};

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
const MISC_ENABLE: u32 = 0x1a0;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const AMD_HARDWARE_CONFIGURATION: u32 = 0xc001_0015;

/// The MSRs to save: those that `KVM_GET_MSR_INDEX_LIST` names, and the MTRRs, which it leaves out.
pub(super) fn msrs_to_save(listed: &[u32]) -> Vec<u32> {
    // The first kvmclock's aliases, nested VMX and Hyper-V: guests are offered none of them.
    let unused = |index: &u32| matches!(index, 0x11 | 0x12 | 0x480..=0x491 | 0x4000_0000..=0x4000_01ff);
    let mtrrs = (0x200..0x210).chain([0x250, 0x258, 0x259]).chain(0x268..0x270).chain([MTRR_DEFAULT_TYPE]);
    listed.iter().copied().filter(|index| !unused(index)).chain(mtrrs).collect()
}

/// Sets what firmware would have.
pub(super) fn power_on(vcpu: &VcpuFd) -> Result<()> {
    let fast_strings = read_msrs(vcpu, &[MISC_ENABLE])?.into_iter().map(|(index, value)| (index, value | 1));
    // Before Linux 6.7, KVM takes a TSC that is written within a second's worth of zero to mean "start
    // together". Starting far from zero keeps an early save from being restored that way.
    let (tsc, write_back) = ((TSC, 1 << 36), (MTRR_DEFAULT_TYPE, 1 << 11 | 6));
    write_msrs(vcpu, &fast_strings.chain([tsc, write_back]).collect::<Vec<_>>())?;
    // "The TSC counts at the P0 frequency": Linux on AMD warns without it, and older KVMs refuse it.
    let _ = write_msrs(vcpu, &[(AMD_HARDWARE_CONFIGURATION, 1 << 24)]);
    Ok(())
}

#[derive(Serialize, Deserialize)]
pub(super) struct Registers {
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: Vec<u32>,
    xcrs: kvm_xcrs,
    debug: kvm_debugregs,
    msrs: Vec<(u32, u64)>,
    lapic: kvm_lapic_state,
    events: kvm_vcpu_events,
}

impl Registers {
    pub(super) fn read(vm: &VmFd, vcpu: &VcpuFd, msrs: &[u32]) -> Result<Self> {
        Ok(Self {
            // First, because it delivers a pending INIT or SIPI, which changes the rest.
            mp_state: vcpu.get_mp_state().during("saving a vCPU's run state")?,
            regs: vcpu.get_regs().during("saving a vCPU's registers")?,
            sregs: vcpu.get_sregs().during("saving a vCPU's special registers")?,
            xsave: read_xsave(vm, vcpu)?,
            xcrs: vcpu.get_xcrs().during("saving a vCPU's extended control registers")?,
            debug: vcpu.get_debug_regs().during("saving a vCPU's debug registers")?,
            // Before the APIC, so that a timer that fires in between is seen twice rather than never.
            msrs: read_msrs(vcpu, msrs)?,
            lapic: vcpu.get_lapic().during("saving a vCPU's APIC")?,
            events: vcpu.get_vcpu_events().during("saving a vCPU's pending events")?,
        })
    }

    pub(super) fn tsc(&self) -> u64 {
        self.msr(TSC)
    }

    fn msr(&self, wanted: u32) -> u64 {
        self.msrs.iter().find(|(index, _)| *index == wanted).map_or(0, |(_, value)| *value)
    }

    /// Restores a vCPU whose CPUID is set. Given the same `tsc`, KVM keeps all vCPUs' counters in step.
    pub(super) fn write(&self, vm: &VmFd, vcpu: &VcpuFd, tsc: u64) -> Result<()> {
        vcpu.set_regs(&self.regs).during("restoring a vCPU's registers")?;
        // These hold the APIC's base and mode, so they go before its registers.
        vcpu.set_sregs(&self.sregs).during("restoring a vCPU's special registers")?;
        vcpu.set_xcrs(&self.xcrs).during("restoring a vCPU's extended control registers")?;
        write_xsave(vm, vcpu, &self.xsave)?;
        vcpu.set_debug_regs(&self.debug).during("restoring a vCPU's debug registers")?;
        vcpu.set_mp_state(self.mp_state).during("restoring a vCPU's run state")?;
        vcpu.set_lapic(&self.lapic).during("restoring a vCPU's APIC")?;
        // The deadline needs the APIC's timer mode and the TSC. If none was set, its interrupt may have been
        // on its way; one too many is harmless.
        let deadline = (TSC_DEADLINE, Some(self.msr(TSC_DEADLINE)).filter(|&at| at != 0).unwrap_or(tsc));
        let others = self.msrs.iter().copied().filter(|(index, _)| ![TSC, TSC_DEADLINE].contains(index));
        write_msrs(vcpu, &[(TSC, tsc)].into_iter().chain(others).chain([deadline]).collect::<Vec<_>>())?;
        // Last, because setting the registers drops a pending exception.
        let events =
            kvm_vcpu_events { flags: self.events.flags | KVM_VCPUEVENT_VALID_NMI_PENDING, ..self.events };
        vcpu.set_vcpu_events(&events).during("restoring a vCPU's pending events")
    }
}

fn msr_batch(msrs: impl Iterator<Item = (u32, u64)>) -> Msrs {
    let entries = msrs.map(|(index, data)| kvm_msr_entry { index, data, ..Default::default() });
    // KVM refuses a batch of exactly this maximum.
    let entries: Vec<_> = entries.take(KVM_MAX_MSR_ENTRIES - 1).collect();
    Msrs::from_entries(&entries).expect("a batch within the limit")
}

/// KVM's list is the host's: it stops at any MSR that this vCPU lacks, which is then left out.
fn read_msrs(vcpu: &VcpuFd, mut indices: &[u32]) -> Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    while !indices.is_empty() {
        let mut batch = msr_batch(indices.iter().map(|&index| (index, 0)));
        let read = vcpu.get_msrs(&mut batch).during("reading a vCPU's MSRs")?;
        values.extend(batch.as_slice()[..read].iter().map(|entry| (entry.index, entry.data)));
        indices = &indices[batch.as_slice().len().min(read + 1)..];
    }
    Ok(values)
}

/// KVM lets some MSRs be read but not written. That is fine only if nothing is lost by it.
fn write_msrs(vcpu: &VcpuFd, mut msrs: &[(u32, u64)]) -> Result<()> {
    while !msrs.is_empty() {
        let batch = msr_batch(msrs.iter().copied());
        let mut done = vcpu.set_msrs(&batch).during("writing a vCPU's MSRs")?;
        if done < batch.as_slice().len() {
            let (index, value) = msrs[done];
            if read_msrs(vcpu, &[index])?.first().map_or(0, |(_, held)| *held) != value {
                return Err(Error::Processor(format!("{value:#x} in MSR {index:#x}")));
            }
            done += 1;
        }
        msrs = &msrs[done..];
    }
    Ok(())
}

/// An area of the size that KVM reads and writes for this machine, or none if it predates larger ones.
fn large_xsave(vm: &VmFd) -> Option<Xsave> {
    let extra =
        usize::try_from(vm.check_extension_int(Cap::Xsave2)).ok()?.checked_sub(size_of::<kvm_xsave>())?;
    Xsave::new(extra.div_ceil(4)).ok()
}

fn read_xsave(vm: &VmFd, vcpu: &VcpuFd) -> Result<Vec<u32>> {
    let step = "saving a vCPU's floating-point state";
    let mut words = match large_xsave(vm) {
        Some(mut area) => {
            // SAFETY: the area has the size that KVM_CAP_XSAVE2 names.
            unsafe { vcpu.get_xsave2(&mut area) }.during(step)?;
            [&area.as_fam_struct_ref().xsave.region, area.as_slice()].concat()
        }
        None => vcpu.get_xsave().during(step)?.region.to_vec(),
    };
    words.truncate(words.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1));
    Ok(words)
}

fn write_xsave(vm: &VmFd, vcpu: &VcpuFd, words: &[u32]) -> Result<()> {
    let step = "restoring a vCPU's floating-point state";
    let mut area = large_xsave(vm).map_or_else(|| Xsave::new(0), Ok).during(step)?;
    let mut words = words.iter().copied();
    // SAFETY: the length of the area's tail is left alone.
    unsafe { area.as_mut_fam_struct() }.xsave.region.fill_with(|| words.next().unwrap_or(0));
    area.as_mut_slice().fill_with(|| words.next().unwrap_or(0));
    if words.next().is_some() {
        return Err(Error::Processor("a larger XSAVE area".into()));
    }
    // SAFETY: the area has the size that KVM_CAP_XSAVE2 names, or 4 KiB where there is no other.
    unsafe { vcpu.set_xsave2(&area) }.during(step)
}
