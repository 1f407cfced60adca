//! Reading a directory tree without following a link, and removing one of any depth.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::{Name, digest};

/// The coarsest timestamps of a file system that a workspace may be on, in nanoseconds.
const TICK: i64 = 2_000_000_000;

/// What is at a path, as far as a change can be applied.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Version {
    #[default]
    Absent,
    Directory {
        mode: u32,
    },
    File {
        mode: u32,
        digest: String,
    },
    Symlink {
        target: Name,
    },
    /// A socket, FIFO or device.
    Special,
}

impl Version {
    pub fn is_dir(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }

    pub fn exists(&self) -> bool {
        *self != Self::Absent
    }
}

/// No write, rename or change of mode leaves it as it was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub size: u64,
    /// In nanoseconds, as all times here.
    pub changed: i64,
    pub written: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    pub version: Version,
    pub stamp: Stamp,
    /// Whether any later change must alter the stamp.
    pub is_ripe: bool,
}

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as i64)
}

pub struct Tree(OwnedFd);

impl Tree {
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn of(dir: impl AsFd) -> io::Result<Self> {
        Ok(Self(fs::openat(dir, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// Every access to a path below the root goes through this.
    pub fn open(&self, name: &Name, flags: OFlags) -> Result<OwnedFd, Errno> {
        let path = if name.0.is_empty() { b"." } else { &name.0[..] };
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        fs::openat2(&self.0, path, flags, Mode::empty(), confined)
    }

    /// Returns its size too.
    pub fn file(&self, name: &Name) -> io::Result<(File, u64)> {
        let file = File::from(self.open(name, OFlags::NONBLOCK | OFlags::NOCTTY)?);
        let status = file.metadata()?;
        if !status.is_file() {
            return Err(io::Error::other("it has just been replaced; try again"));
        }
        Ok((file, status.len()))
    }

    /// Nothing if it is absent, or a link or a file is in the way.
    pub fn status(&self, name: &Name) -> io::Result<Option<(OwnedFd, fs::Stat, Stamp)>> {
        let fd = match self.open(name, OFlags::PATH) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
            opened => opened?,
        };
        let status = fs::fstat(&fd)?;
        let time =
            |seconds: i64, rest| seconds.saturating_mul(1_000_000_000).saturating_add(rest as i64);
        let stamp = Stamp {
            inode: status.st_ino,
            size: status.st_size as u64,
            changed: time(status.st_ctime, status.st_ctime_nsec),
            written: time(status.st_mtime, status.st_mtime_nsec),
        };
        Ok(Some((fd, status, stamp)))
    }

    /// `known` spares reading a file that has not changed since.
    pub fn look(&self, name: &Name, known: Option<&Seen>) -> io::Result<Seen> {
        let began = now();
        let Some((fd, status, stamp)) = self.status(name)? else { return Ok(Seen::default()) };
        if let Some(known) = known.filter(|known| known.is_ripe && known.stamp == stamp) {
            return Ok(known.clone());
        }
        let mode = status.st_mode & 0o777;
        let version = match FileType::from_raw_mode(status.st_mode) {
            FileType::Directory => Version::Directory { mode },
            FileType::Symlink => {
                Version::Symlink { target: Name(fs::readlinkat(fd, "", Vec::new())?.into_bytes()) }
            }
            FileType::RegularFile => {
                let (file, size) = self.file(name)?;
                Version::File { mode, digest: digest::of(name, &file, size)? }
            }
            _ => Version::Special,
        };
        Ok(Seen { version, stamp, is_ripe: stamp.changed < began - TICK })
    }

    /// The same for the host's side, where another user's file is no error, and is known by its stamp.
    pub fn glance(&self, name: &Name, known: Option<&Seen>) -> io::Result<Seen> {
        match self.look(name, known) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let Ok(Some((_, status, stamp))) = self.status(name) else {
                    return Ok(Seen::default());
                };
                let digest = format!("unread-{}-{}", stamp.inode, stamp.changed);
                let version = Version::File { mode: status.st_mode & 0o777, digest };
                Ok(Seen { version, stamp, is_ripe: false })
            }
            seen => seen,
        }
    }

    pub fn list(&self, name: &Name) -> io::Result<Vec<Vec<u8>>> {
        names(self.open(name, OFlags::DIRECTORY)?)
    }

    pub fn attribute(&self, name: &Name, key: &str) -> io::Result<Option<Vec<u8>>> {
        let mut value = vec![0; 256];
        match fs::fgetxattr(self.open(name, OFlags::NONBLOCK)?, key, &mut value[..]) {
            Ok(length) => Ok(Some(value[..length].to_vec())),
            Err(Errno::NODATA | Errno::NOTSUP) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Removes `name` with all that is in it, if it exists.
    pub fn remove(&self, name: &Name) -> io::Result<()> {
        let parent = self.open(&name.parent(), OFlags::PATH)?;
        let (mut pending, mut hoisted) = (vec![name.last().to_vec()], Vec::new());
        while let Some(next) = pending.pop() {
            remove_at(parent.as_fd(), &next, 0, (parent.as_fd(), &mut hoisted))?;
            pending.append(&mut hoisted);
        }
        Ok(())
    }
}

pub fn names(dir: impl AsFd) -> io::Result<Vec<Vec<u8>>> {
    let entries = Dir::read_from(dir)?.map(|entry| Ok(entry?.file_name().to_bytes().to_vec()));
    entries.filter(|name| !matches!(name.as_deref(), Ok(b"." | b".."))).collect()
}

/// What is too deep for the stack and the descriptors is moved up to `top`, and listed there.
fn remove_at(
    dir: BorrowedFd<'_>,
    name: &[u8],
    depth: usize,
    (top, hoisted): (BorrowedFd<'_>, &mut Vec<Vec<u8>>),
) -> io::Result<()> {
    const DEEPEST: usize = 64;
    match fs::unlinkat(dir, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => return Ok(()),
        Err(Errno::ISDIR) => {}
        Err(errno) => return Err(errno.into()),
    }
    // A guest may have closed it, and an overlay does so with its own.
    let _ = fs::chmodat(dir, name, Mode::RWXU, AtFlags::empty());
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let inner = fs::openat2(dir, name, flags, Mode::empty(), ResolveFlags::NO_XDEV)?;
    if depth == DEEPEST {
        let new = format!(".removing-{}", fs::fstat(&inner)?.st_ino).into_bytes();
        fs::renameat_with(dir, name, top, &new[..], fs::RenameFlags::NOREPLACE)?;
        hoisted.push(new);
        return Ok(());
    }
    for name in names(&inner)? {
        remove_at(inner.as_fd(), &name, depth + 1, (top, hoisted))?;
    }
    Ok(fs::unlinkat(dir, name, AtFlags::REMOVEDIR)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_of_any_depth_is_removed_and_no_link_is_followed() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("kept/inner")).unwrap();
        let tree = Tree::at(dir.path()).unwrap();
        let mut deepest = tree.open(&Name::default(), OFlags::PATH).unwrap();
        for _ in 0..3000 {
            fs::mkdirat(&deepest, "d", Mode::RWXU).unwrap();
            deepest = fs::openat(&deepest, "d", OFlags::PATH, Mode::empty()).unwrap();
        }
        fs::symlinkat(dir.path().join("kept"), &deepest, "link").unwrap();
        tree.remove(&Name(b"d".into())).unwrap();
        assert_eq!(tree.list(&Name::default()).unwrap(), [b"kept"]);
        assert!(dir.path().join("kept/inner").exists());
    }
}
