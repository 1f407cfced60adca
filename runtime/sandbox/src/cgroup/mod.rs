//! A container's cgroup on the host, from which engines read its figures.
//!
//! Limits hold exactly in the guest. These are the backstop against a guest that ignores them.

mod hierarchy;
mod limits;
mod systemd;

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::hierarchy::Hierarchy;
pub use self::hierarchy::describe_layout;
pub use self::limits::HostLimits;
use crate::error::Context;
use crate::process::{self, ProcessId};
use crate::{CgroupDriver, ContainerId, Error, Result, log};

/// How long processes get to leave a cgroup that is being removed.
const PATIENCE: Duration = Duration::from_secs(10);
const MEMORY_LIMITS: [&str; 2] = ["memory.max", "memory.limit_in_bytes"];
/// The extended attribute of a cgroup that pVisor has made.
const MADE: &str = "trusted.pvisor.made";

/// Without directories, the container has no cgroup on the host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HostCgroup {
    dirs: Vec<Directory>,
    /// The systemd unit that it is.
    scope: Option<String>,
    /// Whether it had processes before this container, and so is not ours to empty.
    shared: bool,
    /// Whether it is the cgroup of the pod's sandbox, whose limits are not ours to set either.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    borrowed: bool,
}

/// The cgroup in one hierarchy.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Directory {
    path: PathBuf,
    /// Empty on cgroup v2.
    controllers: Vec<String>,
    /// How many of its last components did not exist before.
    made: usize,
}

impl HostCgroup {
    /// Works out where `linux.cgroupsPath` leads, and changes nothing.
    pub fn locate(driver: CgroupDriver, path: &str, id: &ContainerId) -> Result<Self> {
        let path = match driver {
            CgroupDriver::Disabled => return Ok(Self::default()),
            // An engine without the right to a cgroup names none.
            _ if path.is_empty() && !process::is_real_root() => return Ok(Self::default()),
            CgroupDriver::Systemd => {
                return Ok(Self {
                    scope: Some(systemd::Scope::parse(path, id)?.path()),
                    ..Self::default()
                });
            }
            CgroupDriver::Cgroupfs if path.is_empty() => id.as_str(),
            CgroupDriver::Cgroupfs => path,
        };
        let cgroup = Self::at(Path::new(path))?;
        let shared = !cgroup.processes().is_empty();
        if shared {
            log::warn(format_args!(
                "container's cgroup is not empty: {path:?} has processes already"
            ));
        }
        let is_frozen = |dir: &Directory| {
            let read = |file| fs::read_to_string(dir.path.join(file)).unwrap_or_default();
            dir.made == 0 && (read("cgroup.freeze") == "1\n" || read("freezer.state") == "FROZEN\n")
        };
        if cgroup.dirs.iter().any(is_frozen) {
            let problem = format!("container's cgroup unexpectedly frozen; thaw {path:?} first");
            return Err(Error::invalid("linux.cgroupsPath", problem));
        }
        Ok(Self { shared, ..cgroup })
    }

    pub fn borrow(&self) -> Self {
        Self { dirs: self.dirs.clone(), scope: None, shared: true, borrowed: true }
    }

    pub fn driver(&self) -> CgroupDriver {
        match (&self.scope, &self.dirs[..]) {
            (Some(_), _) => CgroupDriver::Systemd,
            (None, []) => CgroupDriver::Disabled,
            (None, _) => CgroupDriver::Cgroupfs,
        }
    }

    pub fn is_borrowed(&self) -> bool {
        self.borrowed
    }

    fn at(path: &Path) -> Result<Self> {
        let climbs = path.components().any(|part| part == std::path::Component::ParentDir);
        if climbs || path.file_name().is_none() {
            return Err(Error::invalid(
                "linux.cgroupsPath",
                format!("{path:?} names no cgroup of its own"),
            ));
        }
        let dirs = Hierarchy::all()?.into_iter().map(|hierarchy| {
            let path = hierarchy.resolve(path);
            let made = path.ancestors().take_while(|dir| !dir.exists()).count();
            Directory { path, controllers: hierarchy.controllers, made }
        });
        Ok(Self { dirs: dirs.collect(), ..Self::default() })
    }

