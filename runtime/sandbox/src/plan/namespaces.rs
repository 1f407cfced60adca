//! Which namespaces a container has, on the host and in the guest, and whose VM it shares.
//!
//! The stand-in gets the namespaces that the configuration asks for. Two containers whose stand-ins
//! share one then run in one VM, and share its twin in the guest.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pvisor_protocol::Namespace;

use crate::error::Context;
use crate::oci::{self, IdMapping};
use crate::state::{Record, StateDir};
use crate::{Error, Result, Status, log};

/// Each with its name in the specification.
pub const SHAREABLE: [(Namespace, &str); 4] = [
    (Namespace::Pid, "pid"),
    (Namespace::Net, "network"),
    (Namespace::Ipc, "ipc"),
    (Namespace::Uts, "uts"),
];

/// How the stand-in gets a namespace.
pub enum Source {
    New,
    Existing(File),
    /// The runtime's own.
    Host,
}

#[derive(Clone, Default)]
pub struct IdMaps {
    pub uids: Vec<IdMapping>,
    pub gids: Vec<IdMapping>,
}

pub struct Namespaces {
    pub sources: BTreeMap<Namespace, Source>,
    /// A running container in the VM that this one joins.
    pub companion: Option<Record>,
    /// The guest namespaces that are joined, each with the guest name of a container in it.
    pub joins: Vec<(Namespace, String)>,
    /// Of the guest's user namespace. The stand-in has none: ids on the host are the guest's outer ids.
    pub id_maps: Option<IdMaps>,
    pub has_time: bool,
}

fn inode(path: impl AsRef<Path>) -> Result<u64> {
    let path = path.as_ref();
    Ok(fs::metadata(path).cannot(format_args!("open the namespace {path:?}"))?.ino())
}

/// The namespaces that `pid` is in.
pub fn of_process(pid: impl std::fmt::Display) -> Result<BTreeMap<Namespace, u64>> {
    let identify =
        |(kind, _): (Namespace, _)| Ok((kind, inode(format!("/proc/{pid}/ns/{}", kind.file()))?));
    SHAREABLE.into_iter().map(identify).collect()
}

impl Namespaces {
    /// With a `sandbox`, the container joins its VM even if they share no namespace.
    /// If it `stands_apart`, it is instead that pod's only container, and has a VM of its own.
    pub fn new(
        linux: &oci::Linux,
        root: &Path,
        sandbox: Option<&str>,
        stands_apart: bool,
    ) -> Result<Self> {
        let listed = list(linux)?;
        let host = of_process("self")?;
        let mut sources = BTreeMap::new();
        let mut wanted = BTreeMap::new();
        for (kind, name) in SHAREABLE {
            let source = match listed.get(name) {
                None => Source::Host,
                Some(path) if path.as_os_str().is_empty() => Source::New,
                Some(path) if inode(path)? == host[&kind] => Source::Host,
                Some(path) => {
                    wanted.insert(kind, inode(path)?);
                    Source::Existing(
                        File::open(path).cannot(format_args!("open the namespace {path:?}"))?,
                    )
                }
            };
            sources.insert(kind, source);
        }

        let is_alone = wanted.is_empty() && sandbox.is_none();
        let mut others = if is_alone { Vec::new() } else { running(root)? };
        let pod = sandbox.filter(|_| stands_apart);
        pod.map_or(Ok(()), |pod| require_empty(pod, &std::mem::take(&mut others)))?;
        let sandbox = sandbox.filter(|_| pod.is_none());
        let is_in = |other: &Record, kind, inode| other.namespaces.get(kind) == Some(inode);
        let shares = |other: &&Record| wanted.iter().any(|(kind, inode)| is_in(other, kind, inode));
        let companion = match sandbox {
            Some(id) => {
                let found = others.iter().find(|other| other.id.as_str() == id).cloned();
                let problem = || format!("the sandbox {id:?} is not running; start the pod again");
                Some(found.ok_or_else(|| {
                    Error::invalid("annotation io.kubernetes.cri.sandbox-id", problem())
                })?)
            }
            None => others.iter().find(shares).cloned(),
        };
        let monitor = companion.as_ref().and_then(|companion| companion.monitor);
        if others.iter().filter(shares).any(|other| other.monitor != monitor) {
            let reason = "the namespaces to join belong to different VMs";
            return Err(Error::unsupported(
                "linux.namespaces",
                reason,
                "join those of one container or pod",
            ));
        }
        others.retain(|other| other.monitor == monitor);

        let mut joins = Vec::new();
        for (kind, source) in &sources {
            let inode =
                if matches!(source, Source::Host) { host.get(kind) } else { wanted.get(kind) };
            match others.iter().find(|other| inode.is_some_and(|inode| is_in(other, kind, inode))) {
                Some(owner) => joins.push((*kind, owner.guest_name.clone())),
                None if pod.is_some() && *kind == Namespace::Ipc => {}
                None if inode.is_some() => check_unshared(*kind)?,
                None => {}
            }
        }
        let mut namespaces = Self {
            sources,
            companion,
            joins,
            id_maps: None,
            has_time: listed.contains_key("time"),
        };
        if let Some(path) = listed.get("user") {
            namespaces.add_user(linux, path, &others, root)?;
        } else if !linux.uid_mappings.is_empty() || !linux.gid_mappings.is_empty() {
            return Err(Error::invalid(
                "linux.uidMappings",
                "add a user namespace to linux.namespaces",
            ));
        }
        Ok(namespaces)
    }

