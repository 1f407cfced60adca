use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crate::{KvmProblem, Stop};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot start a VM with {what}; {rule}")]
    Config { what: String, rule: String },
    #[error("cannot read the guest kernel {path:?}: {source}; run `pvisor setup` to install one")]
    KernelFile { path: PathBuf, source: io::Error },
    #[error("cannot boot {path:?}: {reason}; use an uncompressed x86-64 vmlinux with CONFIG_PVH")]
    KernelFormat { path: PathBuf, reason: &'static str },
    #[error("cannot run {path:?}: {source}; install qemu-system-x86")]
    Qemu { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Kvm(#[from] KvmProblem),
    #[error(transparent)]
    Memory(#[from] pvisor_memory::Error),
    #[error("cannot {action}: {source}")]
    Host { action: &'static str, source: io::Error },
    #[error("cannot attach a tap as VLAN {vlan}: {source}")]
    Tap { vlan: u16, source: io::Error },
    #[error("cannot hold the guest still: {waiting_for} did not stop in {deadline:?}; it runs on")]
    BarrierDeadline { waiting_for: &'static str, deadline: Duration },
    #[error(
        "the emulated engine has no snapshots, because QEMU runs its vCPUs; use the kvm engine"
    )]
    SnapshotUnsupported,
    #[error("the snapshot does not fit this VM: {0}")]
    Misfit(String),
    #[error("the snapshot needs {0}; restore it on a host with the same kind of CPU")]
    ForeignCpu(String),
    #[error("cannot hold the guest still: {0}")]
    Stopped(Stop),
}

pub(crate) trait Context<T> {
    /// Names the action that a failed system call was part of.
    fn to(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn to(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Host { action, source: source.into() })
    }
}
