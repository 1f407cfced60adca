//! Idle offload. A guest is idle while it uses next to no CPU, so timers and probes do not count.

use std::time::{Duration, Instant};

use pvisor_vmm::Vm;
use rustix::time::{ClockId, clock_gettime};

use super::exports::Exports;
use super::sleep::Sleeper;
use crate::{log, sys};

/// An idle guest uses less than this share of one CPU.
const IDLE_SHARE: f64 = 0.05;
/// How many looks are taken in the idle time.
const LOOKS: u32 = 4;
/// The idle time doubles after each offload that did not pay, up to so many times.
const MAX_DOUBLINGS: u32 = 5;
/// A sleeping guest that has slowly touched this much is offloaded again.
const CREEP: u64 = 16 << 20;
/// What the guest may use during an offload, for its own part in it, before that is given up.
const SLACK: Duration = Duration::from_millis(50);

/// The CPU time of everything that works for the guest, which the calling thread does not.
fn guest_time(vm: &Vm) -> Duration {
    let read = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default();
    let qemu = vm.helper_pid().and_then(sys::cpu_time).unwrap_or_default();
    (read(ClockId::ProcessCPUTime) + qemu).saturating_sub(read(ClockId::ThreadCPUTime))
}

/// A moment since which the guest may have been idle.
#[derive(Clone, Copy)]
struct Mark {
    at: Instant,
    used: Duration,
    is_visited: bool,
}

impl Mark {
    fn now(vm: &Vm, sleeper: &Sleeper) -> Self {
        Self { at: Instant::now(), used: guest_time(vm), is_visited: sleeper.visits().is_none() }
    }

    /// Whether the guest is left alone `now`, and has used at most its share of `window`.
    fn holds(&self, now: &Self, window: Duration, slack: Duration) -> bool {
        let allowed = window.max(now.at - self.at).mul_f64(IDLE_SHARE) + slack;
        !now.is_visited && now.used.saturating_sub(self.used) <= allowed
    }
}

#[derive(Default)]
struct Backoff(u32);

impl Backoff {
    fn idle_time(&self, configured: Duration) -> Duration {
        configured * (1 << self.0)
    }

    /// An offload has paid if the sleep outlasted both its own `cost` and half the idle time.
    fn note(&mut self, slept: Duration, cost: Duration, configured: Duration) {
        self.0 = if slept > cost.max(configured / 2) { 0 } else { (self.0 + 1).min(MAX_DOUBLINGS) };
    }
}

pub fn watch(vm: &Vm, sleeper: &Sleeper, exports: &Exports, after: Duration) -> ! {
    let (mut backoff, mut last_warning) = (Backoff::default(), String::new());
    let (mut mark, mut nap) = (Mark::now(vm, sleeper), None::<(Instant, Duration)>);
    loop {
        std::thread::sleep(after / LOOKS);
        let (now, is_asleep) =
            (Mark::now(vm, sleeper), vm.pager().is_some_and(|pager| pager.is_asleep()));
        if !is_asleep && let Some((since, cost)) = nap.take() {
            backoff.note(since.elapsed().saturating_sub(after / LOOKS), cost, after);
            mark = now;
        }
        if !mark.holds(&now, after, Duration::ZERO) {
            mark = now;
        }
        if now.at - mark.at < backoff.idle_time(after) {
            continue;
        }
        mark = now;
        if is_asleep && vm.resident_memory().is_ok_and(|resident| resident < CREEP) {
            continue;
        }

        // The first question comes once the guest has done its own part.
        let (since, was_needed) = (std::cell::OnceCell::new(), std::cell::Cell::new(false));
        let go_on = || {
            let since = since.get_or_init(|| Mark::now(vm, sleeper));
            was_needed.set(was_needed.get() || !since.holds(&Mark::now(vm, sleeper), after, SLACK));
            !was_needed.get()
        };
        sleeper.offload(vm, exports, &go_on, |outcome| match outcome {
            Ok(()) => nap = Some((Instant::now(), now.at.elapsed())),
            // What it has written is not written again, so the next try is shorter.
            Err(_) if was_needed.get() => {}
            Err(reason) => {
                backoff.note(Duration::ZERO, Duration::ZERO, after);
                if reason != last_warning {
                    log::warn(&reason);
                    last_warning = reason;
                }
            }
        });
        mark = Mark::now(vm, sleeper);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_sleeps_double_the_idle_time_up_to_a_limit_and_a_long_one_resets_it() {
        let (second, mut backoff) = (Duration::from_secs(1), Backoff::default());
        let mut after_sleep = |slept| {
            backoff.note(slept * second, second, 10 * second);
            backoff.idle_time(10 * second).as_secs()
        };
        assert_eq!([1, 5, 0, 2, 2, 2, 6].map(&mut after_sleep), [20, 40, 80, 160, 320, 320, 10]);
    }
}
