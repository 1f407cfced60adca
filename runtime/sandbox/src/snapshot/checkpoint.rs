//! A saved container, opened: a checkpoint on disk, or what a fork has set aside.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use pvisor_memory::{Layout, PageIndex};
use serde::{Deserialize, Serialize};

use super::envelope::{damaged, unseal};
use super::parts::{self, INVENTORY, MEMORY, NAMELESS, is_tag};
use super::{Draft, Trees};
use crate::error::Context;
use crate::monitor::Shape;
use crate::paths::fd_path;
use crate::resources::MEMORY_BLOCK;
use crate::state::Wiring;
use crate::{Error, Result};

/// After a checkpoint with this many parts of a kind, the next is whole again.
const MAX_PARTS: usize = 32;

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

/// A checkpoint of which all but the memory has been checked. Loading that checks it.
pub struct Checkpoint {
    pub dir: PathBuf,
    pub inventory: Inventory,
    /// Its parts, or for a fork its layers.
    pub memory: Vec<File>,
    /// Only a fork has it, in place of the inventory's pages.
    pub layout: Option<Layout>,
    pub files: File,
}

/// A descriptor of our own for the same file, which cannot write.
fn reopen(file: &impl AsFd) -> io::Result<File> {
    File::open(fd_path(file))
}

impl Checkpoint {
    pub fn open(dir: &Path) -> Result<Self> {
        Ok(Self::open_with_inventory(dir)?.0)
    }

    fn open_with_inventory(dir: &Path) -> Result<(Self, File)> {
        let path = dir.join(INVENTORY);
        let missing = format!("it has no {INVENTORY}; give the --image-path of a checkpoint");
        let sealed = parts::open(&path)?.ok_or_else(|| Error::file(dir, missing))?;
        let inventory: Inventory = unseal(&sealed).map_err(|e| Error::file(&path, e))?;
        let SavedContainer { tag, guest_name, .. } = &inventory.container;
        if inventory.protocol != pvisor_protocol::VERSION {
            let problem = "its guest is of another release; restore it with the one that wrote it";
            return Err(Error::file(&path, problem));
        }
        if !is_tag(tag) || !is_tag(guest_name) || inventory.shape.emulated {
            return Err(Error::file(&path, damaged("it names what no checkpoint has")));
        }
        let memory = parts::open_all(dir, MEMORY, tag, inventory.pages.parts())?;
        let mut files = parts::open_all(dir, NAMELESS, tag, 1)?.remove(0);
        let read = Self::unpack(&files).and_then(|mut all| io::copy(&mut all, &mut io::sink()));
        let checked = read.and_then(|_| files.rewind());
        checked.map_err(|error| Error::file(parts::path(dir, NAMELESS, tag, 0), damaged(error)))?;
        Ok((Self { dir: dir.to_owned(), inventory, memory, layout: None, files }, sealed))
    }

    /// Has `write` fill three files in `dir`, which have no name and so go with their last user: a
    /// layer of memory, the bytes of the guest's nameless files, and the inventory.
    pub fn of_fork(
        dir: &Path,
        write: impl FnOnce(&[BorrowedFd<'_>]) -> Result<(Layout, Vec<OwnedFd>)>,
    ) -> Result<Self> {
        let action = format!("write to {dir:?} (see `store_dir`)");
        DirBuilder::new().recursive(true).mode(0o700).create(dir).cannot(&action)?;
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_TMPFILE).mode(0o600);
        let new = || options.open(dir).cannot(&action);
        let all = [new()?, new()?, new()?];
        let (layout, layers) = write(&all.each_ref().map(AsFd::as_fd)).map_err(|error| {
            Error::Reported(format!(
                "cannot set the parent aside in {dir:?} (see `store_dir`): {error}"
            ))
        })?;
        let memory = layers.iter().map(reopen).collect::<io::Result<_>>().cannot(&action)?;
        let [_, files, sealed] = all;
        let inventory =
            unseal(reopen(&sealed).cannot(&action)?).map_err(|it| Error::file(dir, it))?;
        Ok(Self { dir: dir.to_owned(), inventory, memory, layout: Some(layout), files })
    }

    /// Lets this process read it from the start, whatever others do that have inherited it too.
    pub fn part_from_others(&mut self) -> Result<()> {
        self.files = reopen(&self.files).cannot("open what the fork has set aside")?;
        Ok(())
    }

    /// The stream that the file servers wrote into `files`.
    pub fn unpack(files: &File) -> io::Result<impl Read> {
        zstd::Decoder::new(files)
    }

    pub fn check_memory(&self) -> Result<()> {
        let checked = self.inventory.pages.check(&self.memory);
        checked.map_err(|error| Error::file(&self.dir, damaged(error)))
    }

    pub fn require_shape(&self, wanted: Shape) -> Result<()> {
        let describe = |it: Shape| format!("{} vCPUs and {} MiB", it.vcpus, it.boot_memory >> 20);
        let (own, wanted) = (describe(self.inventory.shape), describe(wanted));
        if own == wanted {
            return Ok(());
        }
        let problem = format!(
            "it was made for a VM of {own}, and this container's has {wanted}; give both the same \
             limits and settings"
        );
        Err(Error::file(&self.dir, problem))
    }
}

/// A container's last checkpoint, whose parts the next can go on using.
pub struct Earlier {
    pub inventory: File,
    memory: Vec<File>,
    pub trees: Trees,
}

impl Earlier {
    /// Nothing if it has gone, or been touched since it was written.
    pub fn open(dir: &Path) -> Option<Self> {
        let (checkpoint, inventory) = Checkpoint::open_with_inventory(dir).ok()?;
        let (trees, sealed) = (checkpoint.trees().ok()?, inventory.metadata().ok()?);
        let is_older = |part: &File| {
            let committed = (sealed.ctime(), sealed.ctime_nsec());
            part.metadata().is_ok_and(|it| (it.mtime(), it.mtime_nsec()) <= committed)
        };
        let is_good = |parts: &[File]| parts.len() < MAX_PARTS && parts.iter().all(is_older);
        let inventory = reopen(&inventory).ok()?;
        let is_good = is_good(&checkpoint.memory) && is_good(&trees.packs);
        is_good.then_some(Self { inventory, memory: checkpoint.memory, trees })
    }

    pub fn lend_memory(&self, draft: &mut Draft, kept: &[u16]) -> Result<()> {
        draft.adopt(MEMORY, &self.memory, kept)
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
}
