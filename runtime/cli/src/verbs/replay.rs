use std::path::PathBuf;

use pvisor_sandbox::{Result, Runtime};

use crate::{images, output};

/// Run a record's commands again on a new stage, and say what differs. Exits with 1 if anything does
#[derive(clap::Args)]
pub struct Args {
    /// Run them on this directory [default: the record's]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,

    /// The value of a variable that the record names [default: its value here]
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// A record's file, or the name of a stage for its last one
    record: PathBuf,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let of_stage = || {
            let mut stages = runtime.list_stages().ok()?.into_iter();
            stages.find(|stage| self.record.as_os_str() == stage.name.as_str())?.record
        };
        let record = (!self.record.is_file()).then(of_stage).flatten().unwrap_or(self.record);
        let env = super::sandbox::variables(&self.env)?;
        let mounter = &|name: &str, path: &_| images::mount_at(runtime, name, path);
        let replay = runtime.replay(&record, self.workspace, &env, mounter)?;
        if self.json {
            let report = serde_json::json!({
                "differences": replay.differences, "stage": replay.stage, "record": replay.record,
            });
            output::line(format_args!("{report:#}"))?;
        } else if let Some(stage) = &replay.stage {
            replay.differences.iter().try_for_each(output::line)?;
            output::remark(format_args!(
                "the replay's changes are staged; see `pvisor review {stage}`"
            ));
        } else {
            output::line("nothing differs")?;
        }
        Ok(replay.stage.is_some().into())
    }
}
