//! What the guest is asked to run. The host has already validated and resolved all of it.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{Hook, WindowSize};

#[derive(Debug, Serialize, Deserialize)]
pub struct ContainerPlan {
    /// The container's name in the guest, which no other container of the VM ever has.
    pub name: String,
    /// An OCI configuration with the guest's paths, for namespaces, mounts and sysctls.
    pub config: String,
    /// The namespaces that are joined instead of made, each with the container that has it.
    pub joins: Vec<(Namespace, String)>,
    /// The `uid_map` and `gid_map` of a new user namespace, which the configuration then joins.
    pub id_maps: Option<[String; 2]>,
    pub scratch: Vec<Scratch>,
    /// The tmpfs mounts that become read-only once everything inside them is in place.
    pub sealed: Vec<PathBuf>,
    pub sysctls: Vec<Sysctl>,
    /// In order; the last rule that matches decides.
    pub device_rules: Vec<DeviceRule>,
    pub limits: Limits,
    /// The user who is given the container's cgroup, to make more below it.
    pub cgroup_owner: Option<u32>,
    pub seccomp: Option<Seccomp>,
    pub start_hooks: Vec<Hook>,
    /// The state that hooks read, as JSON.
    pub hook_state: String,
    pub process: ProcessPlan,
    pub host_time: SystemTime,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ExecPlan {
    pub container: String,
    /// A cgroup below the container's.
    pub cgroup: Option<String>,
    pub process: ProcessPlan,
    pub host_time: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Namespace {
    User,
    Pid,
    Net,
    Ipc,
    Uts,
}

impl Namespace {
    /// Its file in `/proc/PID/ns`.
    pub fn file(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Pid => "pid",
            Self::Net => "net",
            Self::Ipc => "ipc",
            Self::Uts => "uts",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sysctl {
    /// Below `/proc/sys`.
    pub path: String,
    pub value: String,
    /// Whether it is about a network interface, and so waits for the start. The configuration
    /// lists the others.
    pub is_late: bool,
}

/// A tmpfs that is prepared outside the container, whose configuration then binds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scratch {
    pub name: String,
    pub options: String,
    /// A guest directory that it starts as a copy of.
    pub copy_of: Option<String>,
    /// Whether it stays for the VM's other containers.
    pub shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceRule {
    pub allow: bool,
    /// Block or character devices; `None` is both, as it is any number below.
    pub block: Option<bool>,
    pub major: Option<u32>,
    pub minor: Option<u32>,
    /// A union of [`Self::MKNOD`], [`Self::READ`] and [`Self::WRITE`].
    pub access: u8,
}

impl DeviceRule {
    // These are the kernel's BPF_DEVCG_ACC_* bits.
    pub const MKNOD: u8 = 1;
    pub const READ: u8 = 2;
    pub const WRITE: u8 = 4;
    pub const ALL: u8 = 7;
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Limits {
    /// Guest-physical addresses of the memory blocks that the VM must have added.
    pub memory_blocks: Vec<u64>,
    /// Files of the container's cgroup, and their values.
    pub cgroup: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seccomp {
    /// Classic BPF, in the kernel's layout.
    #[serde(with = "serde_bytes")]
    pub program: Vec<u8>,
    pub flags: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProcessPlan {
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub cwd: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub umask: u32,
    pub capabilities: Capabilities,
    pub no_new_privileges: bool,
    pub rlimits: Vec<Rlimit>,
    pub oom_score_adj: i32,
    pub stdio: Stdio,
}

/// Bit masks by capability number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rlimit {
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stdio {
    /// The size of the terminal, if the process has one. Stream 0 types on it; stream 1 is its screen.
    pub terminal: Option<WindowSize>,
    /// Whether the terminal leaves newlines alone, because the host's own adds carriage returns.
    pub plain_newlines: bool,
    /// By descriptor number, which is also the number of its stream.
    pub descriptors: Vec<Descriptor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Descriptor {
    Closed,
    Null,
    Terminal,
    Input,
    Output,
    Duplex,
    /// The same open file as stdout, which keeps the order of the two.
    Stdout,
    /// A socket that puts the process below an init, which keeps it: see [`crate::fork_below_init`].
    Lifeline,
}
