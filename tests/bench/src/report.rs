//! Turns runs into estimates and verdicts, as JSON and as a table.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::harness::{Benchmark, Bound, Run, SUBJECT, Target, Versus};
use crate::host::Setting;
use crate::stats::Estimate;

#[derive(Serialize)]
pub struct Report {
    #[serde(skip)]
    path: PathBuf,
    unix_time: u64,
    pub setting: Setting,
    benchmarks: Vec<Outcome>,
}

impl Report {
    pub fn new(setting: Setting, directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory).with_context(|| format!("cannot create {directory:?}"))?;
        let unix_time = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
        let path = directory.join(format!("{unix_time}.json"));
        Ok(Self { path, unix_time, setting, benchmarks: Vec::new() })
    }

    pub fn add(&mut self, benchmark: &Benchmark, runs: Vec<Run>) -> &Outcome {
        self.benchmarks.push_mut(Outcome::new(benchmark, runs))
    }

    pub fn save(&self) -> Result<()> {
        fs::write(&self.path, serde_json::to_vec_pretty(self)?)
            .with_context(|| format!("cannot write {:?}", self.path))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn has_failures(&self) -> bool {
        self.benchmarks.iter().flat_map(|outcome| &outcome.runs).any(|run| run.failure.is_some())
    }
}

#[derive(Serialize)]
pub struct Outcome {
    name: &'static str,
    about: &'static str,
    rows: Vec<Row>,
    targets: Vec<Judgement>,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Row {
    metric: String,
    unit: &'static str,
    peer: &'static str,
    value: Estimate,
    /// pvisor's reading over this peer's, paired by round.
    pvisor_ratio: Option<Estimate>,
    #[serde(skip)]
    detail: bool,
}

#[derive(Serialize)]
struct Judgement {
    #[serde(flatten)]
    target: Target,
    measured: Option<Estimate>,
    verdict: Verdict,
    /// Whether the whole interval is on the median's side of the bound.
    conclusive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Met,
    Missed,
    /// A run of pvisor failed, whatever the others measured.
    Failed,
    NotMeasured,
}

impl Outcome {
    fn new(benchmark: &Benchmark, runs: Vec<Run>) -> Self {
        let rows = rows(&runs);
        let failed = runs.iter().any(|run| run.peer == SUBJECT && run.failure.is_some());
        let targets = benchmark.targets.iter().map(|&t| judge(t, &runs, failed)).collect();
        Self { name: benchmark.name, about: benchmark.about, rows, targets, runs }
    }
}

/// One peer's measured readings of one metric, by round.
fn series(runs: &[Run], peer: &str, metric: &str) -> BTreeMap<u32, f64> {
    runs.iter()
        .filter(|run| run.peer == peer && !run.warm_up)
        .filter_map(|run| {
            Some((run.round, run.readings.iter().find(|r| r.metric == metric)?.value))
        })
        .collect()
}

fn in_order_of_appearance<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut distinct = Vec::new();
    for item in items {
        if !distinct.contains(&item) {
            distinct.push(item);
        }
    }
    distinct
}

fn rows(runs: &[Run]) -> Vec<Row> {
    let peers = in_order_of_appearance(runs.iter().map(|run| run.peer));
    let readings = runs.iter().flat_map(|run| &run.readings);
    let mut rows = Vec::new();
    let metrics = readings.map(|r| (r.metric.as_str(), r.unit, r.detail));
    for (metric, unit, detail) in in_order_of_appearance(metrics) {
        for &peer in &peers {
            let values = series(runs, peer, metric).into_values().collect();
            let Some(value) = Estimate::of(values) else { continue };
            let pvisor_ratio =
                compare(runs, metric, Versus::Peer(peer)).filter(|_| peer != SUBJECT);
            rows.push(Row { metric: metric.to_owned(), unit, peer, value, pvisor_ratio, detail });
        }
    }
    rows
}

/// Compares pvisor's readings with those of the same round.
fn compare(runs: &[Run], metric: &str, versus: Versus) -> Option<Estimate> {
    let values = series(runs, SUBJECT, metric).into_iter().filter_map(|(round, ours)| {
        let reading = |peer| series(runs, peer, metric).get(&round).copied();
        Some(match versus {
            Versus::Nothing => ours,
            Versus::Peer(peer) => ours / reading(peer)?,
            Versus::Excess { of, over } => {
                let base = reading(over)?;
                match reading(of)? - base {
                    excess if excess > 0.0 => (ours - base) / excess,
                    // Where the peer has no excess, any of pvisor's is too much.
                    _ if ours > base => f64::INFINITY,
                    _ => 0.0,
                }
            }
        })
    });
    Estimate::of(values.collect())
}

fn judge(target: Target, runs: &[Run], failed: bool) -> Judgement {
    let measured = compare(runs, target.metric, target.versus);
    let verdict = match measured {
        _ if failed => Verdict::Failed,
        None => Verdict::NotMeasured,
        Some(estimate) if target.bound.admits(estimate.median) => Verdict::Met,
        Some(_) => Verdict::Missed,
    };
    let conclusive = measured
        .and_then(|estimate| estimate.interval)
        .is_some_and(|(low, high)| target.bound.admits(low) == target.bound.admits(high));
    Judgement { target, measured, verdict, conclusive }
}

