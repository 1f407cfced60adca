//! What is kept about a container between commands: a directory under the root, named by its id.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use pvisor_protocol::{Channel, Descriptor, Namespace};
use pvisor_workspace::record::LaterRule;
use serde::{Deserialize, Serialize};

use crate::cgroup::HostCgroup;
use crate::error::Context;
use crate::monitor::Shape;
use crate::oci::{self, Config, Resources};
use crate::process::{self, ProcessId};
use crate::staged::Recipe;
use crate::{ContainerId, Error, Result, Runtime, reboot};

/// The version of [`Record`] on disk. A field may be added with a default; any other change needs
/// a new version, a migration and a fixture.
pub const FORMAT: u32 = 1;

const RECORD: &str = "state.json";
const CONFIG: &str = "config.json";
/// Containers that share a VM hold hard links to one socket.
pub const MONITOR_SOCKET: &str = "monitor.sock";
pub const STAND_IN_SOCKET: &str = "stand-in.sock";

/// The shim has a root below this for each of containerd's namespaces.
pub const SHIM_ROOT: &str = "/run/containerd/pvisor";

/// The roots that engines choose in place of the default.
pub fn engine_roots() -> impl Iterator<Item = PathBuf> {
    let parents = [SHIM_ROOT, "/run/containerd/runc", "/run/docker/runtime-runc"];
    parents.into_iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path())
}

pub fn default_root() -> PathBuf {
    let runtime_dir = std::env::var_os("XDG_RUNTIME_DIR").filter(|dir| !dir.is_empty());
    let base = runtime_dir.filter(|_| !process::is_real_root());
    base.map_or(PathBuf::from("/run"), PathBuf::from).join("pvisor")
}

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
    fn in_this_boot(self) -> Result<Self> {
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

#[derive(Clone, Debug)]
pub struct StateDir {
    pub id: ContainerId,
    pub path: PathBuf,
}

impl StateDir {
    pub fn at(root: &Path, id: &ContainerId) -> Self {
        Self { id: id.clone(), path: root.join(id.as_str()) }
    }

    /// The directories under `root`, in order of id.
    pub fn all(root: &Path) -> Result<Vec<Self>> {
        let entries = match fs::read_dir(root) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.cannot(format_args!("list the containers in {root:?}"))?,
        };
        let ids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let mut dirs: Vec<_> = ids.map(|id| Self::at(root, &id)).collect();
        dirs.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(dirs)
    }

    pub fn root(&self) -> &Path {
        self.path.parent().expect("it was joined to the root")
    }

    /// The name of the user who owns it.
    pub fn owner(&self) -> String {
        let Ok(uid) = fs::metadata(&self.path).map(|status| status.uid()) else {
            return String::new();
        };
        let passwd = fs::read_to_string("/etc/passwd").unwrap_or_default();
        let entry = passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid.to_string()));
        entry.and_then(|line| line.split(':').next()).map_or(format!("#{uid}"), str::to_owned)
    }

    /// Takes the id, or fails if another container has it.
    pub fn claim(&self) -> Result<()> {
        let root = self.root();
        let made = DirBuilder::new().recursive(true).mode(0o700).create(root);
        made.cannot(format_args!("create the state root {root:?} (see --root)"))?;
        match DirBuilder::new().mode(0o700).create(&self.path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::Exists { id: self.id.clone() })
            }
            made => made.cannot(format_args!("create {:?}", self.path)),
        }
    }

    /// Keeps other commands from changing the record for as long as the result lives.
    pub fn lock(&self) -> Result<File> {
        let dir = File::open(&self.path).map_err(|error| self.unreadable(error))?;
        dir.lock().cannot(format_args!("lock {:?}", self.path))?;
        Ok(dir)
    }

    pub fn load(&self) -> Result<Record> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let path = self.path.join(RECORD);
        let bytes = fs::read(&path).map_err(|error| self.unreadable(error))?;
        let damaged =
            |error| Error::file(&path, format!("{error}; `pvisor delete --force` removes it"));
        let Header { format } = serde_json::from_slice(&bytes).map_err(damaged)?;
        if format != FORMAT {
            let problem = format!(
                "it has format {format}, but this pvisor reads format {FORMAT}; use the release that wrote it"
            );
            return Err(Error::file(&path, problem));
        }
        serde_json::from_slice(&bytes).map_err(damaged).and_then(Record::in_this_boot)
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        let path = self.path.join(RECORD);
        let bytes = serde_json::to_vec(record).map_err(|error| Error::file(&path, error))?;
        write_atomically(&path, &bytes).cannot(format_args!("write {path:?}"))
    }

    /// The bundle may change or vanish after `create`, so its configuration is kept.
    pub fn keep_config(&self, text: &str) -> Result<()> {
        let path = self.path.join(CONFIG);
        fs::write(&path, text).cannot(format_args!("write {path:?}"))
    }

    pub fn config(&self) -> Result<Config> {
        oci::load(&self.path.join(CONFIG))
    }

    pub fn config_as_written(&self) -> Result<serde_json::Value> {
        let path = self.path.join(CONFIG);
        serde_json::from_str(&oci::read_text(&path)?).map_err(|error| Error::file(path, error))
    }

    pub fn listen(&self, socket: &str) -> Result<UnixListener> {
        let path = self.path.join(socket);
        by_short_path(&path, |path| UnixListener::bind(path))
            .cannot(format_args!("listen on {path:?}"))
    }

    pub fn connect(&self, socket: &str) -> io::Result<Channel> {
        by_short_path(&self.path.join(socket), |path| UnixStream::connect(path)).map(Channel::new)
    }

    /// Links to the monitor socket of `companion`, whose VM this container joins.
    pub fn share_monitor_of(&self, companion: &Self) -> Result<()> {
        fs::hard_link(companion.path.join(MONITOR_SOCKET), self.path.join(MONITOR_SOCKET))
            .cannot(format_args!("join the VM of container {}", companion.id))
    }

    pub fn shares_monitor(&self) -> bool {
        fs::metadata(self.path.join(MONITOR_SOCKET)).is_ok_and(|socket| socket.nlink() > 1)
    }

    pub fn remove(&self) -> Result<()> {
        match fs::remove_dir_all(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.cannot(format_args!("remove {:?}", self.path)),
        }
    }

    fn unreadable(&self, source: io::Error) -> Error {
        match source.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => {
                Error::NotFound { id: self.id.clone() }
            }
            _ => Error::Io { action: format!("read {:?}", self.path), source },
        }
    }
}

