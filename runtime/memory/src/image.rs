//! A checkpoint's memory: frames end to end, and an index. A frame that an earlier checkpoint has
//! can stay in that one's file, which then is a further *part* of this one.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};

use serde::{Deserialize, Serialize};

use crate::chunk::{self, CHUNK_SIZE, Chunk, Frame, Mask, Packer, Unpacker};
use crate::{Error, GoOn, GuestRam};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
    /// Its part and its offset there, unless it is the next frame of part 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    earlier: Option<(u16, u64)>,
}

impl PageIndex {
    /// How many files it needs.
    pub fn parts(&self) -> usize {
        1 + self.placed().map(|(_, part, _)| usize::from(part)).max().unwrap_or(0)
    }

    /// Checks every page, as loading would.
    pub fn check(&self, parts: &[File]) -> Result<(), Error> {
        self.unpack(parts, u64::MAX, |_, _| ())
    }

    fn placed(&self) -> impl Iterator<Item = (&Entry, u16, u64)> {
        let mut end = 0;
        self.frames.iter().map(move |entry| {
            let (part, offset) = entry.earlier.unwrap_or((0, end));
            end += if entry.earlier.is_some() { 0 } else { u64::from(entry.len) };
            (entry, part, offset)
        })
    }

    fn unpack(
        &self,
        parts: &[File],
        ram: u64,
        mut each: impl FnMut(&Entry, &Chunk),
    ) -> Result<(), Error> {
        let (mut copy, mut unpacker) = (Chunk::new(), Unpacker::new(self.seed)?);
        for (entry @ &Entry { at, mask, len, ref hashes, .. }, part, offset) in self.placed() {
            let is_inside = at.is_multiple_of(CHUNK_SIZE) && at < ram;
            let is_right = is_inside && hashes.len() == 8 * mask.count_ones() as usize;
            let Some(file) = parts.get(usize::from(part)).filter(|_| is_right) else {
                return Err(Error::Damaged { offset, problem: "its index is wrong" });
            };
            let hashes = hashes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
            let wanted = chunk::pages(mask).zip(hashes);
            unpacker.unpack(file, Frame { offset, len, mask }, wanted, &mut copy)?;
            each(entry, &copy);
        }
        Ok(())
    }
}

impl GuestRam {
    /// Writes every page that is not zero, offloaded ones included. The guest must be still.
    pub fn save(&self, file: &File, go_on: GoOn<'_>) -> Result<PageIndex, Error> {
        Ok(self.save_since(None, file, go_on)?.0)
    }

    /// The same without what `earlier` has. Also returns which of that one's parts follow `file`.
    pub fn save_since(
        &self,
        earlier: Option<&PageIndex>,
        file: &File,
        go_on: GoOn<'_>,
    ) -> Result<(PageIndex, Vec<u16>), Error> {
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

        let seed = earlier.map_or_else(chunk::new_seed, |it| Ok(it.seed)).map_err(failed())?;
        let known: HashMap<_, _> =
            earlier.iter().flat_map(|it| it.placed()).map(|it| (it.0.at, it)).collect();
        let (mut frames, mut kept) = (Vec::new(), Vec::new());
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
            let hash = |page| chunk::hash(copy.page(page), seed).to_le_bytes();
            let hashes: Vec<u8> = chunk::pages(mask).flat_map(hash).collect();
            match known.get(&at) {
                Some(&(same, part, offset)) if same.mask == mask && same.hashes == hashes => {
                    let place = kept.iter().position(|&it| it == part).unwrap_or_else(|| {
                        kept.push(part);
                        kept.len() - 1
                    });
                    let earlier = Some((place as u16 + 1, offset));
                    frames.push(Entry { at, mask, len: same.len, hashes, earlier });
                }
                _ if mask == 0 => {}
                _ => {
                    let frame = packer.pack(&copy, mask).map_err(failed())?;
                    output.write_all(frame).map_err(failed())?;
                    frames.push(Entry { at, mask, len: frame.len() as u32, hashes, earlier: None });
                }
            }
        }
        output.flush().map_err(failed())?;
        Ok((PageIndex { seed, frames }, kept))
    }

    /// Fills RAM that is still all zeros, and checks every page on the way.
    pub fn load(&self, file: &File, index: &PageIndex) -> Result<(), Error> {
        self.load_parts(std::slice::from_ref(file), index)
    }

    pub fn load_parts(&self, parts: &[File], index: &PageIndex) -> Result<(), Error> {
        let write = |entry: &Entry, copy: &Chunk| copy.write(&self.mapping, entry.at, entry.mask);
        index.unpack(parts, self.mapping.all().end, write)
    }
}
