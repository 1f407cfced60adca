//! Checkpoints of a large and a small guest that use the same amount of memory.

use std::fs;
use std::time::Instant;

use anyhow::Result;

use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::Host;
use crate::oci::Container;
use crate::process::output_of;

const SMALL: &str = "pvisor-256MiB";
const FILL: &str = "head -c 67108864 /dev/urandom >/dev/shm/data";

const fn like_the_small_guest(metric: &'static str) -> Target {
    Target { metric, versus: Versus::Peer(SMALL), bound: Bound::AtMost(1.5) }
}

pub const BENCHMARK: Benchmark = Benchmark {
    name: "checkpoint",
    about: "a shell, idle and with 64 MiB of random data; pvisor's guest has 4 GiB",
    rounds: 6,
    targets: &[like_the_small_guest("64 MiB: checkpoint"), like_the_small_guest("64 MiB: size")],
    peers: |host| {
        let peer = |(name, mib)| {
            Peer::new(name, move || {
                let idle = measure(host, mib, "idle", ": >/dev/shm/data")?;
                Ok([idle, measure(host, mib, "64 MiB", FILL)?].concat())
            })
        };
        [(SUBJECT, 4096), (SMALL, 256)].map(peer).into()
    },
};

fn measure(host: &Host, memory_mib: u64, case: &str, fill: &str) -> Result<Vec<Reading>> {
    let runtime = host.pvisor.changed(SUBJECT, "memory", &format!("\"{memory_mib}MiB\""))?;
    let container = Container::new(host, &runtime, &["sh"], None)?;
    let mut streams = container.start()?;
    streams.expect_answer(
        &format!("{fill} && sum=$(md5sum /dev/shm/data) && echo filled"),
        "filled",
    )?;
    host.flush()?;

    let started = Instant::now();
    output_of(&mut container.command(&[], &["checkpoint", "--image-path", "saved"]))?;
    let checkpoint = started.elapsed();
    output_of(&mut container.command(&[], &["delete", "--force"]))?;
    let files = fs::read_dir(container.path().join("saved"))?;
    let size = files.map(|file| Ok(file?.metadata()?.len())).sum::<Result<u64>>()?;

    let started = Instant::now();
    let mut streams = container.detach(&["restore", "--detach", "--image-path", "saved"])?;
    streams.expect_answer("echo back", "back")?;
    let restore = started.elapsed();
    streams.expect_answer("echo \"$sum\" | md5sum -c", "/dev/shm/data: OK")?;
    Ok(vec![
        Reading::time(&format!("{case}: checkpoint"), checkpoint),
        Reading::size(&format!("{case}: size"), size),
        Reading::time(&format!("{case}: restore"), restore),
    ])
}
