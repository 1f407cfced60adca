//! What a benchmark is, and how its peers take turns.

use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::host::Host;

/// The peer that ratios and targets are about.
pub const SUBJECT: &str = "pvisor";

pub struct Benchmark {
    pub name: &'static str,
    pub about: &'static str,
    pub rounds: u32,
    pub targets: &'static [Target],
    pub peers: fn(&Host) -> Vec<Peer<'_>>,
}

/// A bound on one of pvisor's metrics, or on how it compares.
#[derive(Clone, Copy, Serialize)]
pub struct Target {
    pub metric: &'static str,
    pub versus: Versus,
    pub bound: Bound,
}

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub enum Versus {
    Nothing,
    /// The ratio to this peer's reading.
    Peer(&'static str),
    /// pvisor's excess over the peer `over`, as a fraction of the excess of the peer `of`.
    Excess {
        of: &'static str,
        over: &'static str,
    },
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

impl Bound {
    pub fn admits(self, value: f64) -> bool {
        match self {
            Self::AtMost(limit) => value <= limit,
            Self::AtLeast(limit) => value >= limit,
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Reading {
    pub metric: String,
    pub unit: &'static str,
    pub value: f64,
    /// Whether the table leaves it out unless asked.
    #[serde(skip)]
    pub detail: bool,
}

impl Reading {
    pub fn new(metric: &str, value: f64, unit: &'static str) -> Self {
        Self { metric: metric.to_owned(), unit, value, detail: false }
    }

    pub fn detail(metric: &str, count: u64) -> Self {
        Self { detail: true, ..Self::new(metric, count as f64, "") }
    }

    pub fn time(metric: &str, time: Duration) -> Self {
        Self::new(metric, time.as_secs_f64() * 1e3, "ms")
    }

    pub fn size(metric: &str, bytes: u64) -> Self {
        Self::new(metric, mebibytes(bytes), "MiB")
    }

    pub fn throughput(metric: &str, bytes: u64, time: Duration) -> Self {
        Self::new(metric, mebibytes(bytes) / time.as_secs_f64(), "MiB/s")
    }
}

fn mebibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// One contender. A run returns readings only after it has checked that the work was done right.
pub struct Peer<'a> {
    pub name: &'static str,
    run: Box<dyn FnMut() -> Result<Vec<Reading>> + 'a>,
}

impl<'a> Peer<'a> {
    pub fn new(name: &'static str, run: impl FnMut() -> Result<Vec<Reading>> + 'a) -> Self {
        Self { name, run: Box::new(run) }
    }

    /// A peer whose runs share something, such as a running guest. A failure discards it.
    pub fn with_fixture<F: 'a>(
        name: &'static str,
        set_up: impl Fn() -> Result<F> + 'a,
        run: impl Fn(&F) -> Result<Vec<Reading>> + 'a,
    ) -> Self {
        let mut kept = None;
        Self::new(name, move || {
            let fixture = kept.take().map_or_else(&set_up, Ok)?;
            let readings = run(&fixture)?;
            kept = Some(fixture);
            Ok(readings)
        })
    }
}

#[derive(Serialize)]
pub struct Run {
    pub peer: &'static str,
    pub round: u32,
    pub warm_up: bool,
    pub readings: Vec<Reading>,
    pub failure: Option<String>,
}

/// A row of a balanced Latin square. Over `2 * peers` rounds each peer takes each place and follows
/// each other equally often, so that neither drift nor the wake of a heavy peer falls on one alone.
fn order(peers: usize, round: usize) -> Vec<usize> {
    let offset = |place: usize| if place % 2 == 1 { place.div_ceil(2) } else { peers - place / 2 };
    let mut row: Vec<_> = (0..peers).map(|place| (round + offset(place)) % peers).collect();
    if peers % 2 == 1 && round % 2 == 1 {
        row.reverse();
    }
    row
}

/// Runs every peer once a round.
pub fn interleave(name: &str, mut peers: Vec<Peer>, warm_up: u32, rounds: u32) -> Vec<Run> {
    let mut runs = Vec::new();
    if peers.is_empty() {
        return runs;
    }
    for round in 0..warm_up + rounds {
        match round.checked_sub(warm_up) {
            None => eprintln!("{name}: warming up"),
            Some(done) => eprintln!("{name}: round {} of {rounds}", done + 1),
        }
        for index in order(peers.len(), round as usize) {
            let peer = &mut peers[index];
            let (readings, failure) = match (peer.run)() {
                Ok(readings) => (readings, None),
                Err(error) => (Vec::new(), Some(format!("{error:#}"))),
            };
            runs.push(Run { peer: peer.name, round, warm_up: round < warm_up, readings, failure });
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use anyhow::ensure;

    use super::*;

    #[test]
    fn each_peer_follows_each_other_equally_often() {
        for peers in 2..8 {
            let mut follows = vec![vec![0; peers]; peers];
            for round in 0..2 * peers {
                order(peers, round).windows(2).for_each(|pair| follows[pair[0]][pair[1]] += 1);
            }
            for (first, counts) in follows.into_iter().enumerate() {
                let wanted: Vec<_> = (0..peers).map(|next| 2 * i32::from(next != first)).collect();
                assert_eq!(counts, wanted);
            }
        }
    }

    #[test]
    fn the_order_changes_and_warm_up_is_marked() {
        let peers = ["a", "b", "c"].map(|name| Peer::new(name, || Ok(Vec::new())));
        let runs = interleave("test", peers.into(), 1, 2);
        assert_eq!(runs.iter().map(|run| run.peer).collect::<String>(), "abcacbcab");
        assert_eq!(runs.iter().rposition(|run| run.warm_up), Some(2));
    }

    #[test]
    fn a_failure_is_kept_and_its_fixture_is_made_again() {
        let made = Cell::new(0);
        let set_up = || Ok(made.replace(made.get() + 1));
        let peer = Peer::with_fixture("a", set_up, |&number| {
            ensure!(number > 0, "broken");
            Ok(Vec::new())
        });
        let runs = interleave("test", vec![peer], 0, 3);
        let failures: Vec<_> = runs.iter().map(|run| run.failure.as_deref()).collect();
        assert_eq!(failures, [Some("broken"), None, None]);
        assert_eq!(made.get(), 2);
    }
}
