use std::path::PathBuf;

use pvisor_sandbox::{CheckpointOptions, Error, Result, Runtime, log};

/// Save a running container with its VM, and delete it
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    image: ImageFlags,

    /// Let it run on
    #[arg(long)]
    leave_running: bool,

    /// Save its files too, as `rollback` needs [default: with --leave-running, unless it is an engine's]
    #[arg(long, overrides_with = "no_files")]
    files: bool,

    /// Save no file that has a name
    #[arg(long)]
    no_files: bool,

    /// The same as --leave-running --no-files
    #[arg(long)]
    pre_dump: bool,

    /// Accepted for runc's sake: a checkpoint needs no other directory
    #[arg(long, value_name = "DIR")]
    parent_path: Option<PathBuf>,

    #[arg(long, hide = true)]
    page_server: Option<String>,

    #[arg(long, hide = true)]
    status_fd: Option<String>,

    id: String,
}

/// The flags that `checkpoint` and `restore` share.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ImageFlags {
    /// The checkpoint's directory
    #[arg(long, value_name = "DIR", default_value = "checkpoint")]
    image_path: PathBuf,

    /// Accepted for runc's sake: connections inside the container always survive, and others never
    #[arg(long)]
    tcp_established: bool,

    #[arg(long, hide = true)]
    lazy_pages: bool,

    // These tell CRIU where to log, or allow it what a snapshot of the VM always does.
    #[arg(long, hide = true)]
    work_path: Option<PathBuf>,
    #[arg(long, hide = true)]
    ext_unix_sk: bool,
    #[arg(long, hide = true)]
    shell_job: bool,
    #[arg(long, hide = true)]
    file_locks: bool,
    #[arg(long, hide = true)]
    auto_dedup: bool,
    #[arg(long, hide = true)]
    link_remap: bool,
    #[arg(long, hide = true)]
    tcp_skip_in_flight: bool,
    #[arg(long, hide = true)]
    tcp_close: bool,
    #[arg(long, hide = true)]
    manage_cgroups_mode: Option<String>,
    #[arg(long, hide = true)]
    empty_ns: Vec<String>,
}

fn no_page_server(flag: &str) -> Error {
    let reason = "a checkpoint's memory is always in its directory";
    Error::Unsupported { field: flag.into(), reason, remedy: "leave the flag out, and copy that" }
}

impl ImageFlags {
    pub fn path(self) -> Result<PathBuf> {
        if self.lazy_pages {
            return Err(no_page_server("--lazy-pages"));
        }
        if self.tcp_established {
            log::warn(
                "--tcp-established has no effect: connections to the outside may end at a restore",
            );
        }
        std::path::absolute(&self.image_path)
            .map_err(|source| Error::Io { action: "use --image-path".into(), source })
    }
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        for (flag, value) in
            [("--page-server", &self.page_server), ("--status-fd", &self.status_fd)]
        {
            value.as_ref().map_or(Ok(()), |_| Err(no_page_server(flag)))?;
        }
        let leave_running = self.leave_running || self.pre_dump;
        // Only engines give --work-path.
        let is_bare = self.no_files || self.pre_dump || self.image.work_path.is_some();
        let files = (self.files || is_bare).then_some(self.files);
        let options = CheckpointOptions { leave_running, files };
        runtime.checkpoint_with(&self.id.parse()?, &self.image.path()?, options).map(|()| 0)
    }
}
