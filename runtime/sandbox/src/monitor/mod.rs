//! The monitor: one process for each VM, with its vCPUs, devices and file servers.
//!
//! It knows nothing of containers. Clients lend it files to export and ask for connections to the
//! guest. What a client has lent lasts as long as its connection, and the VM as long as any.

mod blueprint;
mod client;
mod exports;
mod idle;
mod index;
mod network;
mod save;
mod server;
mod sleep;
mod start;

use std::collections::BTreeMap;
use std::time::Duration;

use pvisor_protocol::lock;
use serde::{Deserialize, Serialize};

pub use self::blueprint::Blueprint;
pub use self::client::Monitor;
pub use self::save::boot_and_save;
pub use self::server::serve;
use crate::snapshot::SavedContainer;

/// What is fixed for the life of a VM.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub emulated: bool,
    pub vcpus: u32,
    pub boot_memory: u64,
    pub max_memory: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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
    /// Joins a container's network namespace, which comes with it unless it is the host's and the monitor's own,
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
    /// Writes a checkpoint to the pipes of a draft, which come with it.
    Save {
        container: SavedContainer,
        timeout: Duration,
    },
    Offload,
    Wake,
    Condition,
    /// The files of a container's cgroup as they were at the offload, if the guest is asleep.
    LastFigures {
        container: String,
    },
    /// Adds a rule to the egress policy.
    Egress {
        allows: bool,
        rule: String,
    },
    /// Gives the egress policy its `resolv.conf` and `hosts`.
    Resolver([String; 2]),
    /// `Save`, without what an earlier checkpoint has. The inventory of that comes last.
    SaveSince {
        container: SavedContainer,
        timeout: Duration,
    },
    /// Sets the guest aside for a fork. Three files come with it, and the layers with the answer.
    Branch {
        container: SavedContainer,
        timeout: Duration,
    },
    /// Sets a container's host name.
    Rename {
        container: String,
        name: String,
    },
}

#[derive(Debug, Serialize, Deserialize)]
enum Reply {
    Done,
    Exported(String),
    Memory(Memory),
    /// As JSON, whose fields can change between releases.
    Counters(String),
    Warning(Option<String>),
    /// A [`Condition`] as JSON, which can gain fields.
    Condition(String),
    Figures(Option<BTreeMap<String, String>>),
    /// The parts of the earlier checkpoint that a new one needs.
    Kept(Vec<u16>),
    Layout(pvisor_memory::Layout),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Boot,
    Template,
    Checkpoint,
    Fork,
}

/// Where a VM came from, and where its memory is. Sizes are in bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Condition {
    pub origin: Origin,
    /// From an offload until the next wake.
    pub is_offloaded: bool,
    /// Guest memory that the host holds for this VM alone.
    pub resident: u64,
    /// Guest memory that is a template's or a sharing group's.
    pub shared: u64,
    /// Guest memory that only the page store has.
    pub offloaded: u64,
    /// What the page store takes on disk, and all that was ever written to it.
    pub stored: u64,
    pub written: u64,
    pub compression_ratio: Option<f64>,
    pub offloads: u64,
    pub wakes: u64,
    pub page_faults: u64,
    /// From the start of the last wake until the pages that it fetched were back.
    pub wake_latency_seconds: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Memory {
    pub ram: u64,
    /// What the guest has to hot-add to have that much.
    pub blocks: Vec<u64>,
}
