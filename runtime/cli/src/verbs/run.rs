use std::path::Path;

use pvisor_sandbox::{Result, Runtime};

/// Create and start a container, wait for it and delete it
#[derive(clap::Args)]
#[group(id = "run")]
pub struct Args {
    /// Return once it has started
    #[arg(short, long)]
    detach: bool,

    /// Do not delete it when it has exited
    #[arg(long)]
    keep: bool,

    /// Accepted for runc's sake: orphans stay in the guest
    #[arg(long)]
    no_subreaper: bool,

    #[command(flatten)]
    create: super::create::Args,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        self.run_from(runtime, None)
    }

    pub fn run_from(self, runtime: &Runtime, image: Option<(&Path, bool)>) -> Result<u8> {
        let mut container = self.create.create(runtime, self.detach, image)?;
        let code = if self.detach { container.start().map(|()| 0) } else { container.run() };
        let stays = code.is_ok() && (self.detach || self.keep);
        let deleted = if stays { Ok(()) } else { container.delete(runtime) };
        code.and_then(|code| deleted.map(|()| code))
    }
}
