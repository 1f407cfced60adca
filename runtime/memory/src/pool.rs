//! The pages that the guests of one sharing group have in common.
//!
//! A group is a directory. `pages` only ever grows, so a member can map it copy-on-write, and
//! `index` holds a seed and then the hash of each page. Each member lists the hashes of its own
//! pages in a file of its own, and a page enters the pool once a second member has it too. A hash
//! only nominates a page: it is compared in full before a member gives up its own copy.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::chunk::{self, Chunk};
use crate::{Error, GoOn, GuestRam, PAGE_SIZE};

/// A full pool takes no more pages, until its last member has left.
const MAX_PAGES: usize = (8 << 30) / PAGE_SIZE as usize;
/// A single page is not worth a mapping.
pub(crate) const MIN_RUN: usize = 2;
const LIST_PREFIX: &str = "member-";

pub struct Pool {
    dir: PathBuf,
    list: PathBuf,
    pub(crate) pages: File,
    index: File,
    seed: u64,
    /// The directory, which each member keeps a shared lock on.
    _membership: File,
}

/// Pages of RAM that the pool seems to have, from `offset` in its file.
pub(crate) struct Match {
    pub span: Range<u64>,
    pub offset: u64,
}

/// A place in RAM, and the hash of the page there.
type Page = (u64, u64);

