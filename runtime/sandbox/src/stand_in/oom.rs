//! Showing a kill by the guest's OOM killer to an engine that only watches the host.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use rustix::fs::{Mode, OFlags};

use crate::state::Record;
use crate::{process, sys};

/// The default one does nothing.
#[derive(Default)]
pub struct OomReporter {
    /// Podman looks for a file named `oom` in this directory.
    bundle: Option<File>,
    /// The file that holds the memory limit of the host's cgroup.
    limit: Option<File>,
    /// The host's, since the view's is read-only.
    proc: Option<File>,
}

impl OomReporter {
    pub fn new(record: &Record) -> Self {
        let is_podman =
            record.annotations.get("io.container.manager").is_some_and(|name| name == "libpod");
        match is_podman {
            true => Self { bundle: File::open(&record.bundle).ok(), ..Self::default() },
            false => Self {
                bundle: None,
                limit: record.cgroup.open_memory_limit().filter(|_| is_unlikely_victim()),
                proc: File::open("/proc").ok(),
            },
        }
    }

    pub fn raw_fds(&self) -> impl Iterator<Item = RawFd> {
        self.bundle.iter().chain(&self.limit).chain(&self.proc).map(AsRawFd::as_raw_fd)
    }

    /// containerd believes nothing but a real kill in the container's cgroup on the host. So a
    /// process that has volunteered as the victim runs that cgroup out of memory.
    pub fn report(&self) {
        if let Some(bundle) = &self.bundle {
            let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let _ = rustix::fs::openat(bundle, "oom", flags, Mode::from_raw_mode(0o644));
        }
        if let Some((limit, proc)) = self.current_limit().zip(self.proc.as_ref())
            && let Ok(victim) = sys::fork_memory_hog(2 * limit, proc.as_fd())
        {
            process::reap(victim);
        }
    }

    /// Nothing if the host itself could run out first.
    fn current_limit(&self) -> Option<usize> {
        let mut text = [0; 32];
        let length = rustix::io::pread(self.limit.as_ref()?, &mut text, 0).ok()?;
        let limit: u64 = std::str::from_utf8(&text[..length]).ok()?.trim().parse().ok()?;
        let host = rustix::system::sysinfo();
        (limit < host.totalram * u64::from(host.mem_unit) / 2).then_some(limit as usize)
    }
}

/// Whether the VM, which has the score that we inherited, stays behind a volunteer in line.
fn is_unlikely_victim() -> bool {
    let score = std::fs::read_to_string("/proc/self/oom_score_adj").unwrap_or_default();
    score.trim().parse::<i32>().is_ok_and(|score| score <= 100)
}
