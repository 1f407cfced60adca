//! Copies and system calls on guest buffers, which must never become Rust slices.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};

use vm_memory::VolatileSlice;

pub fn len(buffers: &[VolatileSlice<'_>]) -> usize {
    buffers.iter().map(VolatileSlice::len).sum()
}

/// The part of `buffers` that is at most `len` bytes from `skip` on.
pub fn window<'a, 'm>(
    buffers: &'a [VolatileSlice<'m>],
    mut skip: usize,
    mut len: usize,
) -> impl Iterator<Item = VolatileSlice<'m>> + 'a {
    buffers.iter().filter_map(move |buffer| {
        let start = skip.min(buffer.len());
        let count = len.min(buffer.len() - start);
        skip -= start;
        len -= count;
        buffer.subslice(start, count).ok().filter(|part| !part.is_empty())
    })
}

/// Fills as much of `target` as `buffers` hold after `skip` bytes, and returns how much.
pub fn gather(buffers: &[VolatileSlice<'_>], skip: usize, target: &mut [u8]) -> usize {
    window(buffers, skip, target.len()).fold(0, |at, part| at + part.copy_to(&mut target[at..]))
}

/// Writes as much of `source` as `buffers` hold, and returns how much.
pub fn scatter(buffers: &[VolatileSlice<'_>], source: &[u8]) -> usize {
    window(buffers, 0, source.len()).fold(0, |at, part| {
        part.copy_from(&source[at..]);
        at + part.len()
    })
}

pub fn read_exact_at(file: impl AsFd, target: VolatileSlice<'_>, offset: u64) -> io::Result<()> {
    let (fd, start, mut done) = (file.as_fd().as_raw_fd(), target.ptr_guard_mut(), 0);
    while done < target.len() {
        let (rest, at) = (start.as_ptr().wrapping_add(done), offset as i64 + done as i64);
        // SAFETY: the kernel writes no further than the end of `target`.
        match retry(|| unsafe { libc::pread(fd, rest.cast(), target.len() - done, at) })? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}

/// Buffers for one vectored system call. It borrows them, so every entry stays valid.
#[derive(Default)]
pub struct IoVec<'m> {
    entries: Vec<libc::iovec>,
    borrow: PhantomData<VolatileSlice<'m>>,
}

impl<'m> Extend<VolatileSlice<'m>> for IoVec<'m> {
    fn extend<I: IntoIterator<Item = VolatileSlice<'m>>>(&mut self, buffers: I) {
        self.entries.extend(buffers.into_iter().map(|buffer| libc::iovec {
            iov_base: buffer.ptr_guard_mut().as_ptr().cast(),
            iov_len: buffer.len(),
        }));
    }
}

impl IoVec<'_> {
    pub fn clear(&mut self) {
        self.entries.clear();
    }

    pub fn read(&self, fd: impl AsFd) -> io::Result<usize> {
        let (fd, count) = (fd.as_fd().as_raw_fd(), self.entries.len() as i32);
        // SAFETY: each entry is a live volatile slice, which may be written at any time.
        retry(|| unsafe { libc::readv(fd, self.entries.as_ptr(), count) })
    }

    pub fn write(&self, fd: impl AsFd) -> io::Result<usize> {
        let (fd, count) = (fd.as_fd().as_raw_fd(), self.entries.len() as i32);
        // SAFETY: each entry is a live volatile slice.
        retry(|| unsafe { libc::writev(fd, self.entries.as_ptr(), count) })
    }

    /// Reads from a socket without blocking, whatever its mode.
    pub fn receive(&self, socket: impl AsFd) -> io::Result<usize> {
        let (fd, mut message) = (socket.as_fd().as_raw_fd(), self.message());
        // SAFETY: the message names only our entries, each a live volatile slice.
        retry(|| unsafe { libc::recvmsg(fd, &mut message, libc::MSG_DONTWAIT) })
    }

    /// Writes to a socket without blocking or SIGPIPE.
    pub fn send(&self, socket: impl AsFd) -> io::Result<usize> {
        let (fd, message) = (socket.as_fd().as_raw_fd(), self.message());
        // SAFETY: the message names only our entries, each a live volatile slice.
        retry(|| unsafe { libc::sendmsg(fd, &message, libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) })
    }

    fn message(&self) -> libc::msghdr {
        // SAFETY: all zeros is a message with no address, data or control part.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = self.entries.as_ptr().cast_mut();
        message.msg_iovlen = self.entries.len() as _;
        message
    }
}

fn retry(mut call: impl FnMut() -> isize) -> io::Result<usize> {
    loop {
        match usize::try_from(call()).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
