//! A containerd of its own, with a snapshotter and empty caches.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::mount::{UnmountFlags, unmount};
use tempfile::TempDir;

use super::{Daemon, Registry, patiently};
use crate::host::Host;

#[derive(Clone, Copy, PartialEq)]
pub enum Snapshotter {
    Pvisor,
    Stargz,
    /// containerd's own, after a whole pull.
    Overlay,
}

pub struct Node<'a> {
    host: &'a Host,
    snapshotter: &'static str,
    image: String,
    _daemons: Vec<Daemon>,
    directory: TempDir,
}

impl<'a> Node<'a> {
    pub fn start(
        host: &'a Host,
        registry: &Registry,
        kind: Snapshotter,
        image: &str,
    ) -> Result<Self> {
        let directory = host.scratch_directory()?;
        let path = |name| directory.path().join(name);
        let (socket, mut daemons) = (path("lazy.sock"), Vec::new());
        let mut config = "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri', \
            'io.containerd.internal.v1.opt', 'io.containerd.snapshotter.v1.aufs']\n"
            .to_owned();
        if kind != Snapshotter::Overlay {
            let mut command = Command::new(host.images.stage()?.join("stargz"));
            if kind == Snapshotter::Pvisor {
                fs::write(path("pvisor.toml"), format!("image_dir = {:?}", path("cache")))?;
                command = host.pvisor.command();
                command.env("PVISOR_CONFIG", path("pvisor.toml")).args(["snapshotter", "--socket"]);
                command.arg(&socket).arg("--dir");
            } else {
                command.arg(&socket);
            }
            daemons.push(Daemon::start(command.arg(path("lazy")), &path("lazy.log"), || {
                socket.exists()
            })?);
            config += &format!("[proxy_plugins.lazy]\ntype = 'snapshot'\naddress = {socket:?}\n");
        }
        fs::write(path("config.toml"), config)?;
        let mut containerd = host.pvisor.with_settings(Path::new("containerd"));
        for (flag, name) in [
            ("--config", "config.toml"),
            ("--root", "root"),
            ("--state", "state"),
            ("--address", "sock"),
        ] {
            containerd.arg(flag).arg(path(name));
        }
        daemons.push(Daemon::start(&mut containerd, &path("containerd.log"), || {
            path("sock").exists()
        })?);
        host.flush()?;
        let snapshotter = if kind == Snapshotter::Overlay { "overlayfs" } else { "lazy" };
        let image = format!("{}/{image}:1", registry.link.address);
        Ok(Self { host, snapshotter, image, _daemons: daemons, directory })
    }

    fn ctr(&self, verb: &[&str]) -> Command {
        let mut command = Command::new("ctr-remote");
        command.arg("--address").arg(self.directory.path().join("sock")).args(verb);
        command.args(["--snapshotter", self.snapshotter]);
        command
    }

    /// `rpull` unpacks each layer while the next is fetched, as a kubelet's pull does, and `pull` does not.
    pub fn pull(&self) -> Result<()> {
        patiently(self.ctr(&["images", "rpull", "--plain-http"]).arg(&self.image)).map(drop)
    }

    pub fn run(&self, command: &[&str], output: &str) -> Result<()> {
        let (name, shim) = (self.host.unique_name(), self.host.pvisor.shim_command());
        let mut run = self.ctr(&["run", "--rm"]);
        if !self.host.images.images_on_runc {
            run.arg("--runtime").arg(shim.get_program());
        }
        run.args(["--cgroup", &format!("{}/{name}", self.host.cgroup_parent), &self.image, &name]);
        let got = patiently(run.args(command))?;
        ensure!(got.trim_end() == output, "{command:?} printed {got:?}, not {output:?}");
        Ok(())
    }
}

impl Drop for Node<'_> {
    /// That ends pvisor's servers too.
    fn drop(&mut self) {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        let points = mounts.lines().filter_map(|line| line.split(' ').nth(1)).map(Path::new);
        for point in points.filter(|point| point.starts_with(self.directory.path())) {
            let _ = unmount(point, UnmountFlags::DETACH);
        }
    }
}
