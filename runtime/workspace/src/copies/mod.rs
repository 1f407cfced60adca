//! Exact copies of a container's files, for forks and for checkpoints.
//!
//! All that is in a tree is hostile, so no link is followed and no mount is entered.

mod archive;
mod listing;
mod revert;
mod writer;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType};

pub use self::archive::{Archive, Packs};
pub use self::listing::Listing;
use self::listing::{Attributes, Kind, MARK};
pub use self::revert::Reversal;
use self::writer::Writer;
use crate::tree::Tree;
use crate::{Context, Error, LONGEST_PATH, Name, Result};

/// A directory tree, as far as it lies in one mount.
pub struct Files {
    tree: Tree,
    /// For messages.
    path: PathBuf,
    /// Whether it is an overlay's upper directory, whose marks are part of it.
    is_upper: bool,
}

impl Files {
    pub fn at(path: &Path) -> Result<Self> {
        let tree = Tree::at(path).cannot(format_args!("open {path:?}"))?;
        Ok(Self { tree, path: path.to_owned(), is_upper: false })
    }

    pub fn upper_at(path: &Path) -> Result<Self> {
        Ok(Self { is_upper: true, ..Self::at(path)? })
    }

    /// `path` is what messages call it.
    pub fn of(dir: impl AsFd, path: &Path) -> Result<Self> {
        let tree = Tree::of(dir).cannot(format_args!("open {path:?}"))?;
        Ok(Self { tree, path: path.to_owned(), is_upper: false })
    }

    pub fn list(&self) -> Result<Listing> {
        let listing = self.list_what_can_be()?;
        match listing.too_long.first().map(Name::to_string) {
            None => Ok(listing),
            Some(name) => Err(Error::Refused(format!(
                "cannot copy {:?}: {name:.80}... has over {LONGEST_PATH} bytes; remove or move it",
                self.path
            ))),
        }
    }

    fn list_what_can_be(&self) -> Result<Listing> {
        Listing::of(&self.tree, self.is_upper).cannot(format_args!("list {:?}", self.path))
    }

    /// Leaves a note on the root, where the file system has room for one. No copy takes it along.
    pub fn mark(&self, note: &str) {
        let _ = fs::fsetxattr(self.tree.root(), MARK, note.as_bytes(), fs::XattrFlags::empty());
    }

    pub fn has_mark(&self, note: &str) -> bool {
        let mut found = vec![0; note.len()];
        fs::fgetxattr(self.tree.root(), MARK, &mut found[..]).is_ok() && found == note.as_bytes()
    }

    fn shown(&self, name: &Name) -> String {
        format!("{:?}", self.path.join(name.as_os_str()))
    }

    /// Copies all that `listing` has into the empty directory `to`.
    pub fn copy(&self, listing: &Listing, to: &Path) -> Result<()> {
        self.copy_changes(listing, &Listing::default(), to)
    }

    /// Gives the directory `to` the owner, mode, attributes and time of the root.
    pub fn copy_root(&self, to: &Path) -> Result<()> {
        let root = Listing::of_root(&self.tree).cannot(format_args!("read {:?}", self.path))?;
        self.copy(&root, to)
    }

    /// Makes the empty directory `to` the layer that turns a copy of `then` into one of `now`, in an
    /// overlay with `userxattr`. This must not be an upper directory itself, unless `then` is empty.
    pub fn copy_changes(&self, now: &Listing, then: &Listing, to: &Path) -> Result<()> {
        let is_dir = |listing: &Listing, name: &Name| {
            listing.nodes.get(name).is_some_and(|node| node.kind == Kind::Directory)
        };
        let is_gone = |name: &&Name| !now.nodes.contains_key(name) && is_dir(now, &name.parent());
        let gone: Vec<&Name> = then.nodes.keys().filter(is_gone).collect();
        let changed = now.nodes.iter().filter(|(name, node)| {
            node.kind != Kind::Mount && !then.nodes.get(name).is_some_and(|old| old.is_still(node))
        });
        let mut wanted = BTreeSet::from([Name::default()]);
        for name in changed.map(|(name, _)| name).chain(gone.iter().copied()) {
            wanted.insert(name.clone());
            name.ancestors().take_while(|dir| wanted.insert(dir.clone())).for_each(drop);
        }

        let target = Tree::at(to).cannot(format_args!("open {to:?}"))?;
        let (mut writer, mut may_clone) = (Writer::new(&target, self.is_upper, true), true);
        for name in &wanted {
            let mut write = || match now.nodes.get(name) {
                Some(node) => {
                    writer.put(name, node, |file| self.copy_data(name, file, &mut may_clone))
                }
                None => writer.make_node(name, FileType::CharacterDevice, 0),
            };
            write().cannot(format_args!("copy {} to {to:?}", self.shown(name)))?;
        }
        writer.finish().cannot(format_args!("copy {:?} to {to:?}", self.path))
    }

    /// Returns the file's extended attributes. A file system that cannot clone is asked only once.
    fn copy_data(&self, name: &Name, to: &File, may_clone: &mut bool) -> io::Result<Attributes> {
        let (file, size) = self.tree.file(name)?;
        *may_clone = *may_clone && fs::ioctl_ficlone(to, &file).is_ok();
        if !*may_clone {
            writer::copy_without_holes(&file, size, to)?;
        }
        listing::attributes(&file, self.is_upper)
    }
}

/// Removes a directory of any depth, whatever its modes, if it exists.
pub fn remove_all(path: &Path) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    Tree::at(parent)?.remove(&Name(name.as_encoded_bytes().into()))
}
