//! Filling KVM's page tables before the guest asks.

use std::ops::Range;

use kvm_bindings::{KVMIO, kvm_pre_fault_memory};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::ioctl_iowr_nr;

use super::Kvm;

ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

impl Kvm {
    /// No vCPU may be running. It takes Linux 6.11, and does nothing on an older host.
    pub fn prefault(&self, spans: &[Range<u64>]) {
        let Some(fd) = self.vcpus.fds().next() else { return };
        for span in spans {
            let (gpa, size) = (span.start, span.end - span.start);
            let mut request = kvm_pre_fault_memory { gpa, size, ..Default::default() };
            // SAFETY: the kernel writes only to `request`, whose size is part of the number.
            if unsafe { ioctl_with_mut_ref(&*fd, KVM_PRE_FAULT_MEMORY(), &mut request) } < 0 {
                return;
            }
        }
    }
}
