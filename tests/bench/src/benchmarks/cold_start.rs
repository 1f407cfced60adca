//! From starting the runtime to the workload's first line of output.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::harness::{Benchmark, Bound, Peer, Reading, Target, Versus};
use crate::host::Host;
use crate::oci::{Container, Runtime};
use crate::process::Process;
use crate::qemu::Guest;

const METRIC: &str = "first output";

pub const BENCHMARK: Benchmark = Benchmark {
    name: "cold-start",
    about: "from starting the runtime to a line from busybox echo; phases are cumulative",
    rounds: 15,
    targets: &[Target { metric: METRIC, versus: Versus::Peer("qemu"), bound: Bound::AtMost(0.5) }],
    peers,
};

fn peers(host: &Host) -> Vec<Peer<'_>> {
    let plain = |runtime| Ok(vec![Reading::time(METRIC, run(host, runtime, &[])?)]);
    vec![
        Peer::new(host.pvisor.name, move || plain(&host.pvisor)),
        Peer::new("qemu", || boot_qemu(host)),
        Peer::new(host.runc.name, move || plain(&host.runc)),
        // Runs of their own, so that logging costs the figure above nothing.
        Peer::new("pvisor-debug", || phases(host)),
    ]
}

fn run(host: &Host, runtime: &Runtime, flags: &[&str]) -> Result<Duration> {
    let word = host.unique_name();
    let container = Container::new(host, runtime, &["/bin/echo", &word], None)?;
    let started = Instant::now();
    let mut process = Process::spawn(&mut container.command(flags, &["run"]))?;
    process.expect_line(&word)?;
    let time = started.elapsed();
    process.expect_success()?;
    Ok(time)
}

fn boot_qemu(host: &Host) -> Result<Vec<Reading>> {
    let word = host.unique_name();
    let init = format!("/bin/echo {word}");
    let started = Instant::now();
    let mut guest = Guest::start(host, &init, None)?;
    guest.console.expect_line(&word)?;
    Ok(vec![Reading::time(METRIC, started.elapsed())])
}

fn phases(host: &Host) -> Result<Vec<Reading>> {
    let directory = host.scratch_directory()?;
    let log = directory.path().join("log.json");
    let flags = ["--debug", "--log", &log.to_string_lossy(), "--log-format", "json"];
    let time = run(host, &host.pvisor, &flags)?;
    let mut readings: Vec<_> = fs::read_to_string(&log)?.lines().filter_map(parse_phase).collect();
    ensure!(!readings.is_empty(), "pvisor --debug logged no phase");
    readings.push(Reading::time("phase: first output", time));
    readings.sort_by(|a, b| a.value.total_cmp(&b.value));
    Ok(readings)
}

fn parse_phase(line: &str) -> Option<Reading> {
    let entry: Value = serde_json::from_str(line).ok()?;
    let (name, time) = entry["msg"].as_str()?.strip_prefix("phase ")?.rsplit_once(' ')?;
    Some(Reading::new(&format!("phase: {name}"), time.strip_suffix("ms")?.parse().ok()?, "ms"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn phases_are_picked_out_of_the_log() {
        let phase = parse_phase(r#"{"level":"debug","msg":"phase guest up 123.5ms"}"#).unwrap();
        assert_eq!((phase.metric.as_str(), phase.value), ("phase: guest up", 123.5));
        assert!(parse_phase(r#"{"level":"debug","msg":"took 1ms"}"#).is_none());
    }
}
