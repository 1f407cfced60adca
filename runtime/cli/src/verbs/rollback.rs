use std::path::PathBuf;

use pvisor_sandbox::{ContainerId, Error, Result, Runtime};

/// Return a running container's memory and files to one of its checkpoints
#[derive(clap::Args)]
pub struct Args {
    /// The container's id, or the start of it
    id: ContainerId,

    /// The directory that `checkpoint --leave-running` has written
    checkpoint: PathBuf,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let image = std::path::absolute(&self.checkpoint)
            .map_err(|source| Error::Io { action: "use CHECKPOINT".into(), source })?;
        runtime.find(&self.id)?.rollback(runtime, &image).map(|()| 0)
    }
}
