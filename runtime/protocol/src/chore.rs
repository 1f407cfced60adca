//! What the monitor asks of the guest as a whole, around a snapshot or an offload.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The one message of a connection. The guest answers `Result<Survey, String>`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Chore {
    /// The guest has been restored, perhaps as one of many.
    Refresh { missed_nanoseconds: i64, seed: [u8; 32] },
    /// Reports all free memory to the host, after dropping the clean file cache if asked.
    Trim { drop_cache: bool },
    /// The only chore whose answer is not empty.
    Survey { cgroup_files: Vec<String>, timers: bool },
    /// Drops the cached names and inodes, each of which a copy of the guest would have to find again.
    ForgetFiles,
    /// Sets the host name of a container.
    Rename { container: String, name: String },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// The files of each container's cgroup, by its name.
    pub cgroups: BTreeMap<String, BTreeMap<String, String>>,
    /// How long until a process has something to do by itself, if one ever has.
    pub idle_for: Option<Duration>,
}
