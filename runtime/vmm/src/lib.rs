//! The virtual machine: two engines and one set of devices. `docs/vmm.md` is the overview.

mod cmdline;
mod config;
mod console;
mod counters;
mod devices;
mod emulated;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod gate;
mod initrd;
mod kernel;
mod kvm;
mod layout;
mod offload;
mod snapshot;
mod stop;
mod virtio;
mod vm;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use config::{Config, Engine, MAX_VCPUS};
pub use counters::{Counters, DeviceCounters};
pub use error::Error;
pub use kvm::{KvmProblem, probe_kvm};
pub use layout::spare_memory_blocks;
pub use snapshot::{Contents, Snapshot};
pub use stop::{Role, Stop, confine_threads};
pub use vm::{Barrier, Vm};

/// A panic on any of our threads stops the VM, and tearing it down must still get every lock.
fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
