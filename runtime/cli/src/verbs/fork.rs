use std::path::PathBuf;

use pvisor_sandbox::{ContainerId, ForkOptions, Result, Runtime};

use crate::images;

/// Start copies of a running container or sandbox, which go on from where it is
#[derive(clap::Args)]
pub struct Args {
    /// Give each child the files NEW_ID.in (if it exists), NEW_ID.out and NEW_ID.err here
    /// [default: this command's streams, and no input if there are several]
    #[arg(long, value_name = "DIR")]
    stdio: Option<PathBuf>,

    /// Send the master of each child's terminal to this unix socket
    #[arg(long, value_name = "PATH")]
    console_socket: Option<PathBuf>,

    /// Let the children write to the parent's volumes, and so see each other's writes there
    #[arg(long)]
    share_volumes: bool,

    /// The parent's id, or the start of it
    id: ContainerId,

    /// The id of each child
    #[arg(required = true, value_name = "NEW_ID")]
    children: Vec<ContainerId>,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let Self { stdio, console_socket, share_volumes, id, children } = self;
        let options = ForkOptions { stdio, console_socket, share_volumes };
        let mounter = |name: &str, path: &_| images::mount_at(runtime, name, path);
        runtime.fork(runtime.find(&id)?, &children, &options, &mounter).map(|()| 0)
    }
}
