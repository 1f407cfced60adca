//! `exec` of `true` in a running container.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::harness::{Benchmark, Bound, Peer, Reading, Target, Versus};
use crate::host::Host;
use crate::oci::{Container, Runtime, Streams};
use crate::process::Process;

const METRIC: &str = "exec";

pub const BENCHMARK: Benchmark = Benchmark {
    name: "exec",
    about: "exec of true in a running container, until the runtime exits",
    rounds: 30,
    targets: &[Target { metric: METRIC, versus: Versus::Peer("runc"), bound: Bound::AtMost(2.0) }],
    peers,
};

fn peers<'a>(host: &'a Host) -> Vec<Peer<'a>> {
    let peer = |runtime: &'a Runtime| {
        let set_up = move || start(host, runtime);
        Peer::with_fixture(runtime.name, set_up, |(container, _)| measure(container))
    };
    [&host.pvisor, &host.runc].into_iter().map(peer).collect()
}

fn exec(container: &Container, args: &[&str]) -> Result<Process> {
    Process::spawn(container.command(&[], &["exec"]).args(args))
}

fn start<'a>(host: &Host, runtime: &'a Runtime) -> Result<(Container<'a>, Streams)> {
    let container = Container::new(host, runtime, &["cat"], None)?;
    let streams = container.start()?;
    // `true` alone would not show that anything ran, or where.
    let mut probe = exec(&container, &["sh", "-c", "cat /proc/1/comm; exit 7"])?;
    probe.expect_line("cat")?;
    let status = probe.wait()?;
    ensure!(status.code() == Some(7), probe.fault(&format!("ended with {status}, not 7")));
    Ok((container, streams))
}

fn measure(container: &Container) -> Result<Vec<Reading>> {
    let started = Instant::now();
    exec(container, &["true"])?.expect_success()?;
    Ok(vec![Reading::time(METRIC, started.elapsed())])
}
