//! The process and thread state that acting on host files depends on.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::path::DecInt;
use rustix::process::{fchdir, getegid, geteuid, umask};
use rustix::thread::{CapabilitySet, UnshareFlags, capabilities, set_capabilities, unshare_unsafe};

use super::{Creator, Stat};
use crate::Result;

/// What the kernel shows for an id that this user namespace lacks.
const OVERFLOW_ID: u32 = 65534;

thread_local! {
    static UMASK: Cell<Option<u32>> = const { Cell::new(None) };
    static PREPARED: Cell<bool> = const { Cell::new(false) };
}

/// Holds `/proc/self/fd`, through which an `O_PATH` descriptor is reopened or changed. The process
/// may lose sight of `/proc` afterwards.
pub struct Host {
    descriptors: OwnedFd,
    own: (u32, u32),
    id_limit: u32,
}

impl Host {
    pub fn new() -> Result<Host> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let descriptors = rustix::fs::open("/proc/self/fd", flags, Mode::empty())?;
        let needed = CapabilitySet::CHOWN
            | CapabilitySet::DAC_OVERRIDE
            | CapabilitySet::FOWNER
            | CapabilitySet::FSETID
            | CapabilitySet::SETUID
            | CapabilitySet::SETGID;
        let mapped = |map| std::fs::read_to_string(map).map_or(0, |map| first_unmapped(&map));
        let id_limit = match capabilities(None)?.effective.contains(needed) {
            true => mapped("/proc/self/uid_map").min(mapped("/proc/self/gid_map")),
            false => 0,
        };
        Ok(Host { descriptors, own: (geteuid().as_raw(), getegid().as_raw()), id_limit })
    }

    /// This process has every right over files whose owner and group are below this.
    pub fn id_limit(&self) -> u32 {
        self.id_limit
    }

    fn rules(&self, stat: &Stat) -> bool {
        let may_be_unmapped =
            self.id_limit < u32::MAX && [stat.uid, stat.gid].contains(&OVERFLOW_ID);
        stat.uid.max(stat.gid) < self.id_limit && !may_be_unmapped
    }

    pub fn can_change(&self, stat: &Stat) -> bool {
        self.rules(stat) && !stat.fixed
    }

    pub fn can_read(&self, stat: &Stat) -> bool {
        let needed = if stat.kind().is_dir() { 0o5 } else { 0o4 };
        let needed = needed * if stat.uid == self.own.0 { 0o100 } else { 0o011 };
        self.rules(stat) || stat.mode & needed == needed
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
        if UMASK.replace(Some(creator.umask)) != Some(creator.umask) {
            umask(Mode::from_raw_mode(creator.umask & 0o777));
        }
        let mut mode = Mode::from_raw_mode(creator.mode & 0o7777);
        if self.own == (creator.uid, creator.gid) {
            return make(mode);
        }
        let privileges = capabilities(None)?;
        set_file_ids((creator.uid, creator.gid));
        let (uid, gid) = set_file_ids((u32::MAX, u32::MAX));
        if uid != creator.uid {
            mode.remove(Mode::SUID);
        }
        if gid != creator.gid {
            mode.remove(Mode::SGID);
        }
        // Leaving uid 0 drops the right to override permissions. The guest has checked them, with
        // groups and capabilities that the host does not know, so take that right back.
        let made = set_capabilities(None, privileges).and_then(|()| make(mode));
        set_file_ids(self.own);
        made
    }
}

/// Sets this thread's file-system ids as far as it may, and returns those that were in force. An
/// invalid id changes nothing.
fn set_file_ids((uid, gid): (u32, u32)) -> (u32, u32) {
    // SAFETY: these calls take no pointers and affect only the calling thread.
    let (gid, uid) = unsafe { (libc::setfsgid(gid), libc::setfsuid(uid)) };
    (uid as u32, gid as u32)
}

/// The lowest id that a user namespace's `uid_map` or `gid_map` lacks.
fn first_unmapped(map: &str) -> u32 {
    let range = |line: &str| {
        let mut numbers = line.split_whitespace().map(str::parse::<u32>);
        Some((numbers.next()?.ok()?, numbers.nth(1)?.ok()?))
    };
    let mut ranges: Vec<_> = map.lines().filter_map(range).collect();
    ranges.sort_unstable();
    ranges.into_iter().fold(
        0,
        |end, (first, count)| {
            if first == end { end.saturating_add(count) } else { end }
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_count_up_to_the_first_gap() {
        assert_eq!(first_unmapped("0 0 4294967295\n"), u32::MAX);
        assert_eq!(first_unmapped(" 1 100000 65536\n 0 1000 1\n 70000 5 1\n"), 65537);
        assert_eq!(first_unmapped("1000 1000 1\n"), 0);
    }
}
