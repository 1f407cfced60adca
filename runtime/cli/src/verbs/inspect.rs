use pvisor_sandbox::{Result, Runtime};
use serde_json::Value;

use crate::output;

/// Show a container's VM: its engine, size, processes and counters
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,

    /// The container's id, or the start of it
    id: String,
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let report = serde_json::json!(runtime.find(&self.id.parse()?)?.inspect()?);
        let mut rows = Vec::new();
        flatten(String::new(), &report, &mut rows);
        if self.json { output::line(format_args!("{report:#}")) } else { output::table(&rows) }
            .map(|()| 0)
    }
}

fn flatten(path: String, value: &Value, rows: &mut Vec<[String; 2]>) {
    match value {
        Value::Object(fields) => {
            let dot = if path.is_empty() { "" } else { "." };
            fields
                .iter()
                .for_each(|(key, field)| flatten(format!("{path}{dot}{key}"), field, rows));
        }
        Value::String(text) => rows.push([path, text.clone()]),
        other => rows.push([path, other.to_string()]),
    }
}
