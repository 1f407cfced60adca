//! Waits a moment for the guest's next request, which spares it a kick and this thread a wake-up.

use std::time::{Duration, Instant};

/// Sleeping and being woken cost about as much as so many trivial system calls, whatever the speed
/// of the machine.
const SYSTEM_CALLS: u32 = 256;
const LONGEST: Duration = Duration::from_millis(1);

pub struct Spin {
    /// How many times slower than the host the guest computes.
    slowdown: u32,
    patience: Option<Duration>,
    /// Doubles with each wait in vain, and halves with each other.
    futility: u32,
    skip: u32,
}

impl Spin {
    pub fn new(slowdown: u32) -> Spin {
        Spin { slowdown, patience: None, futility: 0, skip: 0 }
    }

    /// Returns when `ready` does, or soon. A guest that is slow to ask again, or that needs this
    /// very CPU, is waited for less and less often.
    pub fn until(&mut self, ready: impl Fn() -> bool) {
        if let Some(left) = self.skip.checked_sub(1) {
            self.skip = left;
            return;
        }
        let patience = *self.patience.get_or_insert_with(|| calibrate(self.slowdown));
        let started = Instant::now();
        while started.elapsed() < patience {
            if (0..64).any(|_| ready()) {
                self.futility /= 2;
                return;
            }
        }
        self.futility = (self.futility * 2 + 1).min(255);
        self.skip = self.futility / 4;
    }
}

fn calibrate(slowdown: u32) -> Duration {
    const SAMPLE: u32 = 8;
    let sample = |_| {
        let started = Instant::now();
        (0..SAMPLE).for_each(|_| _ = std::hint::black_box(std::os::unix::process::parent_id()));
        started.elapsed()
    };
    let fastest = (0..4).map(sample).min().unwrap_or_default();
    (fastest * (SYSTEM_CALLS / SAMPLE) * slowdown).min(LONGEST)
}
