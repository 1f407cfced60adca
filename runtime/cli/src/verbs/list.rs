use pvisor_sandbox::{Result, Runtime};

use super::Format;
use crate::output;

/// List the containers under the state root
#[derive(clap::Args)]
pub struct Args {
    /// How to print them
    #[arg(short, long, value_enum, default_value_t = Format::Table)]
    format: Format,

    /// Print only their ids
    #[arg(short, long)]
    quiet: bool,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let states = runtime.list()?;
        if self.quiet {
            states.iter().try_for_each(|state| output::line(&state.id))?;
        } else if self.format == Format::Json {
            // runc prints null for none.
            output::line(serde_json::json!((!states.is_empty()).then_some(states)))?;
        } else {
            let mut rows =
                vec![["ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER"].map(String::from)];
            rows.extend(states.into_iter().map(|s| {
                [
                    s.id.to_string(),
                    s.pid.to_string(),
                    s.status.to_string(),
                    s.bundle.display().to_string(),
                    s.created,
                    s.owner,
                ]
            }));
            output::table(&rows)?;
        }
        Ok(0)
    }
}
