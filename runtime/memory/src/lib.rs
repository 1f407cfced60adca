//! Guest RAM: one lazy host mapping, seen by the guest as ranges of physical addresses.
//!
//! The guest can change any byte at any time, so RAM is reached through volatile slices and never
//! through a Rust reference. Inside this crate, places are byte offsets into the mapping.

mod base;
mod chunk;
mod extents;
mod footprint;
mod huge;
mod image;
mod layers;
mod mapping;
mod pagemap;
mod pager;
mod pool;
mod region;
mod store;
mod uffd;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::Advice;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, VolatileSlice};

pub use base::Base;
use extents::Extents;
pub use footprint::Footprint;
use huge::HugePages;
pub use image::PageIndex;
pub use layers::Layout;
use mapping::Mapping;
pub use pager::{Draft, Pager, Paging};
pub use pool::Pool;
pub use region::Region;
use store::Store;

pub const PAGE_SIZE: u64 = 4096;
pub const HUGE_PAGE_SIZE: u64 = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot map {} MiB of guest memory: {source}; ask for less, or allow overcommit", size >> 20)]
    Map { size: u64, source: io::Error },
    #[error("cannot lay out guest memory as {0:#x?}: ranges must ascend in whole 2 MiB pages")]
    Layout(Vec<Range<u64>>),
    #[error("{len} bytes at guest address {addr:#x} are not in RAM")]
    OutOfRange { addr: u64, len: u64 },
    #[error("cannot return {len} bytes at guest address {addr:#x} to the host: {source}")]
    Discard { addr: u64, len: u64, source: io::Error },
    #[error("cannot measure guest memory: {0}")]
    Measure(io::Error),
    #[error("cannot {action}: {source}")]
    Host { action: &'static str, source: io::Error },
    #[error("the stored memory is damaged: {problem} at {offset:#x}")]
    Damaged { offset: u64, problem: &'static str },
    #[error("the time for storing the guest's memory ran out")]
    Interrupted,
}

impl Error {
    fn during<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Host { action, source: source.into() }
    }
}

/// Asked between the steps of a long job, which ends with [`Error::Interrupted`] if it says no.
pub type GoOn<'a> = &'a dyn Fn() -> bool;

/// Bytes of guest RAM that the host has in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Held for this guest alone.
    pub private: u64,
    /// Unchanged from a template, a fork or a sharing group's pool, and so held at most once for all.
    pub shared: u64,
}

/// Where the pages are that the mapping does not hold by itself.
#[derive(Default)]
struct Elsewhere {
    extents: Extents,
    store: Option<Store>,
    layers: Vec<File>,
}

enum Backing {
    Anonymous(HugePages),
    Shared(File),
}

impl Elsewhere {
    /// For the pager alone.
    fn store(&mut self) -> &mut Store {
        self.store.as_mut().expect("the pager has set it")
    }
}

pub struct GuestRam {
    regions: Vec<Region>,
    backing: Backing,
    /// Whoever holds this must not touch a page that may be missing: serving that takes it too.
    elsewhere: Mutex<Elsewhere>,
    mapping: Mapping,
}

impl GuestRam {
    /// RAM private to this process, on transparent huge pages where the host allows them.
    pub fn anonymous(ranges: &[Range<u64>]) -> Result<Self, Error> {
        let size = checked_size(ranges)?;
        let mapping = Mapping::new(size, None).map_err(|source| Error::Map { size, source })?;
        let huge = HugePages::enable(&mapping);
        Ok(Self::new(ranges, mapping, Backing::Anonymous(huge)))
    }

