//! The monitor: one process for each VM, with its vCPUs, devices and file servers.
//!
//! It knows nothing of containers. Clients lend it files to export and ask for connections to the
//! guest. What a client has lent lasts as long as its connection, and the VM as long as any.

mod client;
mod exports;
mod index;
mod network;
mod server;

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::client::Monitor;
pub use self::server::serve;

/// What a VM boots from.
pub struct Blueprint {
    pub engine: pvisor_vmm::Engine,
    pub kernel: PathBuf,
    pub guest_init: &'static [u8],
    pub shape: Shape,
    pub boot_timeout: Duration,
}

/// What is fixed for the life of a VM.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub emulated: bool,
    pub vcpus: u32,
    pub boot_memory: u64,
    pub max_memory: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ExportKind {
    Rootfs,
    Volume {
        read_only: bool,
        /// How it is mounted. It is shared with any volume of the same root and the same manner.
        manner: Option<String>,
    },
}

/// Answered with `Result<Reply, String>`. When the VM fails, every client is sent the reason in the
/// same form, asked or not.
#[derive(Debug, Serialize, Deserialize)]
enum Request {
    /// Comes with the root of the export. The answer is its name, which may be an earlier one's.
    Export {
        name: String,
        kind: ExportKind,
    },
    /// Comes with a socket, which is joined to guest-init once that has booted. Implies `Sync`.
    Connect,
    /// Makes every change on the host so far visible in the guest.
    Sync,
    /// Raises the VM's RAM to at least this many bytes, as far as it can grow.
    Grow(u64),
    Inspect,
    /// Takes back all that this client has lent.
    Release,
    /// Joins a container's network namespace, which comes with it unless it is the monitor's own,
    /// to the guest's. `companion` is a container that shares the guest's.
    AttachNetwork {
        container: String,
        companion: Option<String>,
        is_hosts: bool,
    },
    /// Waits until the guest has the interfaces, addresses and routes of a container's namespace.
    SyncNetwork {
        container: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
enum Reply {
    Done,
    Exported(String),
    Memory(Memory),
    /// As JSON, whose fields can change between releases.
    Counters(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Memory {
    pub ram: u64,
    /// What the guest has to hot-add to have that much.
    pub blocks: Vec<u64>,
}
