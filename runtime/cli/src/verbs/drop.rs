use pvisor_sandbox::{ContainerId, Result, Runtime};

/// Discard a stage, with its changes and its home directory
#[derive(clap::Args)]
pub struct Args {
    /// The stage's name
    #[arg(required = true, value_name = "ID")]
    ids: Vec<ContainerId>,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        self.ids.iter().try_for_each(|id| runtime.drop_stage(id)).map(|()| 0)
    }
}
