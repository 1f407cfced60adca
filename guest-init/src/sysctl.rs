//! What `libcontainer` leaves undone about sysctls.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use pvisor_protocol::Sysctl;
use rustix::process::Pid;

/// Names a setting that is not there, which `libcontainer` does not.
pub fn check(sysctls: &[Sysctl]) -> Result<()> {
    for Sysctl { path, .. } in sysctls.iter().filter(|sysctl| !sysctl.is_late) {
        let exists = Path::new("/proc/sys").join(path).is_file();
        ensure!(exists, "the guest kernel has no sysctl {path}; remove it from linux.sysctl");
    }
    Ok(())
}

/// Sets those of network interfaces, which exist only by the start, in the namespace of `pid`.
pub fn apply_late(sysctls: &[Sysctl], pid: Pid) -> Result<()> {
    if sysctls.iter().all(|sysctl| !sysctl.is_late) {
        return Ok(());
    }
    let apply = || {
        let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None)?;
        sysctls.iter().filter(|sysctl| sysctl.is_late).try_for_each(
            |Sysctl { path, value, .. }| {
                fs::write(format!("/proc/sys/{path}"), value)
                    .with_context(|| format!("set the sysctl {path} to {value:?}"))
            },
        )
    };
    std::thread::scope(|scope| {
        scope.spawn(apply).join().map_err(|_| anyhow!("a thread panicked"))?
    })
}
