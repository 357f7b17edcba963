//! What a guest is told of its processors: KVM's supported CPUID, as one package of single-thread cores,
//! less the features whose state a save would not carry.

use std::arch::x86_64::__cpuid;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};

use crate::error::{Error, Result};

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

/// Turns the answer of `KVM_GET_SUPPORTED_CPUID` into what all vCPUs have in common.
pub(super) fn offered(supported: &[Leaf]) -> Vec<Leaf> {
    let mut leaves = supported.to_vec();
    for leaf in &mut leaves {
        match (leaf.function, leaf.index) {
            (1, _) => {
                // Debug store, MONITOR, VMX, performance capabilities.
                leaf.ecx &= !bits(&[2, 3, 4, 5, 15]);
                leaf.edx &= !bits(&[21]);
                // The TSC deadline timer, which older kernels report only as a capability; a hypervisor.
                leaf.ecx |= bits(&[24, 31]);
            }
            (7, 0) => {
                // SGX, processor trace; shadow stacks, SGX launch control; branch records, branch tracking.
                leaf.ebx &= !bits(&[2, 25]);
                leaf.ecx &= !bits(&[7, 30]);
                leaf.edx &= !bits(&[19, 20]);
                // AMX, here and below. Its tile data needs a permission that we do not ask for, and without that
                // Linux 5.17 to 6.3 still report its tile configuration, which a guest cannot enable alone.
                leaf.edx &= !bits(&[22, 24, 25]);
            }
            (7, 1) => {
                leaf.eax &= !bits(&[21]);
                leaf.edx &= !bits(&[8]);
            }
            (0xd, 0) => leaf.eax &= !bits(&[17, 18]),
            (0xd, 17 | 18) | (0x1d | 0x1e, _) => set(leaf, [0; 4]),
            // The first kvmclock, and asynchronous page faults: one in flight would be lost by a save.
            (0x4000_0001, _) => leaf.eax &= !bits(&[0, 4, 10, 14]),
            // SVM, core performance counters.
            (0x8000_0001, _) => leaf.ecx &= !bits(&[2, 23]),
            // Performance monitoring, SVM, memory encryption and AMD's extended topology.
            (0xa | 0x8000_000a | 0x8000_001f | 0x8000_0022 | 0x8000_0026, _) => set(leaf, [0; 4]),
            // The brand, which KVM leaves empty.
            (0x8000_0002..=0x8000_0004, _) => {
                let host = __cpuid(leaf.function);
                set(leaf, [host.eax, host.ebx, host.ecx, host.edx]);
            }
            _ => {}
        }
    }
    leaves
}

/// Adds the topology, which KVM leaves to us, for the vCPU whose APIC id is `id`.
pub(super) fn for_vcpu(offered: &[Leaf], id: u8, vcpus: u8) -> Vec<Leaf> {
    let (id, count) = (u32::from(id), u32::from(vcpus));
    let ids = count.next_power_of_two();
    let amd = matches!(&vendor(offered)[..], b"AuthenticAMD" | b"HygonGenuine");
    let mut leaves: Vec<Leaf> =
        offered.iter().filter(|leaf| !TOPOLOGY_LEAVES.contains(&leaf.function)).copied().collect();
    for leaf in &mut leaves {
        match leaf.function {
            1 => {
                leaf.ebx = id << 24 | (if amd { count } else { ids }) << 16 | leaf.ebx & 0xffff;
                leaf.edx = leaf.edx & !(1 << 28) | u32::from(count > 1) << 28;
            }
            // Caches: the third level is the package's, and the others are each core's own.
            4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                let package = if leaf.function == 4 { ids } else { count };
                let sharers = if leaf.eax >> 5 & 7 >= 3 { package } else { 1 };
                let cores = if leaf.function == 4 { ids - 1 } else { 0 };
                leaf.eax = cores << 26 | (sharers - 1) << 14 | leaf.eax & 0x3fff;
            }
            0x8000_0008 if amd => leaf.ecx = ids.ilog2() << 12 | (count - 1),
            0x8000_001e => set(leaf, [id, id, 0, 0]),
            _ => {}
        }
    }
    for function in TOPOLOGY_LEAVES.into_iter().filter(|&function| find(offered, function, 0).is_some()) {
        // Threads, cores, and the invalid level that ends the list.
        for (index, shift, processors, kind) in [(0, 0, 1, 1), (1, ids.ilog2(), count, 2), (2, 0, 0, 0)] {
            let mut leaf =
                Leaf { function, index, flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX, ..Leaf::default() };
            set(&mut leaf, [shift, processors, kind << 8 | index, id]);
            leaves.push(leaf);
        }
    }
    leaves
}

