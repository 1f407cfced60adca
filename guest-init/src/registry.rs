//! How one keeper finds another's container.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use pvisor_protocol::{CONTAINER_DIR, Seccomp};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

/// Published while the container's first process lives.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub pid: i32,
    pub seccomp: Option<Seccomp>,
}

/// Holds the entry, and is the container's bundle and state root for `libcontainer`.
pub fn directory(name: &str) -> PathBuf {
    PathBuf::from(format!("{CONTAINER_DIR}/{name}"))
}

impl Entry {
    pub fn publish(&self, name: &str) -> Result<()> {
        Ok(fs::write(directory(name).join("entry"), postcard::to_stdvec(self)?)?)
    }

    pub fn find(name: &str) -> Result<Self> {
        let bytes =
            fs::read(directory(name).join("entry")).ok().context(pvisor_protocol::NOT_RUNNING)?;
        Ok(postcard::from_bytes(&bytes)?)
    }

    pub fn pid(&self) -> Result<Pid> {
        Pid::from_raw(self.pid).context(pvisor_protocol::NOT_RUNNING)
    }
}
