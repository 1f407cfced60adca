//! 1 GiB through a container's stdout: whole, how fast, and in how much memory.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::Host;
use crate::oci::{Container, Pids, Runtime, Streams};
use crate::smaps::Memory;
use crate::stream::{Checker, Source};
use crate::workload::{self, Workload};

const TOTAL: u64 = 1 << 30;
/// Memory is sampled this often. The first sample, when buffers have filled, is "the start".
const STRETCH: u64 = 32 << 20;
const GROWTH: &str = "private growth";

pub const BENCHMARK: Benchmark = Benchmark {
    name: "stdout",
    about: "1 GiB through stdout, checked byte for byte; growth is from the start to the peak",
    rounds: 6,
    targets: &[Target { metric: GROWTH, versus: Versus::Nothing, bound: Bound::AtMost(1.0) }],
    peers: |host| {
        let runtimes = [&host.pvisor, &host.runc].into_iter();
        runtimes.map(|runtime| Peer::new(runtime.name, || measure(host, runtime))).collect()
    },
};

pub const WRITER: Workload = Workload { name: "stdout", run: write_then_wait };

/// It lives until its input ends, so that memory can be measured after the last byte.
fn write_then_wait() -> Result<()> {
    // Rust's own stdout would split each block at a newline.
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut source = Source::new();
    while source.position() < TOTAL {
        stdout.write_all(source.next_block())?;
    }
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

fn measure(host: &Host, runtime: &Runtime) -> Result<Vec<Reading>> {
    let container = Container::new(host, runtime, &[workload::PATH, WRITER.name], None)?;
    let Streams { input, mut output } = container.start()?;
    let pids = (runtime.name == SUBJECT).then(|| container.pids()).transpose()?;

    let (mut checker, mut time) = (Checker::new(), Duration::ZERO);
    let (mut monitor, mut stand_in) = (Vec::new(), Vec::new());
    for stretch in 1..=TOTAL / STRETCH {
        let started = Instant::now();
        while checker.position() < stretch * STRETCH {
            let more = checker.read_block(&mut output)?;
            ensure!(more, output.fault(&format!("gave only {} bytes", checker.position())));
        }
        time += started.elapsed();
        if let Some(Pids { monitor: monitor_pid, stand_in: stand_in_pid }) = pids {
            monitor.push(Memory::of(monitor_pid)?.private);
            stand_in.push(Memory::of(stand_in_pid)?.private);
        }
    }
    drop(input);
    ensure!(output.read(&mut [0])? == 0, "more than {TOTAL} bytes arrived");

    let mut readings = vec![Reading::throughput("throughput", TOTAL, time)];
    let mut growth = None;
    for (process, samples) in [("monitor", monitor), ("stand-in", stand_in)] {
        let &[start, .., end] = &samples[..] else { continue };
        let peak = samples.into_iter().fold(0, u64::max);
        for (moment, bytes) in [("start", start), ("peak", peak), ("end", end)] {
            readings.push(Reading::size(&format!("{process} private, {moment}"), bytes));
        }
        *growth.get_or_insert(0) += peak - start;
    }
    readings.extend(growth.map(|bytes| Reading::size(GROWTH, bytes)));
    Ok(readings)
}