    pub fn is_joined(&self, kind: Namespace) -> bool {
        self.joins.iter().any(|(joined, _)| *joined == kind)
    }

    fn add_user(
        &mut self,
        linux: &oci::Linux,
        path: &Path,
        others: &[Record],
        root: &Path,
    ) -> Result<()> {
        let is_owner = |other: &&Record| {
            other.stand_in.is_some_and(|p| path.starts_with(format!("/proc/{}", p.pid)))
        };
        let mut maps =
            IdMaps { uids: linux.uid_mappings.clone(), gids: linux.gid_mappings.clone() };
        if let Some(owner) = others.iter().find(is_owner) {
            let theirs = StateDir::at(root, &owner.id).config()?.linux;
            if theirs.namespaces.iter().all(|namespace| namespace.kind != "user") {
                return Ok(());
            }
            self.joins.push((Namespace::User, owner.guest_name.clone()));
            maps = IdMaps { uids: theirs.uid_mappings, gids: theirs.gid_mappings };
        } else if maps.uids.is_empty() || maps.gids.is_empty() {
            return Err(Error::invalid(
                "linux.namespaces",
                "a user namespace needs uidMappings and gidMappings",
            ));
        }
        self.id_maps = Some(maps);
        Ok(())
    }
}

impl IdMaps {
    /// As the kernel's `uid_map` and `gid_map`.
    pub fn as_files(&self) -> [String; 2] {
        let line = |m: &IdMapping| format!("{} {} {}\n", m.container_id, m.host_id, m.size);
        [&self.uids, &self.gids].map(|mappings| mappings.iter().map(line).collect())
    }

    /// The outer ids of a user and a group of the container, where they have any.
    pub fn outer(&self, uid: u32, gid: u32) -> (Option<u32>, Option<u32>) {
        let map = |mappings: &[IdMapping], id: u32| {
            mappings.iter().find_map(|m| {
                m.host_id.checked_add(id.checked_sub(m.container_id).filter(|&at| at < m.size)?)
            })
        };
        (map(&self.uids, uid), map(&self.gids, gid))
    }
}

fn list(linux: &oci::Linux) -> Result<BTreeMap<&str, &Path>> {
    let mut listed = BTreeMap::new();
    for oci::Namespace { kind, path } in &linux.namespaces {
        let is_joined = !path.as_os_str().is_empty();
        match kind.as_str() {
            "pid" | "network" | "ipc" | "uts" | "user" => {}
            "cgroup" if is_joined => {
                log::warn("the cgroup namespace is not joined: the guest has its own")
            }
            "mount" | "time" if is_joined => {
                let field = format!("joining a {kind} namespace");
                return Err(Error::unsupported(
                    field,
                    "the guest has its own",
                    "remove its path from linux.namespaces",
                ));
            }
            "cgroup" | "mount" | "time" => {}
            _ => {
                return Err(Error::invalid(
                    "linux.namespaces",
                    format!("there is no type {kind:?}"),
                ));
            }
        }
        if listed.insert(kind.as_str(), path.as_path()).is_some() {
            return Err(Error::invalid("linux.namespaces", format!("{kind:?} is listed twice")));
        }
    }
    Ok(listed)
}

fn running(root: &Path) -> Result<Vec<Record>> {
    let records = StateDir::all(root)?.into_iter().filter_map(|dir| dir.load().ok());
    Ok(records
        .filter(|record| !matches!(record.status(), Status::Creating | Status::Stopped))
        .collect())
}

fn require_empty(pod: &str, running: &[Record]) -> Result<()> {
    let is_in_it = |other: &Record| {
        let sandbox = other.annotations.get("io.kubernetes.cri.sandbox-id");
        !other.is_sandbox && sandbox.is_some_and(|id| id == pod)
    };
    if running.iter().any(is_in_it) {
        let reason = "its container has a VM of its own, with the pod's network";
        let field =
            format!("a second container in a pod with the annotation {}", super::CHECKPOINT);
        return Err(Error::unsupported(field, reason, "put the other into a pod of its own"));
    }
    Ok(())
}

/// Decides about a namespace that exists on the host, and that no container of the VM has.
fn check_unshared(kind: Namespace) -> Result<()> {
    match kind {
        Namespace::Pid => Err(Error::unsupported(
            "sharing the host's pid namespace (linux.namespaces, --pid host)",
            "a VM cannot see the host's processes",
            "give the container a pid namespace of its own, or run it with runc",
        )),
        Namespace::Ipc => {
            log::warn("the ipc namespace is not shared with the host: the guest has its own");
            Ok(())
        }
        // The guest takes the host's name, and its network is relayed.
        _ => Ok(()),
    }
}
