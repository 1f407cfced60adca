use pvisor_sandbox::{Result, Runtime};

/// Move a container's memory to disk, compressed, until it is needed again
#[derive(clap::Args)]
pub struct Args {
    /// The container's id, or the start of it
    id: String,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        runtime.find(&self.id.parse()?)?.offload().map(|()| 0)
    }
}
