use std::ffi::OsString;

use pvisor_sandbox::{ContainerId, Result, Runtime, log};
use pvisor_workspace::{Access, OnConflict};

use crate::output;

/// Take a sandbox's changes into its workspace
#[derive(clap::Args)]
pub struct Args {
    /// Leave out what the host has changed too, and apply the rest
    #[arg(long)]
    skip_conflicts: bool,

    /// Overwrite what the host has changed too
    #[arg(short, long, conflicts_with = "skip_conflicts")]
    force: bool,

    /// The stage's name
    id: ContainerId,

    /// Only these files and directories, from the workspace on
    #[arg(value_name = "PATH")]
    paths: Vec<OsString>,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let on_conflict = match (self.skip_conflicts, self.force) {
            (true, _) => OnConflict::Skip,
            (_, true) => OnConflict::Overwrite,
            _ => OnConflict::Refuse,
        };
        let applied = runtime.stage(&self.id, Access::Write)?.apply(&self.paths, on_conflict)?;
        for change in applied.done.listed() {
            if let Some(hazard) = change.hazard {
                log::warn(format_args!("{} can run code on the host: {hazard}", change.path));
            }
        }
        for change in applied.skipped.listed().filter(|change| change.conflict) {
            log::warn(format_args!("{} is left out: the host has changed it too", change.path));
        }
        if applied.skipped.listed().any(|change| !change.conflict) {
            log::warn("so is .git, whose commits would not match the files");
        }
        for dir in &applied.kept {
            log::warn(format_args!("{dir}/ stays: it has files that were not to be deleted"));
        }
        let done = output::count(applied.done.listed().count(), "change");
        output::line(format_args!("applied {done}")).map(|()| 0)
    }
}
