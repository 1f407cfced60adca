//! Messages between the host and guest-init, and the plumbing that both ends share.
//!
//! The host opens one vsock connection to [`GUEST_PORT`] for each container, exec and network
//! namespace, and names its purpose with an [`Open`]. The guest never opens a session, so a
//! workload that finds the vsock device cannot pose as another.
//!
//! Messages are encoded with postcard, which goes by position. A running VM outlives an upgrade of
//! the host binary, so variants are only ever appended; any other change raises [`VERSION`].

mod chore;
mod frame;
mod hook;
mod init;
mod message;
pub mod net;
mod plan;
mod streams;
mod sync;
mod text;

pub use chore::{Chore, Survey};
pub use frame::{Channel, MAX_FRAME};
pub use hook::{Hook, run_hooks};
pub use init::fork_below_init;
pub use message::{Exit, GuestProcess, Open, Reply, Request, ToGuest, ToHost, WindowSize};
pub use plan::{
    Capabilities, ContainerPlan, Descriptor, DeviceRule, ExecPlan, Limits, Namespace, ProcessPlan,
    Rlimit, Scratch, Seccomp, Stdio, Sysctl,
};
pub use streams::{StreamEvent, Streams};
pub use sync::lock;
pub use text::{describe, printable};

/// The revision of these messages that a VM was started with.
pub const VERSION: u32 = 1;

/// The vsock port on which guest-init accepts sessions.
pub const GUEST_PORT: u32 = 1;

/// The vsock port on which guest-init takes a [`Chore`].
pub const CHORE_PORT: u32 = 2;

/// The host port that guest-init connects to, once, when it accepts sessions.
pub const READY_PORT: u32 = 1;

/// The virtio-fs tag of root file systems, and where the guest mounts it.
pub const PRIVATE_FS: (&str, &str) = ("private", "/exports/private");

/// The virtio-fs tag of volumes, and where the guest mounts it.
pub const SHARED_FS: (&str, &str) = ("shared", "/exports/shared");

/// Where the guest mounts each [`Scratch`], under its name.
pub const SCRATCH_DIR: &str = "/run/scratch";

/// Holds a directory for each container, under its name, with a link to each namespace that it joins.
pub const CONTAINER_DIR: &str = "/run/containers";

/// The reason that is given for anything asked of a container whose first process has exited.
pub const NOT_RUNNING: &str = "container not running";
