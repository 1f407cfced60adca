//! Locks, for the crates on both sides.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Poison is ignored: a panic ends a release build, and in a test it has been reported already.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
