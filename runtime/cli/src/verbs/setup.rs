use std::path::PathBuf;

use pvisor_sandbox::host::{self, SetupOptions};
use pvisor_sandbox::{Result, Runtime, log};

/// Put the guest kernel in place, and register the runtime with Podman, Docker and containerd
#[derive(clap::Args)]
pub struct Args {
    /// Where KVM is not usable, run guests in QEMU: slower, and not a hardened boundary
    #[arg(long)]
    allow_emulation: bool,

    /// Install this vmlinux instead of building one
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,

    /// Build from this Linux 6.12 tarball instead of Debian's linux-source-6.12
    #[arg(long, value_name = "TARBALL", conflicts_with = "kernel")]
    kernel_source: Option<PathBuf>,

    /// Take this program out of the engines' settings instead
    #[arg(long, conflicts_with_all = ["allow_emulation", "kernel", "kernel_source"])]
    remove: bool,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let Self { allow_emulation, kernel, kernel_source, remove } = self;
        if remove {
            return host::unregister(|step| drop(crate::output::line(step))).map(|()| 0);
        }
        let recipe = include!(concat!(env!("OUT_DIR"), "/recipe.rs"));
        let options = SetupOptions { allow_emulation, kernel, kernel_source, recipe };
        host::setup(&options, |step| drop(crate::output::line(step)))?;
        match runtime.prepare_template() {
            Ok(true) => crate::output::line("template: ready")?,
            Ok(false) => {}
            Err(error) => {
                log::warn(format_args!("containers will boot without a template: {error}"))
            }
        }
        Ok(0)
    }
}
