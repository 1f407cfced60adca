//! The page store of a running guest: frames in a file, and an index in memory.
//!
//! A page that has come back keeps its place here, so that it is written again only if it changes.
//! That place may be in the sharing group's pool.

use std::collections::BTreeMap;
use std::fs::File;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};

use crate::chunk::{self, Chunk, Frame, Mask, PAGES, Packer, Unpacker};
use crate::pool::Match;
use crate::{Error, PAGE_SIZE, push_run};

/// For how many offloads a chunk that the guest has asked for counts as part of its working set.
const WARM_FOR: u8 = 4;

#[derive(Default)]
struct Entry {
    /// The pages that the store has.
    held: Mask,
    /// Those of them that nothing else has.
    absent: Mask,
    /// Those of them that are in the pool. In place of a frame they have their number there.
    pooled: Mask,
    warmth: u8,
    hashes: [u64; PAGES],
    frames: [u32; PAGES],
}

/// Frames start at whole pages of the file, so that each leaves the page cache by itself.
#[derive(Default)]
struct Space {
    /// Each with the number of its pages that are current.
    frames: Vec<(Frame, u8)>,
    /// Frames with none, by the room that they take.
    vacant: BTreeMap<u64, Vec<u32>>,
    /// Those that have become vacant since the disk last got its blocks back.
    left: Vec<u32>,
    end: u64,
    used: u64,
}

pub struct Store {
    file: File,
    pool: Option<File>,
    seed: u64,
    entries: BTreeMap<u64, Box<Entry>>,
    space: Space,
    unpacker: Unpacker,
    /// Bytes written to the file, ever.
    pub written: u64,
}

impl Space {
    fn room(len: u32) -> u64 {
        u64::from(len).next_multiple_of(PAGE_SIZE)
    }

    fn take(&mut self, len: u32, mask: Mask) -> u32 {
        let room = Self::room(len);
        let id = self.vacant.get_mut(&room).and_then(Vec::pop).unwrap_or_else(|| {
            self.frames.push((Frame { offset: self.end, ..Frame::default() }, 0));
            self.end += room;
            self.frames.len() as u32 - 1
        });
        let slot = &mut self.frames[id as usize];
        *slot = (Frame { offset: slot.0.offset, len, mask }, mask.count_ones() as u8);
        self.used += room;
        id
    }

    fn drop_page(&mut self, id: u32) {
        let (frame, current) = &mut self.frames[id as usize];
        *current -= 1;
        if *current == 0 {
            self.used -= Self::room(frame.len);
            self.vacant.entry(Self::room(frame.len)).or_default().push(id);
            self.left.push(id);
        }
    }
}

impl Entry {
    fn forget(&mut self, mask: Mask, space: &mut Space) {
        let own = self.held & !self.pooled & mask;
        chunk::pages(own).for_each(|page| space.drop_page(self.frames[page]));
        self.pooled &= !mask;
        self.held &= !mask;
        self.absent &= !mask;
    }

    /// The frames that hold the pages in `mask`, each with its share of them.
    fn frames(&self, mask: Mask) -> impl Iterator<Item = (usize, Mask)> {
        let mut mask = mask & !self.pooled;
        std::iter::from_fn(move || {
            let id = self.frames[chunk::pages(mask).next()?];
            let share = chunk::mask_of(chunk::pages(mask).filter(|&page| self.frames[page] == id));
            mask &= !share;
            Some((id as usize, share))
        })
    }
}

impl Store {
    pub fn new(file: File, pool: Option<File>) -> Result<Self, Error> {
        let seed = chunk::new_seed().map_err(Error::during("get random bytes"))?;
        // Reading ahead would bring back page cache that nobody asked for.
        let _ = fadvise(&file, 0, None, Advice::Random);
        let (entries, space) = Default::default();
        Ok(Self { file, pool, seed, entries, space, unpacker: Unpacker::new(seed)?, written: 0 })
    }

