//! The pages of a template that a start needs. Mapping them together spares an exit for each.

use std::ops::Range;

use rustix::mm::Advice;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryRegion;

use crate::pagemap;
use crate::{Error, GuestRam, PAGE_SIZE};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Footprint {
    written: Vec<Range<u64>>,
    mapped: Vec<Range<u64>>,
}

impl GuestRam {
    /// What the guest has used of its template so far.
    pub fn footprint(&self) -> Result<Footprint, Error> {
        let mapped = pagemap::mapped_runs(&self.mapping).map_err(Error::Measure)?;
        let written = self.private_runs()?;
        Ok(Footprint { written: self.in_extents(&written), mapped: self.in_extents(&mapped) })
    }

    /// Copies the pages that were written, and returns the guest addresses of all that were used.
    /// No byte changes, so a wrong footprint costs only time and memory.
    pub fn populate(&self, footprint: &Footprint) -> Vec<Range<u64>> {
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
