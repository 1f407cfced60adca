//! Waiting for a process in the foreground of `run` or `exec`.

use std::io::stdin;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Pid;
use rustix::termios::{self, OptionalActions, Termios};

use super::Container;
use crate::error::Context;
use crate::process::{self, ProcessId};
use crate::{Error, Result, sys};

/// A process whose stand-in is a child of the caller.
pub struct Running {
    stand_in: ProcessId,
    has_terminal: bool,
}

impl Container {
    /// Starts a container that this process has created, and returns its exit code.
    pub fn run(&mut self) -> Result<u8> {
        let stand_in = self.record.stand_in.ok_or_else(|| self.not_running())?;
        Running::new(stand_in, self.first_process()?.terminal).wait_after(|| self.start())
    }
}

impl Running {
    pub(super) fn new(stand_in: ProcessId, has_terminal: bool) -> Self {
        Self { stand_in, has_terminal }
    }

    /// Forwards signals to the process until it exits, and returns its exit code.
    pub fn wait(self) -> Result<u8> {
        self.wait_after(|| Ok(()))
    }

    fn wait_after(self, start: impl FnOnce() -> Result<()>) -> Result<u8> {
        let _raw = self.has_terminal.then(RawInput::enable);
        let signals = sys::divert_signals().cannot("take over signals")?;
        start()?;
        if let Some(stand_in) = self.stand_in.open() {
            loop {
                let mut fds =
                    [PollFd::new(&stand_in, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
                rustix::io::retry_on_intr(|| poll(&mut fds, None))
                    .cannot("wait for the process")?;
                if !fds[0].revents().is_empty() {
                    break;
                }
                let signal = sys::next_signal(&signals).cannot("read a signal")?;
                if !signal.is_own {
                    let _ = sys::send_signal(&stand_in, signal.number);
                }
            }
        }
        let exit = Pid::from_raw(self.stand_in.pid).and_then(process::reap);
        exit.map(|exit| exit.code())
            .ok_or(Error::Reported("the process was started by another command".into()))
    }
}

/// Keeps the caller's terminal from editing and echoing what the guest's will.
struct RawInput(Option<Termios>);

impl RawInput {
    fn enable() -> Self {
        let before = termios::tcgetattr(stdin()).ok();
        if let Some(before) = &before {
            let mut raw = before.clone();
            raw.make_raw();
            raw.output_modes = before.output_modes;
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &raw);
        }
        Self(before)
    }
}

impl Drop for RawInput {
    fn drop(&mut self) {
        if let Some(before) = &self.0 {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, before);
        }
    }
}
