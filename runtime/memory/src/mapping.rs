//! The host mapping behind guest RAM.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{HUGE_PAGE_SIZE, PAGE_SIZE};

/// Aligned to a huge page, because KVM maps one only where host and guest addresses agree.
pub(crate) struct Mapping {
    reservation: *mut u8,
    start: *mut u8,
    len: u64,
}

// SAFETY: the pointers are addresses of a mapping that any thread may use or unmap.
unsafe impl Send for Mapping {}
// SAFETY: no method makes a reference to the mapped bytes.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(len: u64, file: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        let reserved = len.checked_add(HUGE_PAGE_SIZE).ok_or(io::ErrorKind::OutOfMemory)? as usize;
        let lazy = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an address that nothing else uses.
        let reservation: *mut u8 =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), reserved, prot, lazy) }?.cast();
        let start = reservation.map_addr(|addr| addr.next_multiple_of(HUGE_PAGE_SIZE as usize));
        let mapping = Self { reservation, start, len };
        if let Some(file) = file {
            let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: this replaces part of the reservation made above, which is still unused.
            unsafe { mm::mmap(start.cast(), len as usize, prot, flags, file, 0) }?;
        }
        // A child process or a core file has no business holding the guest's secrets.
        mapping.advise(mapping.all(), Advice::LinuxDontFork)?;
        mapping.advise(mapping.all(), Advice::LinuxDontDump)?;
        Ok(mapping)
    }

    pub fn all(&self) -> Range<u64> {
        0..self.len
    }

    pub fn at(&self, offset: u64) -> *mut u8 {
        self.start.wrapping_add(offset as usize)
    }

    pub fn resident(&self) -> io::Result<u64> {
        const PAGES_AT_ONCE: usize = 16 << 10;
        let step = PAGES_AT_ONCE as u64 * PAGE_SIZE;
        let (mut flags, mut pages) = ([0u8; PAGES_AT_ONCE], 0);
        for start in self.all().step_by(step as usize) {
            let len = step.min(self.len - start);
            // SAFETY: the span is inside the mapping, and `flags` has a byte for each of its pages.
            if unsafe { libc::mincore(self.at(start).cast(), len as usize, flags.as_mut_ptr()) } < 0
            {
                return Err(io::Error::last_os_error());
            }
            let flags = &flags[..(len / PAGE_SIZE) as usize];
            pages += flags.iter().map(|flag| u64::from(flag & 1)).sum::<u64>();
        }
        Ok(pages * PAGE_SIZE)
    }

    pub fn advise(&self, span: Range<u64>, advice: Advice) -> io::Result<()> {
        assert!(span.start <= span.end && span.end <= self.len);
        let len = (span.end - span.start) as usize;
        // SAFETY: the span is inside the mapping. It is reached through volatile accesses alone,
        // so no Rust reference can see its bytes change.
        Ok(unsafe { mm::madvise(self.at(span.start).cast(), len, advice) }?)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the reservation that `new` made, and every slice of it borrows its owner.
        let _ =
            unsafe { mm::munmap(self.reservation.cast(), (self.len + HUGE_PAGE_SIZE) as usize) };
    }
}
