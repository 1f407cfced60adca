//! Making what a listing describes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, SeekFrom, Timespec, Uid, XattrFlags};
use rustix::io::Errno;

use super::listing::{self, Attributes, Kind, Node};
use crate::Name;
use crate::tree::Tree;

pub struct Writer<'a> {
    to: &'a Tree,
    is_upper: bool,
    /// The owner of each new file, if no directory can give it another, or an ACL.
    plain_owner: Option<(u32, u32)>,
    /// The directory of the last name, which is most often that of the next.
    parent: Option<(Name, OwnedFd)>,
    /// For the first name of each file that has been made, the name that it was made under.
    made: HashMap<Name, Name>,
    /// They get their modes and times last.
    dirs: Vec<(Name, Node)>,
}

impl<'a> Writer<'a> {
    pub fn new(to: &'a Tree, is_upper: bool, is_empty: bool) -> Self {
        let root =
            Node::at(to.root(), b"", 0).ok().flatten().filter(|(it, _)| it.mode & 0o2000 == 0);
        let is_bare = listing::attributes(to.root(), false).is_ok_and(|all| all.is_empty());
        let own = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let plain_owner = (is_empty && is_bare && root.is_some()).then_some(own);
        Self { to, is_upper, plain_owner, parent: None, made: HashMap::new(), dirs: Vec::new() }
    }

    fn parent_of(&mut self, name: &Name) -> io::Result<BorrowedFd<'_>> {
        let path = name.parent();
        let dir = match self.parent.take().filter(|(last, _)| *last == path) {
            Some((_, dir)) => dir,
            None => self.to.open(&path, OFlags::PATH | OFlags::DIRECTORY)?,
        };
        Ok(self.parent.insert((path, dir)).1.as_fd())
    }

    pub fn make_node(&mut self, name: &Name, kind: FileType, device: u64) -> io::Result<()> {
        Ok(fs::mknodat(self.parent_of(name)?, name.last(), kind, Mode::empty(), device)?)
    }

    /// The name must be free, unless both are directories. `fill` gives a file its data, and returns
    /// its attributes.
    pub fn put(
        &mut self,
        name: &Name,
        node: &Node,
        fill: impl FnOnce(&File) -> io::Result<Attributes>,
    ) -> io::Result<()> {
        let (to, is_upper, last) = (self.to, self.is_upper, name.last());
        match &node.kind {
            Kind::Mount => Ok(()),
            Kind::Directory => {
                self.dirs.push((name.clone(), node.clone()));
                let dir = self.parent_of(name)?;
                match fs::mkdirat(dir, if last.is_empty() { b"." } else { last }, Mode::RWXU) {
                    Err(Errno::EXIST) => Ok(()),
                    made => Ok(made?),
                }
            }
            Kind::File(first) => {
                let first = first.as_ref().unwrap_or(name);
                if let Some(other) = self.made.get(first).cloned() {
                    let (from, to) =
                        (to.open(&other.parent(), OFlags::PATH)?, self.parent_of(name)?);
                    return Ok(fs::linkat(from, other.last(), to, last, AtFlags::empty())?);
                }
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(fs::openat(self.parent_of(name)?, last, flags, Mode::RWXU)?);
                let attributes = fill(&file)?;
                self.made.insert(first.clone(), name.clone());
                match self.plain_owner == Some(node.owner) && attributes.is_empty() {
                    true => set_mode_and_time(file.as_fd(), node),
                    false => dress(file.as_fd(), node, &attributes, is_upper),
                }
            }
            Kind::Symlink(target) => {
                let dir = self.parent_of(name)?;
                fs::symlinkat(target.as_os_str(), dir, last)?;
                dress_by_name(dir, last, node)
            }
            &Kind::Special(device) => {
                let (dir, kind) = (self.parent_of(name)?, FileType::from_raw_mode(node.mode));
                // The umask would take from the mode, and `chmod` would follow a link put in its place.
                let mask = rustix::process::umask(Mode::empty());
                let made = fs::mknodat(dir, last, kind, Mode::from_raw_mode(node.mode), device);
                rustix::process::umask(mask);
                made.map_err(Into::into).and_then(|()| dress_by_name(dir, last, node))
            }
        }
    }

    pub fn finish(self) -> io::Result<()> {
        self.dirs.iter().rev().try_for_each(|(name, node)| {
            let dir = self.to.open(name, OFlags::DIRECTORY)?;
            dress(dir.as_fd(), node, &node.attributes, self.is_upper)
        })
    }
}

/// An owner that our user namespace lacks cannot be given.
fn own(dir: BorrowedFd<'_>, name: &[u8], node: &Node) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw_unchecked(node.owner.0), Gid::from_raw_unchecked(node.owner.1));
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    match fs::chownat(dir, name, Some(uid), Some(gid), flags) {
        Err(Errno::INVAL) => Ok(()),
        owned => Ok(owned?),
    }
}

fn times(node: &Node) -> fs::Timestamps {
    const BILLION: i64 = 1_000_000_000;
    let written = node.stamp.written;
    let time =
        Timespec { tv_sec: written.div_euclid(BILLION), tv_nsec: written.rem_euclid(BILLION) };
    fs::Timestamps { last_access: time, last_modification: time }
}

/// In this order, because a new owner clears set-id bits and capabilities.
fn dress(file: BorrowedFd<'_>, node: &Node, wanted: &Attributes, is_upper: bool) -> io::Result<()> {
    own(file, b"", node)?;
    // A directory's default ACL gives it some.
    for key in listing::attributes(file, is_upper)?.keys().filter(|key| !wanted.contains_key(key)) {
        fs::fremovexattr(file, key.as_os_str())?;
    }
    for (key, value) in wanted {
        fs::fsetxattr(file, key.as_os_str(), value, XattrFlags::empty())?;
    }
    set_mode_and_time(file, node)
}

fn set_mode_and_time(file: BorrowedFd<'_>, node: &Node) -> io::Result<()> {
    fs::fchmod(file, Mode::from_raw_mode(node.mode))?;
    Ok(fs::futimens(file, &times(node))?)
}

fn dress_by_name(dir: BorrowedFd<'_>, name: &[u8], node: &Node) -> io::Result<()> {
    own(dir, name, node)?;
    Ok(fs::utimensat(dir, name, &times(node), AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn copy_without_holes(from: &File, size: u64, mut to: &File) -> io::Result<()> {
    /// Looking for holes in less is not worth the calls.
    const SMALL: u64 = 64 << 10;
    if size <= SMALL {
        let mut bytes = vec![0; size as usize];
        from.read_exact_at(&mut bytes, 0)?;
        return io::Write::write_all(&mut to, &bytes);
    }
    let mut at = 0;
    while at < size {
        let start = match fs::seek(from, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => break,
            // A file system that cannot tell has no holes.
            found => found.unwrap_or(at),
        };
        at = fs::seek(from, SeekFrom::Hole(start)).unwrap_or(size).max(start + 1);
        for mut file in [from, to] {
            file.seek(io::SeekFrom::Start(start))?;
        }
        io::copy(&mut from.take(at - start), &mut to)?;
    }
    to.set_len(size)
}
