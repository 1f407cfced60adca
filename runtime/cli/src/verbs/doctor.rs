use pvisor_sandbox::{Result, Runtime, host};

use crate::output;

/// Say what works on this host, and how to mend what does not
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let diagnosis = host::diagnose(runtime.profile.as_deref());
        if self.json {
            output::line(format_args!("{:#}", serde_json::json!(diagnosis)))?;
        } else {
            let row = |c: &host::Check| {
                [
                    format!("{:?}", c.verdict).to_lowercase(),
                    c.name.into(),
                    c.detail.replace('\n', " "),
                ]
            };
            output::table(&diagnosis.checks.iter().map(row).collect::<Vec<_>>())?;
        }
        Ok(u8::from(!diagnosis.ready))
    }
}
