//! A checkpoint's memory: frames end to end, and an index. It depends on no other file.

use std::fs::File;
use std::io::{BufWriter, Write};

use serde::{Deserialize, Serialize};

use crate::chunk::{self, CHUNK_SIZE, Chunk, Frame, Mask, Packer, Unpacker};
use crate::{Error, GoOn, GuestRam};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PageIndex {
    seed: u64,
    frames: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    /// Where its chunk starts in RAM, with the ranges of RAM laid end to end.
    at: u64,
    mask: Mask,
    len: u32,
    /// Eight little-endian bytes for each page.
    #[serde(with = "serde_bytes")]
    hashes: Vec<u8>,
}

impl GuestRam {
    /// Writes every page that is not zero, offloaded ones included. The guest must be still.
    pub fn save(&self, file: &File, go_on: GoOn<'_>) -> Result<PageIndex, Error> {
        let failed = || Error::during("write the guest's memory");
        // Held throughout, so that no page comes back from the store unseen.
        let elsewhere = &mut *self.elsewhere();
        let mapped = elsewhere.extents.within(self.mapping.all()).map(|(span, _)| span);
        let mut chunks = chunk::by_chunk(self.private_runs()?.into_iter().chain(mapped));
        for start in
            elsewhere.store.iter().flat_map(|store| store.absent_chunks(self.mapping.all()))
        {
            chunks.entry(start).or_default();
        }

        let mut index =
            PageIndex { seed: chunk::new_seed().map_err(failed())?, frames: Vec::new() };
        let (mut copy, mut packer) = (Chunk::new(), Packer::new()?);
        let mut output = BufWriter::with_capacity(1 << 20, file);
        for (at, mut mask) in chunks {
            if !go_on() {
                return Err(Error::Interrupted);
            }
            copy.read(&self.mapping, at, mask);
            if let Some(store) = &mut elsewhere.store {
                let absent = store.absent(at);
                store.read(at, absent, &mut copy)?;
                mask |= absent;
            }
            let mask = copy.without_zeros(mask);
            if mask != 0 {
                let frame = packer.pack(&copy, mask).map_err(failed())?;
                output.write_all(frame).map_err(failed())?;
                let hash = |page| chunk::hash(copy.page(page), index.seed).to_le_bytes();
                let hashes = chunk::pages(mask).flat_map(hash).collect();
                index.frames.push(Entry { at, mask, len: frame.len() as u32, hashes });
            }
        }
        output.flush().map_err(failed())?;
        Ok(index)
    }

    /// Fills RAM that is still all zeros, and checks every page on the way.
    pub fn load(&self, file: &File, index: &PageIndex) -> Result<(), Error> {
        let (mut copy, mut unpacker, mut offset) = (Chunk::new(), Unpacker::new(index.seed)?, 0);
        for &Entry { at, mask, len, ref hashes } in &index.frames {
            let is_inside = at.is_multiple_of(CHUNK_SIZE) && at < self.mapping.all().end;
            if !is_inside || hashes.len() != 8 * mask.count_ones() as usize {
                return Err(Error::Damaged { offset, problem: "its index is wrong" });
            }
            let hashes = hashes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
            let wanted = chunk::pages(mask).zip(hashes);
            unpacker.unpack(file, Frame { offset, len, mask }, wanted, &mut copy)?;
            copy.write(&self.mapping, at, mask);
            offset += u64::from(len);
        }
        Ok(())
    }
}
