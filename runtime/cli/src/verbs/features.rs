use pvisor_sandbox::{Result, Runtime, oci};

/// Print what this runtime supports, as JSON
#[derive(clap::Args)]
pub struct Args {}

impl Args {
    pub fn run(self, _: &Runtime) -> Result<u8> {
        crate::output::line(format_args!("{:#}", oci::features())).map(|()| 0)
    }
}
