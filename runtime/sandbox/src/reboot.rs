//! No container outlives a restart of the host, but its files on disk do.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use pvisor_memory::Pool;

use crate::error::Context;
use crate::fork::Branch;
use crate::{Result, log};

/// What the directory of a sharing group begins with.
pub const GROUP: &str = "group-";

/// Differs after each restart of the host.
pub fn boot_id() -> Result<&'static str> {
    const FILE: &str = "/proc/sys/kernel/random/boot_id";
    static ID: OnceLock<String> = OnceLock::new();
    if let Some(id) = ID.get() {
        return Ok(id);
    }
    let id = fs::read_to_string(FILE).cannot(format_args!("read {FILE}"))?;
    Ok(ID.get_or_init(|| id.trim().to_owned()))
}

/// Removes from `store_dir` the pools and forks whose containers were never deleted. Their records
/// are usually under `/run`, and so gone. The directory may hold other things too.
pub fn sweep(store_dir: &Path) {
    for entry in fs::read_dir(store_dir).into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name(), entry.path());
        let swept = match name.to_str() {
            Some(Branch::ALL) => Branch::sweep_earlier_boots(&path),
            Some(name) if name.starts_with(GROUP) && Pool::is_at(&path) => {
                Pool::leave(&path, "").cannot(format_args!("remove {path:?}"))
            }
            _ => Ok(()),
        };
        swept.unwrap_or_else(log::warn);
    }
}
