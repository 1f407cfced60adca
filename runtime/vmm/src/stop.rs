//! How a guest ends, and the threads that can end it.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use vmm_sys_util::eventfd::EventFd;

use crate::Error;
use crate::error::Context;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    #[error("the guest reset")]
    Reset,
    #[error("the guest kernel panicked: {0}")]
    Panic(String),
    #[error("the {device} device failed: {reason}")]
    Device { device: String, reason: String },
    #[error("the engine failed: {0}")]
    Engine(String),
    #[error("its offloaded memory is lost: {0}; check the disk that holds `store_dir`")]
    MemoryLost(String),
}

/// What a thread of a VM does for the rest of its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Vcpu,
    Device,
    /// The child that is about to run QEMU. It may only make system calls.
    Emulator,
}

static CONFINE: OnceLock<fn(Role) -> io::Result<()>> = OnceLock::new();

/// Has each such thread of this process call `confine` before it meets a guest. A failure stops the VM.
pub fn confine_threads(confine: fn(Role) -> io::Result<()>) {
    let _ = CONFINE.set(confine);
}

pub fn confine(role: Role) -> io::Result<()> {
    CONFINE.get().map_or(Ok(()), |confine| confine(role))
}

/// Keeps the first reason to stop.
pub struct StopLatch {
    reason: OnceLock<Stop>,
    event: EventFd,
}

impl StopLatch {
    pub fn new() -> Result<Self, Error> {
        Ok(Self { reason: OnceLock::new(), event: event().to("create an eventfd")? })
    }

    pub fn set(&self, reason: Stop) {
        if self.reason.set(reason).is_ok() {
            signal(&self.event);
        }
    }

    pub fn get(&self) -> Option<&Stop> {
        self.reason.get()
    }

    pub fn wait(&self) -> &Stop {
        self.reason.wait()
    }

    /// Readable once the guest has stopped.
    pub fn event(&self) -> &EventFd {
        &self.event
    }

    /// For the calling thread. It goes on after a failure, but only to find that the VM has stopped.
    pub fn confine(&self, role: Role) {
        if let Err(error) = confine(role) {
            self.set(Stop::Engine(format!("cannot confine one of its threads: {error}")));
        }
    }

    /// Starts a thread whose panic stops the VM, so that no guest waits for it for ever.
    pub fn spawn(
        self: &Arc<Self>,
        name: String,
        body: impl FnOnce() + Send + 'static,
    ) -> Result<JoinHandle<()>, Error> {
        let latch = self.clone();
        let thread = thread::Builder::new().name(name.clone()).spawn(move || {
            if catch_unwind(AssertUnwindSafe(body)).is_err() {
                latch.set(Stop::Engine(format!("thread {name} panicked")));
            }
        });
        thread.to("start a thread of the VM")
    }
}

pub fn event() -> io::Result<EventFd> {
    EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)
}

pub fn signal(event: &EventFd) {
    // The one failure is a full counter, which is a pending signal.
    let _ = event.write(1);
}
