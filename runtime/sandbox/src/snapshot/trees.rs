//! The files of a checkpoint that has them.

use std::fs::File;
use std::path::{Path, PathBuf};

use pvisor_workspace::copies::{Archive, Files, Listing, Packs, Reversal};
use serde::{Deserialize, Serialize};

use super::envelope::{seal, unseal};
use super::parts::{self, LISTING, PACK};
use super::{Checkpoint, Draft};
use crate::error::Context;
use crate::id::random_number;
use crate::{Error, Result};

/// A tree that only one container writes to, with its path there.
pub type Tree = (PathBuf, Files);

/// What tells whether a checkpoint's files suit a container.
#[derive(Serialize, Deserialize)]
pub struct Circumstances {
    /// What has not changed since this time is the image's, in nanoseconds since 1970.
    pub image_before: Option<i64>,
    pub rootfs: PathBuf,
    pub mount_points: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    circumstances: Circumstances,
    archives: Vec<(PathBuf, Archive)>,
}

pub struct Trees {
    saved: Saved,
    pub(super) packs: Vec<File>,
}

impl Checkpoint {
    pub fn trees(&self) -> Result<Trees> {
        Trees::open(&self.dir, &self.inventory.container.tag)
    }
}

impl Trees {
    fn open(dir: &Path, tag: &str) -> Result<Self> {
        let path = parts::path(dir, LISTING, tag, 0);
        let problem = "it holds no files; take a checkpoint with `pvisor checkpoint --files`";
        let listing = parts::open(&path)?.ok_or_else(|| Error::file(dir, problem))?;
        let saved: Saved = unseal(listing).map_err(|problem| Error::file(path, problem))?;
        let count = saved.archives.iter().map(|(_, archive)| archive.packs()).max().unwrap_or(0);
        Ok(Self { saved, packs: parts::open_all(dir, PACK, tag, count)? })
    }

    fn archive(&self, path: &Path) -> Option<&Archive> {
        self.saved.archives.iter().find(|(other, _)| other == path).map(|(_, archive)| archive)
    }

    pub fn circumstances(&self) -> &Circumstances {
        &self.saved.circumstances
    }

    /// What it takes to put `tree` back. One that `is_new` must be of the checkpoint's image.
    pub fn reversal<'a>(&'a self, (path, files): &'a Tree, is_new: bool) -> Result<Reversal<'a>> {
        let archive = self.archive(path).ok_or_else(|| {
            Error::Reported(format!(
                "the checkpoint lacks the files of {path:?}; use one of this container"
            ))
        })?;
        Ok(files.reversal(
            (archive, &self.packs),
            self.circumstances().image_before.filter(|_| is_new),
        )?)
    }
}

impl Draft {
    /// Adds `trees`, each with its listing, without the data that `earlier` has.
    pub fn add_trees(
        &mut self,
        trees: Vec<(Tree, Listing)>,
        circumstances: Circumstances,
        earlier: Option<&Trees>,
    ) -> Result<()> {
        let pack = self.add(PACK, 0)?;
        let (mut packs, mut archives) = (Packs::new(&pack), Vec::new());
        for ((path, files), listing) in trees {
            let old = (earlier.and_then(|earlier| earlier.archive(&path)), random_number()?);
            archives.push((path, files.archive(listing, old, &mut packs)?));
        }
        let kept = packs.finish().cannot(self.action())?;
        self.adopt(PACK, earlier.map_or(&[], |earlier| &earlier.packs), &kept)?;
        seal(&self.add(LISTING, 0)?, &Saved { circumstances, archives }).cannot(self.action())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn the_files_of_a_checkpoint_of_format_1_open_whole() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/files-1");
        let (trees, dir) =
            (Trees::open(&fixture, "0123456789abcdef"), tempfile::tempdir().unwrap());
        let tree = ("/".into(), Files::at(dir.path()).unwrap());
        trees.unwrap().reversal(&tree, true).unwrap().perform().unwrap();

        let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
        assert_eq!(["symlink", "new"].map(read), ["from the first", "from the second"]);
        let (link, mut note) = (dir.path().join("link"), [0; 4]);
        rustix::fs::getxattr(&link, "user.note", &mut note).unwrap();
        assert_eq!((link.metadata().unwrap().nlink(), &note), (2, b"kept"));
    }
}
