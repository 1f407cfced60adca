//! A container's cgroup in the guest, where its limits hold exactly.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use pvisor_protocol::{Limits, describe};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;

use crate::machine;

pub const ROOT: &str = "/sys/fs/cgroup";

/// How long processes get to freeze, or to die.
const PATIENCE: Duration = Duration::from_secs(10);

pub fn enable_controllers() -> Result<()> {
    fs::write(format!("{ROOT}/cgroup.subtree_control"), "+cpu +cpuset +io +memory +pids")
        .context("enable the cgroup controllers")
}

pub struct Cgroup {
    path: PathBuf,
}

/// A cgroup file of `key value` lines that signals `POLLPRI` when it changes.
pub struct Events(pub File);

impl Cgroup {
    /// `path` is relative to the root cgroup.
    pub fn at(path: &str) -> Self {
        Self { path: Path::new(ROOT).join(path.trim_start_matches('/')) }
    }

    /// The cgroup that a process is in now.
    pub fn of(pid: Pid) -> Result<Self> {
        let line = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        Ok(Self::at(line.trim_end().trim_start_matches("0::")))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn create(&self) -> Result<()> {
        fs::create_dir(&self.path).context("create the container's cgroup")
    }

    pub fn read(&self, file: &str) -> io::Result<String> {
        fs::read_to_string(self.path.join(file))
    }

    /// Those of `files` that it has.
    pub fn read_all(&self, files: &[String]) -> BTreeMap<String, String> {
        files.iter().filter_map(|file| Some((file.clone(), self.read(file).ok()?))).collect()
    }

    pub fn write(&self, file: &str, value: &str) -> io::Result<()> {
        // The newline makes an empty value a write, too.
        let mut file = File::options().write(true).open(self.path.join(file))?;
        file.write_all(format!("{value}\n").as_bytes())
    }

    pub fn limit(&self, limits: &Limits) -> Result<()> {
        machine::add_memory(&limits.memory_blocks)?;
        for (file, value) in &limits.cgroup {
            self.write(file, value).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => anyhow!("the guest's cgroup has no setting {file:?}"),
                _ => anyhow!("cannot set {file} to {value:?}: {}", describe(&error)),
            })?;
        }
        Ok(())
    }

    pub fn delegate_to(&self, uid: u32) -> Result<()> {
        let files = fs::read_to_string("/sys/kernel/cgroup/delegate")?;
        for file in files.lines().chain(["."]) {
            chown(self.path.join(file), Some(uid), None)
                .with_context(|| format!("delegate the cgroup's {file}"))?;
        }
        Ok(())
    }

    /// Every process in it or below it, in order of pid.
    pub fn processes(&self) -> Vec<Pid> {
        let mut pids = Vec::new();
        for dir in tree(&self.path) {
            let listed = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
            pids.extend(listed.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)));
        }
        pids.sort_by_key(|pid| pid.as_raw_pid());
        pids
    }

    pub fn freeze(&self, frozen: bool) -> Result<()> {
        self.write("cgroup.freeze", if frozen { "1" } else { "0" })?;
        if !self.events("cgroup.events")?.await_value("frozen", frozen.into())? {
            self.write("cgroup.freeze", "0")?;
            bail!("its processes did not stop within {PATIENCE:?}; try again");
        }
        Ok(())
    }

    pub fn kill(&self) -> io::Result<()> {
        self.write("cgroup.kill", "1")
    }

    /// Kills what is left, and removes the cgroup with those that the workload made below it.
    pub fn destroy(&self) -> io::Result<()> {
        self.kill()?;
        self.events("cgroup.events")?.await_value("populated", 0)?;
        tree(&self.path).iter().rev().try_for_each(fs::remove_dir)
    }

    pub fn events(&self, file: &str) -> io::Result<Events> {
        File::open(self.path.join(file)).map(Events)
    }
}

impl Events {
    /// Reading also clears the pending signal.
    pub fn value(&self, key: &str) -> io::Result<u64> {
        let mut buffer = [0; 256];
        let length = self.0.read_at(&mut buffer, 0)?;
        String::from_utf8_lossy(&buffer[..length])
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
            .ok_or_else(|| io::Error::other(format!("the cgroup reports no {key}")))
    }

    fn await_value(&self, key: &str, wanted: u64) -> io::Result<bool> {
        let deadline = Instant::now() + PATIENCE;
        while self.value(key)? != wanted {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Ok(false);
            };
            let timeout = Timespec::try_from(left).ok();
            poll(&mut [PollFd::new(&self.0, PollFlags::PRI)], timeout.as_ref())?;
        }
        Ok(true)
    }
}

/// `top` and the directories below it, parents first.
fn tree(top: &Path) -> Vec<PathBuf> {
    let mut dirs = vec![top.to_owned()];
    let mut next = 0;
    while let Some(dir) = dirs.get(next) {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        dirs.extend(below.map(|entry| entry.path()));
        next += 1;
    }
    dirs
}
