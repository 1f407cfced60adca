//! `--isolation vm`: the command runs as a container, from a bundle that is made for it.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use pvisor_workspace::record::Confinement;
use serde_json::{Value, json};

use super::confine::CAPABILITIES;
use super::user::HOST_NAME;
use super::{Job, Recipe};
use crate::container::{Staging, Start};
use crate::error::Context;
use crate::paths::fd_path;
use crate::{CgroupDriver, Container, ContainerId, CreateOptions, Result, Runtime, oci};

/// How long a monitor gets to end by itself. Only then is the emulator's CPU time counted.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Vm {
    runtime: Runtime,
    pub container: Container,
}

/// The VM stays in the caller's cgroup, as a command would. A user without a runtime directory
/// has its state in `scratch`.
fn runtime_for(runtime: &Runtime, scratch: &Path) -> Runtime {
    let existing = runtime.root.ancestors().find(|dir| dir.exists());
    let is_usable =
        existing.is_some_and(|dir| rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok());
    let root = if is_usable { runtime.root.clone() } else { scratch.join("state") };
    Runtime { root, cgroup_driver: CgroupDriver::Disabled, ..runtime.clone() }
}

/// Removes the container of a run that was killed.
pub fn remove_stale(runtime: &Runtime, id: &ContainerId, scratch: &Path) -> Result<()> {
    let runtime = runtime_for(runtime, scratch);
    match runtime.container(id) {
        Ok(stale) if stale.record.bundle.starts_with(scratch) => stale.delete(&runtime),
        _ => Ok(()),
    }
}

impl Vm {
    /// `bundle` is not on a disk, because the configuration has the environment.
    pub fn new(
        runtime: &Runtime,
        id: &ContainerId,
        (scratch, bundle): (&Path, &Path),
        job: &Job<'_>,
        (lifeline, recipe, start): (OwnedFd, Recipe, Start<'_>),
    ) -> Result<Self> {
        let path = bundle.join("config.json");
        std::fs::write(&path, config(job).to_string()).cannot(format_args!("write {path:?}"))?;
        let (pid_file, stdio) = Default::default();
        let options = CreateOptions { bundle: bundle.into(), pid_file, stdio, for_shim: false };
        let runtime = runtime_for(runtime, scratch);
        let container =
            runtime.create_from(id, &options, start, Some(Staging { recipe, lifeline }))?;
        Ok(Self { runtime, container })
    }

    pub fn confinement(&self) -> Confinement {
        let engine = if self.container.record.vm.emulated { "emulated" } else { "kvm" };
        Confinement { engine: Some(engine.into()), ..Confinement::default() }
    }

    pub fn remove(self) -> Result<()> {
        let record = &self.container.record;
        if record.stand_in.is_none_or(|stand_in| !stand_in.is_alive()) {
            record.monitor.iter().for_each(|monitor| _ = monitor.exits_within(PATIENCE));
        }
        self.container.delete(&self.runtime)
    }
}

fn config(job: &Job<'_>) -> Value {
    let Job { tree, user, .. } = job;
    let own = |destination: &str, kind: &str, options: &str| json!({"destination": destination, "type": kind, "options": Vec::from_iter(options.split(','))});
    let mut mounts = vec![
        own("/proc", "proc", "nosuid,nodev,noexec"),
        own("/dev", "tmpfs", "nosuid,mode=755"),
        own("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620"),
        own("/dev/shm", "tmpfs", "nosuid,nodev,mode=1777"),
        own("/sys", "sysfs", "nosuid,nodev,noexec,ro"),
    ];
    mounts.extend(tree.places.iter().map(|place| {
        let (destination, source) = (place.path.to_string_lossy(), tree.on_host(&place.path));
        let options = ["rbind", if place.is_read_only { "ro" } else { "rw" }];
        json!({"destination": destination, "source": source.to_string_lossy(), "options": options})
    }));
    // A user namespace that maps root, as an agent's own sandbox makes, takes the last of these.
    let all = CAPABILITIES.iter().chain([&caps::Capability::CAP_SETFCAP]).map(ToString::to_string);
    let all: Vec<_> = all.collect();
    let held = if user.uid == 0 { &all[..] } else { &[] };
    let mut namespaces =
        Vec::from(["pid", "ipc", "uts", "mount"].map(|kind| json!({"type": kind})));
    namespaces.push(json!({"type": "network", "path": fd_path(job.network)}));
    let mut linux = json!({});
    if user.uid != 0 {
        // To the file server, the user is root. Setting the container up takes a root too.
        let map = |own: u32| {
            let pairs = [(own, 0), (0, 1)].into_iter().take(if own == 0 { 1 } else { 2 });
            Value::from_iter(
                pairs.map(|(id, outer)| json!({"containerID": id, "hostID": outer, "size": 1})),
            )
        };
        linux = json!({"uidMappings": map(user.uid), "gidMappings": map(user.gid)});
        namespaces.push(json!({"type": "user"}));
    }
    linux["namespaces"] = namespaces.into();
    json!({
        "ociVersion": oci::VERSION,
        "root": {"path": tree.path.to_string_lossy()},
        "hostname": HOST_NAME,
        "process": {
            "terminal": job.has_terminal,
            "user": {"uid": user.uid, "gid": user.gid, "umask": user.umask},
            "args": job.command,
            "env": Vec::from_iter(job.env.iter().map(|(name, value)| format!("{name}={value}"))),
            "cwd": job.directory.to_string_lossy(),
            "capabilities": {"bounding": all, "effective": held, "permitted": held},
            "noNewPrivileges": true,
        },
        "mounts": mounts,
        "linux": linux,
    })
}
