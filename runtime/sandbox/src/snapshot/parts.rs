//! The files in a checkpoint's directory. The inventory names the others by their tag, so replacing
//! it is all that it takes to replace the checkpoint.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;

use rustix::fs::{AtFlags, CWD};

use super::envelope::damaged;
use crate::error::Context;
use crate::id::random_name;
use crate::paths::fd_path;
use crate::{Error, Result};

/// CRIU's name, which Podman looks for.
pub const INVENTORY: &str = "inventory.img";

pub const MEMORY: &str = "memory";
/// The bytes of open files that have no name.
pub const NAMELESS: &str = "files";
/// The inventory, until it is renamed.
const DRAFT: &str = "inventory";
/// What the container's trees held, and the data of their files.
pub const LISTING: &str = "listing";
pub const PACK: &str = "pack";

/// A part with a number is one of an earlier checkpoint, linked here.
pub fn path(dir: &Path, kind: &str, tag: &str, number: usize) -> PathBuf {
    let number = if number == 0 { String::new() } else { format!(".{number}") };
    dir.join(format!("{kind}-{tag}{number}.img"))
}

pub fn is_tag(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Nothing if it is absent.
pub fn open(path: &Path) -> Result<Option<File>> {
    // Opening a FIFO would wait for a writer.
    match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        opened => opened.map(Some).cannot(format_args!("open {path:?}")),
    }
}

/// The first `count` parts of a kind.
pub fn open_all(dir: &Path, kind: &str, tag: &str, count: usize) -> Result<Vec<File>> {
    let open = |number| {
        let path = path(dir, kind, tag, number);
        let name = path.file_name().unwrap_or_default().display();
        open(&path)?.ok_or_else(|| Error::file(dir, damaged(format_args!("{name} is missing"))))
    };
    (0..count).map(open).collect()
}

fn remove(dir: &Path, is_unwanted: impl Fn(&str) -> bool) {
    let unwanted = |entry: io::Result<fs::DirEntry>| {
        let name = entry.ok()?.file_name().into_string().ok()?;
        let (kind, rest) = name.strip_suffix(".img")?.split_once('-')?;
        let tag = rest.split('.').next()?;
        let is_part = [MEMORY, NAMELESS, DRAFT, LISTING, PACK].contains(&kind) && is_tag(tag);
        // A draft's inventory goes last, since it is how the rest is known for one.
        (is_part && is_unwanted(tag)).then(|| (kind == DRAFT, dir.join(&name)))
    };
    let mut all: Vec<_> = fs::read_dir(dir).into_iter().flatten().filter_map(unwanted).collect();
    all.sort();
    all.into_iter().for_each(|(_, path)| _ = fs::remove_file(path));
}

/// A checkpoint that is being written. Dropping it removes that, and keeps an earlier one.
pub struct Draft {
    pub tag: String,
    dir: PathBuf,
    /// The directory, locked against another checkpoint's clearing up.
    held: File,
    is_new_dir: bool,
    files: Vec<File>,
}

impl Draft {
    pub fn new(dir: &Path) -> Result<Self> {
        let action = format!("write a checkpoint in {dir:?}");
        let is_new_dir = !dir.exists();
        DirBuilder::new().recursive(true).mode(0o700).create(dir).cannot(&action)?;
        let held = File::open(dir).cannot(&action)?;
        if let Err(fs::TryLockError::WouldBlock) = held.try_lock() {
            return Err(Error::file(dir, "another checkpoint is being written there; wait for it"));
        }
        // What a command that was killed has left.
        remove(dir, |tag| path(dir, DRAFT, tag, 0).exists());
        let (tag, files) = (random_name()?, Vec::new());
        let mut draft = Self { tag, dir: dir.to_owned(), held, is_new_dir, files };
        for kind in [MEMORY, NAMELESS, DRAFT] {
            draft.add(kind, 0)?;
        }
        Ok(draft)
    }

    pub fn action(&self) -> String {
        format!("write a checkpoint in {:?}", self.dir)
    }

