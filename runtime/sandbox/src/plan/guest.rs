//! The plan that the guest gets, with the configuration that `libcontainer` applies there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use pvisor_protocol::{
    CONTAINER_DIR, ContainerPlan, Limits, Namespace, PRIVATE_FS, ProcessPlan, SCRATCH_DIR,
    SHARED_FS, Scratch, Seccomp, Sysctl,
};
use serde_json::{Value, json};

use super::Plan;
use super::mounts::{Mount, Origin};
use super::namespaces::{IdMaps, SHAREABLE};
use crate::oci;
use crate::stand_in::Placement;
use crate::state::Record;

/// What the host has found out and set up for a container.
pub struct Groundwork<'a> {
    pub record: &'a Record,
    /// One for each of the plan's mounts.
    pub placements: &'a [Placement],
    pub process: ProcessPlan,
    pub seccomp: Option<Seccomp>,
    pub limits: Limits,
}

pub fn container_plan(plan: &Plan, groundwork: Groundwork<'_>) -> ContainerPlan {
    let Groundwork { record, placements, process, seccomp, limits } = groundwork;
    let mut mounts =
        GuestMounts { plan, list: Vec::new(), scratch: Vec::new(), sealed: Vec::new() };
    for (mount, placement) in plan.mounts.iter().zip(placements) {
        mounts.add(mount, placement);
    }
    let has_writable_cgroup = plan.mounts.iter().any(|m| m.is_kind("cgroup") && !m.is_read_only());
    let asks_for_its_own = plan.config.linux.namespaces.iter().any(|ns| ns.kind == "cgroup");
    let maps = plan.namespaces.id_maps.as_ref().filter(|_| has_writable_cgroup && asks_for_its_own);
    let new_users =
        plan.namespaces.id_maps.as_ref().filter(|_| !plan.namespaces.is_joined(Namespace::User));
    ContainerPlan {
        name: record.guest_name.clone(),
        config: config(plan, &record.guest_name, mounts.list).to_string(),
        joins: plan.namespaces.joins.clone(),
        id_maps: new_users.map(IdMaps::as_files),
        scratch: mounts.scratch,
        sealed: mounts.sealed,
        sysctls: sysctls(&plan.config.linux).map(|(_, sysctl)| sysctl).collect(),
        device_rules: plan.devices.rules.clone(),
        limits,
        cgroup_owner: maps.and_then(|maps| maps.outer(process.uid, process.gid).0),
        seccomp,
        start_hooks: oci::runnable(&plan.config.hooks.start_container),
        hook_state: json!(crate::State {
            status: crate::Status::Created,
            pid: 1,
            ..record.state()
        })
        .to_string(),
        process,
        host_time: SystemTime::now(),
    }
}

fn config(plan: &Plan, name: &str, mounts: Vec<Value>) -> Value {
    let (config, linux, namespaces) = (&plan.config, &plan.config.linux, &plan.namespaces);
    let namespace = |(kind, kind_name): (Namespace, &str)| {
        let is_joined = kind == Namespace::User || namespaces.is_joined(kind);
        json!({"type": kind_name, "path": is_joined.then(|| format!("{CONTAINER_DIR}/{name}/{}", kind.file()))})
    };
    let user = namespaces.id_maps.as_ref().map(|_| (Namespace::User, "user"));
    let private = ["mount", "cgroup"].into_iter().chain(namespaces.has_time.then_some("time"));
    let list = SHAREABLE
        .into_iter()
        .chain(user)
        .map(namespace)
        .chain(private.map(|kind| json!({"type": kind})));

    let early = sysctls(linux).filter(|(_, s)| !s.is_late).map(|(key, sysctl)| (key, sysctl.value));
    let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let hosts_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
    // libcontainer knows the plain names, and makes them recursive.
    let propagation =
        linux.rootfs_propagation.strip_prefix('r').unwrap_or(&linux.rootfs_propagation);
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": format!("{}/{name}", PRIVATE_FS.1), "readonly": plan.read_only},
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": ["unused"],
            // With HOME set, libcontainer does not try NSS, which a static binary cannot load.
            "env": ["HOME=/"],
            "cwd": "/",
            "scheduler": plan.process.scheduler,
            "ioPriority": plan.process.io_priority,
        },
        "hostname": text(&config.hostname).unwrap_or_else(hosts_name),
        "domainname": text(&config.domainname),
        "mounts": mounts,
        "linux": {
            "namespaces": list.collect::<Vec<_>>(),
            "timeOffsets": linux.time_offsets,
            "devices": plan.devices.nodes,
            "cgroupsPath": format!("/{name}"),
            "sysctl": early.collect::<BTreeMap<_, _>>(),
            "rootfsPropagation": text(propagation),
            "maskedPaths": linux.masked_paths,
            "readonlyPaths": linux.readonly_paths,
            "personality": linux.personality,
        },
    })
}

