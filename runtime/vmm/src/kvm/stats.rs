//! KVM's own counts of exits, most of which never reach us. See `KVM_GET_STATS_FD` in its API.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;

use kvm_ioctls::VcpuFd;
use zerocopy::IntoBytes;

const KVM_GET_STATS_FD: libc::Ioctl = 0xaece;
/// The size of `struct kvm_stats_desc`, which its name follows.
const DESCRIPTOR_LEN: usize = 16;

/// KVM's names, and ours.
const KINDS: [(&str, &str); 7] = [
    ("exits", "total"),
    ("halt_exits", "halt"),
    ("hypercalls", "hypercall"),
    ("io_exits", "io"),
    ("irq_exits", "host_interrupt"),
    ("mmio_exits", "mmio"),
    ("pf_taken", "page_fault"),
];

/// One file for each vCPU, or none before Linux 5.14.
pub struct Stats(Vec<File>);

impl Stats {
    /// Call this before the vCPUs run: the request waits for a vCPU's lock.
    pub fn open(vcpus: &[VcpuFd]) -> Self {
        let open = |vcpu: &VcpuFd| {
            // SAFETY: the request takes no argument.
            let fd = unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_GET_STATS_FD, 0) };
            // SAFETY: it returned a new descriptor, which no one else owns.
            (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })
        };
        Self(vcpus.iter().filter_map(open).collect())
    }

    pub fn exits(&self) -> BTreeMap<String, u64> {
        self.read().unwrap_or_default()
    }

    fn read(&self) -> io::Result<BTreeMap<String, u64>> {
        let mut totals = BTreeMap::new();
        let Some(first) = self.0.first() else { return Ok(totals) };
        let mut header = [0u32; 6];
        first.read_exact_at(header.as_mut_bytes(), 0)?;
        let [_, name_len, count, _, descriptors_at, data_at] = header;

        let stride = DESCRIPTOR_LEN + name_len as usize;
        let mut descriptors = vec![0; stride * count as usize];
        first.read_exact_at(&mut descriptors, descriptors_at.into())?;
        for descriptor in descriptors.chunks_exact(stride) {
            let name = descriptor[DESCRIPTOR_LEN..].split(|&byte| byte == 0).next();
            let Some((_, kind)) = KINDS.iter().find(|(kvm, _)| name == Some(kvm.as_bytes())) else {
                continue;
            };
            let offset = u32::from_ne_bytes([8, 9, 10, 11].map(|at| descriptor[at]));
            for file in &self.0 {
                let mut value = 0u64;
                file.read_exact_at(value.as_mut_bytes(), u64::from(data_at + offset))?;
                *totals.entry((*kind).to_owned()).or_default() += value;
            }
        }
        Ok(totals)
    }
}
