//! The state that all containers of the VM share: its clock and its memory.

use std::fs;
use std::io::ErrorKind;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use rustix::time::{ClockId, Timespec, clock_settime};

/// Catches up with a time that the host read a moment ago. Never steps back, as the message's own
/// delay would then make a correct clock late.
pub fn catch_up_with(host_time: SystemTime) -> Result<()> {
    if host_time > SystemTime::now() {
        let time = Timespec::try_from(host_time.duration_since(UNIX_EPOCH)?)?;
        clock_settime(ClockId::Realtime, time).context("set the clock")?;
    }
    Ok(())
}

/// Hot-adds those of `blocks` that the guest does not have yet.
pub fn add_memory(blocks: &[u64]) -> Result<()> {
    for block in blocks {
        match fs::write("/sys/devices/system/memory/probe", format!("{block:#x}")) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            result => result.with_context(|| format!("add the memory at {block:#x}"))?,
        }
    }
    Ok(())
}
