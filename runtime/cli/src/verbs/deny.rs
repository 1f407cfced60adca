use pvisor_sandbox::{Result, Runtime};

/// Keep a running sandbox or container from a host, and end its connections there
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    change: super::allow::Args,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        self.change.change(runtime, false)
    }
}
