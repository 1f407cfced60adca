//! Transparent huge pages, without losing small frees to them.
//!
//! Discarding part of a huge page only unmaps that part: the host gets it back under memory
//! pressure at best, and khugepaged fills the hole again. So a huge page is split before a part of
//! it is discarded, and stays split until the guest frees all of it.
//!
//! All of this is advice, which a host without huge pages refuses harmlessly.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Mutex;

use rustix::mm::Advice;

use crate::mapping::Mapping;
use crate::{HUGE_PAGE_SIZE, PAGE_SIZE, lock};

/// Each page kept split can cost two of the 65,530 mappings that a process may have.
const MAX_KEPT_SPLIT: usize = 8192;

pub(crate) struct HugePages {
    /// Offsets of the huge pages that khugepaged is told to leave alone.
    split: Mutex<BTreeSet<u64>>,
}

impl HugePages {
    pub fn enable(mapping: &Mapping) -> Self {
        let _ = mapping.advise(mapping.all(), Advice::LinuxHugepage);
        Self { split: Mutex::default() }
    }

    /// Has untouched memory come in small pages, until the guest frees a whole huge one.
    pub fn keep_small(&self, mapping: &Mapping, pages: Range<u64>) {
        let mut split = lock(&self.split);
        let starts = starts(&(pages.start..pages.end.min(mapping.all().end)));
        starts.for_each(|start| keep_split(&mut split, mapping, start));
    }

    pub fn before_discard(&self, mapping: &Mapping, pages: &Range<u64>) {
        let mut split = lock(&self.split);
        for start in starts(pages) {
            let huge = start..start + HUGE_PAGE_SIZE;
            if pages.start <= huge.start && huge.end <= pages.end {
                if split.remove(&start) {
                    let _ = mapping.advise(huge, Advice::LinuxHugepage);
                }
            } else if !split.contains(&start) {
                keep_split(&mut split, mapping, start);
                // Ageing part of a huge page is the one way to have it split at once.
                let page = pages.start.max(start);
                let _ = mapping.advise(page..page + PAGE_SIZE, Advice::LinuxCold);
            }
        }
    }
}

/// Where the huge pages that `pages` touches start.
fn starts(pages: &Range<u64>) -> impl Iterator<Item = u64> + use<> {
    (pages.start - pages.start % HUGE_PAGE_SIZE..pages.end).step_by(HUGE_PAGE_SIZE as usize)
}

fn keep_split(split: &mut BTreeSet<u64>, mapping: &Mapping, start: u64) {
    if split.len() < MAX_KEPT_SPLIT {
        split.insert(start);
        let _ = mapping.advise(start..start + HUGE_PAGE_SIZE, Advice::LinuxNoHugepage);
    }
}
