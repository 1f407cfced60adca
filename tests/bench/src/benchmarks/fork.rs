//! Forks of a shell that has filled its memory and written 10,000 files.

use std::fs;
use std::io::{self, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;

use super::{idle, start};
use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::Host;
use crate::oci::{Container, Runtime, Streams};
use crate::process::{Process, output_of};

const TEMPLATE: &str = "template";
const FIRST: &str = "first fork: first output";
const LATER: &str = "later fork: first output";
const OF_A_CHILD: &str = "fork of a child: first output";
const IDLE: &str = "host memory of an idle child";
const ROLLOUTS: usize = 8;
/// A rollout's own work: it edits a file, searches a directory and reads some of its memory.
const STEP: &str =
    "echo fixed >>/w/7/7; head -c 8388608 /dev/shm/data | cksum >/dev/null; grep -rl fixed /w/7";
const PATIENCE: Duration = Duration::from_secs(900);

const fn like_a_template(metric: &'static str) -> Target {
    Target { metric, versus: Versus::Peer(TEMPLATE), bound: Bound::AtMost(2.0) }
}

pub const BENCHMARK: Benchmark = Benchmark {
    name: "fork",
    about: "from starting `fork` to a child's answer; the parent has 256 MiB in use and 10,000 files",
    rounds: 6,
    targets: &[
        like_a_template(FIRST),
        like_a_template(LATER),
        like_a_template(OF_A_CHILD),
        Target { metric: IDLE, versus: Versus::Nothing, bound: Bound::AtMost(16.0) },
    ],
    peers: |host| peers(host, 256),
};

pub const LARGE: Benchmark = Benchmark {
    name: "fork-large",
    about: "the same as fork, with 2,560 MiB in use",
    rounds: 6,
    targets: &[],
    peers: |host| peers(host, 2560),
};

pub const EIGHT_ROLLOUTS: Benchmark = Benchmark {
    name: "rollouts",
    about: "eight rollouts at once, each a step after that prefix; on runc each repeats the prefix",
    rounds: 6,
    targets: &[],
    peers: |host| {
        let subject = Peer::with_fixture(SUBJECT, || host.make_template(), |()| forked(host));
        vec![subject, Peer::new(host.runc.name, || repeated(host))]
    },
};

fn peers(host: &Host, mib: u64) -> Vec<Peer<'_>> {
    let template = |(): &()| {
        let time = start::run(host, &host.pvisor, &[])?;
        Ok([FIRST, LATER, OF_A_CHILD].map(|metric| Reading::time(metric, time)).into())
    };
    vec![
        Peer::new(SUBJECT, move || measure(host, mib)),
        Peer::with_fixture(TEMPLATE, || host.make_template(), template),
    ]
}

/// A shell on a rootfs of its own, with room for `mib` in `/dev/shm`.
fn shell<'a>(host: &Host, runtime: &'a Runtime, mib: u64) -> Result<Container<'a>> {
    let container = Container::new(host, runtime, &["sh"], None)?;
    output_of(Command::new("cp").arg("-a").arg(&host.rootfs).arg(container.path().join("rootfs")))?;
    container.configure(|config| {
        config["root"]["path"] = json!("rootfs");
        config["mounts"][3]["options"] = json!([format!("size={}m", mib + 8)]);
    })?;
    Ok(container)
}

