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
