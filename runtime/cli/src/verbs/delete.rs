use pvisor_sandbox::{Result, Runtime};

/// Remove a stopped container, and all that it holds on the host
#[derive(clap::Args)]
pub struct Args {
    /// Kill it if it is running, and succeed if it does not exist
    #[arg(short, long)]
    force: bool,

    id: String,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        runtime.delete(&self.id.parse()?, self.force).map(|()| 0)
    }
}
