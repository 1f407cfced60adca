//! The host mapping behind guest RAM.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use vm_memory::VolatileSlice;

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
        mapping.conceal(mapping.all())?;
        Ok(mapping)
    }

    pub fn all(&self) -> Range<u64> {
        0..self.len
    }

    pub fn at(&self, offset: u64) -> *mut u8 {
        self.start.wrapping_add(offset as usize)
    }

    /// Whether each page of `span` is in memory now.
    pub fn present(&self, span: Range<u64>) -> io::Result<impl Iterator<Item = bool>> {
        let (start, len) = self.checked(&span);
        let mut flags = vec![0u8; len / PAGE_SIZE as usize];
        // SAFETY: the span is inside the mapping, and `flags` has a byte for each of its pages.
        if unsafe { libc::mincore(start, len, flags.as_mut_ptr()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(flags.into_iter().map(|flag| flag & 1 != 0))
    }

    pub fn slice(&self, span: Range<u64>) -> VolatileSlice<'_> {
        assert!(span.start <= span.end && span.end <= self.len);
        // SAFETY: the span is inside the mapping, which outlives the borrow of `self`, and every
        // access to it is volatile.
        unsafe { VolatileSlice::new(self.at(span.start), (span.end - span.start) as usize) }
    }

    /// Writes `span` to the same place in `file`.
    pub fn write_to(&self, span: Range<u64>, file: &File) -> io::Result<()> {
        let ((start, len), mut done) = (self.checked(&span), 0);
        while done < len {
            let (from, offset) = (start.wrapping_byte_add(done), span.start as i64 + done as i64);
            // SAFETY: the kernel only reads these bytes, which are inside the mapping.
            let written = unsafe { libc::pwrite(file.as_raw_fd(), from, len - done, offset) };
            match usize::try_from(written).map_err(|_| io::Error::last_os_error()) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                written => done += written?,
            }
        }
        Ok(())
    }

    /// Replaces `span` with a copy-on-write view of a file from an offset, or else with zeros.
    pub fn replace(&self, span: Range<u64>, file: Option<(&File, u64)>) -> io::Result<()> {
        let (start, len) = self.checked(&span);
        let prot = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: the span is inside the mapping and stays mapped. It is reached through volatile
        // accesses alone, so no Rust reference can see its bytes change.
        unsafe {
            match file {
                Some((file, offset)) => mm::mmap(start, len, prot, flags, file, offset),
                None => mm::mmap_anonymous(start, len, prot, flags),
            }
        }?;
        Ok(())
    }

    /// A child process or a core file has no business holding the guest's secrets. What has been
    /// replaced needs this again.
    pub fn conceal(&self, span: Range<u64>) -> io::Result<()> {
        self.advise(span.clone(), Advice::LinuxDontFork)?;
        self.advise(span, Advice::LinuxDontDump)
    }

    pub fn advise(&self, span: Range<u64>, advice: Advice) -> io::Result<()> {
        let (start, len) = self.checked(&span);
        // SAFETY: the span is inside the mapping. It is reached through volatile accesses alone,
        // so no Rust reference can see its bytes change.
        Ok(unsafe { mm::madvise(start, len, advice) }?)
    }

    fn checked(&self, span: &Range<u64>) -> (*mut c_void, usize) {
        assert!(span.start <= span.end && span.end <= self.len);
        assert!((span.start | span.end).is_multiple_of(PAGE_SIZE));
        (self.at(span.start).cast(), (span.end - span.start) as usize)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the reservation that `new` made, and every slice of it borrows its owner.
        let _ =
            unsafe { mm::munmap(self.reservation.cast(), (self.len + HUGE_PAGE_SIZE) as usize) };
    }
}
