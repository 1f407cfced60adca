//! A server mounted through `/dev/fuse`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use pvisor_fs::{Caching, Mount, Server};
use tempfile::TempDir;

pub struct Mounted {
    pub server: Arc<Server>,
    /// The exported directory, as the host sees it and through the mount.
    pub host: PathBuf,
    pub guest: PathBuf,
    _mount: Mount,
    pub scratch: TempDir,
}

impl Mounted {
    pub fn new() -> Mounted {
        Mounted::with(Caching::Shared, 1000)
    }

    pub fn with(caching: Caching, descriptors: usize) -> Mounted {
        crate::enter_private_mounts();
        let scratch = tempfile::tempdir().unwrap();
        fs::set_permissions(&scratch, fs::Permissions::from_mode(0o755)).unwrap();
        let (host, top) = (scratch.path().join("host"), scratch.path().join("top"));
        fs::create_dir(&host).unwrap();
        fs::create_dir(&top).unwrap();
        let server = Arc::new(Server::new(caching, descriptors).unwrap());
        server.export("e", crate::reference(&host), false).unwrap();
        let mount = Mount::new(server.clone(), &top).unwrap();
        Mounted { server, host, guest: top.join("e"), _mount: mount, scratch }
    }

    /// Runs a script in the mounted export, with the host's side in `$HOST`. Returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("timeout");
        shell.args(["60", "sh", "-ec", &format!("cd \"$GUEST\"; umask 022; {script}")]);
        shell.env("HOST", &self.host).env("GUEST", &self.guest).env("LC_ALL", "C");
        let out = shell.output().unwrap();
        assert!(out.status.success(), "{script}: {}", String::from_utf8_lossy(&out.stderr));
        String::from_utf8(out.stdout).unwrap().trim_end().to_owned()
    }
}
