use std::path::{Path, PathBuf};

use pvisor_sandbox::{Container, CreateOptions, Result, Runtime, StdioOptions};

/// Create a container, whose process then waits for `start`
#[derive(clap::Args)]
#[group(id = "create")]
pub struct Args {
    /// The directory that holds config.json
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,

    #[command(flatten)]
    process: ProcessFlags,

    /// Accepted for runc's sake: the guest can always use pivot_root
    #[arg(long)]
    no_pivot: bool,

    /// Accepted for runc's sake: the guest never sees the host's keyrings
    #[arg(long)]
    no_new_keyring: bool,

    /// The caller is containerd-shim-pvisor-v2
    #[arg(long, hide = true)]
    for_shim: bool,

    id: String,
}

/// The flags of every verb that starts a process.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ProcessFlags {
    /// Write the pid of the process's stand-in on the host to this file
    #[arg(long, value_name = "FILE")]
    pub pid_file: Option<PathBuf>,

    /// Send the master of the process's terminal to this unix socket
    #[arg(long, value_name = "PATH")]
    console_socket: Option<PathBuf>,

    /// Pass on this many descriptors after stderr
    #[arg(long, value_name = "N", default_value_t = 0)]
    preserve_fds: u32,
}

impl ProcessFlags {
    pub fn stdio(&self, detach: bool) -> StdioOptions {
        StdioOptions {
            detach,
            console_socket: self.console_socket.clone(),
            preserve_fds: self.preserve_fds,
        }
    }
}

impl Args {
    /// From the checkpoint in `image`, if there is one, and with its files if asked.
    pub fn create(
        self,
        runtime: &Runtime,
        detach: bool,
        image: Option<(&Path, bool)>,
    ) -> Result<Container> {
        let stdio = self.process.stdio(detach);
        let options = CreateOptions {
            bundle: self.bundle,
            pid_file: self.process.pid_file,
            stdio,
            for_shim: self.for_shim,
        };
        match image {
            Some((image, true)) => runtime.restore_with_files(&self.id.parse()?, &options, image),
            Some((image, false)) => runtime.restore(&self.id.parse()?, &options, image),
            None => runtime.create(&self.id.parse()?, &options),
        }
    }

    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        self.create(runtime, true, None).map(|_| 0)
    }
}
