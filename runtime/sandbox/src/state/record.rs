//! What is known of a container, as it is stored and as it is shown.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pvisor_protocol::{Descriptor, Namespace};
use pvisor_workspace::record::LaterRule;
use serde::{Deserialize, Serialize};

use crate::cgroup::HostCgroup;
use crate::monitor::Shape;
use crate::oci::{self, Resources};
use crate::process::ProcessId;
use crate::staged::Recipe;
use crate::{ContainerId, Error, Result, Runtime, reboot};

/// The version of [`Record`] on disk. A field may be added with a default; any other change needs
/// a new version, a migration and a fixture.
pub const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Creating,
    Created,
    Running,
    Paused,
    Stopped,
}

impl std::fmt::Display for Status {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// The [`pvisor_protocol::VERSION`] that its processes and its guest speak.
    pub protocol: u32,
    pub id: ContainerId,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    pub created: String,
    pub annotations: BTreeMap<String, String>,
    /// The last status that a command set. Whether it has stopped since is seen from its processes.
    pub phase: Status,
    pub creator: ProcessId,
    pub stand_in: Option<ProcessId>,
    pub monitor: Option<ProcessId>,
    /// Whether the monitor is in this container's cgroup.
    pub holds_vm: bool,
    pub vm: Shape,
    /// What the VM provides for it if it has no memory limit.
    pub default_memory: u64,
    pub guest_name: String,
    /// The inode numbers of the stand-in's namespaces, by which later containers ask to share them.
    pub namespaces: BTreeMap<Namespace, u64>,
    pub cgroup: HostCgroup,
    pub resources: Resources,
    /// Whether it is a Kubernetes pod's sandbox, which only holds the VM for the others.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_sandbox: bool,
    /// Absent if its VM was started by a release without snapshots and offload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wiring: Option<Wiring>,
    /// Whether it comes from a checkpoint, so that starting it only lets it go on.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_restored: bool,
    /// The directory of its VM's sharing group, and the VM's name there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<(PathBuf, String)>,
    /// The rules that its VM's egress policy began with, if that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<String>>,
    /// The rules that were added since.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later: Vec<LaterRule>,
    /// Whether its processes are of a release that knows forks and rollbacks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub can_branch: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_shims: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    /// The host name that replaces the one in its checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    /// The checkpoint with files that it is most like.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_checkpoint: Option<PathBuf>,
    /// Its directory among the forks, if it is one or has been forked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch: Option<PathBuf>,
    /// Present if `pvisor sandbox` has made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recipe: Option<Recipe>,
    /// The host's boot that its processes and its cgroup are of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<String>,
    /// The settings of its containerd handler, if that has a file of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub settings_file: Option<PathBuf>,
}

/// What joins a container's processes to the host, which a restore has to provide again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wiring {
    pub descriptors: Vec<Descriptor>,
    /// The destination of each mount that has an export, and the name of that.
    pub exports: Vec<(PathBuf, String)>,
}

/// The state as the OCI specification and runc print it.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub oci_version: &'static str,
    pub id: ContainerId,
    pub pid: i32,
    pub status: Status,
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    pub created: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    pub owner: String,
}

impl Record {
    /// After a restart, the pids, start times and cgroup that it names may all be another's.
    pub(super) fn in_this_boot(self) -> Result<Self> {
        if self.boot.is_none() || self.boot.as_deref() == Some(reboot::boot_id()?) {
            return Ok(self);
        }
        let (creator, cgroup) = (ProcessId { pid: 0, started: 0 }, HostCgroup::default());
        Ok(Self { creator, stand_in: None, monitor: None, cgroup, ..self })
    }

    pub fn status(&self) -> Status {
        let witness =
            if self.phase == Status::Creating { Some(self.creator) } else { self.stand_in };
        if witness.is_some_and(ProcessId::is_alive) { self.phase } else { Status::Stopped }
    }

    pub fn state(&self) -> State {
        let status = self.status();
        let pid =
            self.stand_in.filter(|_| status != Status::Stopped).map_or(0, |process| process.pid);
        State {
            oci_version: oci::VERSION,
            id: self.id.clone(),
            pid,
            status,
            bundle: self.bundle.clone(),
            rootfs: self.rootfs.clone(),
            created: self.created.clone(),
            annotations: self.annotations.clone(),
            owner: String::new(),
        }
    }

    /// The RAM that its processes can use, if that has a limit.
    pub fn memory_need(&self) -> Option<u64> {
        self.resources.memory_limit().or(self.is_sandbox.then_some(0))
    }

    pub fn require_protocol(&self) -> Result<()> {
        if self.protocol != pvisor_protocol::VERSION {
            let problem = format!(
                "{} was started by a release that this one cannot talk to; restart it",
                self.id
            );
            return Err(Error::invalid("container", problem));
        }
        Ok(())
    }

    /// `action` is one that older VMs do not know.
    pub fn require_wiring(&self, action: &str) -> Result<&Wiring> {
        self.wiring.as_ref().ok_or_else(|| self.too_old(action))
    }

    pub fn require_branching(&self, action: &str) -> Result<()> {
        if self.can_branch { Ok(()) } else { Err(self.too_old(action)) }
    }

    fn too_old(&self, action: &str) -> Error {
        let id = &self.id;
        Error::Reported(format!(
            "cannot {action} container {id}: an older release started it; restart it"
        ))
    }

    /// The profile of the command line, or else the one that it was created with.
    pub fn profile_or(&self, runtime: &Runtime) -> Option<String> {
        runtime.profile.clone().or(self.profile.clone())
    }

    /// What hooks get on their stdin.
    pub fn hook_state(&self) -> String {
        serde_json::json!(self.state()).to_string()
    }
}