impl Pool {
    pub fn join(dir: &Path, member: &str) -> io::Result<Self> {
        let membership = loop {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            let held = match File::open(dir) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                held => held?,
            };
            held.lock_shared()?;
            // The last member may have removed it meanwhile.
            if fs::metadata(dir)
                .is_ok_and(|now| held.metadata().is_ok_and(|m| m.ino() == now.ino()))
            {
                break held;
            }
        };
        let (pages, index) = (open(&dir.join("pages"))?, open(&dir.join("index"))?);
        index.lock()?;
        if index.metadata()?.len() < 8 {
            index.write_all_at(&chunk::new_seed()?.to_le_bytes(), 0)?;
        }
        let mut seed = [0; 8];
        index.read_exact_at(&mut seed, 0)?;
        index.unlock()?;
        let (list, seed) = (dir.join(format!("{LIST_PREFIX}{member}")), u64::from_le_bytes(seed));
        Ok(Self { dir: dir.to_owned(), list, pages, index, seed, _membership: membership })
    }

    /// Whether `dir` holds a pool, and nothing else.
    pub fn is_at(dir: &Path) -> bool {
        let is_ours = |entry: io::Result<fs::DirEntry>| {
            let name = entry.map(|it| it.file_name()).unwrap_or_default();
            name == "pages" || name == "index" || name.to_string_lossy().starts_with(LIST_PREFIX)
        };
        dir.join("index").is_file() && fs::read_dir(dir).is_ok_and(|mut all| all.all(is_ours))
    }

    /// Clears up after a member whose process has ended. The last one takes the pool with it.
    pub fn leave(dir: &Path, member: &str) -> io::Result<()> {
        let _ = fs::remove_file(dir.join(format!("{LIST_PREFIX}{member}")));
        match File::open(dir) {
            Ok(held) if held.try_lock().is_ok() && held.metadata()?.nlink() > 0 => {
                fs::remove_dir_all(dir)
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Adds what `ram` has in common with another member, and returns what the pool then has of it.
    /// The guest may be running.
    pub(crate) fn offer(&self, ram: &GuestRam, go_on: GoOn<'_>) -> Result<Vec<Match>, Error> {
        let failed = || Error::during("write to the sharing group's pool");
        let (mut own, mut copy) = (Vec::<Page>::new(), Chunk::new());
        for (start, mask) in chunk::by_chunk(ram.private_runs()?) {
            if !go_on() {
                return Err(Error::Interrupted);
            }
            copy.read(&ram.mapping, start, mask);
            let page = |n| (start + n as u64 * PAGE_SIZE, chunk::hash(copy.page(n), self.seed));
            own.extend(chunk::pages(copy.without_zeros(mask)).map(page));
        }
        let common = self.compare_lists(&own).map_err(failed())?;

        while let Err(error) = self.index.try_lock() {
            match error {
                TryLockError::WouldBlock if go_on() => {
                    std::thread::sleep(Duration::from_millis(10))
                }
                TryLockError::WouldBlock => return Err(Error::Interrupted),
                TryLockError::Error(error) => return Err(failed()(error)),
            }
        }
        let pooled = self.append(ram, &own, common);
        let pooled = self.index.unlock().and(pooled).map_err(failed())?;
        // Only clean pages can leave the page cache.
        self.pages.sync_data().map_err(failed())?;

        Ok(find(&own, &pooled))
    }

    /// Publishes our hashes, and returns those of them that another member has published too.
    fn compare_lists(&self, own: &[Page]) -> io::Result<HashSet<u64>> {
        let list = open(&self.list)?;
        let bytes: Vec<u8> = own.iter().flat_map(|(_, hash)| hash.to_le_bytes()).collect();
        list.write_all_at(&bytes, 0)?;
        list.set_len(bytes.len() as u64)?;

        let own: HashSet<u64> = own.iter().map(|&(_, hash)| hash).collect();
        let mut common = HashSet::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let is_list = entry.file_name().as_encoded_bytes().starts_with(LIST_PREFIX.as_bytes());
            if is_list && entry.path() != self.list {
                let theirs = fs::read(entry.path()).unwrap_or_default();
                common.extend(words(&theirs).filter(|hash| own.contains(hash)));
            }
        }
        Ok(common)
    }

    /// Returns the hash of each page of the pool. The index must be locked.
    fn append(&self, ram: &GuestRam, own: &[Page], mut new: HashSet<u64>) -> io::Result<Vec<u64>> {
        let mut pooled: Vec<u64> = words(&fs::read(self.dir.join("index"))?).skip(1).collect();
        pooled.iter().for_each(|hash| _ = new.remove(hash));
        let before = pooled.len();
        let new: Vec<Page> = own.iter().copied().filter(|(_, hash)| new.contains(hash)).collect();
        let mut bytes = Vec::new();
        let runs = new.chunk_by(|a, b| a.0 + PAGE_SIZE == b.0).filter(|run| run.len() >= MIN_RUN);
        for batch in runs.flat_map(|run| run.chunks(256)) {
            if pooled.len() + batch.len() > MAX_PAGES {
                break;
            }
            bytes.resize(batch.len() * PAGE_SIZE as usize, 0);
            ram.mapping.slice(batch[0].0..batch[0].0 + bytes.len() as u64).copy_to(&mut bytes);
            self.pages.write_all_at(&bytes, pooled.len() as u64 * PAGE_SIZE)?;
            pooled
                .extend(bytes.chunks(PAGE_SIZE as usize).map(|page| chunk::hash(page, self.seed)));
        }
        let added: Vec<u8> = pooled[before..].iter().flat_map(|hash| hash.to_le_bytes()).collect();
        self.index.write_all_at(&added, 8 * (1 + before as u64))?;
        Ok(pooled)
    }

    /// Gives `same` each page of a match that is the same byte for byte: its place, its bytes and its
    /// offset in the pool. The guest must be still.
    pub(crate) fn confirm(
        &self,
        ram: &GuestRam,
        found: &Match,
        mut same: impl FnMut(u64, &[u8], u64),
    ) {
        const STEP: u64 = 16 * PAGE_SIZE;
        let (mut ours, mut theirs) = (Vec::<u8>::new(), Vec::new());
        let offset_of = |place: u64| found.offset + (place - found.span.start);
        for start in found.span.clone().step_by(STEP as usize) {
            let len = STEP.min(found.span.end - start);
            ours.resize(len as usize, 0);
            theirs.resize(len as usize, 0);
            if self.pages.read_exact_at(&mut theirs, offset_of(start)).is_err() {
                break;
            }
            ram.mapping.slice(start..start + len).copy_to(&mut ours);
            let pairs = ours.chunks(PAGE_SIZE as usize).zip(theirs.chunks(PAGE_SIZE as usize));
            for ((ours, theirs), page) in pairs.zip((start..).step_by(PAGE_SIZE as usize)) {
                if ours == theirs {
                    same(page, ours, offset_of(page));
                }
            }
        }
    }
}

/// The runs of pages that follow each other both in RAM and in the pool.
fn find(own: &[Page], pooled: &[u64]) -> Vec<Match> {
    let first: HashMap<u64, usize> = pooled.iter().copied().zip(0..pooled.len()).rev().collect();
    let mut matches = Vec::new();
    for mut run in own.chunk_by(|a, b| a.0 + PAGE_SIZE == b.0) {
        while let Some(&(start, hash)) = run.first() {
            let slot = first.get(&hash).copied().unwrap_or(pooled.len());
            let len =
                run.iter().zip(&pooled[slot..]).take_while(|(page, hash)| page.1 == **hash).count();
            if len >= MIN_RUN {
                let span = start..start + len as u64 * PAGE_SIZE;
                matches.push(Match { span, offset: slot as u64 * PAGE_SIZE });
            }
            run = &run[len.max(1)..];
        }
    }
    matches
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)
}
