//! What is kept about a container between commands: a directory under the root, named by its id.

mod record;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use pvisor_protocol::Channel;
use serde::Deserialize;

pub use self::record::{FORMAT, Record, State, Status, Wiring};
use crate::error::Context;
use crate::oci::{self, Config};
use crate::paths::{by_short_path, write_atomically};
use crate::{ContainerId, Error, Result, process};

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
        let every_field = include_str!("../../fixtures/state-1-every-field.json");
        for fixture in [include_str!("../../fixtures/state-1.json"), every_field] {
            let (_root, dir) = dir_with(fixture);
            let record = dir.load().unwrap();
            assert_eq!(serde_json::json!(record), fixture.parse::<serde_json::Value>().unwrap());
            assert_eq!(record.status(), Status::Stopped);
        }
    }

    #[test]
    fn only_a_record_of_this_boot_names_processes() {
        let mut record: serde_json::Value =
            include_str!("../../fixtures/state-1.json").parse().unwrap();
        record["settings_file"] = "/etc/pvisor/handler.toml".into();
        record["boot"] = crate::reboot::boot_id().unwrap().into();
        assert_eq!(serde_json::json!(dir_with(&record.to_string()).1.load().unwrap()), record);
        record["boot"] = "earlier".into();
        let stale = dir_with(&record.to_string()).1.load().unwrap();
        assert_eq!((stale.stand_in, stale.monitor, stale.creator.pid), (None, None, 0));
    }

    #[test]
    fn a_record_of_a_later_format_is_refused_with_the_remedy() {
        let (_root, dir) = dir_with(r#"{"format": 99}"#);
        let error = dir.load().unwrap_err().to_string();
        assert!(error.contains("format 99") && error.contains("release that wrote it"), "{error}");
    }
}
