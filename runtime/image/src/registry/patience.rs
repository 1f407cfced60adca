//! How long a registry that fails is waited for.
//!
//! The time runs for all requests together. The kernel repeats a failed read, and so do programs:
//! if each try waited anew, a process would hang for many times the limit.

use std::io::{self, Read};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::Fault;
use crate::{Error, Result, lock};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// An answer that brings less than this in the whole time has stalled.
pub const LEAST_PROGRESS: u64 = 64 << 10;

pub struct Patience {
    host: String,
    pub limit: Duration,
    outage: Mutex<Option<Outage>>,
}

struct Outage {
    since: Instant,
    last_failure: Instant,
    cause: String,
}

/// One request's share of the waiting.
pub struct Wait<'a> {
    patience: &'a Patience,
    since: Instant,
    pause: Duration,
}

impl Patience {
    pub fn new(host: &str, limit: Duration) -> Self {
        Self { host: host.into(), limit, outage: Mutex::default() }
    }

    /// Once the time is up, requests fail at once, but for one now and then.
    pub fn begin(&self) -> Result<Wait<'_>> {
        match &*lock(&self.outage) {
            Some(outage)
                if outage.last_failure - outage.since >= self.limit
                    && outage.last_failure.elapsed() < LONGEST_PAUSE =>
            {
                Err(self.give_up(&outage.cause))
            }
            _ => Ok(Wait { patience: self, since: Instant::now(), pause: FIRST_PAUSE }),
        }
    }

    fn give_up(&self, cause: &str) -> Error {
        Error::Unreachable {
            host: self.host.clone(),
            cause: format!("{cause}, for {:?}", self.limit),
        }
    }

    pub fn watch<R: Read>(&self, input: R) -> Watched<R> {
        Watched { input, limit: self.limit, spent: Duration::ZERO, bytes: 0 }
    }
}

impl Wait<'_> {
    pub fn progress(&mut self) {
        (self.since, self.pause) = (Instant::now(), FIRST_PAUSE);
        *lock(&self.patience.outage) = None;
    }

    /// Returns when it is time to try again.
    pub fn bear(&mut self, fault: Fault) -> Result<()> {
        let (cause, asked) = match fault {
            Fault::Passing(cause, asked) => (cause, asked),
            Fault::Lasting(error) => return Err(error),
        };
        let Patience { host, limit, outage } = self.patience;
        let (mut outage, now) = (lock(outage), Instant::now());
        let earlier = outage.take().filter(|outage| now - outage.last_failure < *limit);
        let since = earlier.as_ref().map_or(self.since, |outage| outage.since.min(self.since));
        // A connection that has been idle may just have been closed, which is not worth a word.
        if self.pause == FIRST_PAUSE * 4 {
            log::warn!("waiting for the registry {host}: {cause}");
        }
        *outage = Some(Outage { since, last_failure: now, cause: cause.clone() });
        drop(outage);

        let left = limit.checked_sub(now - since).ok_or_else(|| self.patience.give_up(&cause))?;
        let pause = self.pause.mul_f32(0.75 + fastrand::f32() / 2.0);
        std::thread::sleep(asked.unwrap_or_default().max(pause).min(left));
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        Ok(())
    }
}

/// Fails if its input only trickles.
pub struct Watched<R> {
    input: R,
    limit: Duration,
    spent: Duration,
    bytes: u64,
}

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.spent > self.limit {
            return Err(io::Error::new(io::ErrorKind::TimedOut, "its answer only trickles"));
        }
        let began = Instant::now();
        let len = self.input.read(buffer)?;
        (self.spent, self.bytes) = (self.spent + began.elapsed(), self.bytes + len as u64);
        if self.bytes >= LEAST_PROGRESS {
            (self.spent, self.bytes) = (Duration::ZERO, 0);
        }
        Ok(len)
    }
}