    /// Makes the cgroup, with `pid` as its first process.
    pub fn create(&mut self, pid: i32, id: &ContainerId, limits: &HostLimits) -> Result<()> {
        if self.borrowed {
            return self.attach(pid);
        }
        if let Some(scope) = &self.scope {
            let path = systemd::Scope::parse(scope, id)?.start(pid, limits)?;
            self.dirs = Self::at(&path)?.dirs;
        }
        let made = self.dirs.iter().try_for_each(|dir| {
            dir.create().cannot(format_args!("create the cgroup {:?}", dir.path))
        });
        match made.and_then(|()| self.attach(pid)) {
            Err(error @ Error::Io { .. }) if !process::is_real_root() => {
                log::debug(format_args!("going on without a cgroup on the host: {error}"));
                self.dirs.drain(..).for_each(|dir| drop(dir.remove()));
                Ok(())
            }
            attached => attached.and_then(|()| self.write_limits(limits)),
        }
    }

    pub fn attach(&self, pid: i32) -> Result<()> {
        self.dirs.iter().try_for_each(|dir| {
            write(&dir.path.join("cgroup.procs"), &pid.to_string())
                .cannot(format_args!("join the cgroup {:?}", dir.path))
        })
    }

    pub fn limit(&self, id: &ContainerId, limits: &HostLimits) -> Result<()> {
        if self.borrowed {
            return Ok(());
        }
        self.write_limits(limits)?;
        // systemd would put its own values back at its next reload.
        match &self.scope {
            Some(scope) => systemd::Scope::parse(scope, id)?.update(limits),
            None => Ok(()),
        }
    }

