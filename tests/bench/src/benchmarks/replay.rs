//! Sixteen agents that arrive together, and alternate tools with waits under one memory budget.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, anyhow, ensure};

use crate::agents::tasks::{TASKS, TRAJECTORIES};
use crate::agents::timeline::{Timeline, chart};
use crate::agents::{AgentOptions, Arm, Sandbox, host_memory};
use crate::harness::{Benchmark, Bound, Peer, Reading, SUBJECT, Target, Versus};
use crate::host::{Host, in_emulated_lab};

const AGENTS: usize = TASKS.len() * TRAJECTORIES;
const NO_OFFLOAD: &str = "no-offload";
const SHARED: &str = "shared";
const PODMAN: &str = "podman";
const ELAPSED: &str = "elapsed";
const PEAK: &str = "peak memory";
const INTEGRAL: &str = "memory integral";
const TICK: Duration = Duration::from_millis(500);
/// The host frees an earlier arm's memory in the background.
const SETTLING: Duration = Duration::from_secs(5);

pub const BENCHMARK: Benchmark = Benchmark {
    name: "replay",
    about: "16 agents under one memory budget; pvisor offloads, and shared adds shared_backing",
    rounds: 1,
    targets: &[
        Target { metric: INTEGRAL, versus: Versus::Peer(NO_OFFLOAD), bound: Bound::AtMost(0.25) },
        Target { metric: ELAPSED, versus: Versus::Peer(NO_OFFLOAD), bound: Bound::AtMost(1.1) },
        // Sharing has the lower peak, and takes at most 1.1 times as long.
        Target { metric: PEAK, versus: Versus::Peer(SHARED), bound: Bound::AtLeast(1.0) },
        Target { metric: ELAPSED, versus: Versus::Peer(SHARED), bound: Bound::AtLeast(0.91) },
    ],
    peers: |host| {
        let record = Rc::new(Record::default());
        let peer = |name| {
            let record = Rc::clone(&record);
            Peer::new(name, move || measure(host, name, &record))
        };
        [NO_OFFLOAD, SUBJECT, SHARED, PODMAN].map(peer).into()
    },
};

