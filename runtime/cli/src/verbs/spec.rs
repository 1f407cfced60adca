use std::path::PathBuf;

use pvisor_sandbox::{Result, Runtime, oci};

/// Write a config.json that runs a shell
#[derive(clap::Args)]
pub struct Args {
    /// The directory to write it in
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    bundle: PathBuf,

    /// Write one that an ordinary user can run
    #[arg(long)]
    rootless: bool,
}

impl Args {
    pub fn run(self, _: &Runtime) -> Result<u8> {
        oci::write_template(&self.bundle, self.rootless).map(|()| 0)
    }
}