/// Calls `use_socket` with a path to `socket` that fits a socket address however deep it lies.
pub fn by_short_path<T>(
    socket: &Path,
    use_socket: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    use rustix::fs::{Mode, OFlags};
    match (socket.parent(), socket.file_name()) {
        (Some(dir), Some(name)) if socket.as_os_str().len() > 100 => {
            let dir = rustix::fs::open(dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            use_socket(&Path::new(&format!("/proc/self/fd/{}", dir.as_fd().as_raw_fd())).join(name))
        }
        _ => use_socket(socket),
    }
}

/// Readers of `path` see its old content or all of the new.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut name = std::ffi::OsString::from(".");
    name.push(path.file_name().ok_or(ErrorKind::InvalidInput)?);
    name.push(format!(".{}", std::process::id()));
    let draft = path.with_file_name(name);
    let written = fs::write(&draft, bytes).and_then(|()| {
        if let Ok(old) = fs::metadata(path) {
            fs::set_permissions(&draft, old.permissions())?;
        }
        fs::rename(&draft, path)
    });
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dir_with(record: &str) -> (tempfile::TempDir, StateDir) {
        let root = tempfile::tempdir().unwrap();
        let dir = StateDir::at(root.path(), &"web".parse().unwrap());
        dir.claim().unwrap();
        fs::write(dir.path.join(RECORD), record).unwrap();
        (root, dir)
    }

    #[test]
    fn a_record_of_format_1_opens_whole() {
        let every_field = include_str!("../fixtures/state-1-every-field.json");
        for fixture in [include_str!("../fixtures/state-1.json"), every_field] {
            let (_root, dir) = dir_with(fixture);
            let record = dir.load().unwrap();
            assert_eq!(serde_json::json!(record), fixture.parse::<serde_json::Value>().unwrap());
            assert_eq!(record.status(), Status::Stopped);
        }
    }

    #[test]
    fn a_record_of_a_later_format_is_refused_with_the_remedy() {
        let (_root, dir) = dir_with(r#"{"format": 99}"#);
        let error = dir.load().unwrap_err().to_string();
        assert!(error.contains("format 99") && error.contains("release that wrote it"), "{error}");
    }
}
