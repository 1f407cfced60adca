//! One VM and its containers: from an OCI bundle to a running guest process, and back to nothing.
//!
//! [`Runtime`] creates containers and finds existing ones. Creating and executing fork, so they
//! must be called from a process with one thread.

mod cgroup;
mod container;
mod error;
mod fork;
pub mod host;
mod id;
mod jail;
pub mod log;
mod monitor;
mod mountinfo;
mod mounting;
pub mod oci;
mod paths;
mod plan;
mod process;
mod reboot;
mod resources;
mod settings;
mod snapshot;
mod staged;
mod stand_in;
mod state;
mod sys;

use std::path::PathBuf;

pub use container::{
    CheckpointOptions, Container, CreateOptions, Event, ExecOptions, Figures, Inspection, Running,
    Sandbox,
};
pub use error::{Error, Result};
pub use fork::ForkOptions;
pub use id::ContainerId;
pub use monitor::{Condition, Origin};
pub use process::is_ready;
pub use pvisor_net::egress::Rule;
pub use pvisor_protocol::printable;
pub use settings::{ImageSettings, parse_size};
pub use staged::{
    ExtraMount, ImageMounter, MountedImage, Publication, Replay, SandboxOptions, SandboxRun,
};
pub use stand_in::StdioOptions;
pub use state::{SHIM_ROOT, State, Status, default_root};

/// What the global command-line flags select.
#[derive(Clone, Debug)]
pub struct Runtime {
    /// The directory that holds the state of containers.
    pub root: PathBuf,
    pub cgroup_driver: CgroupDriver,
    /// A named group of settings.
    pub profile: Option<String>,
    /// The executable that becomes each guest's PID 1.
    pub guest_init: &'static [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupDriver {
    Cgroupfs,
    Systemd,
    /// No cgroup on the host. Limits still hold in the guest.
    Disabled,
}
