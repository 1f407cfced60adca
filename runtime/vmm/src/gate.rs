//! Where a group of threads waits during a barrier.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Instant;

use crate::lock;

#[derive(Default)]
pub struct Gate {
    /// Written only with `state` locked.
    closed: AtomicBool,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    members: usize,
    waiting: usize,
    /// Counts openings, so that a thread wakes even if the gate has closed again by then.
    round: u64,
}

/// Keeps the gate closed until dropped.
pub struct Closed<'a>(&'a Gate);

/// A thread that must wait at the gate. One that has ended holds no barrier up.
pub struct Member(Arc<Gate>);

impl Gate {
    pub fn join(self: &Arc<Self>) -> Member {
        lock(&self.state).members += 1;
        Member(self.clone())
    }

    /// Closes the gate, once whoever else holds it closed has let go. The caller then wakes the
    /// members, which look at the gate after every wake-up.
    pub fn close(&self, deadline: Instant) -> Option<Closed<'_>> {
        self.close_and(deadline, || {})
    }

    /// The same, and no member finds the gate closed before `wake` has returned.
    pub fn close_and(&self, deadline: Instant, wake: impl Fn()) -> Option<Closed<'_>> {
        let take = |_: &State| (!self.closed.swap(true, SeqCst)).then(&wake).is_some();
        self.wait_until(deadline, take).then(|| Closed(self))
    }

    fn wait_until(&self, deadline: Instant, done: impl Fn(&State) -> bool) -> bool {
        let left = deadline.saturating_duration_since(Instant::now());
        let waited = self.changed.wait_timeout_while(lock(&self.state), left, |state| !done(state));
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

impl Closed<'_> {
    /// Whether every member arrived in time.
    pub fn wait_for_all(&self, deadline: Instant) -> bool {
        self.0.wait_until(deadline, |state| state.waiting == state.members)
    }
}

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        self.0.closed.store(false, SeqCst);
        state.waiting = 0;
        state.round += 1;
        self.0.changed.notify_all();
    }
}

impl Member {
    /// The round for which the gate is closed, if it is.
    pub fn closed(&self) -> Option<u64> {
        let state = self.0.closed.load(SeqCst).then(|| lock(&self.0.state))?;
        // It may have opened meanwhile, and the round would then be one that has not begun.
        self.0.closed.load(SeqCst).then_some(state.round)
    }

    /// Waits for the end of `round`. Work done to get ready for one round is not good for the next.
    pub fn wait(&self, round: u64) {
        let mut state = lock(&self.0.state);
        if state.round == round && self.0.closed.load(SeqCst) {
            state.waiting += 1;
            self.0.changed.notify_all();
            drop(self.0.changed.wait_while(state, |state| state.round == round));
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        lock(&self.0.state).members -= 1;
        self.0.changed.notify_all();
    }
}