    pub fn add(&mut self, kind: &str, number: usize) -> Result<File> {
        let path = path(&self.dir, kind, &self.tag, number);
        let file = File::options().write(true).create_new(true).mode(0o600).open(path);
        let (copy, file) = file.and_then(|it| Ok((it.try_clone()?, it))).cannot(self.action())?;
        self.files.push(copy);
        Ok(file)
    }

    /// Makes those of an earlier checkpoint's parts that are `kept` the next ones of their kind. They
    /// are hard links where that can be, so either checkpoint can be deleted.
    pub fn adopt(&mut self, kind: &str, earlier: &[File], kept: &[u16]) -> Result<()> {
        for (number, &old) in (1..).zip(kept) {
            let missing =
                || Error::Reported("the monitor has named a part that is not there".into());
            let mut file = earlier.get(usize::from(old)).ok_or_else(missing)?;
            let from = fd_path(file);
            let to = path(&self.dir, kind, &self.tag, number);
            if rustix::fs::linkat(CWD, from, CWD, to, AtFlags::SYMLINK_FOLLOW).is_err() {
                let mut copy = self.add(kind, number)?;
                file.rewind()
                    .and_then(|()| io::copy(&mut file, &mut copy))
                    .cannot(self.action())?;
            }
        }
        Ok(())
    }

    /// Copies what `write` sends down three pipes: the memory, the files without a name, and the
    /// inventory. Were the monitor to write the files, they would count against the container's
    /// memory limit, and on tmpfs could have the VM killed.
    pub fn fill<T>(&self, write: impl FnOnce(&[BorrowedFd<'_>]) -> Result<T>) -> Result<T> {
        let action = self.action();
        thread::scope(|scope| {
            let (mut pipes, mut copies) = (Vec::new(), Vec::new());
            for mut file in &self.files[..3] {
                let (mut reader, writer) = io::pipe().cannot(&action)?;
                let _ = rustix::pipe::fcntl_setpipe_size(&writer, 1 << 20);
                let copy = move || io::copy(&mut reader, &mut file);
                copies.push(thread::Builder::new().spawn_scoped(scope, copy).cannot(&action)?);
                pipes.push(writer);
            }
            let written = write(&pipes.iter().map(AsFd::as_fd).collect::<Vec<_>>());
            drop(pipes);
            // The writer only sees a broken pipe where we see the cause.
            for copy in copies {
                copy.join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                    .cannot(&action)?;
            }
            written
        })
    }

    pub fn commit(mut self) -> Result<()> {
        let action = self.action();
        self.files.iter().chain([&self.held]).try_for_each(File::sync_all).cannot(&action)?;
        fs::rename(path(&self.dir, DRAFT, &self.tag, 0), self.dir.join(INVENTORY))
            .cannot(&action)?;
        self.files.clear();
        self.is_new_dir = false;
        self.held.sync_all().cannot(&action)?;
        remove(&self.dir, |tag| tag != self.tag);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.files.is_empty() {
            remove(&self.dir, |tag| tag == self.tag);
        }
        if self.is_new_dir {
            let _ = fs::remove_dir(&self.dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_clears_away_an_abandoned_one_and_leaves_nothing_itself() {
        let (dir, _alone) = (tempfile::tempdir().unwrap(), crate::sys::FORKING.lock());
        let kept = ["inventory.img", "memory-0123456789abcdef.img", "notes-0123456789abcdee.img"];
        kept.iter().for_each(|name| fs::write(dir.path().join(name), "").unwrap());
        let mut abandoned = Draft::new(dir.path()).unwrap();
        abandoned.adopt(PACK, &[File::open(dir.path().join(kept[1])).unwrap()], &[0]).unwrap();
        abandoned.files.clear();
        drop(abandoned);

        drop(Draft::new(dir.path()).unwrap());

        let mut left: Vec<_> =
            fs::read_dir(dir.path()).unwrap().map(|e| e.unwrap().file_name()).collect();
        left.sort();
        assert_eq!(left, kept);
    }
}