fn prefix(mib: u64) -> String {
    format!(
        "head -c 1048576 /dev/urandom >/dev/shm/block; cd /dev/shm; cat $(yes block | head -n {mib}) >data
        for d in $(seq 100); do mkdir -p /w/$d; for f in $(seq 100); do echo file $d $f >/w/$d/$f; done; done
        set -- /w/100/*; echo $# $(($(stat -c %s data) >> 20))"
    )
}

fn tell(streams: &mut Streams, script: &str) -> Result<()> {
    streams.output.patience = PATIENCE;
    Ok(streams.input.write_all(format!("{script}\n").as_bytes())?)
}

fn prepare(container: &Container<'_>, mib: u64) -> Result<Streams> {
    let mut streams = container.start()?;
    tell(&mut streams, &prefix(mib))?;
    streams.output.expect_line(&format!("100 {mib}")).map(|()| streams)
}

/// Containers that are deleted on drop.
struct Children<'a>(&'a Runtime, Vec<String>);

impl Drop for Children<'_> {
    fn drop(&mut self) {
        for id in &self.1 {
            // tests/engines removes whatever survives this.
            let _ = output_of(self.0.command().args(["delete", "--force", id]));
        }
    }
}

impl Children<'_> {
    /// Returns the child's streams, the time to its first answer, and how long the parent was still.
    fn fork(&mut self, host: &Host, parent: &str) -> Result<(Streams, Duration, f64)> {
        let (scratch, (stdin, mut input)) = (host.scratch_directory()?, io::pipe()?);
        let (log, mut command) = (scratch.path().join("log"), self.0.command());
        self.1.push(host.unique_name());
        command.args(["--debug", "--log-format=json", "--log"]).arg(&log);
        command.args(["fork", parent]).args(self.1.last());
        input.write_all(b"cat /w/100/100\n")?;
        let started = Instant::now();
        let mut output = Process::spawn_with_stdin(&mut command, stdin.into())?;
        output.patience = PATIENCE;
        output.expect_line("file 100 100")?;
        let time = started.elapsed();
        output.expect_success()?;
        let phases: Vec<_> =
            fs::read_to_string(log)?.lines().filter_map(start::parse_phase).collect();
        let at = |name| phases.iter().find(|it| it.metric == name).context("a phase is not logged");
        let pause = at("phase: resumed")?.value - at("phase: suspending")?.value;
        Ok((Streams { input, output }, time, pause))
    }

    /// All at once. Each reads `script`, and its stream is what it then writes.
    fn fork_eight(&mut self, host: &Host, parent: &str, script: &str) -> Result<Vec<Process>> {
        let (scratch, ids) = (host.scratch_directory()?, (0..ROLLOUTS).map(|_| host.unique_name()));
        let (ids, mut readers): (Vec<_>, _) = (ids.collect(), Vec::new());
        let mut held = Vec::new();
        for id in &ids {
            let [input, output] = ["in", "out"].map(|it| scratch.path().join(format!("{id}.{it}")));
            for fifo in [&input, &output] {
                rustix::fs::mkfifoat(rustix::fs::CWD, fifo, rustix::fs::Mode::RWXU)?;
                held.push(fs::File::options().read(true).write(true).open(fifo)?);
            }
            fs::write(input, format!("{script}\n"))?;
            let stdin = held.pop().context("it was just opened")?;
            readers.push(Process::spawn_with_stdin(&mut Command::new("cat"), stdin.into())?);
        }
        self.1.extend(ids.iter().cloned());
        output_of(
            self.0.command().args(["fork", "--stdio"]).arg(scratch.path()).arg(parent).args(ids),
        )?;
        Ok(readers)
    }
}

fn measure(host: &Host, mib: u64) -> Result<Vec<Reading>> {
    let memory = format!("\"{}MiB\"", mib + mib / 16 + 240);
    let runtime = host.pvisor.changed(SUBJECT, "memory", &memory)?;
    let parent = shell(host, &runtime, mib)?;
    let (mut own, mut children) = (prepare(&parent, mib)?, Children(&runtime, Vec::new()));
    let mut readings = Vec::new();
    let mut fork = |children: &mut Children<'_>, id: &str, metric: &str| {
        host.flush()?;
        let (streams, time, pause) = children.fork(host, id)?;
        readings.push(Reading::time(metric, time));
        readings.push(Reading::new(&metric.replace("first output", "parent's pause"), pause, "ms"));
        anyhow::Ok(streams)
    };
    let mut child = fork(&mut children, parent.id(), FIRST)?;
    own.expect_answer(STEP, "/w/7/7")?;
    let _second = fork(&mut children, parent.id(), LATER)?;
    child.expect_answer(STEP, "/w/7/7")?;
    let id = children.1[0].clone();
    let _third = fork(&mut children, &id, OF_A_CHILD)?;

    let before = idle::settled()?;
    let mut outputs = children.fork_eight(host, &id, "echo ready")?;
    outputs.iter_mut().try_for_each(|output| output.expect_line("ready"))?;
    let (grown, _) = idle::settled()?.growth_since(&before);
    readings.push(Reading::new(IDLE, grown / ROLLOUTS as f64, "MiB"));
    Ok(readings)
}

fn forked(host: &Host) -> Result<Vec<Reading>> {
    let (parent, mut children) =
        (shell(host, &host.pvisor, 256)?, Children(&host.pvisor, Vec::new()));
    let (before, started) = (idle::settled()?, Instant::now());
    let _own = prepare(&parent, 256)?;
    let prepared = started.elapsed();
    let mut outputs = children.fork_eight(host, parent.id(), STEP)?;
    outputs.iter_mut().try_for_each(|output| output.expect_line("/w/7/7"))?;
    let time = started.elapsed();
    Ok(vec![
        Reading::time("all done", time),
        Reading::time("of it, the prefix", prepared),
        Reading::new("host memory", idle::settled()?.growth_since(&before).0, "MiB"),
    ])
}

fn repeated(host: &Host) -> Result<Vec<Reading>> {
    let containers = (0..ROLLOUTS).map(|_| shell(host, &host.runc, 256));
    let containers = containers.collect::<Result<Vec<_>>>()?;
    let (before, started, mut all) = (idle::settled()?, Instant::now(), Vec::new());
    for container in &containers {
        let mut streams = container.start()?;
        tell(&mut streams, &format!("{}; {STEP}", prefix(256)))?;
        all.push(streams);
    }
    for Streams { output, .. } in &mut all {
        output.expect_line("100 256").and_then(|()| output.expect_line("/w/7/7"))?;
    }
    let time = started.elapsed();
    Ok(vec![
        Reading::time("all done", time),
        Reading::new("host memory", idle::settled()?.growth_since(&before).0, "MiB"),
    ])
}
