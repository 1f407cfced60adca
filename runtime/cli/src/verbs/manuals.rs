use std::path::PathBuf;

use clap::CommandFactory;
use clap_complete::Shell;
use pvisor_sandbox::{Error, Result, Runtime};

/// Write the man pages, and completions for bash, zsh and fish
#[derive(clap::Args)]
pub struct Args {
    /// They go to their usual places below it
    #[arg(value_name = "SHARE_DIR")]
    share: PathBuf,
}

impl Args {
    pub fn run(self, _: &Runtime) -> Result<u8> {
        let command = || crate::Cli::command().disable_help_subcommand(true);
        let dir = |name| {
            let dir = self.share.join(name);
            std::fs::create_dir_all(&dir).map(|()| dir)
        };
        let write = || {
            clap_mangen::generate_to(command(), dir("man/man1")?)?;
            for (shell, place, name) in [
                (Shell::Bash, "bash-completion/completions", "pvisor"),
                (Shell::Zsh, "zsh/vendor-completions", "_pvisor"),
                (Shell::Fish, "fish/vendor_completions.d", "pvisor.fish"),
            ] {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command(), "pvisor", &mut script);
                std::fs::write(dir(place)?.join(name), script)?;
            }
            Ok(0)
        };
        write().map_err(|source| Error::Io { action: format!("write to {:?}", self.share), source })
    }
}
