use pvisor_sandbox::{Result, Runtime, log};

/// Run a container from a checkpoint
#[derive(clap::Args)]
#[command(about = "Run a container from a checkpoint")]
pub struct Args {
    #[command(flatten)]
    image: super::checkpoint::ImageFlags,

    /// First give the bundle's rootfs the files that the checkpoint holds
    #[arg(long)]
    files: bool,

    #[arg(long, hide = true)]
    lsm_profile: Option<String>,

    #[arg(long, hide = true)]
    lsm_mount_context: Option<String>,

    #[command(flatten)]
    run: super::run::Args,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        if self.lsm_profile.or(self.lsm_mount_context).is_some() {
            log::warn(
                "--lsm-profile and --lsm-mount-context have no effect: the guest has no such module",
            );
        }
        self.run.run_from(runtime, Some((&self.image.path()?, self.files)))
    }
}
