//! Host processes that outlive the command that started them.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use pvisor_protocol::Exit;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::sys;

/// A pid, with the start time that tells it from a later process of the same number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub started: u64,
}

/// A numeric field of `/proc/PID/stat`, counted from 1 as in proc(5).
pub fn stat_field(stat: &str, number: usize) -> Option<u64> {
    stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.trim().parse().ok()
}

impl ProcessId {
    pub fn of(pid: i32) -> io::Result<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat"))?;
        let started = stat_field(&String::from_utf8_lossy(&stat), 22);
        Ok(Self { pid, started: started.ok_or(io::ErrorKind::InvalidData)? })
    }

    /// A handle on the process, unless it has exited.
    pub fn open(self) -> Option<OwnedFd> {
        let pidfd = pidfd_open(Pid::from_raw(self.pid.max(0))?, PidfdFlags::empty()).ok()?;
        (Self::of(self.pid).ok()? == self && !is_ready(&pidfd, Duration::ZERO)).then_some(pidfd)
    }

    pub fn is_alive(self) -> bool {
        self.open().is_some()
    }

    pub fn exits_within(self, limit: Duration) -> bool {
        self.open().is_none_or(|pidfd| is_ready(pidfd, limit))
    }

    /// Collects the process if it is a child of ours, waiting for its exit.
    pub fn reap(self) {
        if let Some(pid) = Pid::from_raw(self.pid).filter(|_| Self::of(self.pid).ok() == Some(self))
        {
            reap(pid);
        }
    }

    pub fn kill(self) {
        if let Some(pidfd) = self.open() {
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
        }
    }
}

/// Waits for a child, and returns how it ended.
pub fn reap(child: Pid) -> Option<Exit> {
    let waited =
        rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()));
    Some(waited.ok()??.1.into())
}

/// Whether `fd` becomes readable within `limit`. A pidfd does when its process has exited.
pub fn is_ready(fd: impl AsFd, limit: Duration) -> bool {
    let timeout = Timespec::try_from(limit).ok();
    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref())) != Ok(0)
}

/// Sets what `ps` shows for this process. It is cosmetic, so a kernel that refuses is no error.
pub fn set_title(name: &str, args: &[String]) {
    let name: Vec<u8> = name.bytes().filter(|byte| !byte.is_ascii_control()).take(15).collect();
    let _ = CString::new(name).map(|name| rustix::thread::set_name(&name));
    let line: Vec<u8> = args.iter().flat_map(|arg| arg.bytes().chain([0])).take(4096).collect();
    if let Ok(stat) = fs::read("/proc/self/stat") {
        let _ = sys::set_command_line(&String::from_utf8_lossy(&stat), line.leak());
    }
}

/// Points stdin, stdout and, if asked, stderr at `null`.
pub fn detach_stdio(null: impl AsFd, stderr_too: bool) -> io::Result<()> {
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    if stderr_too {
        rustix::stdio::dup2_stderr(&null)?;
    }
    Ok(())
}

pub fn open_null() -> io::Result<fs::File> {
    fs::File::options().read(true).write(true).open("/dev/null")
}

/// Whether we are root of the whole machine, and not only of a user namespace.
pub fn is_real_root() -> bool {
    let maps_everyone = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    rustix::process::geteuid().is_root()
        && fs::read_to_string("/proc/self/uid_map").map_or(true, maps_everyone)
}
