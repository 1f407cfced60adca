//! The cgroup hierarchies that the host has mounted.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::Context;
use crate::mountinfo;

const ROOT: &str = "/sys/fs/cgroup";

pub struct Hierarchy {
    mount_point: PathBuf,
    /// The caller's cgroup, below the mount point.
    own: PathBuf,
    /// Empty for cgroup v2.
    pub controllers: Vec<String>,
    is_only: bool,
}

fn is_pure_v2() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

pub fn describe_layout() -> &'static str {
    match Hierarchy::all().as_deref() {
        Ok([]) | Err(_) => "none",
        Ok([only]) if only.is_only => "v2",
        Ok(all) if all.iter().any(|hierarchy| hierarchy.controllers.is_empty()) => "hybrid",
        Ok(_) => "v1",
    }
}

/// The lines of a `/proc/PID/cgroup`, as controllers and path.
pub fn memberships(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'))
}

impl Hierarchy {
    pub fn all() -> Result<Vec<Self>> {
        let own = fs::read_to_string("/proc/self/cgroup").cannot("read /proc/self/cgroup")?;
        if is_pure_v2() {
            let own =
                memberships(&own).find(|(list, _)| list.is_empty()).map_or("/", |(_, path)| path);
            let (mount_point, own) = (ROOT.into(), own.trim_start_matches('/').into());
            return Ok(vec![Self { mount_point, own, controllers: Vec::new(), is_only: true }]);
        }
        let mounts = mountinfo::read()?;
        let hierarchies = memberships(&own).filter_map(|(list, own)| {
            let controllers: Vec<_> = list.split_terminator(',').map(str::to_owned).collect();
            let mount =
                mounts.iter().filter(|mount| mount.point.starts_with(ROOT)).rfind(|mount| {
                    match controllers.first() {
                        Some(first) => mount.kind == "cgroup" && mount.options.contains(first),
                        None => mount.kind == "cgroup2",
                    }
                })?;
            let own = Path::new(own).strip_prefix(&mount.root).unwrap_or(Path::new("")).to_owned();
            Some(Self { mount_point: mount.point.clone(), own, controllers, is_only: false })
        });
        Ok(hierarchies.collect())
    }

    /// A relative path starts at the caller's cgroup. On v2 it starts beside it, because a cgroup
    /// with processes cannot give controllers to its children.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        match path.strip_prefix("/") {
            Ok(from_root) => self.mount_point.join(from_root),
            Err(_) => {
                let base = self.own.parent().filter(|_| self.is_only).unwrap_or(&self.own);
                self.mount_point.join(base).join(path)
            }
        }
    }
}
