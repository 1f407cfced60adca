//! How many live agents finish their work in 2 GiB without swap.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::agents::tasks::LOOK_AROUND;
use crate::agents::{Arm, Sandbox, numbers};
use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::{Host, in_emulated_lab};

const METRIC: &str = "sandboxes that finish";
const PODMAN: &str = "podman";
const LIMIT: u64 = 2 << 30;

pub const BENCHMARK: Benchmark = Benchmark {
    name: "density",
    about: "live agents in 2 GiB without swap; a count that reaches the most tried is a lower bound",
    rounds: 1,
    // More than, for any count that is tried.
    targets: &[Target {
        metric: METRIC,
        versus: Versus::Peer(PODMAN),
        bound: Bound::AtLeast(1.001),
    }],
    peers: |host| {
        vec![
            Peer::with_fixture(
                SUBJECT,
                || host.make_template(),
                |()| measure(host, Arm::Pvisor(&host.pvisor)),
            ),
            Peer::new(PODMAN, || measure(host, Arm::Podman)),
        ]
    },
};

/// It goes with the parent that tests/engines removes.
struct Cgroup {
    name: String,
    directory: PathBuf,
}

impl Cgroup {
    fn limited(host: &Host) -> Result<Self> {
        let name = format!("{}/{}", host.cgroup_parent, host.unique_name());
        let directory = PathBuf::from(format!("/sys/fs/cgroup{name}"));
        fs::create_dir(&directory)
            .and_then(|()| fs::write(directory.join("memory.max"), LIMIT.to_string()))
            .and_then(|()| fs::write(directory.join("memory.swap.max"), "0"))
            .with_context(|| format!("cannot limit {directory:?}; this takes cgroup v2"))?;
        Ok(Self { name, directory })
    }

    fn kills(&self) -> Result<i64> {
        let events = fs::read_to_string(self.directory.join("memory.events"))?;
        numbers(&events, "oom_kill ").next().context("memory.events has no oom_kill")
    }

    /// Once memory has run out a failure is a result. Before that it is an error.
    fn unless_killed<T>(&self, result: Result<T>) -> Result<Option<T>> {
        if self.kills()? > 0 { Ok(result.ok()) } else { result.map(Some) }
    }
}

fn measure(host: &Host, arm: Arm) -> Result<Vec<Reading>> {
    let heap = host.agents.heap_mib;
    let most = host.agents.density_most.unwrap_or(if in_emulated_lab() { 16 } else { 256 });
    let cgroup = Cgroup::limited(host)?;
    let mut live = Vec::new();
    for seed in 0..most {
        let sandbox = Sandbox::new(host, arm, &cgroup.name, heap, seed)?;
        let agent = sandbox.start().and_then(|agent| sandbox.offload().map(|()| agent));
        live.extend(cgroup.unless_killed(agent)?.map(|agent| (agent, sandbox)));
        if cgroup.kills()? > 0 {
            break;
        }
    }
    // Each works while all the others wait, and counts only if it is still there at the end.
    let mut finished = Vec::new();
    for (mut agent, sandbox) in live {
        let work = agent.run(LOOK_AROUND).and_then(|()| agent.finish());
        if cgroup.unless_killed(work.and_then(|_| sandbox.offload()))?.is_some() {
            finished.push((agent, sandbox));
        }
    }
    let (mut count, kills) = (0, cgroup.kills()?);
    for (agent, sandbox) in &mut finished {
        let answer = agent.ping().and_then(|()| sandbox.offload());
        count += i64::from(cgroup.unless_killed(answer)?.is_some());
    }
    // A kill may have hit one that had answered already.
    let count = count.min(finished.len() as i64 - (cgroup.kills()? - kills));
    let used = fs::read_to_string(cgroup.directory.join("memory.current"))?.trim().parse()?;
    Ok(vec![
        Reading::new(METRIC, count as f64, ""),
        Reading::new("killed for memory", cgroup.kills()? as f64, ""),
        Reading::size("memory at the end", used),
        Reading::new("given: most tried", most as f64, ""),
        Reading::size("given: heap", heap << 20),
    ])
}
