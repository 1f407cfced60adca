use std::ffi::OsString;
use std::io::{self, BufWriter, IsTerminal, Write};

use clap::ColorChoice;
use pvisor_sandbox::{ContainerId, Result, Runtime};
use pvisor_workspace::{Access, Review, Summary};

use crate::output;

/// Show what a sandbox has changed. Without an id, list the stages
#[derive(clap::Args)]
pub struct Args {
    /// Show the differences, as a patch that `git apply` takes in the workspace
    #[arg(short, long, requires = "id")]
    patch: bool,

    /// Print JSON
    #[arg(long, conflicts_with = "patch")]
    json: bool,

    /// When to use colours
    #[arg(long, value_name = "WHEN", default_value_t = ColorChoice::Auto)]
    color: ColorChoice,

    /// The stage's name, or the start of it
    id: Option<ContainerId>,

    /// Only these files and directories, from the workspace on
    #[arg(value_name = "PATH")]
    paths: Vec<OsString>,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let Some(id) = &self.id else { return self.stages(&runtime.list_stages()?).map(|()| 0) };
        let stage = runtime.stage(id, Access::Read)?;
        let changes = stage.changes(&self.paths)?;
        if self.json {
            let report = serde_json::json!({
                "name": stage.name(),
                "workspace": stage.workspace(),
                "record": stage.last_record(),
                "changes": changes.listed().collect::<Vec<_>>(),
            });
            return output::line(format_args!("{report:#}")).map(|()| 0);
        }
        if changes.is_empty() {
            output::remark(format_args!("the stage {} has no changes", stage.name()));
        }
        let is_coloured = match self.color {
            ColorChoice::Auto => {
                io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none()
            }
            choice => choice == ColorChoice::Always,
        };
        let mut out = BufWriter::new(io::stdout().lock());
        let mut review = Review { stage: &stage, changes: &changes, out: &mut out, is_coloured };
        let written = match self.patch {
            true => match review.patch() {
                Err(pvisor_workspace::Error::Io { source, .. }) if is_closed(&source) => Ok(()),
                done => Ok(done?),
            },
            false => review.list(self.paths.is_empty()),
        };
        match written.and_then(|()| out.flush()) {
            Err(source) if !is_closed(&source) => Err(output::failure(source)),
            _ => Ok(0),
        }
    }

    fn stages(&self, stages: &[Summary]) -> Result<()> {
        if self.json {
            return output::line(format_args!("{:#}", serde_json::json!(stages)));
        }
        let row = |stage: &Summary| {
            let changes = stage.changes.map_or("damaged".into(), |count| count.to_string());
            let workspace = stage.workspace.as_ref().map(|path| path.display().to_string());
            let changes = if stage.is_running { "in use".into() } else { changes };
            [stage.name.clone(), changes, workspace.unwrap_or_default()]
        };
        let head = ["STAGE", "CHANGES", "WORKSPACE"].map(String::from);
        output::table(&[head].into_iter().chain(stages.iter().map(row)).collect::<Vec<_>>())
    }
}

/// The user has left the pager.
fn is_closed(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}
