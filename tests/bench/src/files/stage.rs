//! The prepared files, and the throw-away copies of them that a run works on.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, seek, sendfile};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use tempfile::TempDir;

use super::{FileOptions, Work};
use crate::host::{Host, in_emulated_lab};
use crate::process::output_of;

pub struct Stage {
    pub options: FileOptions,
    already_read: RefCell<BTreeSet<PathBuf>>,
}

impl Stage {
    pub fn new(options: FileOptions) -> Self {
        Self { options, already_read: RefCell::default() }
    }

    /// The root file system as an ext4 image, in the host's page cache.
    pub fn disk(&self) -> Result<PathBuf> {
        self.cached("root.ext4")
    }

    /// A fresh overlay over the root file system, which is in the host's page cache.
    pub fn overlay(&self, host: &Host) -> Result<Overlay> {
        let lower = self.cached("root")?;
        let directory = host.scratch_directory()?;
        let [upper, work, path] = ["upper", "work", "merged"].map(|d| directory.path().join(d));
        [&upper, &work, &path].into_iter().try_for_each(fs::create_dir)?;
        let [lower, upper, work] = [&lower, &upper, &work].map(|path| path.display());
        let layers = CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work}"))?;
        mount("overlay", &path, "overlay", MountFlags::empty(), &*layers)
            .with_context(|| format!("cannot mount an overlay with {layers:?}"))?;
        Ok(Overlay { path, _directory: directory })
    }

    /// A plain directory with a fresh copy of what `work` works on.
    pub fn volume(&self, host: &Host, work: Work) -> Result<TempDir> {
        let volume = host.scratch_directory()?;
        let original = self.options.stage.join("root").join(work.directory);
        output_of(Command::new("cp").arg("-aT").arg(original).arg(volume.path()))?;
        Ok(volume)
    }

    pub fn cached(&self, name: &str) -> Result<PathBuf> {
        let path = self.options.stage.join(name);
        let path = path.canonicalize().with_context(|| format!("no file {path:?}"))?;
        // A host may drop idle pages at any time. The lab does not, and reads slowly.
        if self.already_read.borrow_mut().insert(path.clone()) || !in_emulated_lab() {
            let sink = File::options().write(true).open("/dev/null")?;
            read_all(&path, path.metadata()?.file_type(), &sink)
                .with_context(|| format!("cannot read {path:?} into the page cache"))?;
        }
        Ok(path)
    }
}

/// Reads a file without its holes, or every file of a tree.
fn read_all(path: &Path, kind: fs::FileType, sink: &File) -> Result<()> {
    if kind.is_dir() {
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            read_all(&entry.path(), entry.file_type()?, sink)?;
        }
    } else if kind.is_file() {
        let file = File::open(path)?;
        let mut offset = 0;
        loop {
            offset = match seek(&file, SeekFrom::Data(offset)) {
                Err(Errno::NXIO) => break,
                data => data?,
            };
            let length = seek(&file, SeekFrom::Hole(offset))? - offset;
            let sent = sendfile(sink, &file, Some(&mut offset), length as usize)?;
            ensure!(sent > 0, "{path:?} shrank");
        }
    }
    Ok(())
}

/// A mount in the private namespace of tests/engines, which is removed on drop.
pub struct Overlay {
    pub path: PathBuf,
    _directory: TempDir,
}

impl Drop for Overlay {
    fn drop(&mut self) {
        // If this fails, the mount ends with the namespace.
        let _ = unmount(&self.path, UnmountFlags::DETACH);
    }
}
