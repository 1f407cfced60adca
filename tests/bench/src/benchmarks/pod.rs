//! A pod through containerd's task API: its start, one more container, and what the host holds for it.

use std::time::Instant;

use anyhow::{Context, Result};

use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::Host;
use crate::oci::Runtime;
use crate::shim::{NAMESPACE, Pod};
use crate::smaps::Memory;

const SHARE: &str = "adding, of a pod's start";
const PRIVATE: &str = "host processes private";

pub const BENCHMARK: Benchmark = Benchmark {
    name: "pod",
    about: "a sandbox and a container to its first output, then a second container",
    rounds: 9,
    targets: &[
        Target { metric: SHARE, versus: Versus::Nothing, bound: Bound::AtMost(25.0) },
        Target { metric: PRIVATE, versus: Versus::Nothing, bound: Bound::AtMost(12.0) },
    ],
    peers: |host| {
        [&host.pvisor, &host.runc]
            .map(|runtime| Peer::new(runtime.name, || measure(host, runtime)))
            .into()
    },
};

fn measure(host: &Host, runtime: &Runtime) -> Result<Vec<Reading>> {
    let mut pod = Pod::new(host, runtime)?;
    pod.prepare(host, &["sleep", "9999"])?;
    for _ in 0..2 {
        pod.prepare(host, &["sh", "-c", "hostname; exec sleep 9999"])?;
    }
    let started = Instant::now();
    pod.start(0)?;
    pod.start(1)?.expect_line("bench")?;
    let start = started.elapsed();
    pod.start(2)?.expect_line("bench")?;
    let adding = started.elapsed() - start;

    let (shim, members) = pod.pids()?;
    let mut readings = vec![
        Reading::time("pod start", start),
        Reading::time("adding a container", adding),
        Reading::new(SHARE, 100.0 * adding.div_duration_f64(start), "%"),
        Reading::size("shim private", Memory::of(shim)?.private),
    ];
    if runtime.name == SUBJECT {
        let root = format!("--root=/run/containerd/pvisor/{NAMESPACE}");
        let monitor = pod.sandbox().pids_under(&[&root])?.monitor;
        let all =
            [shim, monitor].into_iter().chain(members).map(|pid| Ok(Memory::of(pid)?.private));
        readings.push(Reading::size(PRIVATE, all.sum::<Result<u64>>()?));
        readings.push(Reading::size("the sandbox's cgroup", charged(host, pod.sandbox().id())?));
    }
    Ok(readings)
}

/// What the host charges for the VM, guest RAM and kernel memory included.
fn charged(host: &Host, id: &str) -> Result<u64> {
    let cgroup = format!("{}/{id}", host.cgroup_parent);
    let files =
        [format!("{cgroup}/memory.current"), format!("memory/{cgroup}/memory.usage_in_bytes")];
    let read =
        |file| std::fs::read_to_string(format!("/sys/fs/cgroup/{file}")).ok()?.trim().parse().ok();
    files.into_iter().find_map(read).with_context(|| format!("the cgroup {cgroup} shows no memory"))
}
