//! `ps`.
//!
//! Engines want host pids, which they then look up in the host's `ps`. So each guest process gets
//! a *shadow*: an idle host process with its name, command line and user, for a few seconds.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use pvisor_protocol::{Channel, GuestProcess, Reply, Request};
use rustix::process::Uid;

use super::Container;
use crate::error::Context;
use crate::process::{self, ProcessId};
use crate::{Error, Result, Status, log, sys};

/// Long enough for an engine to run `ps` on a busy host.
const SHADOW_LIFE: Duration = Duration::from_secs(5);
/// The guest chooses the number, so it is bounded.
const MAX_SHADOWS: usize = 512;

impl Container {
    /// A host pid for each of the container's processes, which ends with the container at the latest.
    pub fn pids(&self) -> Result<Vec<i32>> {
        let stand_in = self.record.stand_in.filter(|_| self.record.status() != Status::Stopped);
        let Some((stand_in, alive)) = stand_in.and_then(|id| Some((id, ProcessId::open(id)?)))
        else {
            return Ok(Vec::new());
        };
        let mut processes = match self.ask("list the container's processes", Request::Processes) {
            Ok(Reply::Processes(processes)) => processes,
            Ok(_) | Err(Error::NotRunning { .. }) => Vec::new(),
            Err(error) => return Err(error),
        };
        if processes.len() > MAX_SHADOWS {
            log::warn(format_args!(
                "showing {MAX_SHADOWS} of {} processes; exec ps for all",
                processes.len()
            ));
            processes.truncate(MAX_SHADOWS);
        }
        let config = self.dir.config()?;
        let original = config.process.map(|process| process.args).unwrap_or_default();
        let (done, doing) = Channel::pair().cannot("create a socket pair")?;
        let mut pids = Vec::new();
        for (index, guest) in processes.iter().enumerate() {
            // The stand-in looks like the first process, as long as that is root and has not exec'd.
            let pid = match index == 0 && guest.uid == 0 && guest.args == original {
                true => stand_in.pid,
                false => sys::fork(|| shadow(guest, &alive, &doing))
                    .cannot("fork a shadow")?
                    .as_raw_pid(),
            };
            pids.push(pid);
        }
        // Each shadow closes its copy once it looks right.
        drop(doing);
        let _ = done.recv::<()>();
        Ok(pids)
    }
}

fn shadow(guest: &GuestProcess, container: &OwnedFd, doing: &Channel) -> u8 {
    let args: Vec<_> = guest.args.iter().map(|arg| arg.replace(char::is_control, "?")).collect();
    process::set_title(&guest.name, &args);
    let _ = process::open_null().and_then(|null| process::detach_stdio(null, true));
    let _ = std::env::set_current_dir("/");
    // Only the effective user, who gains no right to signal or trace it. Rootless, it may be unmapped.
    let _ = rustix::thread::set_thread_res_uid(None, Uid::from_raw_unchecked(guest.uid), None);
    sys::close_all_but([container.as_raw_fd(), doing.as_fd().as_raw_fd()]);
    sys::close_inherited(doing.as_fd());
    process::is_ready(container, SHADOW_LIFE);
    0
}
