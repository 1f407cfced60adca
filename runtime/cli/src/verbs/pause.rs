use pvisor_sandbox::{Result, Runtime};

/// Suspend all processes of a container
#[derive(clap::Args)]
pub struct Args {
    id: String,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        runtime.container(&self.id.parse()?)?.pause().map(|()| 0)
    }
}
