//! Keeps the times of posted changes, which the guest picks, in order with those that the host stamps.

use rustix::fs::Timestamps;
use rustix::time::{ClockId, clock_gettime};

use super::batch::UNCHANGED;
use crate::backend::{Shared, Time, Update};

/// Two clocks that tick coarsely differ by less. More means that the host's was set back.
const MOST_SKEW: i64 = 100_000_000;

/// In nanoseconds.
#[derive(Default)]
pub struct Clock {
    posted: i64,
    served: i64,
}

impl Clock {
    pub fn posted(&mut self, time: i64) {
        self.posted = time;
    }

    /// Follows a request that may have made the host stamp a file, perhaps by its fine clock.
    pub fn served(&mut self) {
        self.served = read(ClockId::Realtime);
    }

    /// The earliest time that the guest may give to its next change.
    pub fn now(&self) -> i64 {
        let coarse = read(ClockId::RealtimeCoarse);
        if is_just_ahead(self.served, coarse) { self.served } else { coarse }
    }

    /// Keeps a file that was just written from being older than the last posted change.
    pub fn follow_posted(&self, object: &Shared) {
        if is_just_ahead(self.posted, read(ClockId::RealtimeCoarse)) {
            let last_modification = Time::from_nanoseconds(self.posted.max(self.served)).into();
            // The data is written, whether or not this is allowed.
            let _ = object
                .update(Update::Times(Timestamps { last_access: UNCHANGED, last_modification }));
        }
    }
}

fn is_just_ahead(time: i64, of: i64) -> bool {
    (1..MOST_SKEW).contains(&time.saturating_sub(of))
}

fn read(clock: ClockId) -> i64 {
    let now = clock_gettime(clock);
    now.tv_sec.saturating_mul(1_000_000_000).saturating_add(now.tv_nsec)
}
