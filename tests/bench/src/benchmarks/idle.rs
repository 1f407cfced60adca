//! What idle sandboxes cost the whole host, its kernel's share included.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};

use crate::agents::numbers;
use crate::harness::{Benchmark, Bound, Peer, Reading, Target, Versus};
use crate::host::Host;
use crate::oci::{Container, Runtime};

const METRIC: &str = "host memory";
const SANDBOXES: u32 = 16;
/// Guests report their free pages after two seconds, and the host frees a VM's in the background.
const SETTLING: Duration = Duration::from_secs(5);

pub const BENCHMARK: Benchmark = Benchmark {
    name: "idle",
    about: "growth of the host's memory use over 16 idle shells, for each",
    rounds: 6,
    targets: &[Target { metric: METRIC, versus: Versus::Nothing, bound: Bound::AtMost(12.0) }],
    peers: |host| {
        vec![
            Peer::with_fixture(
                host.pvisor.name,
                || host.make_template(),
                |()| measure(host, &host.pvisor),
            ),
            Peer::new(host.pvisor_cold.name, || measure(host, &host.pvisor_cold)),
            Peer::new(host.runc.name, || measure(host, &host.runc)),
        ]
    },
};

pub fn settled() -> Result<Use> {
    thread::sleep(SETTLING);
    let (meminfo, zoneinfo) =
        (fs::read_to_string("/proc/meminfo")?, fs::read_to_string("/proc/zoneinfo")?);
    Use::parse(&meminfo, &zoneinfo).context("/proc/meminfo lacks a field")
}

fn measure(host: &Host, runtime: &Runtime) -> Result<Vec<Reading>> {
    let start = |_| {
        let container = Container::new(host, runtime, &["sh"], None)?;
        let mut streams = container.start()?;
        streams.expect_answer("echo ready", "ready")?;
        Ok((container, streams))
    };
    let before = settled()?;
    let mut shells = (0..SANDBOXES).map(start).collect::<Result<Vec<_>>>()?;
    let after = settled()?;
    for (_, streams) in &mut shells {
        streams.expect_answer("echo alive", "alive")?;
    }
    let ((all, files), count) = (after.growth_since(&before), f64::from(SANDBOXES));
    Ok(vec![
        Reading::new(METRIC, all / count, "MiB"),
        Reading::new("of it, mapped files", files / count, "MiB"),
    ])
}

/// In KiB.
#[derive(Debug, PartialEq)]
pub struct Use {
    /// What the kernel could not give to a new program.
    taken: i64,
    /// Pages of files that processes have mapped, such as a template's. The kernel calls them
    /// available, though they are in use.
    mapped: i64,
    shared: i64,
}

impl Use {
    /// In MiB: all of it, and the part that is mapped files.
    pub fn growth_since(&self, before: &Self) -> (f64, f64) {
        // Shared memory is both taken and mapped.
        let files = (self.mapped - before.mapped - (self.shared - before.shared)).max(0);
        ((self.taken - before.taken + files) as f64 / 1024.0, files as f64 / 1024.0)
    }

    fn parse(meminfo: &str, zoneinfo: &str) -> Option<Self> {
        let field = |label| numbers(meminfo, label).next();
        // Each CPU keeps free pages that meminfo leaves out, up to hundreds of MiB.
        let kept_by_cpus = numbers(zoneinfo, "count:").sum::<i64>() * 4;
        Some(Self {
            taken: field("MemTotal:")? - field("MemAvailable:")? - kept_by_cpus,
            mapped: field("Mapped:")?,
            shared: field("Shmem:")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_pages_that_cpus_keep_are_not_in_use() {
        let meminfo = "MemTotal: 900 kB\nMemAvailable: 500 kB\nMapped: 30 kB\nShmem: 7 kB\n";
        let zoneinfo =
            "    cpu: 0\n      count:    10\n      high: 99\n    cpu: 1\n      count: 15\n";
        assert_eq!(Use::parse(meminfo, zoneinfo), Some(Use { taken: 300, mapped: 30, shared: 7 }));
        assert_eq!(Use::parse("MemTotal: 900 kB\n", zoneinfo), None);
    }
}
