//! One range of guest RAM, in the terms of the rust-vmm crates.

use vm_memory::{
    GuestAddress, GuestMemoryRegion, GuestMemoryRegionBytes, GuestMemoryResult,
    MemoryRegionAddress, VolatileSlice,
};

pub struct Region {
    guest: u64,
    host: usize,
    len: u64,
}

impl Region {
    /// # Safety
    ///
    /// `len` bytes at `host` must stay mapped while the region lives, and see only volatile access.
    pub(crate) unsafe fn new(guest: u64, host: *mut u8, len: u64) -> Self {
        Self { guest, host: host.expose_provenance(), len }
    }

    /// Where the region lies in this process.
    pub fn host_address(&self) -> u64 {
        self.host as u64
    }
}

impl GuestMemoryRegion for Region {
    type B = ();

    fn len(&self) -> u64 {
        self.len
    }

    fn start_addr(&self) -> GuestAddress {
        GuestAddress(self.guest)
    }

    fn bitmap(&self) {}

    fn get_slice(
        &self,
        at: MemoryRegionAddress,
        len: usize,
    ) -> GuestMemoryResult<VolatileSlice<'_>> {
        let host = std::ptr::with_exposed_provenance_mut(self.host);
        // SAFETY: the caller of `new` vouched for these bytes, and the slice borrows `self`.
        let all = unsafe { VolatileSlice::new(host, self.len as usize) };
        Ok(all.subslice(at.0 as usize, len)?)
    }
}

impl GuestMemoryRegionBytes for Region {}
