use std::process::{Command, Stdio};

use pvisor_sandbox::{Error, Result, Runtime};

use super::Format;
use crate::output;

/// List the processes of a container
#[derive(clap::Args)]
pub struct Args {
    /// A table from the host's ps, or an array of host pids
    #[arg(short, long, value_enum, default_value_t = Format::Table)]
    format: Format,

    /// The container's id, then options for ps [default options: -ef]
    #[arg(required = true, trailing_var_arg = true, value_name = "ID [OPTIONS]")]
    operands: Vec<String>,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let pids = runtime.container(&self.operands[0].parse()?)?.pids()?;
        if self.format == Format::Json {
            return output::line(serde_json::json!(pids)).map(|()| 0);
        }
        let options = Some(&self.operands[1..]).filter(|options| !options.is_empty());
        let listed = Command::new("ps")
            .args(options.unwrap_or(&["-ef".into()]))
            .stderr(Stdio::inherit())
            .output();
        let listed = listed
            .map_err(|source| Error::Io { action: "run ps (install procps)".into(), source })?;
        let table = String::from_utf8_lossy(&listed.stdout);
        let header = table.lines().next().unwrap_or_default();
        let column =
            header.split_whitespace().position(|title| title == "PID").ok_or(Error::Invalid {
                field: "ps options".into(),
                problem: "they must give a PID column".into(),
            })?;
        let pid_of = |row: &str| row.split_whitespace().nth(column)?.parse().ok();
        let ours = table.lines().filter(|row| pid_of(row).is_some_and(|pid| pids.contains(&pid)));
        [header].into_iter().chain(ours).try_for_each(output::line).map(|()| 0)
    }
}
