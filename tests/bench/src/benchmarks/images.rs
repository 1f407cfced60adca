//! From the name of a large image to the result of a command in it.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::Host;
use crate::images::{Node, Registry, Snapshotter};

const PULLED: &str = "pulled";
const STARGZ: &str = "stargz";
const INDEXED: &str = "indexed";
const SHELL: &str = "shell";
const NUMPY: &str = "numpy";

/// Each peer's name, snapshotter and image.
type Arm = (&'static str, Snapshotter, &'static str);
const ARMS: [Arm; 5] = [
    (SUBJECT, Snapshotter::Pvisor, "estargz"),
    (INDEXED, Snapshotter::Pvisor, "gzip"),
    ("zstd-chunked", Snapshotter::Pvisor, "zstd-chunked"),
    (STARGZ, Snapshotter::Stargz, "estargz"),
    (PULLED, Snapshotter::Overlay, "gzip"),
];

const SOLVE: &str = "import numpy as n; a = n.eye(200) + 1; print(round(n.linalg.solve(a, a @ n.arange(200)).sum()))";
const WORK: [(&str, &[&str], &str); 2] = [
    (SHELL, &["bash", "-c", "ls /usr/bin | grep -cx -e git -e node -e cargo"], "3"),
    (NUMPY, &["python3", "-c", SOLVE], "19900"),
];

const fn at_most(metric: &'static str, versus: Versus, limit: f64) -> Target {
    Target { metric, versus, bound: Bound::AtMost(limit) }
}

pub const COLD: Benchmark = Benchmark {
    name: "image-cold",
    about: "pull and run on an empty node; pvisor and stargz read the same eStargz image",
    rounds: 6,
    targets: &[
        at_most(SHELL, Versus::Peer(PULLED), 0.25),
        at_most(NUMPY, Versus::Peer(PULLED), 0.25),
        at_most(SHELL, Versus::Peer(STARGZ), 1.0),
        at_most(NUMPY, Versus::Peer(STARGZ), 1.0),
        at_most("shell, fetched", Versus::Nothing, 20.0),
        at_most("numpy, fetched", Versus::Nothing, 20.0),
    ],
    peers: |host| {
        let peer = |arm: Arm| {
            let set_up = move || Registry::start(host, arm.0 == INDEXED);
            Peer::with_fixture(arm.0, set_up, move |registry| cold(host, registry, arm))
        };
        ARMS.map(peer).into()
    },
};

pub const WARM: Benchmark = Benchmark {
    name: "image-warm",
    about: "the same commands again, in new containers",
    rounds: 30,
    targets: &[
        at_most(SHELL, Versus::Peer(PULLED), 1.05),
        at_most(NUMPY, Versus::Peer(PULLED), 1.05),
    ],
    peers: |host| {
        let registry = Rc::new(OnceCell::new());
        let peer = |(name, snapshotter, image): Arm| {
            let registry = Rc::clone(&registry);
            let set_up = move || {
                if registry.get().is_none() {
                    let _ = registry.set(Registry::start(host, false)?);
                }
                let registry = registry.get().expect("it has been set");
                let node = Node::start(host, registry, snapshotter, image)?;
                node.pull()?;
                run_all(&node)?;
                await_silence(registry);
                host.flush().map(|()| node)
            };
            Peer::with_fixture(name, set_up, run_all)
        };
        ARMS.into_iter()
            .filter(|arm| [SUBJECT, STARGZ, PULLED].contains(&arm.0))
            .map(peer)
            .collect()
    },
};

/// Both lazy peers go on to fetch the rest, which would slow whichever is measured meanwhile.
fn await_silence(registry: &Registry) {
    let mut carried = 0;
    while std::mem::replace(&mut carried, registry.link.carried()) != carried {
        std::thread::sleep(Duration::from_secs(15));
    }
}

fn run_all(node: &Node) -> Result<Vec<Reading>> {
    let run = |(name, command, output)| {
        let started = Instant::now();
        node.run(command, output).map(|()| Reading::time(name, started.elapsed()))
    };
    WORK.map(run).into_iter().collect()
}

/// A whole pull is the same for both commands, so it is made once.
fn cold(host: &Host, registry: &Registry, (_, snapshotter, image): Arm) -> Result<Vec<Reading>> {
    let size = registry.size(image)?;
    let (mut readings, mut kept) = (vec![Reading::size("given: layers", size)], None);
    for (name, command, output) in WORK {
        let (node, pull, before) = match kept.take() {
            Some(pulled) => pulled,
            None => {
                let node = Node::start(host, registry, snapshotter, image)?;
                let (before, started) = (registry.link.carried(), Instant::now());
                node.pull()?;
                (node, started.elapsed(), before)
            }
        };
        let started = Instant::now();
        node.run(command, output)?;
        let fetched = (registry.link.carried() - before) as f64 / size as f64 * 100.0;
        readings.push(Reading::time(name, pull + started.elapsed()));
        readings.push(Reading::time(&format!("{name}, the pull alone"), pull));
        readings.push(Reading::new(&format!("{name}, fetched"), fetched, "%"));
        kept = (snapshotter == Snapshotter::Overlay).then_some((node, pull, before));
    }
    Ok(readings)
}