    /// Brings the store up to date with the pages in `mask` of the chunk at `start`.
    pub fn write(
        &mut self,
        start: u64,
        mask: Mask,
        copy: &Chunk,
        packer: &mut Packer,
    ) -> Result<(), Error> {
        let failed = || Error::during("write to the page store");
        let entry = self.entries.entry(start).or_default();
        let (filled, mut changed) = (copy.without_zeros(mask), 0);
        for page in chunk::pages(filled) {
            let hash = chunk::hash(copy.page(page), self.seed);
            if entry.held & 1 << page == 0 || entry.hashes[page] != hash {
                entry.hashes[page] = hash;
                changed |= 1 << page;
            }
        }
        entry.forget(changed | mask & !filled, &mut self.space);
        if changed == 0 {
            return Ok(());
        }
        // What was fetched ahead causes no fault, so only a change shows that it is still in use.
        if entry.warmth > 0 {
            entry.warmth = WARM_FOR;
        }
        let frame = packer.pack(copy, changed).map_err(failed())?;
        let id = self.space.take(frame.len() as u32, changed);
        chunk::pages(changed).for_each(|page| entry.frames[page] = id);
        entry.held |= changed;
        // Whole pages spare the file system reading what was there before.
        let mut padded = frame.to_vec();
        padded.resize(Space::room(frame.len() as u32) as usize, 0);
        let written = self.file.write_all_at(&padded, self.space.frames[id as usize].0.offset);
        written.inspect_err(|_| entry.forget(changed, &mut self.space)).map_err(failed())?;
        self.written += padded.len() as u64;
        Ok(())
    }