fn sysctls(linux: &oci::Linux) -> impl Iterator<Item = (&String, Sysctl)> {
    linux.sysctl.iter().map(|(key, value)| {
        // The first separator is the one in use. The other then belongs to a name, as in eth0.100.
        let is_dotted = key.chars().find(|c| "./".contains(*c)) == Some('.');
        let swap = |c| match c {
            '.' if is_dotted => '/',
            '/' if is_dotted => '.',
            c => c,
        };
        let path: String = key.chars().map(swap).collect();
        let is_late = match path.split('/').collect::<Vec<_>>()[..] {
            ["net", _, "conf" | "neigh", interface, _] => {
                !["all", "default", "lo", ".."].contains(&interface)
            }
            _ => false,
        };
        (key, Sysctl { path, value: value.clone(), is_late })
    })
}

struct GuestMounts<'a> {
    plan: &'a Plan,
    list: Vec<Value>,
    scratch: Vec<Scratch>,
    sealed: Vec<PathBuf>,
}

impl GuestMounts<'_> {
    fn add(&mut self, mount: &Mount, placement: &Placement) {
        let (mut data, mut flags) = mount.split_options();
        flags.retain(|flag| !matches!(flag.as_str(), "tmpcopyup" | "bind" | "rbind"));
        // libcontainer knows only the recursive form.
        flags.iter_mut().filter(|flag| *flag == "nosymfollow").for_each(|flag| flag.insert(0, 'r'));
        if mount.is_kind("tmpfs") && mount.is_read_only() {
            flags.retain(|flag| !matches!(flag.as_str(), "ro" | "rro"));
            self.sealed.push(placement.path.clone());
        }
        let export = placement.export.clone().unwrap_or_default();
        let exported =
            Path::new(if mount.is_private { PRIVATE_FS.1 } else { SHARED_FS.1 }).join(&export);
        if mount.is_kind("tmpfs") && data.iter().all(|option| !option.starts_with("mode=")) {
            data.extend(placement.mode.map(|mode| format!("mode={mode:o}")));
        }
        match &mount.origin {
            Origin::Volume { .. } | Origin::Overlay => {
                self.bind(&exported, &placement.path, flags);
                for below in &placement.writable_below {
                    self.bind(&exported.join(below), &placement.path.join(below), Vec::new());
                }
            }
            Origin::GuestPath { path, .. } => self.bind(path, &placement.path, flags),
            Origin::SharedMemory { identity, size } => {
                let options = format!("mode=1777,size={size}");
                self.bind_scratch(
                    Scratch { name: identity.clone(), options, copy_of: None, shared: true },
                    placement,
                    flags,
                );
            }
            Origin::Guest { .. } if placement.export.is_some() => {
                let copy_of = Some(exported.to_string_lossy().into_owned());
                let options = self.with_outer_owner(data).join(",");
                self.bind_scratch(
                    Scratch { name: export, options, copy_of, shared: false },
                    placement,
                    flags,
                );
            }
            Origin::Guest { kind, source } => {
                flags.extend(data);
                self.list.push(json!({"destination": placement.path, "type": kind, "source": source, "options": flags}));
            }
        }
    }

    fn bind(&mut self, source: &Path, destination: &Path, mut flags: Vec<String>) {
        flags.push("bind".into());
        self.list.push(
            json!({"destination": destination, "type": "bind", "source": source, "options": flags}),
        );
    }

    fn bind_scratch(&mut self, scratch: Scratch, placement: &Placement, flags: Vec<String>) {
        self.bind(&Path::new(SCRATCH_DIR).join(&scratch.name), &placement.path, flags);
        self.scratch.push(scratch);
    }

    /// A scratch tmpfs is mounted outside the container's user namespace, so its owner is mapped.
    fn with_outer_owner(&self, mut options: Vec<String>) -> Vec<String> {
        let Some(maps) = &self.plan.namespaces.id_maps else { return options };
        let id = |key| options.iter().find_map(|o| o.strip_prefix(key)?.parse().ok()).unwrap_or(0);
        let (uid, gid) = maps.outer(id("uid="), id("gid="));
        options.extend(
            uid.map(|uid| format!("uid={uid}"))
                .into_iter()
                .chain(gid.map(|gid| format!("gid={gid}"))),
        );
        options
    }
}
