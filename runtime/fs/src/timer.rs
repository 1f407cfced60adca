//! One-shot timers that can be polled.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::Result;

pub fn new() -> Result<OwnedFd> {
    timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)
}

pub fn start(timer: &OwnedFd, delay: Duration) {
    let it_value = Timespec::try_from(delay).unwrap_or_default();
    let setting = Itimerspec { it_interval: Timespec::default(), it_value };
    // This fails only for a descriptor that is no timer.
    let _ = timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting);
}

/// Also forgets that it has run out.
pub fn stop(timer: &OwnedFd) {
    start(timer, Duration::ZERO);
}

/// True once for each time that the timer runs out.
pub fn has_rung(timer: &OwnedFd) -> bool {
    rustix::io::read(timer, &mut [0; 8]).is_ok()
}
