//! The unit in which memory is stored: some of sixteen neighbouring pages, as one zstd frame.
//!
//! Larger frames would compress a little better, and make each page dearer to bring back.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use xxhash_rust::xxh3::xxh3_64_with_seed;
use zstd::bulk::{Compressor, Decompressor};

use crate::mapping::Mapping;
use crate::{Error, PAGE_SIZE, push_run};

pub const PAGES: usize = 16;
pub const CHUNK_SIZE: u64 = PAGES as u64 * PAGE_SIZE;
const PAGE: usize = PAGE_SIZE as usize;
/// Room for what zstd makes of a chunk that it cannot compress.
const MAX_FRAME: usize = CHUNK_SIZE as usize + 1024;

/// A set of the pages of one chunk.
pub type Mask = u16;

pub fn pages(mask: Mask) -> impl Iterator<Item = usize> {
    (0..PAGES).filter(move |page| mask & 1 << page != 0)
}

pub fn mask_of(pages: impl Iterator<Item = usize>) -> Mask {
    pages.fold(0, |mask, page| mask | 1 << page)
}

pub fn start_of(offset: u64) -> u64 {
    offset - offset % CHUNK_SIZE
}

/// The pages of the chunk at `start` that lie in `span`.
pub fn part_in(start: u64, span: &Range<u64>) -> Mask {
    let below =
        |offset: u64| (1u32 << (offset.saturating_sub(start).min(CHUNK_SIZE) / PAGE_SIZE)) - 1;
    (below(span.end) & !below(span.start)) as Mask
}

/// The places of the pages in `mask`, in the chunk at `start`.
pub fn runs(start: u64, mask: Mask) -> Vec<Range<u64>> {
    let mut runs = Vec::new();
    for page in pages(mask).map(|page| start + page as u64 * PAGE_SIZE) {
        push_run(&mut runs, page..page + PAGE_SIZE);
    }
    runs
}

/// The pages of `spans`, by the start of their chunk.
pub fn by_chunk(spans: impl IntoIterator<Item = Range<u64>>) -> BTreeMap<u64, Mask> {
    let mut chunks = BTreeMap::new();
    for span in spans {
        for start in (start_of(span.start)..span.end).step_by(CHUNK_SIZE as usize) {
            *chunks.entry(start).or_default() |= part_in(start, &span);
        }
    }
    chunks
}

/// Tells pages apart and checks them. The seed is secret, so a guest cannot aim for a collision.
pub fn hash(page: &[u8], seed: u64) -> u64 {
    xxh3_64_with_seed(page, seed)
}

pub fn new_seed() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// A copy of a chunk, which the guest cannot change.
pub struct Chunk(Box<[u8]>);

impl Chunk {
    pub fn new() -> Self {
        Self(vec![0; CHUNK_SIZE as usize].into())
    }

    pub fn page(&self, page: usize) -> &[u8] {
        &self.0[page * PAGE..][..PAGE]
    }

    /// The bytes at `span` of the mapping.
    pub fn bytes(&self, span: &Range<u64>) -> &[u8] {
        &self.0[(span.start % CHUNK_SIZE) as usize..][..(span.end - span.start) as usize]
    }

    pub fn bytes_mut(&mut self, span: &Range<u64>) -> &mut [u8] {
        &mut self.0[(span.start % CHUNK_SIZE) as usize..][..(span.end - span.start) as usize]
    }

    pub fn read(&mut self, mapping: &Mapping, start: u64, mask: Mask) {
        for run in runs(start, mask) {
            mapping.slice(run.clone()).copy_to(&mut self.0[(run.start - start) as usize..]);
        }
    }

    pub fn write(&self, mapping: &Mapping, start: u64, mask: Mask) {
        for run in runs(start, mask) {
            mapping.slice(run.clone()).copy_from(self.bytes(&run));
        }
    }

    pub fn without_zeros(&self, mask: Mask) -> Mask {
        mask_of(pages(mask).filter(|&page| self.page(page) != [0; PAGE]))
    }
}

pub struct Packer {
    compressor: Compressor<'static>,
    plain: Vec<u8>,
    frame: Vec<u8>,
}

impl Packer {
    pub fn new() -> Result<Self, Error> {
        let compressor = Compressor::new(1).map_err(Error::during("start zstd"))?;
        Ok(Self { compressor, plain: Vec::new(), frame: Vec::with_capacity(MAX_FRAME) })
    }

    pub fn pack(&mut self, chunk: &Chunk, mask: Mask) -> io::Result<&[u8]> {
        let plain = match &runs(0, mask)[..] {
            [only] => chunk.bytes(only),
            runs => {
                self.plain.clear();
                runs.iter().for_each(|run| self.plain.extend(chunk.bytes(run)));
                &self.plain
            }
        };
        self.compressor.compress_to_buffer(plain, &mut self.frame)?;
        Ok(&self.frame)
    }
}

/// Where a frame lies in a file, and which pages it holds.
#[derive(Clone, Copy, Default)]
pub struct Frame {
    pub offset: u64,
    pub len: u32,
    pub mask: Mask,
}

pub struct Unpacker {
    decompressor: Decompressor<'static>,
    plain: Vec<u8>,
    frame: Vec<u8>,
    seed: u64,
}

impl Unpacker {
    pub fn new(seed: u64) -> Result<Self, Error> {
        let decompressor = Decompressor::new().map_err(Error::during("start zstd"))?;
        let plain = Vec::with_capacity(CHUNK_SIZE as usize);
        Ok(Self { decompressor, plain, frame: Vec::new(), seed })
    }

    /// Puts each `wanted` page of `frame` into `chunk`, if it has the hash that comes with it.
    pub fn unpack(
        &mut self,
        file: &File,
        frame: Frame,
        wanted: impl Iterator<Item = (usize, u64)>,
        chunk: &mut Chunk,
    ) -> Result<(), Error> {
        let damaged = |problem| Error::Damaged { offset: frame.offset, problem };
        self.frame.resize((frame.len as usize).min(MAX_FRAME), 0);
        file.read_exact_at(&mut self.frame, frame.offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged("it is cut short"),
            _ => Error::during("read the stored memory")(error),
        })?;
        let len = self.decompressor.decompress_to_buffer(&self.frame, &mut self.plain);
        if len.ok() != Some(frame.mask.count_ones() as usize * PAGE) {
            return Err(damaged("a page fails its checksum"));
        }
        for (page, expected) in wanted {
            let before = (frame.mask & ((1 << page) - 1)).count_ones() as usize;
            let bytes = &self.plain[before * PAGE..][..PAGE];
            if hash(bytes, self.seed) != expected {
                return Err(damaged("a page fails its checksum"));
            }
            chunk.0[page * PAGE..][..PAGE].copy_from_slice(bytes);
        }
        Ok(())
    }
}
