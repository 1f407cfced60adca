//! What an offloaded agent costs the whole host, and what waking it costs the agent.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::agents::tasks::LOOK_AROUND;
use crate::agents::{Agent, Arm, Sandbox, host_memory};
use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::Host;

const WAITING: &str = "host memory, offloaded";
const SLOWDOWN: &str = "command after the first wake / awake";
/// Guests report their free pages after two seconds, and the host frees a VM's in the background.
const SETTLING: Duration = Duration::from_secs(3);

pub const BENCHMARK: Benchmark = Benchmark {
    name: "offload",
    about: "a waiting Python agent, and its next command, which runs git and rg",
    rounds: 6,
    targets: &[
        Target { metric: WAITING, versus: Versus::Nothing, bound: Bound::AtMost(10.0) },
        Target { metric: SLOWDOWN, versus: Versus::Nothing, bound: Bound::AtMost(1.5) },
    ],
    peers: |host| vec![Peer::with_fixture(SUBJECT, || host.make_template(), |()| measure(host))],
};

fn measure(host: &Host) -> Result<Vec<Reading>> {
    let heap = host.agents.heap_mib;
    let sandbox = Sandbox::new(host, Arm::Pvisor(&host.pvisor), &host.cgroup_parent, heap, 0)?;
    host.flush()?;
    thread::sleep(SETTLING);
    let before = host_memory()?;
    let wait_and_run = |agent: &mut Agent| {
        thread::sleep(SETTLING);
        let (memory, started) = (host_memory()? - before, Instant::now());
        agent.run(LOOK_AROUND)?;
        anyhow::Ok((memory, started.elapsed()))
    };

    let mut agent = sandbox.start()?;
    // Without offload, an agent's tools are in its guest's cache from here on.
    let (_, uncached) = wait_and_run(&mut agent)?;
    let (awake_memory, awake) = wait_and_run(&mut agent)?;
    let started = Instant::now();
    sandbox.offload()?;
    let (offload, stored) = (started.elapsed(), sandbox.figure("stored")?);
    let (memory, first) = wait_and_run(&mut agent)?;
    let (faults, back) = (sandbox.figure("page_faults")?, sandbox.figure("resident")?);
    // Only now is there a working set to prefetch.
    sandbox.offload()?;
    let (later_memory, second) = wait_and_run(&mut agent)?;
    ensure!(sandbox.figure("wakes")? == 2, "two commands did not make two wakes");
    agent.finish()?;
    Ok(vec![
        Reading::size("heap", heap << 20),
        Reading::new("host memory, awake", awake_memory, "MiB"),
        Reading::new(WAITING, memory, "MiB"),
        Reading::new("host memory, offloaded again", later_memory, "MiB"),
        Reading::size("store on disk", stored),
        Reading::time("first offload", offload),
        Reading::time("command, awake with nothing cached", uncached),
        Reading::time("command, awake", awake),
        Reading::time("command after the first wake", first),
        Reading::new("page faults until then", faults as f64, ""),
        Reading::size("guest memory in use then", back),
        Reading::time("command after the second wake", second),
        Reading::new(SLOWDOWN, first.div_duration_f64(awake), "x"),
        Reading::new("command after the second wake / awake", second.div_duration_f64(awake), "x"),
    ])
}
