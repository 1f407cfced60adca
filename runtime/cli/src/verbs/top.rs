use std::io::IsTerminal;
use std::time::Duration;

use pvisor_sandbox::{Condition, Result, Runtime, Sandbox};

use crate::output;

/// Show each VM's state and memory. On a terminal the table is kept up to date
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON, once
    #[arg(long)]
    json: bool,

    /// Print Prometheus's text format, once
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,

    /// Print the table once, even on a terminal
    #[arg(long)]
    once: bool,

    /// The time between two updates
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = humantime::parse_duration)]
    interval: Duration,
}

/// A name, its help, and its value. Those that end in `_total` are counters.
type Metric = (&'static str, &'static str, fn(&Condition) -> Option<f64>);

const METRICS: [Metric; 11] = [
    ("offloaded", "Whether the VM is offloaded.", |c| Some(u8::from(c.is_offloaded).into())),
    ("resident_bytes", "Guest memory held for this VM alone.", |c| Some(c.resident as f64)),
    ("shared_bytes", "Guest memory of a template or a sharing group.", |c| Some(c.shared as f64)),
    ("offloaded_bytes", "Guest memory that only the store has.", |c| Some(c.offloaded as f64)),
    ("stored_bytes", "What the page store takes on disk.", |c| Some(c.stored as f64)),
    ("compression_ratio", "Stored memory over its size on disk.", |c| c.compression_ratio),
    ("written_bytes_total", "Bytes written to the page store.", |c| Some(c.written as f64)),
    ("offloads_total", "Offloads.", |c| Some(c.offloads as f64)),
    ("wakes_total", "Wakes.", |c| Some(c.wakes as f64)),
    ("page_faults_total", "Faults that the monitor has served.", |c| Some(c.page_faults as f64)),
    ("wake_latency_seconds", "How long the last wake took.", |c| c.wake_latency_seconds),
];

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let mut sandboxes = runtime.sandboxes()?;
        if self.json {
            output::line(format_args!("{:#}", serde_json::json!(sandboxes)))?;
        } else if self.prometheus {
            METRICS.iter().try_for_each(|metric| prometheus(metric, &sandboxes))?;
        } else if self.once || !std::io::stdout().is_terminal() {
            table(&sandboxes)?;
        } else {
            loop {
                output::line(format_args!("\x1b[H\x1b[2Jsandboxes: {}\n", sandboxes.len()))?;
                table(&sandboxes)?;
                std::thread::sleep(self.interval.max(Duration::from_millis(100)));
                sandboxes = runtime.sandboxes()?;
            }
        }
        Ok(0)
    }
}

fn prometheus((name, help, value): &Metric, sandboxes: &[Sandbox]) -> Result<()> {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    output::line(format_args!("# HELP pvisor_{name} {help}\n# TYPE pvisor_{name} {kind}"))?;
    // An id has no character that a label would have to escape.
    let mut values = sandboxes.iter().filter_map(|one| Some((&one.id, value(&one.condition)?)));
    values.try_for_each(|(id, value)| {
        output::line(format_args!("pvisor_{name}{{id=\"{id}\"}} {value}"))
    })
}

fn table(sandboxes: &[Sandbox]) -> Result<()> {
    let size = |bytes: u64| format!("{:.1}MiB", bytes as f64 / f64::from(1 << 20));
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let row = |Sandbox { id, state, condition }: &Sandbox| {
        // Engines' ids are 64 hexadecimal digits, and are known by their first twelve.
        let is_hash = id.as_str().len() == 64 && id.as_str().bytes().all(|b| b.is_ascii_hexdigit());
        [
            if is_hash { id.as_str()[..12].to_owned() } else { id.to_string() },
            state.clone(),
            size(condition.resident),
            size(condition.shared),
            size(condition.stored),
            or_dash(condition.compression_ratio.map(|ratio| format!("{ratio:.1}x"))),
            condition.wakes.to_string(),
            or_dash(condition.wake_latency_seconds.map(|time| format!("{:.0}ms", time * 1e3))),
        ]
    };
    let head = ["ID", "STATE", "RESIDENT", "SHARED", "STORED", "RATIO", "WAKES", "WAKE LATENCY"];
    let rows: Vec<_> =
        [head.map(String::from)].into_iter().chain(sandboxes.iter().map(row)).collect();
    output::table(&rows)
}
