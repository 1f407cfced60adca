//! A template's memory: a sparse file, which every guest that starts from it maps copy-on-write.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::chunk::{self, Chunk};
use crate::{Error, GuestRam, HUGE_PAGE_SIZE, Layout, push_run};

/// The huge pages that hold anything. The others stay anonymous, and so can be huge on the host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Base(Vec<Range<u64>>);

impl GuestRam {
    /// Writes RAM that has only ever been anonymous to an empty file. The guest must be still.
    pub fn write_base(&self, file: &File) -> Result<Base, Error> {
        let (mut used, mut copy) = (Vec::new(), Chunk::new());
        for (start, mask) in chunk::by_chunk(self.private_runs()?) {
            copy.read(&self.mapping, start, mask);
            for run in chunk::runs(start, copy.without_zeros(mask)) {
                let written = file.write_all_at(copy.bytes(&run), run.start);
                written.map_err(Error::during("write the guest's memory"))?;
                let huge = start - start % HUGE_PAGE_SIZE;
                push_run(&mut used, huge..huge + HUGE_PAGE_SIZE);
            }
        }
        let len = used.last().map_or(0, |last| last.end);
        file.set_len(len).map_err(Error::during("write the guest's memory"))?;
        Ok(Base(used))
    }

    /// RAM that starts as what [`GuestRam::write_base`] wrote. The file must never change.
    pub fn over_base(ranges: &[Range<u64>], file: &File, base: &Base) -> Result<Self, Error> {
        let layout = Layout(base.0.iter().map(|span| (span.clone(), 0)).collect());
        Self::over_layers(ranges, std::slice::from_ref(file), &layout)
    }
}
