//! Finding and making mount points in a rootfs that nobody vouches for.
//!
//! The walk goes by descriptor and reads each symlink itself, so neither a link nor a rename leads
//! out of the root. Unlike `RESOLVE_IN_ROOT`, it can create what a dangling link points to, which
//! images need for `/etc/resolv.conf`.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

pub struct Root {
    pub dir: OwnedFd,
    /// The user and group of what is made, where they are not ours.
    pub owner: (Option<u32>, Option<u32>),
}

pub struct Target {
    pub fd: OwnedFd,
    /// From the root, without symlinks.
    pub path: PathBuf,
    /// Its permissions, unless it was just made.
    pub mode: Option<u32>,
    /// Whether the last component that was asked for is a symlink.
    pub is_link: bool,
}

impl Root {
    pub fn find(&self, path: &Path) -> io::Result<Target> {
        self.walk(path, None)
    }

    /// Finds `path`, making it and its parents if need be.
    pub fn make(&self, path: &Path, is_dir: bool) -> io::Result<Target> {
        self.walk(path, Some(is_dir))
    }

    fn walk(&self, path: &Path, make_dir: Option<bool>) -> io::Result<Target> {
        let mut ahead = reversed_names(path);
        let mut behind: Vec<(OsString, OwnedFd)> = Vec::new();
        let (mut links, mut is_link, mut mode) = (0, false, None);
        while let Some(name) = ahead.pop() {
            if name == ".." {
                behind.pop();
                continue;
            }
            let dir = behind.last().map_or(&self.dir, |(_, fd)| fd);
            let open = || {
                fs::openat(
                    dir,
                    &name,
                    OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                    Mode::empty(),
                )
            };
            let (fd, is_new) = match (open(), make_dir) {
                (Err(Errno::NOENT), Some(is_dir)) => {
                    self.create(dir, &name, is_dir || !ahead.is_empty())?;
                    (open()?, true)
                }
                (opened, _) => (opened?, false),
            };
            let status = fs::fstat(&fd)?;
            if FileType::from_raw_mode(status.st_mode) != FileType::Symlink {
                mode = (!is_new).then_some(status.st_mode & 0o7777);
                behind.push((name, fd));
                continue;
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            is_link |= ahead.is_empty();
            let link = fs::readlinkat(&fd, "", Vec::new())?;
            let link = Path::new(OsStr::from_bytes(link.as_bytes()));
            if link.is_absolute() {
                behind.clear();
            }
            ahead.extend(reversed_names(link));
        }
        let path = Path::new("/").join(behind.iter().map(|(name, _)| name).collect::<PathBuf>());
        let (_, fd) = behind.pop().ok_or_else(|| io::Error::other("it is the root itself"))?;
        Ok(Target { fd, path, mode, is_link })
    }

    fn create(&self, dir: &OwnedFd, name: &OsStr, is_dir: bool) -> io::Result<()> {
        let made = match is_dir {
            true => fs::mkdirat(dir, name, Mode::from_raw_mode(0o755)),
            false => fs::mknodat(dir, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
        };
        match (made, self.owner) {
            (Err(Errno::EXIST), _) | (Ok(()), (None, None)) => Ok(()),
            (Err(errno), _) => Err(errno.into()),
            (Ok(()), (uid, gid)) => {
                let (uid, gid) =
                    (uid.map(Uid::from_raw_unchecked), gid.map(Gid::from_raw_unchecked));
                Ok(fs::chownat(dir, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?)
            }
        }
    }
}

impl Target {
    pub fn is_empty(&self) -> io::Result<bool> {
        let dir = fs::openat(&self.fd, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(fs::Dir::new(dir)?
            .flatten()
            .all(|entry| matches!(entry.file_name().to_bytes(), b"." | b"..")))
    }
}

fn reversed_names(path: &Path) -> Vec<OsString> {
    let names = path
        .components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir));
    names.rev().map(|part| part.as_os_str().to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_and_dots_never_lead_out_of_the_root() {
        let outer = tempfile::tempdir().unwrap();
        let dir = outer.path().join("root");
        std::fs::create_dir(&dir).unwrap();
        symlink("../../up", dir.join("relative")).unwrap();
        symlink("/run/absent/file", dir.join("dangling")).unwrap();
        symlink("loop", dir.join("loop")).unwrap();
        let root = Root { dir: std::fs::File::open(&dir).unwrap().into(), owner: (None, None) };
        let made = |path: &str| root.make(Path::new(path), false).map(|target| target.path);

        assert_eq!(made("/relative/x").unwrap(), Path::new("/up/x"));
        assert_eq!(made("/../../y").unwrap(), Path::new("/y"));
        assert_eq!(made("/dangling").unwrap(), Path::new("/run/absent/file"));
        assert_eq!(made("/loop").unwrap_err().raw_os_error(), Some(libc::ELOOP));
        assert!(dir.join("run/absent/file").is_file());
        assert_eq!(std::fs::read_dir(outer.path()).unwrap().count(), 1);
    }
}
