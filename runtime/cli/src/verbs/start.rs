use pvisor_sandbox::{Result, Runtime};

/// Run the process of a created container
#[derive(clap::Args)]
pub struct Args {
    id: String,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        runtime.container(&self.id.parse()?)?.start().map(|()| 0)
    }
}