    /// RAM in a memfd that another process can map. The ranges lie end to end in the file.
    pub fn shared(ranges: &[Range<u64>]) -> Result<Self, Error> {
        let size = checked_size(ranges)?;
        let map = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = File::from(rustix::fs::memfd_create("guest-ram", flags)?);
            file.set_len(size)?;
            // If the other process could shrink the file, our next access would raise SIGBUS.
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW)?;
            Ok((Mapping::new(size, Some(file.as_fd()))?, file))
        };
        let (mapping, file) = map().map_err(|source| Error::Map { size, source })?;
        Ok(Self::new(ranges, mapping, Backing::Shared(file)))
    }

    fn new(ranges: &[Range<u64>], mapping: Mapping, backing: Backing) -> Self {
        let mut offset = 0;
        let region = |range: &Range<u64>| {
            let (host, len) = (mapping.at(offset), range.end - range.start);
            offset += len;
            // SAFETY: the lengths of the ranges add up to that of the mapping, which lives as long
            // as the regions do: both are fields of the result, which only lends them out.
            unsafe { Region::new(range.start, host, len) }
        };
        let regions = ranges.iter().map(region).collect();
        Self { regions, backing, elsewhere: Mutex::default(), mapping }
    }

    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// The memfd behind [`GuestRam::shared`].
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        match &self.backing {
            Backing::Anonymous(_) => None,
            Backing::Shared(file) => Some(file.as_fd()),
        }
    }

    pub fn slice(&self, addr: u64, len: u64) -> Result<VolatileSlice<'_>, Error> {
        let start = self.offset(addr, len)?;
        Ok(self.mapping.slice(start..start + len))
    }

    /// Bytes that the host has in memory now for this guest alone.
    pub fn resident(&self) -> Result<u64, Error> {
        Ok(self.usage()?.private)
    }

    pub fn usage(&self) -> Result<Usage, Error> {
        let (runs, elsewhere) = (self.private_runs()?, self.elsewhere());
        let within = |span: Range<u64>| total(elsewhere.extents.within(span).map(|(span, _)| span));
        let copied: u64 = runs.iter().cloned().map(within).sum();
        Ok(Usage { private: total(runs), shared: within(self.mapping.all()) - copied })
    }

    /// The pages that are neither untouched, nor a file's, nor offloaded.
    fn private_runs(&self) -> Result<Vec<Range<u64>>, Error> {
        match &self.backing {
            Backing::Anonymous(_) => pagemap::private_runs(&self.mapping),
            Backing::Shared(file) => pagemap::data_runs(file),
        }
        .map_err(Error::Measure)
    }

    fn elsewhere(&self) -> MutexGuard<'_, Elsewhere> {
        lock(&self.elsewhere)
    }

    /// Gives the whole pages of a span back to the host. The guest next reads them as zeros, or as
    /// the file that they were first mapped from has them.
    pub fn discard(&self, addr: u64, len: u64) -> Result<(), Error> {
        let offset = self.offset(addr, len)?;
        let pages = offset.next_multiple_of(PAGE_SIZE)..(offset + len) / PAGE_SIZE * PAGE_SIZE;
        if pages.is_empty() {
            return Ok(());
        }
        let mut elsewhere = self.elsewhere();
        if let Some(store) = &mut elsewhere.store {
            store.forget(pages.clone());
        }
        if let Backing::Anonymous(huge) = &self.backing {
            let gaps = elsewhere.extents.gaps(pages.clone());
            gaps.iter().for_each(|gap| huge.before_discard(&self.mapping, gap));
        }
        self.release(pages).map_err(|source| Error::Discard { addr, len, source })
    }

    fn release(&self, pages: Range<u64>) -> io::Result<()> {
        let advice = match self.backing {
            Backing::Anonymous(_) => Advice::LinuxDontNeed,
            Backing::Shared(_) => Advice::LinuxRemove,
        };
        self.mapping.advise(pages, advice)
    }

    /// Where a span of guest addresses starts in the mapping, if one region holds all of it.
    fn offset(&self, addr: u64, len: u64) -> Result<u64, Error> {
        let mut base = 0;
        for region in &self.regions {
            if let Some(within) = addr.checked_sub(region.start_addr().0)
                && within < region.len()
                && len <= region.len() - within
            {
                return Ok(base + within);
            }
            base += region.len();
        }
        Err(Error::OutOfRange { addr, len })
    }
}

impl GuestMemoryBackend for GuestRam {
    type R = Region;

    fn iter(&self) -> impl Iterator<Item = &Region> {
        self.regions.iter()
    }
}

fn total(spans: impl IntoIterator<Item = Range<u64>>) -> u64 {
    spans.into_iter().map(|span| span.end - span.start).sum()
}

/// Adds `span` to a list that ascends, joining it to the last if they touch.
fn push_run(runs: &mut Vec<Range<u64>>, span: Range<u64>) {
    match runs.last_mut() {
        Some(last) if last.end >= span.start => last.end = last.end.max(span.end),
        _ => runs.push(span),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn checked_size(ranges: &[Range<u64>]) -> Result<u64, Error> {
    let whole = |r: &Range<u64>| !r.is_empty() && (r.start | r.end).is_multiple_of(HUGE_PAGE_SIZE);
    let ascending = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
    if ranges.is_empty() || !ascending || !ranges.iter().all(whole) {
        return Err(Error::Layout(ranges.to_vec()));
    }
    Ok(ranges.iter().map(|range| range.end - range.start).sum())
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;

    const MIB: u64 = 1 << 20;
    const RANGES: [Range<u64>; 2] = [0..4 * MIB, 8 * MIB..12 * MIB];

    fn both() -> [GuestRam; 2] {
        [GuestRam::anonymous(&RANGES).unwrap(), GuestRam::shared(&RANGES).unwrap()]
    }

    #[test]
    fn a_span_must_lie_in_one_region() {
        for ram in both() {
            assert_eq!(ram.slice(8 * MIB, 4 * MIB).unwrap().len() as u64, 4 * MIB);
            for (addr, len) in [(4 * MIB - 1, 2), (4 * MIB, 0), (1, u64::MAX), (u64::MAX, 2)] {
                assert!(matches!(ram.slice(addr, len), Err(Error::OutOfRange { .. })));
                assert!(matches!(ram.discard(addr, len), Err(Error::OutOfRange { .. })));
            }
        }
    }

    #[test]
    fn discarding_zeroes_whole_pages_and_spares_their_neighbours() {
        for ram in both() {
            let pages = ram.slice(8 * MIB, 3 * PAGE_SIZE).unwrap();
            let mut bytes = vec![1u8; pages.len()];
            pages.write_slice(&bytes, 0).unwrap();

            ram.discard(8 * MIB + 1, 3 * PAGE_SIZE - 2).unwrap();

            pages.read_slice(&mut bytes, 0).unwrap();
            assert!(bytes == [[1; 4096], [0; 4096], [1; 4096]].concat());
        }
    }

    #[test]
    fn overlapping_and_unaligned_layouts_are_refused() {
        for ranges in [[0..4 * MIB, 2 * MIB..6 * MIB], [0..MIB, 2 * MIB..4 * MIB]] {
            assert!(matches!(GuestRam::anonymous(&ranges), Err(Error::Layout(_))));
        }
    }
}
