use std::path::PathBuf;

use pvisor_image::snapshotter::{self, Options};
use pvisor_sandbox::{Result, Runtime};

use crate::images::{cannot, config};

/// Serve containerd as a snapshotter, so that pods start before their images have arrived
#[derive(clap::Args)]
pub struct Args {
    /// Where containerd and the kubelet connect
    #[arg(long, value_name = "PATH", default_value = "/run/pvisor-images/snapshotter.sock")]
    socket: PathBuf,

    /// Where snapshots are kept. The kubelet looks for this name in containerd's root
    #[arg(long, default_value = "/var/lib/containerd/io.containerd.snapshotter.v1.pvisor")]
    dir: PathBuf,

    /// containerd's socket, which the kubelet's pulls are passed on to
    #[arg(long, value_name = "PATH", default_value = "/run/containerd/containerd.sock")]
    containerd: PathBuf,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        crate::images::pass_on_log();
        let Self { socket, dir, containerd } = self;
        let ran = snapshotter::run(config(runtime)?, Options { socket, dir, containerd });
        ran.map(|()| 0).map_err(cannot("start the snapshotter"))
    }
}
