//! The pages of a template that a start needs. Mapping them together spares an exit for each.

use std::ops::Range;

use rustix::mm::Advice;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryRegion;

use crate::pagemap;
use crate::{Backing, Error, GuestRam, HUGE_PAGE_SIZE, PAGE_SIZE, push_run};

/// How far from an earlier start's free pages a later one is expected to take its own.
const NEAR: u64 = 2 * HUGE_PAGE_SIZE;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Footprint {
    written: Vec<Range<u64>>,
    mapped: Vec<Range<u64>>,
    /// Free memory around what it took. A start uses a few pages from each of several huge ones.
    sparse: Vec<Range<u64>>,
}

impl GuestRam {
    /// What the guest has used of its template so far.
    pub fn footprint(&self) -> Result<Footprint, Error> {
        let mapped = pagemap::mapped_runs(&self.mapping).map_err(Error::Measure)?;
        let written = self.private_runs()?;
        let mut sparse = Vec::new();
        for taken in written.iter().flat_map(|run| self.elsewhere().extents.gaps(run.clone())) {
            push_run(&mut sparse, taken.start.saturating_sub(NEAR)..taken.end + NEAR);
        }
        let (written, mapped) = (self.in_extents(&written), self.in_extents(&mapped));
        Ok(Footprint { written, mapped, sparse })
    }

    /// Copies the pages that were written, and returns the guest addresses of all that were used.
    /// No byte changes, so a wrong footprint costs only time and memory.
    pub fn populate(&self, footprint: &Footprint) -> Vec<Range<u64>> {
        if let Backing::Anonymous(huge) = &self.backing {
            for span in footprint.sparse.iter().filter(|span| !span.is_empty()) {
                let gaps = self.elsewhere().extents.gaps(span.clone());
                gaps.into_iter().for_each(|gap| huge.keep_small(&self.mapping, gap));
            }
        }
        for span in self.in_extents(&footprint.written) {
            // It takes Linux 5.14.
            let _ = self.mapping.advise(span, Advice::LinuxPopulateWrite);
        }
        let low = self.regions[0].len();
        let spans = self.in_extents(&footprint.mapped).into_iter().filter(|span| span.end <= low);
        let base = self.regions[0].start_addr().0;
        spans.map(|span| base + span.start..base + span.end).collect()
    }

    fn in_extents(&self, spans: &[Range<u64>]) -> Vec<Range<u64>> {
        let is_pages = |span: &&Range<u64>| {
            !span.is_empty() && (span.start | span.end).is_multiple_of(PAGE_SIZE)
        };
        let extents = &self.elsewhere().extents;
        let parts = spans.iter().filter(is_pages).flat_map(|span| extents.within(span.clone()));
        parts.map(|(part, _)| part).collect()
    }
}
