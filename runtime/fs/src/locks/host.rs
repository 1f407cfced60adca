//! Locks on host files. None of these calls waits.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use super::ranges::{Kind, Range};
use crate::Result;
use crate::backend::{Object, last_errno};

/// Where a lock ends that reaches to the end of the file, however it grows.
pub const END: u64 = i64::MAX as u64;

fn descriptor(file: &dyn Object) -> Result<BorrowedFd<'_>> {
    file.descriptor().ok_or(Errno::NOLCK)
}

pub fn lock_file(file: &dyn Object, kind: Option<Kind>) -> Result<()> {
    let operation = match kind {
        Some(Kind::Read) => FlockOperation::NonBlockingLockShared,
        Some(Kind::Write) => FlockOperation::NonBlockingLockExclusive,
        None => FlockOperation::Unlock,
    };
    flock(descriptor(file)?, operation)
}

/// The lock belongs to the open file, not to this process, so each owner in the guest has its own.
pub fn lock_range(file: &dyn Object, range: Range, kind: Option<Kind>) -> Result<()> {
    fcntl(file, libc::F_OFD_SETLK, range, kind).map(drop)
}

/// A lock of another open file that is in the way.
pub fn conflict(file: &dyn Object, range: Range, kind: Kind) -> Result<Option<(Range, Kind)>> {
    let found = fcntl(file, libc::F_OFD_GETLK, range, Some(kind))?;
    let start = found.l_start as u64;
    let end = if found.l_len > 0 { start + (found.l_len as u64 - 1) } else { END };
    Ok(decode_kind(found.l_type as u32)?.map(|kind| (Range { start, end }, kind)))
}

pub fn decode_kind(kind: u32) -> Result<Option<Kind>> {
    match kind as i32 {
        libc::F_RDLCK => Ok(Some(Kind::Read)),
        libc::F_WRLCK => Ok(Some(Kind::Write)),
        libc::F_UNLCK => Ok(None),
        _ => Err(Errno::INVAL),
    }
}

pub fn encode_kind(kind: Option<Kind>) -> u32 {
    (match kind {
        Some(Kind::Read) => libc::F_RDLCK,
        Some(Kind::Write) => libc::F_WRLCK,
        None => libc::F_UNLCK,
    }) as u32
}

fn fcntl(file: &dyn Object, command: i32, range: Range, kind: Option<Kind>) -> Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: encode_kind(kind) as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: range.start as i64,
        l_len: if range.end == END { 0 } else { (range.end - range.start + 1) as i64 },
        l_pid: 0,
    };
    // SAFETY: both commands read and write one `flock`, and `lock` outlives the call.
    match unsafe { libc::fcntl(descriptor(file)?.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(last_errno()),
        _ => Ok(lock),
    }
}
