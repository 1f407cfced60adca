//! What the monitor of an idle container holds beyond guest RAM.

use anyhow::{Result, ensure};

use crate::harness::{Benchmark, Bound, Peer, Reading, Target, Versus};
use crate::host::Host;
use crate::oci::Container;
use crate::smaps::Memory;

const METRIC: &str = "monitor private";

pub const BENCHMARK: Benchmark = Benchmark {
    name: "memory",
    about: "the host processes of an idle busybox container, without guest RAM",
    rounds: 6,
    targets: &[Target { metric: METRIC, versus: Versus::Nothing, bound: Bound::AtMost(5.0) }],
    peers: |host| vec![Peer::new(host.pvisor.name, || measure(host))],
};

fn measure(host: &Host) -> Result<Vec<Reading>> {
    let args = ["sh", "-c", "echo ready; read _"];
    let container = Container::new(host, &host.pvisor, &args, None)?;
    let mut streams = container.start()?;
    streams.output.expect_line("ready")?;
    let pids = container.pids()?;
    let (monitor, stand_in) = (Memory::of(pids.monitor)?, Memory::of(pids.stand_in)?);
    ensure!(monitor.guest_ram > 0, "process {} maps no guest RAM", pids.monitor);
    Ok(vec![
        Reading::size(METRIC, monitor.private),
        Reading::size("monitor file-backed", monitor.file_backed),
        Reading::size("stand-in private", stand_in.private),
        Reading::size("left out as guest RAM", monitor.guest_ram),
    ])
}
