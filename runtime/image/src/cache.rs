//! The content that all images share: unpacked chunks under their digests, and layers' indexes.
//!
//! Whatever is here can be fetched again, so it is never flushed and may be evicted at any moment.
//! A crash can leave a damaged file, which is why a chunk is checked whenever it is read.

use std::fs::{self, File, Metadata};
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

use crate::error::Context;
use crate::{Digest, Result, files};

const BLOCK: u64 = 4096;
/// A file's time of change tells when it was last used, to within this.
const COARSE: Duration = Duration::from_secs(60);
/// A file that has not been written to for this long was left by a crash.
const ABANDONED: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Cache {
    dir: PathBuf,
    limit: u64,
}

fn age(metadata: &Metadata) -> Duration {
    metadata.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

impl Cache {
    pub fn new(dir: &Path, limit: u64) -> Result<Self> {
        let dir = dir.join("content-1");
        ["chunks", "indexes", "new"]
            .iter()
            .try_for_each(|name| files::make_dir(&dir.join(name)))?;
        Ok(Self { dir, limit })
    }

    pub fn limit(&self) -> u64 {
        self.limit
    }

    pub fn chunk_path(&self, digest: &Digest) -> PathBuf {
        let hex = digest.hex();
        self.dir.join("chunks").join(&hex[..2]).join(hex)
    }

    pub fn index_path(&self, key: &Digest) -> PathBuf {
        self.dir.join("indexes").join(key.hex())
    }

    /// It may still turn out to be damaged, but not in the way that a crash usually leaves.
    pub fn has(&self, digest: &Digest, len: u32) -> bool {
        fs::metadata(self.chunk_path(digest)).is_ok_and(|file| file.len() == u64::from(len))
    }

    /// Puts a chunk last in line for eviction.
    pub fn touch(&self, digest: &Digest) {
        let _ = File::open(self.chunk_path(digest))
            .and_then(|file| file.set_modified(SystemTime::now()));
    }

    /// Opens a file of the cache, which counts as using it.
    pub fn open(path: &Path) -> Option<File> {
        let file = File::open(path).ok()?;
        if age(&file.metadata().ok()?) > COARSE {
            let _ = file.set_modified(SystemTime::now());
        }
        Some(file)
    }

    pub fn get(&self, digest: &Digest) -> Option<Vec<u8>> {
        let path = self.chunk_path(digest);
        let mut bytes = Vec::new();
        if Self::open(&path)?.read_to_end(&mut bytes).is_ok() && Digest::of(&bytes) == *digest {
            return Some(bytes);
        }
        log::warn!("{path:?} is damaged, and is fetched again");
        let _ = fs::remove_file(path);
        None
    }

    pub fn put(&self, digest: &Digest, bytes: &[u8]) -> Result<()> {
        let path = self.chunk_path(digest);
        if self.has(digest, bytes.len() as u32) {
            self.touch(digest);
            return Ok(());
        }
        let mut file = self.draft()?;
        file.write_all(bytes).cannot(format_args!("write to the image cache {:?}", self.dir))?;
        self.keep(file, &path).map(drop)
    }

    pub fn draft(&self) -> Result<NamedTempFile> {
        let dir = self.dir.join("new");
        let make =
            || NamedTempFile::new_in(&dir).cannot(format_args!("write to the image cache {dir:?}"));
        make().or_else(|_| files::make_dir(&dir).and_then(|()| make()))
    }

    pub fn keep(&self, draft: NamedTempFile, path: &Path) -> Result<File> {
        let action = format_args!("write {path:?}");
        let len = draft.as_file().metadata().cannot(action)?.len().next_multiple_of(BLOCK);
        // Counted first, so that a crash leaves the count too high. The next sweep corrects it.
        let ledger = self.ledger()?;
        let mut used = self.read_ledger(&ledger);
        if used.saturating_add(len) > self.limit {
            used = self.sweep((self.limit / 10 * 9).saturating_sub(len), |_| true).1;
        }
        ledger.write_all_at(&(used + len).to_le_bytes(), 0).cannot(action)?;
        draft.persist(path).or_else(|failed| {
            files::make_dir(path.parent().expect("it is in the cache"))?;
            failed.file.persist(path).cannot(action)
        })
    }

    fn ledger(&self) -> Result<File> {
        files::exclusive(&self.dir.join("used"))
    }

    fn read_ledger(&self, ledger: &File) -> u64 {
        let mut count = [0; 8];
        match ledger.read_exact_at(&mut count, 0) {
            Ok(()) => u64::from_le_bytes(count),
            Err(_) => self.sweep(u64::MAX, |_| true).1,
        }
    }

    /// Removes what is not `wanted`, and what is over the limit. Returns the bytes freed and left.
    pub fn collect(&self, wanted: impl Fn(&Path) -> bool) -> Result<(u64, u64)> {
        let ledger = self.ledger()?;
        let (freed, used) = self.sweep(self.limit, wanted);
        ledger
            .write_all_at(&used.to_le_bytes(), 0)
            .cannot(format_args!("write to {:?}", self.dir))?;
        Ok((freed, used))
    }

    /// Keeps the wanted files that were used last, up to `room` bytes. Indexes go last: without its
    /// index, a layer may have to be downloaded whole.
    fn sweep(&self, room: u64, wanted: impl Fn(&Path) -> bool) -> (u64, u64) {
        for entry in fs::read_dir(self.dir.join("new")).into_iter().flatten().flatten() {
            if entry.metadata().is_ok_and(|metadata| age(&metadata) > ABANDONED) {
                let _ = fs::remove_file(entry.path());
            }
        }
        let chunks =
            files::list(&self.dir.join("chunks")).into_iter().flat_map(|dir| files::list(&dir));
        let indexes = files::list(&self.dir.join("indexes")).into_iter();
        let found = chunks.map(|path| (false, path)).chain(indexes.map(|path| (true, path)));
        let mut all: Vec<_> = found
            .filter_map(|(is_index, path)| {
                let metadata = fs::symlink_metadata(&path).ok()?;
                let rank = (is_index, metadata.mtime(), metadata.mtime_nsec());
                Some((rank, metadata.len().next_multiple_of(BLOCK), path))
            })
            .collect();
        all.sort_unstable();
        let (mut freed, mut used, mut is_full) = (0, 0, false);
        for (_, len, path) in all.into_iter().rev() {
            let is_wanted = wanted(&path);
            is_full |= is_wanted && used + len > room;
            if (is_full || !is_wanted) && fs::remove_file(path).is_ok() {
                freed += len;
            } else {
                used += len;
            }
        }
        (freed, used)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(cache: &Cache, number: u32) -> Digest {
        let bytes = number.to_le_bytes().repeat(1024);
        let digest = Digest::of(&bytes);
        cache.put(&digest, &bytes).unwrap();
        digest
    }

    #[test]
    fn a_damaged_chunk_is_dropped_and_never_returned() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::new(dir.path(), 1 << 20).unwrap();
        let digest = put(&cache, 1);
        assert_eq!(cache.get(&digest).unwrap().len(), 4096);
        fs::write(cache.chunk_path(&digest), [0; 4096]).unwrap();
        assert_eq!((cache.get(&digest), cache.has(&digest, 4096)), (None, false));
    }

    #[test]
    fn what_was_used_last_stays() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::new(dir.path(), 4 * BLOCK).unwrap();
        let digests = [0, 1, 2, 3].map(|number| {
            let digest = put(&cache, number);
            let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(number.into());
            File::open(cache.chunk_path(&digest)).unwrap().set_modified(long_ago).unwrap();
            digest
        });
        cache.get(&digests[0]).unwrap();
        put(&cache, 4);
        assert_eq!(digests.map(|digest| cache.has(&digest, 4096)), [true, false, false, true]);
    }

    #[test]
    fn many_writers_together_keep_to_the_limit() {
        let dir = tempfile::tempdir().unwrap();
        let cache = &Cache::new(dir.path(), 20 * BLOCK).unwrap();
        std::thread::scope(|scope| {
            for writer in 0..4 {
                scope.spawn(move || {
                    (0..100).for_each(|number| _ = put(cache, writer * 50 + number))
                });
            }
        });
        let (freed, used) = cache.collect(|_| true).unwrap();
        assert!(freed == 0 && (1..=20 * BLOCK).contains(&used), "{freed} {used}");
    }
}
