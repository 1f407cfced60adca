//! A checkpoint's directory. The inventory names the other two files, so replacing it is all that
//! it takes to replace the checkpoint.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;

use pvisor_memory::PageIndex;
use serde::{Deserialize, Serialize};

use super::envelope::{damaged, unseal};
use crate::error::Context;
use crate::id::random_name;
use crate::monitor::Shape;
use crate::resources::MEMORY_BLOCK;
use crate::state::Wiring;
use crate::{Error, Result};

/// CRIU's name, which Podman looks for.
const INVENTORY: &str = "inventory.img";
/// The guest's memory, the bytes of open files that have no name, and the inventory as a draft.
const PARTS: [&str; 3] = ["memory", "files", "inventory"];

#[derive(Serialize, Deserialize)]
pub struct Inventory {
    /// The [`pvisor_protocol::VERSION`] that the guest speaks.
    pub protocol: u32,
    pub container: SavedContainer,
    pub shape: Shape,
    /// How many blocks of memory the guest has been given since its boot.
    pub added_blocks: u64,
    pub vm: pvisor_vmm::Snapshot,
    pub pages: PageIndex,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedContainer {
    pub guest_name: String,
    pub wiring: Wiring,
    /// In the names of the files that belong to this inventory.
    pub tag: String,
}

impl Inventory {
    pub fn ram(&self) -> u64 {
        let added = self.added_blocks.saturating_mul(MEMORY_BLOCK);
        self.shape.boot_memory.saturating_add(added).min(self.shape.max_memory)
    }
}

fn part(dir: &Path, kind: &str, tag: &str) -> PathBuf {
    dir.join(format!("{kind}-{tag}.img"))
}

fn is_tag(text: &str) -> bool {
    text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn remove_parts(dir: &Path, is_unwanted: impl Fn(&str) -> bool) {
    let tag_of = |entry: io::Result<fs::DirEntry>| {
        let name = entry.ok()?.file_name().into_string().ok()?;
        let (kind, tag) = name.strip_suffix(".img")?.split_once('-')?;
        (PARTS.contains(&kind) && is_tag(tag) && is_unwanted(tag)).then(|| tag.to_owned())
    };
    for tag in fs::read_dir(dir).into_iter().flatten().filter_map(tag_of).collect::<Vec<_>>() {
        PARTS.iter().for_each(|kind| _ = fs::remove_file(part(dir, kind, &tag)));
    }
}

/// A checkpoint of which all but the memory has been checked. Loading that checks it.
pub struct Checkpoint {
    pub dir: PathBuf,
    pub inventory: Inventory,
    pub memory: File,
    pub files: File,
}

impl Checkpoint {
    pub fn open(dir: &Path) -> Result<Self> {
        let open = |path: &Path, missing: String| {
            // Opening a FIFO would wait for a writer.
            match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    Err(Error::file(dir, missing))
                }
                opened => opened.cannot(format_args!("open {path:?}")),
            }
        };
        let path = dir.join(INVENTORY);
        let missing = format!("it has no {INVENTORY}; give the --image-path of a checkpoint");
        let inventory: Inventory =
            unseal(open(&path, missing)?).map_err(|e| Error::file(&path, e))?;
        let SavedContainer { tag, guest_name, .. } = &inventory.container;
        if inventory.protocol != pvisor_protocol::VERSION {
            let problem = "its guest is of another release; restore it with the one that wrote it";
            return Err(Error::file(&path, problem));
        }
        if !is_tag(tag) || !is_tag(guest_name) || inventory.shape.emulated {
            return Err(Error::file(&path, damaged("it names what no checkpoint has")));
        }
        let [memory, files] = [PARTS[0], PARTS[1]].map(|kind| {
            open(&part(dir, kind, tag), damaged(format_args!("{kind}-{tag}.img is missing")))
        });
        let (memory, mut files) = (memory?, files?);
        let read = Self::unpack(&files).and_then(|mut all| io::copy(&mut all, &mut io::sink()));
        let checked = read.and_then(|_| files.rewind());
        checked.map_err(|error| Error::file(part(dir, PARTS[1], tag), damaged(error)))?;
        Ok(Self { dir: dir.to_owned(), inventory, memory, files })
    }

    /// The stream that the file servers wrote into `files`.
    pub fn unpack(files: &File) -> io::Result<impl Read> {
        zstd::Decoder::new(files)
    }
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
        remove_parts(dir, |tag| part(dir, PARTS[2], tag).exists());
        let (tag, files) = (random_name()?, Vec::new());
        let mut draft = Self { tag, dir: dir.to_owned(), held, is_new_dir, files };
        for kind in PARTS {
            let path = part(dir, kind, &draft.tag);
            draft.files.push(
                File::options()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(path)
                    .cannot(&action)?,
            );
        }
        Ok(draft)
    }

    /// Copies what `write` sends down three pipes: the memory, the files without a name, and the
    /// inventory. Were the monitor to write the files, they would count against the container's
    /// memory limit, and on tmpfs could have the VM killed.
    pub fn fill(&self, write: impl FnOnce(&[BorrowedFd<'_>]) -> Result<()>) -> Result<()> {
        let action = format!("write a checkpoint in {:?}", self.dir);
        thread::scope(|scope| {
            let (mut pipes, mut copies) = (Vec::new(), Vec::new());
            for mut file in &self.files {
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
        let action = format!("write a checkpoint in {:?}", self.dir);
        self.files.iter().chain([&self.held]).try_for_each(File::sync_all).cannot(&action)?;
        fs::rename(part(&self.dir, PARTS[2], &self.tag), self.dir.join(INVENTORY))
            .cannot(&action)?;
        self.files.clear();
        self.is_new_dir = false;
        self.held.sync_all().cannot(&action)?;
        remove_parts(&self.dir, |tag| tag != self.tag);
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        for kind in &PARTS[..self.files.len()] {
            let _ = fs::remove_file(part(&self.dir, kind, &self.tag));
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
    fn an_inventory_of_format_1_opens_whole() {
        let fixture = &include_bytes!("../../fixtures/inventory-1.img")[..];
        let inventory: Inventory = unseal(fixture).unwrap();
        let stored: ciborium::Value = unseal(fixture).unwrap();
        assert!(ciborium::Value::serialized(&inventory).unwrap() == stored);
        assert_eq!((inventory.shape.vcpus, inventory.protocol), (2, pvisor_protocol::VERSION));
    }

    #[test]
    fn a_draft_clears_away_an_abandoned_one_and_leaves_nothing_itself() {
        let dir = tempfile::tempdir().unwrap();
        let kept = ["inventory.img", "memory-0123456789abcdef.img", "notes-0123456789abcdee.img"];
        kept.iter().for_each(|name| fs::write(dir.path().join(name), "").unwrap());
        let mut abandoned = Draft::new(dir.path()).unwrap();
        abandoned.files.clear();
        drop(abandoned);

        drop(Draft::new(dir.path()).unwrap());

        let mut left: Vec<_> =
            fs::read_dir(dir.path()).unwrap().map(|e| e.unwrap().file_name()).collect();
        left.sort();
        assert_eq!(left, kept);
    }
}
