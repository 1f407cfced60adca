//! The tmpfs mounts that start with contents, or that a pod's containers share.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pvisor_protocol::{SCRATCH_DIR, Scratch};
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

/// Unmounts when dropped; by then the container has bound it.
pub struct Mounted(PathBuf);

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
        let _ = fs::remove_dir(&self.0);
    }
}

pub fn prepare(scratch: &Scratch) -> Result<Option<Mounted>> {
    fs::create_dir_all(SCRATCH_DIR)?;
    // Two containers may ask for a shared one at the same moment.
    let turn = File::open(SCRATCH_DIR)?;
    turn.lock()?;
    let path = Path::new(SCRATCH_DIR).join(&scratch.name);
    match fs::create_dir(&path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
        created => created?,
    }
    let mounted = Mounted(path.clone());
    let options = CString::new(scratch.options.as_str())?;
    mount("tmpfs", &path, "tmpfs", MountFlags::empty(), options.as_c_str())
        .with_context(|| format!("mount a tmpfs with the options {options:?}"))?;
    drop(turn);
    if let Some(original) = &scratch.copy_of {
        copy_contents(Path::new(original), &path).context("fill a tmpcopyup mount")?;
    }
    if scratch.shared {
        std::mem::forget(mounted);
        return Ok(None);
    }
    Ok(Some(mounted))
}

fn copy_contents(from: &Path, to: &Path) -> Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, copy, status) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
        match FileType::from_raw_mode(status.mode()) {
            FileType::Directory => {
                fs::create_dir(&copy)?;
                copy_contents(&source, &copy)?;
            }
            FileType::Symlink => symlink(fs::read_link(&source)?, &copy)?,
            FileType::RegularFile => drop(fs::copy(&source, &copy)?),
            kind => rustix::fs::mknodat(CWD, &copy, kind, Mode::empty(), status.rdev())?,
        }
        lchown(&copy, Some(status.uid()), Some(status.gid()))?;
        if !status.is_symlink() {
            fs::set_permissions(&copy, status.permissions())?;
        }
    }
    Ok(())
}
