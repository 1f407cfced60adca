//! The host's CPU features, in one package with a core of one thread for each vCPU.

use std::io;

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use crate::Error;
use crate::error::Context;

const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const HTT: u32 = 1 << 28;
const SVM: u32 = 1 << 2;
const PERFCTR_CORE: u32 = 1 << 23;

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];
/// Performance counters on Intel and AMD, nested virtualization, and AMD's own topology leaf.
const HIDDEN_LEAVES: [u32; 4] = [0xa, 0x8000_0022, 0x8000_000a, 0x8000_0026];

pub fn for_vcpu(host: &CpuId, id: u32, vcpus: u32) -> Result<CpuId, Error> {
    let core_bits = vcpus.next_power_of_two().ilog2();
    let last_id = (1 << core_bits) - 1;
    let mut entries = Vec::new();
    for mut leaf in host.as_slice().iter().copied() {
        match leaf.function {
            1 => {
                leaf.ebx = leaf.ebx & 0xffff | id << 24 | (last_id + 1) << 16;
                leaf.ecx = leaf.ecx & !VMX | TSC_DEADLINE | HYPERVISOR;
                leaf.edx |= HTT;
            }
            // Caches: each core has its own below the third level.
            4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                let shared = leaf.eax >> 5 & 7 >= 3;
                leaf.eax = leaf.eax & 0x3fff | if shared { last_id << 14 } else { 0 };
                if leaf.function == 4 {
                    leaf.eax |= last_id << 26;
                }
            }
            0x8000_0001 => leaf.ecx &= !(SVM | PERFCTR_CORE),
            // Only AMD defines this register, and Intel's is ignored.
            0x8000_0008 => leaf.ecx = core_bits << 12 | (vcpus - 1),
            0x8000_001e => [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [id, id, 0, 0],
            function if HIDDEN_LEAVES.contains(&function) => {
                [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [0; 4];
            }
            function if TOPOLOGY_LEAVES.contains(&function) => {
                if leaf.index == 0 {
                    entries.extend(topology(function, id, vcpus, core_bits));
                }
                continue;
            }
            _ => {}
        }
        entries.push(leaf);
    }
    CpuId::from_entries(&entries).map_err(io::Error::other).to("list a vCPU's features")
}

/// The thread level, the core level, and the end of the list.
fn topology(function: u32, id: u32, vcpus: u32, core_bits: u32) -> [kvm_cpuid_entry2; 3] {
    [(0, 1, 0, 1), (1, 2, core_bits, vcpus), (2, 0, 0, 0)].map(|(index, kind, shift, count)| {
        kvm_cpuid_entry2 {
            function,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: shift,
            ebx: count,
            ecx: kind << 8 | index,
            edx: id,
            ..Default::default()
        }
    })
}

/// Whether a guest that booted with the features `then` can go on where the host has `now`.
pub fn check(then: &CpuId, now: &CpuId) -> Result<(), Error> {
    /// The leaves that list features, and in which of eax, ebx, ecx and edx. Those that list only
    /// side-channel mitigations are left out, because the guest uses none.
    const LISTS: [(u32, u32, &[usize]); 7] = [
        (1, 0, &[2, 3]),
        (7, 0, &[1, 2, 3]),
        (7, 1, &[0, 3]),
        (0xd, 0, &[0, 3]),
        (0xd, 1, &[0]),
        (0x4000_0001, 0, &[0]),
        (0x8000_0001, 0, &[2, 3]),
    ];
    let (then, now) = (for_vcpu(then, 0, 1)?, for_vcpu(now, 0, 1)?);
    let leaf = |of: &CpuId, function, index| {
        let found =
            of.as_slice().iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
        found.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
    };
    let vendor = |of| {
        let [_, ebx, ecx, edx] = leaf(of, 0, 0);
        [ebx, edx, ecx].map(u32::to_le_bytes).concat()
    };
    if vendor(&then) != vendor(&now) {
        return Err(Error::ForeignCpu(format!("a CPU of {}", vendor(&then).escape_ascii())));
    }
    for (function, index, registers) in LISTS {
        for &register in registers {
            let lacking =
                leaf(&then, function, index)[register] & !leaf(&now, function, index)[register];
            if lacking != 0 {
                let (name, bit) =
                    (["eax", "ebx", "ecx", "edx"][register], lacking.trailing_zeros());
                return Err(Error::ForeignCpu(format!(
                    "a CPU feature that this host lacks (CPUID {function:#x}.{index}, {name} bit {bit})"
                )));
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(vendor: &[u8; 4], leaf_7_ebx: u32) -> CpuId {
        let leaf = |function, ebx| kvm_cpuid_entry2 { function, ebx, ..Default::default() };
        CpuId::from_entries(&[leaf(0, u32::from_le_bytes(*vendor)), leaf(7, leaf_7_ebx)]).unwrap()
    }

    #[test]
    fn a_host_may_have_more_features_than_the_guest_but_not_fewer() {
        let (plain, with_avx2) = (cpu(b"Genu", 1), cpu(b"Genu", 1 | 1 << 5));
        check(&plain, &with_avx2).unwrap();
        let error = check(&with_avx2, &plain).unwrap_err().to_string();
        assert!(error.contains("lacks (CPUID 0x7.0, ebx bit 5)"), "{error}");
        let error = check(&plain, &cpu(b"Auth", 1)).unwrap_err().to_string();
        assert!(error.contains("a CPU of Genu"), "{error}");
    }
}