    /// Gives the blocks of vacant frames back, where the file system can take them.
    pub fn trim(&mut self) {
        let mut left = std::mem::take(&mut self.space.left);
        left.sort_unstable();
        left.dedup();
        let mut holes = Vec::new();
        for (frame, _) in
            left.iter().map(|&id| self.space.frames[id as usize]).filter(|it| it.1 == 0)
        {
            push_run(&mut holes, frame.offset..frame.offset + Space::room(frame.len));
        }
        for hole in holes {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, flags, hole.start, hole.end - hole.start);
        }
    }

    /// Notes that the pool has the page at `place`, which holds `bytes`, at `offset`.
    pub fn refer(&mut self, place: u64, bytes: &[u8], offset: u64) {
        let (start, page) = (chunk::start_of(place), (place / PAGE_SIZE) as usize % PAGES);
        let entry = self.entries.entry(start).or_default();
        entry.forget(1 << page, &mut self.space);
        (entry.held, entry.pooled) = (entry.held | 1 << page, entry.pooled | 1 << page);
        (entry.hashes[page], entry.frames[page]) =
            (chunk::hash(bytes, self.seed), (offset / PAGE_SIZE) as u32);
    }

    /// The pool, with those pages in `mask` that it has, as runs that follow each other there too.
    pub fn pooled(&self, start: u64, mask: Mask) -> impl Iterator<Item = (&File, Match)> {
        let mut runs = Vec::<Match>::new();
        if let Some(entry) = self.entries.get(&start) {
            for page in chunk::pages(entry.pooled & mask) {
                let (place, offset) =
                    (start + page as u64 * PAGE_SIZE, u64::from(entry.frames[page]) * PAGE_SIZE);
                match runs.last_mut() {
                    Some(run)
                        if run.span.end == place
                            && run.offset + (place - run.span.start) == offset =>
                    {
                        run.span.end += PAGE_SIZE;
                    }
                    _ => runs.push(Match { span: place..place + PAGE_SIZE, offset }),
                }
            }
        }
        runs.into_iter().map(|run| (self.pool.as_ref().expect("a page is in it"), run))
    }

    /// Puts the pages in `mask`, which the store must have, into `copy`.
    pub fn read(&mut self, start: u64, mask: Mask, copy: &mut Chunk) -> Result<(), Error> {
        let Some(entry) = self.entries.get(&start) else { return Ok(()) };
        for (id, share) in entry.frames(mask) {
            let frame = self.space.frames[id].0;
            let wanted = chunk::pages(share).map(|page| (page, entry.hashes[page]));
            self.unpacker.unpack(&self.file, frame, wanted, copy)?;
            self.advise(frame, Advice::DontNeed);
        }
        for (pool, Match { span, offset }) in self.pooled(start, mask) {
            let is_read = pool.read_exact_at(copy.bytes_mut(&span), offset).is_ok();
            let mut pages = chunk::pages(chunk::part_in(start, &span));
            if !is_read
                || pages.any(|page| chunk::hash(copy.page(page), self.seed) != entry.hashes[page])
            {
                return Err(Error::Damaged {
                    offset,
                    problem: "a page of the sharing group's pool fails its checksum",
                });
            }
        }
        Ok(())
    }

    /// Has the disk start on what [`Store::read`] will want of a chunk.
    pub fn read_ahead(&self, start: u64) {
        for (id, _) in self.entries.get(&start).iter().flat_map(|entry| entry.frames(entry.absent))
        {
            self.advise(self.space.frames[id].0, Advice::WillNeed);
        }
        for (pool, Match { span, offset }) in self.pooled(start, self.absent(start)) {
            let _ = fadvise(pool, offset, NonZeroU64::new(span.end - span.start), Advice::WillNeed);
        }
    }

    fn advise(&self, frame: Frame, advice: Advice) {
        let _ = fadvise(&self.file, frame.offset, NonZeroU64::new(Space::room(frame.len)), advice);
    }

    pub fn forget(&mut self, span: Range<u64>) {
        for (&start, entry) in self.entries.range_mut(chunk::start_of(span.start)..span.end) {
            entry.forget(chunk::part_in(start, &span), &mut self.space);
        }
    }

    /// Forgets the pages that are not absent, but for those that `kept` names in each chunk.
    pub fn keep_copies(&mut self, kept: impl Fn(u64) -> Mask) {
        for (&start, entry) in &mut self.entries {
            entry.forget(!(entry.absent | kept(start)), &mut self.space);
        }
        if self.space.used == 0 && self.file.set_len(0).is_ok() {
            self.space = Space::default();
        }
    }

    /// Notes that the pages of `span` are leaving RAM.
    pub fn set_absent(&mut self, span: Range<u64>) {
        for (&start, entry) in self.entries.range_mut(chunk::start_of(span.start)..span.end) {
            entry.absent |= entry.held & chunk::part_in(start, &span);
        }
    }

    pub fn set_present(&mut self, start: u64, mask: Mask) {
        self.entries.entry(start).and_modify(|entry| entry.absent &= !mask);
    }

    pub fn absent(&self, start: u64) -> Mask {
        self.entries.get(&start).map_or(0, |entry| entry.absent)
    }

    pub fn absent_chunks(&self, span: Range<u64>) -> impl Iterator<Item = u64> {
        self.entries.range(span).filter(|(_, entry)| entry.absent != 0).map(|(&start, _)| start)
    }

    pub fn warm(&mut self, start: u64) {
        self.entries.entry(start).and_modify(|entry| entry.warmth = WARM_FOR);
    }

    /// Ends an offload.
    pub fn age(&mut self) {
        self.entries.retain(|_, entry| {
            entry.warmth = entry.warmth.saturating_sub(1);
            entry.held != 0
        });
    }

    pub fn working_set(&self) -> impl Iterator<Item = u64> {
        let warm = self.entries.iter().filter(|(_, entry)| entry.warmth > 0 && entry.absent != 0);
        warm.map(|(&start, _)| start)
    }

    /// Bytes of RAM that only the store has, bytes of RAM in its own file, and the bytes that they take.
    pub fn sizes(&self) -> (u64, u64, u64) {
        let bytes = |of: fn(&Entry) -> Mask| {
            self.entries.values().map(|entry| u64::from(of(entry).count_ones()) * PAGE_SIZE).sum()
        };
        (bytes(|entry| entry.absent), bytes(|entry| entry.held & !entry.pooled), self.space.used)
    }
}
