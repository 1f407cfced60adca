//! What a device's thread sleeps on.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::EventFd;

use crate::Error;
use crate::error::Context;
use crate::stop::{event, signal};

/// Tokens of the worker's own. Devices count theirs up from zero.
pub(super) const WAKE: u64 = u64::MAX;
pub(super) const KICK: u64 = u64::MAX - 1;

#[derive(Clone)]
pub struct Poller(Arc<(Epoll, EventFd)>);

impl Poller {
    pub fn new() -> Result<Self, Error> {
        let create = || {
            let poller = Self(Arc::new((Epoll::new()?, event()?)));
            poller.add_event(&poller.0.1, WAKE)?;
            io::Result::Ok(poller)
        };
        create().to("create a device's event loop")
    }

    /// Has the device's thread make a pass.
    pub fn wake(&self) {
        signal(&self.0.1);
    }

    /// Watches an eventfd by its edges, which saves reading it after every wake-up.
    pub(super) fn add_event(&self, event: &EventFd, token: u64) -> io::Result<()> {
        self.add(event, EventSet::IN | EventSet::EDGE_TRIGGERED, token)
    }

    pub fn add(&self, fd: &impl AsRawFd, events: EventSet, token: u64) -> io::Result<()> {
        self.0.0.ctl(ControlOperation::Add, fd.as_raw_fd(), EpollEvent::new(events, token))
    }

    pub fn modify(&self, fd: &impl AsRawFd, events: EventSet, token: u64) -> io::Result<()> {
        self.0.0.ctl(ControlOperation::Modify, fd.as_raw_fd(), EpollEvent::new(events, token))
    }

    /// Closing a descriptor is not enough while someone holds a duplicate of it.
    pub fn remove(&self, fd: &impl AsRawFd) {
        let _ = self.0.0.ctl(ControlOperation::Delete, fd.as_raw_fd(), EpollEvent::default());
    }

    /// Waits until one of `pollers` has an event, which it keeps. It may return early.
    pub(super) fn await_any<'a>(
        mut pollers: impl Iterator<Item = &'a Self>,
        limit: Duration,
    ) -> io::Result<()> {
        let (all, event) = (Epoll::new()?, EpollEvent::new(EventSet::IN, 0));
        pollers.try_for_each(|one| all.ctl(ControlOperation::Add, one.0.0.as_raw_fd(), event))?;
        all.wait(limit.as_millis().try_into().unwrap_or(i32::MAX), &mut [event]).map(drop)
    }

    pub(super) fn wait(&self, block: bool, events: &mut [EpollEvent]) -> io::Result<usize> {
        match self.0.0.wait(if block { -1 } else { 0 }, events) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
            result => result,
        }
    }
}
