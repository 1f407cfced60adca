use std::time::Duration;

use pvisor_sandbox::{Event, Result, Runtime};

/// Print a container's figures and OOM kills as lines of JSON, until it exits
#[derive(clap::Args)]
pub struct Args {
    /// How often to print the figures
    #[arg(long, default_value = "5s", value_parser = parse_interval)]
    interval: Duration,

    /// Print the figures once
    #[arg(long)]
    stats: bool,

    id: String,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text)
        .ok()
        .filter(|time| !time.is_zero())
        .ok_or("use a time above 0, such as 1s or 100ms")
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let container = runtime.container(&self.id.parse()?)?;
        let show = |event: &Event| crate::output::line(serde_json::json!(event));
        if self.stats { show(&container.stats()?) } else { container.events(self.interval, show) }
            .map(|()| 0)
    }
}
