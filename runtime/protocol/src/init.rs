//! The PID 1 above a sandbox's command, in a guest and on the host alike.
//!
//! A PID 1 ignores the signals that it has no handler for, so the command runs below one, as a shell's
//! job would. The *lifeline* is a socket to whoever waits outside: it gets a byte whenever the
//! command stops, and when it closes the sandbox ends.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, DumpableBehavior, Pid, WaitOptions};

use crate::Exit;

/// What a terminal or a shell sends to a whole job.
const FOR_THE_JOB: [i32; 6] =
    [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP, libc::SIGTSTP, libc::SIGCONT, libc::SIGWINCH];

fn set_mask(fill: unsafe extern "C" fn(*mut libc::sigset_t) -> i32) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `fill` is `sigfillset` or `sigemptyset`, which initialise the set.
    unsafe {
        fill(set.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, set.as_ptr(), std::ptr::null_mut());
        set.assume_init()
    }
}

/// Returns only in the child, which should go on to exec. The caller has one thread, and leads a session.
pub fn fork_below_init(lifeline: BorrowedFd<'_>) -> io::Result<()> {
    let all = set_mask(libc::sigfillset);
    rustix::io::fcntl_setfd(lifeline, rustix::io::FdFlags::CLOEXEC)?;
    // SAFETY: with one thread, the child inherits no lock that another thread holds.
    let child = match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()),
        pid => Pid::from_raw(pid),
    };
    // Both do it, so that it is done whichever runs first.
    let _ = process::setpgid(child, child);
    let Some(child) = child else {
        // This fails unless stdin is the session's terminal.
        let _ = rustix::termios::tcsetpgrp(io::stdin(), process::getpid());
        set_mask(libc::sigemptyset);
        return Ok(());
    };
    // Its memory is a copy of its creator's.
    let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
    let kept = lifeline.as_raw_fd() as u32;
    // SAFETY: the owners of the descriptors that are closed are in frames that this never returns
    // to. `signalfd` reads the set, and returns a new descriptor.
    unsafe {
        libc::syscall(libc::SYS_close_range, 0, kept.saturating_sub(1), 0);
        libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
        let code = match libc::signalfd(-1, &all, 0) {
            ..0 => None,
            signals => attend(child, lifeline, &OwnedFd::from_raw_fd(signals)).ok(),
        };
        libc::_exit(code.unwrap_or(u8::MAX).into())
    }
}

fn attend(child: Pid, lifeline: BorrowedFd<'_>, signals: &OwnedFd) -> io::Result<u8> {
    loop {
        let mut fds = [PollFd::new(&lifeline, PollFlags::IN), PollFd::new(signals, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let mut info = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(signals, &mut info)?;
        let signal = i32::from_ne_bytes([info[0], info[1], info[2], info[3]]);
        if signal != libc::SIGCHLD {
            let sign = if FOR_THE_JOB.contains(&signal) { -1 } else { 1 };
            // SAFETY: the call takes no pointers.
            unsafe { libc::kill(sign * child.as_raw_pid(), signal) };
        }
        while let Some((pid, status)) = process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
        {
            match pid == child {
                true if status.stopped() => _ = rustix::io::write(lifeline, &[0]),
                true => return Ok(Exit::from(status).code()),
                false => {}
            }
        }
    }
}
