use pvisor_sandbox::{Result, Runtime};

/// Print the state of a container as JSON
#[derive(clap::Args)]
pub struct Args {
    id: String,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let state = runtime.container(&self.id.parse()?)?.state();
        crate::output::line(format_args!("{:#}", serde_json::json!(state))).map(|()| 0)
    }
}