/// Refuses a saved machine whose guest may be using something that this host does not offer.
pub(super) fn check(saved: &[Leaf], offered: &[Leaf]) -> Result<()> {
    /// Leaf, subleaf, and the registers in which each bit is a feature.
    const FEATURES: [(u32, u32, &[usize]); 8] = [
        (1, 0, &[2, 3]),
        (7, 0, &[1, 2, 3]),
        (7, 1, &[0, 3]),
        (0xd, 0, &[0, 3]),
        (0xd, 1, &[0, 2, 3]),
        (0x4000_0001, 0, &[0]),
        (0x8000_0001, 0, &[2, 3]),
        (0x8000_0008, 0, &[1]),
    ];
    if vendor(saved) != vendor(offered) {
        return Err(Error::Processor(format!("one made by {}", vendor(saved).escape_ascii())));
    }
    for (function, index, features) in FEATURES {
        let [saved, offered] =
            [saved, offered].map(|leaves| find(leaves, function, index).unwrap_or_default());
        for &register in features {
            let missing = saved[register] & !offered[register];
            if missing != 0 {
                let name = ["eax", "ebx", "ecx", "edx"][register];
                return Err(Error::Processor(format!(
                    "CPUID {function:#x}.{index} {name} bits {missing:#x}"
                )));
            }
        }
    }
    // A guest's page tables depend on the width: Linux inverts the address in an absent entry.
    let [saved, offered] =
        [saved, offered].map(|leaves| find(leaves, 0x8000_0008, 0).unwrap_or_default()[0] & 0xff);
    if saved > offered {
        return Err(Error::Processor(format!("{saved} bits of physical address")));
    }
    Ok(())
}

/// The host processor's vendor, signature and brand.
pub(super) fn host_model() -> String {
    let brand =
        (0x8000_0002..=0x8000_0004).map(__cpuid).flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    let brand: Vec<u8> = brand.flat_map(u32::to_le_bytes).take_while(|&byte| byte != 0).collect();
    format!("{} ({:#x})", brand.trim_ascii().escape_ascii(), __cpuid(1).eax)
}

fn vendor(leaves: &[Leaf]) -> Vec<u8> {
    let [_, ebx, ecx, edx] = find(leaves, 0, 0).unwrap_or_default();
    [ebx, edx, ecx].into_iter().flat_map(u32::to_le_bytes).collect()
}

fn find(leaves: &[Leaf], function: u32, index: u32) -> Option<[u32; 4]> {
    let leaf = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index))?;
    Some([leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}

fn set(leaf: &mut Leaf, registers: [u32; 4]) {
    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = registers;
}

fn bits(positions: &[u32]) -> u32 {
    positions.iter().fold(0, |mask, position| mask | 1 << position)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn processor(vendor: &[u8; 12], rest: &[(u32, u32, [u32; 4])]) -> Vec<Leaf> {
        let word = |at: usize| u32::from_le_bytes(vendor[at..at + 4].try_into().unwrap());
        let leaves = [(0, 0, [0x1f, word(0), word(8), word(4)])].into_iter().chain(rest.iter().copied());
        let leaf = |(function, index, [eax, ebx, ecx, edx]): (u32, u32, [u32; 4])| Leaf {
            function,
            index,
            eax,
            ebx,
            ecx,
            edx,
            ..Leaf::default()
        };
        offered(&leaves.map(leaf).collect::<Vec<_>>())
    }

    #[test]
    fn intel_guests_see_one_package_of_single_thread_cores() {
        let caches = [(4, 0, [0xfc00_4121, 0, 0, 0]), (4, 3, [0xfc1f_c163, 0, 0, 0])];
        let rest = [(1, 0, [0, 0x2a80_0800, 1 << 5, 0]), (0xb, 0, [0; 4]), (0x1f, 0, [0; 4])];
        let leaves = for_vcpu(&processor(b"GenuineIntel", &[&caches[..], &rest].concat()), 5, 6);
        assert_eq!(find(&leaves, 1, 0), Some([0, 0x0508_0800, 0x8100_0000, 1 << 28]));
        assert_eq!([0, 3].map(|index| find(&leaves, 4, index).unwrap()[0]), [0x1c00_0121, 0x1c01_c163]);
        for function in TOPOLOGY_LEAVES {
            let levels = [0, 1, 2].map(|index| find(&leaves, function, index).unwrap());
            assert_eq!(levels, [[0, 1, 0x100, 5], [3, 6, 0x201, 5], [0, 0, 2, 5]]);
        }
    }

    #[test]
    fn amd_guests_see_one_package_of_single_thread_cores() {
        let rest = [
            (0x8000_0008, 0, [48, 0, 0x707f, 0]),
            (0x8000_001d, 3, [0x3_c163, 0, 0, 0]),
            (0x8000_001e, 0, [9, 0x104, 0x301, 0]),
        ];
        let leaves = for_vcpu(&processor(b"AuthenticAMD", &rest), 5, 6);
        assert_eq!(find(&leaves, 0x8000_0008, 0), Some([48, 0, 0x3005, 0]));
        assert_eq!(find(&leaves, 0x8000_001d, 3), Some([0x1_4163, 0, 0, 0]));
        assert_eq!(find(&leaves, 0x8000_001e, 0), Some([5, 5, 0, 0]));
    }

    #[test]
    fn a_saved_machine_moves_only_to_a_processor_with_all_its_features() {
        let old = processor(b"GenuineIntel", &[(7, 0, [0, 1 << 5, 0, 0])]);
        let new = processor(b"GenuineIntel", &[(7, 0, [0, 1 << 5 | 1 << 16, 0, 0])]);
        assert_eq!(check(&old, &new), Ok(()));
        assert_eq!(check(&new, &old), Err(Error::Processor("CPUID 0x7.0 ebx bits 0x10000".into())));
        assert!(check(&processor(b"AuthenticAMD", &[]), &new).is_err());
    }
}