/// What the arms have in common.
#[derive(Default)]
struct Record {
    outcomes: OnceCell<Vec<String>>,
    timelines: RefCell<Vec<(&'static str, Timeline)>>,
}

impl Record {
    /// Draws the latest run of every arm so far.
    fn draw(&self, host: &Host, name: &'static str, timeline: Timeline) -> Result<()> {
        let AgentOptions { replay_heap_mib, replay_wait, replay_budget_mib, .. } = host.agents;
        let name = if name == SUBJECT { "offload" } else { name };
        let mut timelines = self.timelines.borrow_mut();
        timelines.retain(|(earlier, _)| *earlier != name);
        timelines.push((name, timeline));
        let lab = if in_emulated_lab() { ", in the emulated lab" } else { "" };
        let caption = format!(
            "{AGENTS} agents with {replay_heap_mib} MiB of heap and waits of {replay_wait} s{lab}"
        );
        let svg = chart(&caption, replay_budget_mib as f64, &timelines)?;
        Ok(fs::write(host.out.join("replay.svg"), svg)?)
    }
}

#[derive(Default)]
struct Load {
    /// The growth of the host's memory use, in MiB.
    used: f64,
    live: u32,
    working: u32,
    /// Live agents that have their model's answer, and wait for memory.
    resuming: u32,
}

/// Admission: an agent starts, or goes on after a wait, if the budget has a reserve left for it
/// and for each that is working. Those that have started go first.
struct Gate {
    budget: f64,
    reserve: f64,
    load: Mutex<Load>,
}

impl Gate {
    fn with<T>(&self, change: impl FnOnce(&mut Load) -> T) -> T {
        change(&mut self.load.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Returns the time spent in the queue.
    fn enter(&self, is_new: bool) -> Duration {
        let started = Instant::now();
        self.with(|load| load.resuming += u32::from(!is_new));
        let admit = |load: &mut Load| {
            let fits = load.used + self.reserve * f64::from(load.working + 1) <= self.budget;
            // One agent may always work, or nothing would ever be freed.
            let admitted = match is_new {
                true => load.live == 0 || (fits && load.resuming == 0),
                false => load.working == 0 || fits,
            };
            if admitted {
                load.working += 1;
                load.live += u32::from(is_new);
                load.resuming -= u32::from(!is_new);
            }
            admitted
        };
        while !self.with(admit) {
            thread::sleep(TICK);
        }
        started.elapsed()
    }
}

struct Ending {
    outcome: String,
    queued: Duration,
    offloads: u64,
}

/// One agent's life. It leaves the gate's count of the live and the working to the caller.
fn live(number: usize, sandbox: &Sandbox, gate: &Gate, wait: u32, offload: bool) -> Result<Ending> {
    let mut queued = gate.enter(true);
    let mut agent = sandbox.start()?;
    let trajectory = number / TASKS.len();
    for (index, step) in TASKS[number % TASKS.len()].trajectory(trajectory).into_iter().enumerate()
    {
        let share = [0.7, 0.9, 1.1, 1.3][(trajectory + index) % 4];
        let answer_at = Instant::now() + Duration::from_secs(wait.into()).mul_f64(share);
        if offload {
            sandbox.offload()?;
        }
        gate.with(|load| load.working -= 1);
        thread::sleep(answer_at.saturating_duration_since(Instant::now()));
        queued += gate.enter(false);
        agent.run(step)?;
    }
    Ok(Ending { outcome: agent.finish()?, queued, offloads: sandbox.figure("offloads")? })
}

fn measure(host: &Host, name: &'static str, record: &Record) -> Result<Vec<Reading>> {
    let options = &host.agents;
    let offloads = [SUBJECT, SHARED].contains(&name);
    let policy = options.replay_offload_after.filter(|_| offloads);
    let after = policy.map_or("\"off\"".into(), |seconds| format!("\"{seconds}s\""));
    let runtime = host.pvisor.changed(name, "offload_after", &after)?;
    let runtime = runtime.changed(name, "shared_backing", &(name == SHARED).to_string())?;
    let arm = if name == PODMAN { Arm::Podman } else { Arm::Pvisor(&runtime) };
    if name != PODMAN {
        host.make_template()?;
    }
    let sandbox =
        |seed| Sandbox::new(host, arm, &host.cgroup_parent, options.replay_heap_mib, seed);
    let sandboxes = (0..AGENTS as u64).map(sandbox).collect::<Result<Vec<_>>>()?;
    let gate = &Gate {
        budget: options.replay_budget_mib as f64,
        reserve: options.replay_reserve_mib as f64,
        load: Mutex::default(),
    };
    host.flush()?;
    thread::sleep(SETTLING);

    let (before, started, mut timeline) = (host_memory()?, Instant::now(), Timeline::default());
    let endings = thread::scope(|scope| {
        let spawn = |(number, sandbox)| {
            scope.spawn(move || {
                let by_hand = offloads && policy.is_none();
                let ending = live(number, &sandbox, gate, options.replay_wait, by_hand);
                drop::<Sandbox>(sandbox);
                gate.with(|load| (load.live, load.working) = (load.live - 1, load.working - 1));
                ending
            })
        };
        let threads: Vec<_> = sandboxes.into_iter().enumerate().map(spawn).collect();
        while !threads.iter().all(|thread| thread.is_finished()) {
            let used = host_memory()? - before;
            gate.with(|load| load.used = used);
            timeline.0.push((started.elapsed().as_secs_f64(), used));
            thread::sleep(TICK);
        }
        let endings = threads.into_iter().map(|thread| thread.join());
        endings
            .map(|end| end.map_err(|_| anyhow!("a thread panicked"))?)
            .collect::<Result<Vec<_>>>()
    })?;
    let elapsed = started.elapsed();

    let outcomes: Vec<_> = endings.iter().map(|ending| ending.outcome.clone()).collect();
    let first = record.outcomes.get_or_init(|| outcomes.clone());
    ensure!(outcomes == *first, "the outcomes {outcomes:?} are not the first arm's, {first:?}");
    let queued = endings.iter().map(|ending| ending.queued.as_secs_f64());
    let readings = vec![
        Reading::new(ELAPSED, elapsed.as_secs_f64(), "s"),
        Reading::new("queueing, mean", queued.clone().sum::<f64>() / AGENTS as f64, "s"),
        Reading::new("queueing, longest", queued.fold(0.0, f64::max), "s"),
        Reading::new(PEAK, timeline.peak(), "MiB"),
        Reading::new(INTEGRAL, timeline.integral() / 1024.0, "GiB s"),
        Reading::new("offloads", endings.iter().map(|e| e.offloads as f64).sum(), ""),
        Reading::size("given: heap", options.replay_heap_mib << 20),
        Reading::new("given: mean wait", options.replay_wait.into(), "s"),
        Reading::size("given: budget", options.replay_budget_mib << 20),
        Reading::size("given: reserve", options.replay_reserve_mib << 20),
    ];
    // The run is long, and the report comes only after the last arm.
    let (peak, integral) = (timeline.peak(), timeline.integral() / 1024.0);
    eprintln!("replay: {name} took {elapsed:.0?}, {peak:.0} MiB at most and {integral:.1} GiB s");
    record.draw(host, name, timeline)?;
    Ok(readings)
}
