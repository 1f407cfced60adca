//! The process and thread state that acting on host files depends on.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::path::DecInt;
use rustix::process::{fchdir, getegid, geteuid, umask};
use rustix::thread::{UnshareFlags, capabilities, set_capabilities, unshare_unsafe};

use super::Creator;
use crate::Result;

thread_local! {
    static PREPARED: Cell<bool> = const { Cell::new(false) };
}

/// Holds `/proc/self/fd`, through which an `O_PATH` descriptor is reopened or changed. The process
/// may lose sight of `/proc` afterwards.
pub struct Host {
    descriptors: OwnedFd,
}

impl Host {
    pub fn new() -> Result<Host> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Host { descriptors: rustix::fs::open("/proc/self/fd", flags, Mode::empty())? })
    }

    pub fn descriptors(&self) -> BorrowedFd<'_> {
        self.descriptors.as_fd()
    }

    /// A path to `file` for the system calls that take no directory. Valid on this thread only.
    pub fn path(&self, file: BorrowedFd<'_>) -> Result<DecInt> {
        self.prepare_thread()?;
        Ok(DecInt::from_fd(file))
    }

    /// Gives the calling thread a umask and a working directory of its own.
    fn prepare_thread(&self) -> Result<()> {
        if !PREPARED.get() {
            // SAFETY: only unsharing the descriptor table can invalidate another thread's
            // descriptors, and `FS` leaves it shared.
            unsafe { unshare_unsafe(UnshareFlags::FS) }?;
            fchdir(&self.descriptors)?;
            PREPARED.set(true);
        }
        Ok(())
    }

    /// Runs `make` so that the file it makes is born with the creator's ids and umask, and the
    /// host applies setgid directories and default ACLs. An id that this process cannot take is
    /// left as its own, and the matching set-id bit is dropped from the mode.
    pub fn create_as<T>(
        &self,
        creator: Creator,
        make: impl FnOnce(Mode) -> Result<T>,
    ) -> Result<T> {
        self.prepare_thread()?;
        umask(Mode::from_raw_mode(creator.umask & 0o777));
        let mut mode = Mode::from_raw_mode(creator.mode & 0o7777);
        let own = (geteuid().as_raw(), getegid().as_raw());
        if own == (creator.uid, creator.gid) {
            return make(mode);
        }
        let privileges = capabilities(None)?;
        let (uid, gid) = set_file_ids((creator.uid, creator.gid));
        if uid != creator.uid {
            mode.remove(Mode::SUID);
        }
        if gid != creator.gid {
            mode.remove(Mode::SGID);
        }
        // Leaving uid 0 drops the right to override permissions. The guest has checked them, with
        // groups and capabilities that the host does not know, so take that right back.
        let made = set_capabilities(None, privileges).and_then(|()| make(mode));
        set_file_ids(own);
        made
    }
}

/// Sets this thread's file-system ids as far as it may, and returns those now in force.
fn set_file_ids((uid, gid): (u32, u32)) -> (u32, u32) {
    // SAFETY: these calls take no pointers and affect only the calling thread. Each returns the
    // id in force before it, and an invalid id changes nothing.
    unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        (libc::setfsuid(u32::MAX) as u32, libc::setfsgid(u32::MAX) as u32)
    }
}
