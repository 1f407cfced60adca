//! Being the command, for the user's shell: its terminal, its signals, and its stops.

use std::fs::File;
use std::io::{self, Read, Write, stdin, stdout};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use pvisor_protocol::WindowSize;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, Signal, getpgrp, getpid, kill_current_process_group, kill_process};
use rustix::termios::{self, OptionalActions, Termios};

use crate::error::Context;
use crate::process::{self, ProcessId};
use crate::{Error, Result, sys};

fn is_in_foreground() -> bool {
    termios::tcgetpgrp(stdin()).ok().is_none_or(|group| group == getpgrp())
}

/// Whether the command gets a terminal. One in the background gets no input from the user's.
pub fn claim_terminal() -> Result<bool> {
    if !is_in_foreground() {
        let null = process::open_null().cannot("open /dev/null")?;
        rustix::stdio::dup2_stdin(null).cannot("replace stdin")?;
    }
    Ok(termios::isatty(stdin()) && termios::isatty(stdout()))
}

pub struct Foreground {
    signals: OwnedFd,
    lifeline: UnixStream,
    has_terminal: bool,
    /// The modes of the user's terminal, while that is raw.
    cooked: Option<Termios>,
    relay: Option<Relay>,
}

/// To a terminal on the host. A VM's stand-in does this itself.
struct Relay {
    master: OwnedFd,
    /// While it is open, the command can close and reopen its terminal.
    slave: OwnedFd,
    output: JoinHandle<()>,
}

impl Foreground {
    /// Call it before any thread is started.
    pub fn new(
        lifeline: UnixStream,
        has_terminal: bool,
        pty: Option<[OwnedFd; 2]>,
    ) -> Result<Self> {
        let signals = sys::divert_signals().cannot("take over signals")?;
        let mut own = Self { signals, lifeline, has_terminal, cooked: None, relay: None };
        own.make_raw();
        own.relay = pty.map(Relay::start).transpose().cannot("relay the terminal")?;
        Ok(own)
    }

    /// `child` is the sandbox's init, or its stand-in. Returns its exit code.
    pub fn attend(&mut self, child: ProcessId) -> Result<u8> {
        let mut is_listening = true;
        while let Some(pidfd) = child.open() {
            let sources = [pidfd.as_fd(), self.signals.as_fd(), self.lifeline.as_fd()];
            let mut fds = sources.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| poll(&mut fds[..2 + usize::from(is_listening)], None))
                .cannot("wait for the command")?;
            let [_, is_signalled, has_news] = fds.map(|fd| !fd.revents().is_empty());
            if is_signalled {
                let signal = sys::next_signal(&self.signals).cannot("read a signal")?;
                if !signal.is_own {
                    self.pass_on(&pidfd, signal.number);
                }
            } else if has_news {
                is_listening = self.lifeline.read(&mut [0; 64]).is_ok_and(|length| length > 0);
                if is_listening {
                    self.suspend(&pidfd);
                }
            }
        }
        let exit = Pid::from_raw(child.pid).and_then(process::reap);
        exit.map(|exit| exit.code()).ok_or(Error::Reported("the sandbox's process was lost".into()))
    }

    fn pass_on(&self, child: &OwnedFd, signal: i32) {
        match (&self.relay, WindowSize::of(stdin())) {
            (Some(relay), Some(size)) if signal == libc::SIGWINCH => {
                drop(size.apply(&relay.master))
            }
            _ => drop(sys::send_signal(child, signal)),
        }
    }

    /// The command has stopped, so we do, until the shell lets us go on.
    fn suspend(&mut self, child: &OwnedFd) {
        // A stand-in would go on reading what the user types.
        let _ = sys::send_signal(child, libc::SIGSTOP);
        let was_raw = self.restore();
        // A raw terminal has stopped no one, so the rest of the job is still running.
        sys::undiverted(libc::SIGTSTP, || match was_raw {
            true => drop(kill_current_process_group(Signal::TSTP)),
            false => drop(kill_process(getpid(), Signal::TSTP)),
        });
        let must_end = [libc::SIGTERM, libc::SIGHUP, libc::SIGINT].into_iter().any(sys::is_pending);
        if termios::isatty(stdin()) && !must_end {
            // In the background, this stops us again.
            sys::undiverted(libc::SIGTTOU, || _ = termios::tcdrain(stdin()));
            self.make_raw();
        }
        self.pass_on(child, libc::SIGCONT);
        self.pass_on(child, libc::SIGWINCH);
    }

    fn make_raw(&mut self) {
        self.cooked =
            termios::tcgetattr(stdin()).ok().filter(|_| self.has_terminal && is_in_foreground());
        if let Some(mut raw) = self.cooked.clone() {
            raw.make_raw();
            let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &raw);
        }
    }

    fn restore(&mut self) -> bool {
        let restore = |cooked| termios::tcsetattr(stdin(), OptionalActions::Now, &cooked);
        self.cooked.take().map(restore).is_some()
    }
}

impl Drop for Foreground {
    fn drop(&mut self) {
        // This ends the sandbox, if a failure has left it running.
        let _ = self.lifeline.shutdown(std::net::Shutdown::Both);
        if let Some(Relay { slave, output, .. }) = self.relay.take() {
            drop(slave);
            let _ = output.join();
        }
        self.restore();
    }
}

impl Relay {
    fn start([master, slave]: [OwnedFd; 2]) -> io::Result<Self> {
        let copy = |fd: &dyn AsFd| fd.as_fd().try_clone_to_owned().map(File::from);
        let (mut keys, mut typed) = (copy(&stdin())?, copy(&master)?);
        let (mut shown, mut screen) = (copy(&master)?, copy(&stdout())?);
        thread::Builder::new().spawn(move || {
            let mut buffer = [0; 4096];
            loop {
                match keys.read(&mut buffer) {
                    Ok(length @ 1..) if typed.write_all(&buffer[..length]).is_ok() => {}
                    Ok(_) => return,
                    // We are in the background, for now.
                    Err(_) => thread::sleep(Duration::from_millis(50)),
                }
            }
        })?;
        let output = thread::Builder::new().spawn(move || {
            let mut buffer = [0; 16 << 10];
            while let Ok(length @ 1..) = shown.read(&mut buffer) {
                // After a hang-up the command must still be able to write, and so to end.
                let _ = screen.write_all(&buffer[..length]);
            }
        })?;
        Ok(Self { master, slave, output })
    }
}
