//! Whether this host can run the kvm engine, found without creating a VM.

use std::arch::x86_64::__cpuid;
use std::io::{self, ErrorKind};
use std::path::Path;

use kvm_ioctls::{Cap, Kvm};

const CAPABILITIES: [(Cap, &str); 6] = [
    (Cap::UserMemory, "KVM_CAP_USER_MEMORY"),
    (Cap::SplitIrqchip, "KVM_CAP_SPLIT_IRQCHIP"),
    (Cap::Irqfd, "KVM_CAP_IRQFD"),
    (Cap::IoeventfdNoLength, "KVM_CAP_IOEVENTFD_NO_LENGTH"),
    (Cap::ImmediateExit, "KVM_CAP_IMMEDIATE_EXIT"),
    (Cap::TscDeadlineTimer, "KVM_CAP_TSC_DEADLINE_TIMER"),
];

#[derive(Debug, thiserror::Error)]
pub enum KvmProblem {
    #[error(
        "/dev/kvm is missing and the CPU shows neither vmx nor svm; turn on virtualization in the \
         firmware, or nested virtualization if this is a VM"
    )]
    NoHardware,
    #[error("/dev/kvm is missing; load kvm_intel or kvm_amd, or pass the device to this container")]
    Missing,
    #[error("this user may not open /dev/kvm; add them to the kvm group and log in again")]
    Permission,
    #[error(
        "/dev/kvm is a software KVM such as PVM, which cannot run a stock guest kernel; use a \
         host with vmx or svm, or turn on nested virtualization if this is a VM"
    )]
    Software,
    #[error("/dev/kvm lacks {0}; use a newer host kernel")]
    Capability(&'static str),
    #[error("cannot open /dev/kvm: {0}")]
    Open(io::Error),
}

/// Says whether `/dev/kvm` can run guests, and if not, why and what to do.
pub fn probe_kvm() -> Result<(), KvmProblem> {
    open().map(drop)
}

pub(super) fn open() -> Result<Kvm, KvmProblem> {
    let hardware = __cpuid(1).ecx & 1 << 5 != 0 || __cpuid(0x8000_0001).ecx & 1 << 2 != 0;
    let kvm = Kvm::new().map_err(io::Error::from).map_err(|error| match error.kind() {
        ErrorKind::NotFound if hardware => KvmProblem::Missing,
        ErrorKind::NotFound => KvmProblem::NoHardware,
        // Permission would be no use.
        _ if !hardware => KvmProblem::Software,
        ErrorKind::PermissionDenied => KvmProblem::Permission,
        _ => KvmProblem::Open(error),
    })?;
    if !hardware || Path::new("/sys/module/kvm_pvm").exists() {
        return Err(KvmProblem::Software);
    }
    match CAPABILITIES.iter().find(|(capability, _)| !kvm.check_extension(*capability)) {
        Some((_, name)) => Err(KvmProblem::Capability(name)),
        None => Ok(kvm),
    }
}