/// At least three significant digits, down to a hundredth.
fn rounded(value: f64) -> String {
    let decimals = [10.0, 100.0].iter().filter(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}

impl Display for Estimate {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let median = rounded(self.median);
        f.pad(&match self.interval {
            Some((low, high)) => format!("{median} [{}, {}]", rounded(low), rounded(high)),
            None => median,
        })
    }
}

impl Display for Judgement {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.target.bound {
            Bound::AtMost(limit) => write!(f, "{} at most {limit}", self.target.metric)?,
            Bound::AtLeast(limit) => write!(f, "{} at least {limit}", self.target.metric)?,
        }
        match self.target.versus {
            Versus::Nothing => {}
            Versus::Peer(peer) => write!(f, "x {peer}")?,
            Versus::Excess { of, over } => write!(f, "x {of}, in excess over {over}")?,
        }
        f.write_str(match self.verdict {
            Verdict::Met => ": met",
            Verdict::Missed => ": MISSED",
            Verdict::Failed => return f.write_str(": MISSED, because a run failed"),
            Verdict::NotMeasured => return f.write_str(": not measured"),
        })?;
        if let Some(measured) = self.measured {
            write!(f, " at {measured}")?;
        }
        f.write_str(if self.conclusive { "" } else { " (too few rounds to be sure)" })
    }
}

/// The alternate form has the details too.
impl Display for Outcome {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "\n{}: {}", self.name, self.about)?;
        let rows: Vec<_> = self.rows.iter().filter(|row| f.alternate() || !row.detail).collect();
        let width = rows.iter().map(|row| row.metric.len()).fold(6, usize::max);
        let mut line = |[metric, peer, value, unit, runs, ratio]: [&dyn Display; 6]| {
            let text =
                format!("{metric:width$}  {peer:12}  {value:>24} {unit:6} {runs:>4}  {ratio}");
            writeln!(f, "  {}", text.trim_end())
        };
        line([&"metric", &"peer", &"median [95% interval]", &"", &"runs", &"pvisor / peer"])?;
        for row in rows {
            let ratio = row.pvisor_ratio.map(|ratio| ratio.to_string()).unwrap_or_default();
            line([&row.metric, &row.peer, &row.value, &row.unit, &row.value.count, &ratio])?;
        }
        for peer in in_order_of_appearance(self.runs.iter().map(|run| run.peer)) {
            let runs = self.runs.iter().filter(|run| run.peer == peer);
            let failures: Vec<_> = runs.filter_map(|run| run.failure.as_ref()).collect();
            if let Some(first) = failures.first() {
                writeln!(f, "  FAILED runs of {peer}: {}; the first: {first}", failures.len())?;
            }
        }
        self.targets.iter().try_for_each(|judgement| writeln!(f, "  target: {judgement}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::Reading;

    const HALF: Benchmark = Benchmark {
        name: "test",
        about: "",
        rounds: 0,
        targets: &[Target {
            metric: "time",
            versus: Versus::Peer("other"),
            bound: Bound::AtMost(0.5),
        }],
        peers: |_| Vec::new(),
    };

    /// Round 0 is the warm-up, and `None` is a failure.
    fn judged(ours: &[Option<f64>], theirs: &[Option<f64>]) -> Judgement {
        let mut runs = Vec::new();
        for (peer, values) in [(SUBJECT, ours), ("other", theirs)] {
            runs.extend((0..).zip(values).map(|(round, value)| Run {
                peer,
                round,
                warm_up: round == 0,
                readings: value.iter().map(|&value| Reading::new("time", value, "ms")).collect(),
                failure: value.is_none().then(String::new),
            }));
        }
        Outcome::new(&HALF, runs).targets.remove(0)
    }

    #[test]
    fn ratios_pair_measured_rounds_only() {
        let got = judged(&[Some(99.0), Some(50.0), Some(1.0)], &[Some(1.0), None, Some(4.0)]);
        assert_eq!(got.measured, Some(Estimate { median: 0.25, interval: None, count: 1 }));
        assert_eq!((got.verdict, got.conclusive), (Verdict::Met, false));
    }

    #[test]
    fn an_excess_is_a_fraction_of_the_other_excess() {
        let excess = |values: [f64; 3]| {
            let run = |(peer, value)| {
                let readings = vec![Reading::new("time", value, "ms")];
                Run { peer, round: 0, warm_up: false, readings, failure: None }
            };
            let runs: Vec<_> = [SUBJECT, "slow", "base"].into_iter().zip(values).map(run).collect();
            compare(&runs, "time", Versus::Excess { of: "slow", over: "base" }).unwrap().median
        };
        assert_eq!(excess([3.0, 10.0, 2.0]), 0.125);
        assert_eq!(excess([3.0, 1.0, 2.0]), f64::INFINITY);
        assert_eq!(excess([1.0, 2.0, 2.0]), 0.0);
    }

    #[test]
    fn a_target_is_met_only_when_measured_without_failure() {
        let slow = judged(&[Some(3.0); 7], &[Some(4.0); 7]);
        assert_eq!((slow.verdict, slow.conclusive), (Verdict::Missed, true));
        assert_eq!(judged(&[None, Some(1.0)], &[Some(4.0); 2]).verdict, Verdict::Failed);
        assert_eq!(judged(&[Some(1.0); 2], &[None; 2]).verdict, Verdict::NotMeasured);
    }
}
