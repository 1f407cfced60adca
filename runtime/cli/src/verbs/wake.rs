use pvisor_sandbox::{Result, Runtime};

/// Bring all of an offloaded container's memory back now
#[derive(clap::Args)]
pub struct Args {
    /// The container's id, or the start of it
    id: String,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        runtime.find(&self.id.parse()?)?.wake().map(|()| 0)
    }
}
