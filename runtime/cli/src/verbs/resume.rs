use pvisor_sandbox::{Result, Runtime};

/// Let the processes of a paused container go on
#[derive(clap::Args)]
pub struct Args {
    id: String,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        runtime.container(&self.id.parse()?)?.resume().map(|()| 0)
    }
}
