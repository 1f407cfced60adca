//! userfaultfd, as far as missing pages go. The structs mirror `linux/userfaultfd.h`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

use crate::PAGE_SIZE;
use crate::mapping::Mapping;

const FLAGS: libc::c_int = libc::O_CLOEXEC | libc::O_NONBLOCK;
const USERFAULTFD_IOC_NEW: libc::Ioctl = 0xaa00;
const UFFD_API: u64 = 0xaa;
const MODE_MISSING: u64 = 1;
const EVENT_PAGEFAULT: u8 = 0x12;

const API: u64 = 0xc000_aa3f;
const REGISTER: u64 = 0xc000_aa00;
const UNREGISTER: u64 = 0x8000_aa01;
const WAKE: u64 = 0x8000_aa02;
const COPY: u64 = 0xc000_aa03;
const ZEROPAGE: u64 = 0xc000_aa04;

/// Serves one mapping, which must outlive it. Places are offsets into that.
pub struct Uffd {
    fd: OwnedFd,
    base: u64,
    len: u64,
}

impl Uffd {
    /// One that hears of KVM's faults too takes `CAP_SYS_PTRACE`, or access to the device.
    pub fn open(mapping: &Mapping) -> io::Result<Self> {
        // SAFETY: the call takes no pointers.
        let mut fd = unsafe { libc::syscall(libc::SYS_userfaultfd, FLAGS) } as libc::c_int;
        if fd < 0 {
            let device = File::options().read(true).write(true).open("/dev/userfaultfd")?;
            // SAFETY: the request takes a value.
            fd = unsafe { libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, FLAGS) };
            if fd < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        // SAFETY: the descriptor is new, and nobody else owns it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        let uffd = Self { fd, base: mapping.at(0) as u64, len: mapping.all().end };
        uffd.call(API, &mut [UFFD_API, 0, 0])?;
        Ok(uffd)
    }

    pub fn register(&self, span: Range<u64>) -> Result<(), Errno> {
        let [start, len] = self.range(&span);
        self.call(REGISTER, &mut [start, len, MODE_MISSING, 0])
    }

    /// Wakes whoever waits in `span`, who then gets zeros.
    pub fn unregister(&self, span: Range<u64>) -> Result<(), Errno> {
        self.call(UNREGISTER, &mut self.range(&span))
    }

    /// Has whoever waits in `span` try again.
    pub fn wake(&self, span: Range<u64>) -> Result<(), Errno> {
        self.call(WAKE, &mut self.range(&span))
    }

    /// Fills missing pages at `offset`.
    pub fn copy(&self, mut offset: u64, mut bytes: &[u8]) -> Result<(), Errno> {
        loop {
            let [start, len] = self.range(&(offset..offset + bytes.len() as u64));
            let mut request = [start, bytes.as_ptr() as u64, len, 0, 0];
            match self.call(COPY, &mut request) {
                Err(Errno::AGAIN) => {
                    let done = (request[4] as i64).max(0) as u64;
                    (offset, bytes) = (offset + done, &bytes[done as usize..]);
                }
                outcome => return outcome,
            }
        }
    }

    /// Maps the zero page over `span`, up to the first page that is there already.
    pub fn zero(&self, span: Range<u64>) -> Result<(), Errno> {
        let [start, len] = self.range(&span);
        self.call(ZEROPAGE, &mut [start, len, 0, 0])
    }

    /// The page of the next fault, if there is one.
    pub fn next_fault(&self) -> Result<Option<u64>, Errno> {
        let mut message = [0u8; 32];
        match rustix::io::read(&self.fd, &mut message) {
            Ok(32) if message[0] == EVENT_PAGEFAULT => {
                let address = u64::from_ne_bytes(message.as_chunks().0[2]);
                Ok(Some((address - self.base) / PAGE_SIZE * PAGE_SIZE))
            }
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    fn range(&self, span: &Range<u64>) -> [u64; 2] {
        assert!(span.start <= span.end && span.end <= self.len);
        [self.base + span.start, span.end - span.start]
    }

    fn call<const N: usize>(&self, request: u64, words: &mut [u64; N]) -> Result<(), Errno> {
        let request = request | (size_of_val(words) as u64) << 16;
        // SAFETY: the request's number holds the size of `words`, so the kernel stays inside them.
        // They name spans of the mapping, which only volatile accesses reach, and bytes to read
        // that the caller has borrowed.
        match unsafe { libc::ioctl(self.fd.as_raw_fd(), request, words.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }
}

impl AsFd for Uffd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