    fn write_limits(&self, limits: &HostLimits) -> Result<()> {
        // In the hybrid layout, the v2 hierarchy has no controllers.
        let is_v2 = self.dirs.len() == 1;
        for dir in self.dirs.iter().filter(|dir| is_v2 || !dir.controllers.is_empty()) {
            for (file, value) in limits.files(&dir.controllers) {
                match write(&dir.path.join(&file), &value) {
                    // The controller is not there, or was not delegated to us.
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        if limits::has_no_twin_in_guest(&file) {
                            log::warn(format_args!(
                                "{file} has no effect: the host's cgroup lacks it"
                            ));
                        }
                    }
                    written => {
                        written.cannot(format_args!("set {file} to {value:?} in {:?}", dir.path))?
                    }
                }
            }
        }
        Ok(())
    }

    pub fn open_memory_limit(&self) -> Option<fs::File> {
        let files = self.dirs.iter().flat_map(|dir| MEMORY_LIMITS.map(|file| dir.path.join(file)));
        files.filter_map(|file| fs::File::open(file).ok()).next()
    }

    /// The lowest memory limit above the cgroup, such as its pod's.
    pub fn inherited_memory_limit(&self, id: &ContainerId) -> Option<u64> {
        let dirs = match &self.scope {
            Some(scope) if self.dirs.is_empty() => {
                Self::at(&systemd::Scope::parse(scope, id).ok()?.system_path()).ok()?.dirs
            }
            _ => self.dirs.clone(),
        };
        let parents = dirs.iter().flat_map(|dir| dir.path.ancestors().skip(1));
        let files = parents.flat_map(|parent| MEMORY_LIMITS.map(|file| parent.join(file)));
        files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
    }

    /// A process that exits meanwhile is no failure.
    pub fn move_processes_to(&self, other: &Self) {
        if !self.shared {
            self.processes().into_iter().for_each(|pid| drop(other.attach(pid)));
        }
    }

    fn processes(&self) -> Vec<i32> {
        let lists = self.dirs.iter().filter(|dir| dir.path.exists()).take(1);
        let lists = lists.filter_map(|dir| fs::read_to_string(dir.path.join("cgroup.procs")).ok());
        lists
            .flat_map(|list| list.lines().filter_map(|pid| pid.parse().ok()).collect::<Vec<_>>())
            .collect()
    }

    /// Ends what is left in the cgroup, and removes it with the parents that were made for it.
    pub fn remove(&self, id: &ContainerId) -> Result<()> {
        if self.shared {
            return Ok(());
        }
        let deadline = Instant::now() + PATIENCE;
        for dir in &self.dirs {
            while let Err(error) = dir.remove() {
                if error.kind() != ErrorKind::ResourceBusy || Instant::now() > deadline {
                    return Err(error).cannot(format_args!("remove the cgroup {:?}", dir.path));
                }
                let left = self.processes().into_iter().filter_map(|pid| ProcessId::of(pid).ok());
                left.for_each(ProcessId::kill);
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        if let Some(scope) = &self.scope {
            systemd::Scope::parse(scope, id)?.stop();
        }
        Ok(())
    }
}

impl Directory {
    fn create(&self) -> io::Result<()> {
        // Another container's removal may take an empty parent away between two steps.
        let mut tries = 0..8;
        loop {
            match self.create_level(&self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound && tries.next().is_some() => {}
                result => return result,
            }
        }
    }

    fn create_level(&self, dir: &Path) -> io::Result<()> {
        let parent = dir.parent().ok_or(ErrorKind::InvalidInput)?;
        let is_cgroup = |dir: &Path| dir.join("cgroup.procs").exists();
        if is_cgroup(dir) && !is_cgroup(parent) {
            return Ok(());
        }
        self.create_level(parent)?;
        if self.controllers.is_empty() {
            enable_controllers(parent);
        }
        match fs::create_dir(dir) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => {
                made?;
                // Without the right to, only this container's removal takes it away again.
                let _ = rustix::fs::setxattr(dir, MADE, b"", rustix::fs::XattrFlags::empty());
            }
        }
        // A cgroup v1 cpuset takes no process until it has CPUs and memory nodes.
        if self.controllers.iter().any(|controller| controller == "cpuset") {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                if fs::read_to_string(dir.join(file))?.trim().is_empty() {
                    write(&dir.join(file), &fs::read_to_string(parent.join(file))?)?;
                }
            }
        }
        Ok(())
    }

    fn remove(&self) -> io::Result<()> {
        remove_tree(&self.path)?;
        // A parent that has gained other children stays, and goes with the last of them.
        let is_ours = |(level, dir): &(usize, &Path)| {
            *level < self.made || rustix::fs::getxattr(*dir, MADE, &mut [0u8; 1][..]).is_ok()
        };
        let parents = self.path.ancestors().enumerate().skip(1).take_while(is_ours);
        parents.for_each(|(_, dir)| drop(fs::remove_dir(dir)));
        Ok(())
    }
}

/// Passes down the controllers that `dir` has. Those that cannot be are missed later, by name.
fn enable_controllers(dir: &Path) {
    let read = |file| fs::read_to_string(dir.join(file)).unwrap_or_default();
    let (offered, enabled) = (read("cgroup.controllers"), read("cgroup.subtree_control"));
    for name in offered.split_whitespace() {
        if !enabled.split_whitespace().any(|listed| listed == name) {
            let _ = write(&dir.join("cgroup.subtree_control"), &format!("+{name}"));
        }
    }
}

fn remove_tree(dir: &Path) -> io::Result<()> {
    if fs::remove_dir(dir).is_ok() || !dir.exists() {
        return Ok(());
    }
    for entry in fs::read_dir(dir)?.flatten().filter(|entry| entry.path().is_dir()) {
        remove_tree(&entry.path())?;
    }
    fs::remove_dir(dir).or_else(|error| if dir.exists() { Err(error) } else { Ok(()) })
}

fn write(file: &Path, value: &str) -> io::Result<()> {
    io::Write::write_all(&mut fs::File::options().write(true).open(file)?, value.as_bytes())
}
