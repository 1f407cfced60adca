//! What the server needs of a file system.
//!
//! The server owns node ids, caching, the descriptor budget and every check of the guest's input.
//! A back end only acts on single files and on single names in directories.

mod empty;
mod host;
mod passthrough;
mod remnant;

use std::any::Any;
use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::fs::{
    FallocateFlags, FileType, RenameFlags, SeekFrom, Timespec, Timestamps, XattrFlags,
};
use rustix::io::Errno;

pub use self::empty::Empty;
pub use self::host::Host;
pub use self::passthrough::{HostFile, last_errno};
pub use self::remnant::Remnant;
use crate::Result;
use crate::abi::StatfsOut;
use crate::buffers::Buffers;
use crate::nodes::Name;

pub type Shared = Arc<dyn Object>;

/// Tells apart the files that exist at one moment. Two mounts of a file count as two files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    pub mount: u64,
    pub device: u64,
    pub inode: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

impl Time {
    pub fn from_nanoseconds(time: i64) -> Time {
        const SECOND: i64 = 1_000_000_000;
        Time { seconds: time.div_euclid(SECOND), nanoseconds: time.rem_euclid(SECOND) as u32 }
    }
}

impl From<Time> for Timespec {
    fn from(time: Time) -> Timespec {
        Timespec { tv_sec: time.seconds, tv_nsec: time.nanoseconds.into() }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Stat {
    pub identity: Identity,
    /// Tells apart files that had the same identity one after the other; zero if unknown.
    pub generation: u64,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: (u32, u32),
    pub size: u64,
    pub blocks: u64,
    pub atime: Time,
    pub mtime: Time,
    pub ctime: Time,
    /// It is immutable or append-only.
    pub fixed: bool,
}

impl Stat {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }
}

/// The sort of file system that a file is on, as far as caching cares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// Never changes.
    Constant,
    /// Changes only through this kernel, so inotify reports every change.
    Local,
    /// Local, but a first write replaces a lower layer's file and parts it from its hard links.
    Overlay,
    /// Local, but with rules of its own for names, owners and times, as FAT has.
    Foreign,
    /// Local or remote, depending on its server.
    Fuse,
    /// May change unannounced.
    Remote,
    /// procfs: contents are made up on each read, and sizes mean nothing.
    Generated,
}

/// What an [`Object`] is open for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub read: bool,
    pub write: bool,
}

impl Access {
    pub const NONE: Access = Access { read: false, write: false };
    pub const READ: Access = Access { read: true, write: false };
    pub const WRITE: Access = Access { read: false, write: true };
    pub const BOTH: Access = Access { read: true, write: true };

    pub fn of(open_flags: u32) -> Access {
        match open_flags as i32 & libc::O_ACCMODE {
            libc::O_RDONLY => Access::READ,
            libc::O_WRONLY => Access::WRITE,
            _ => Access::BOTH,
        }
    }

    pub fn allows(self, wanted: Access) -> bool {
        self.with(wanted) == self
    }

    pub fn with(self, other: Access) -> Access {
        Access { read: self.read || other.read, write: self.write || other.write }
    }
}

/// Who makes a file, and with which permissions.
#[derive(Clone, Copy, Debug)]
pub struct Creator {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub umask: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum NewFile<'a> {
    Directory,
    Symlink(&'a CStr),
    Node(FileType, (u32, u32)),
}

#[derive(Clone, Debug)]
pub enum Update<'a> {
    Mode(u32),
    Owner(Option<u32>, Option<u32>),
    Size(u64),
    Times(Timestamps),
    SetXattr(&'a CStr, &'a [u8], XattrFlags),
    RemoveXattr(&'a CStr),
    Allocate(FallocateFlags, u64, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durable {
    Data,
    File,
    FileSystem,
}

pub struct Entry {
    pub name: CString,
    pub inode: u64,
    pub kind: FileType,
    /// The offset at which the listing goes on after this entry.
    pub next: u64,
}

/// A reference to one file that survives renames, and costs at most one descriptor.
///
/// No method follows a symbolic link. The defaults describe an empty, read-only directory.
pub trait Object: Any + Send + Sync {
    fn stat(&self) -> Result<Stat>;
    fn medium(&self) -> Medium;
    fn access(&self) -> Access;
    /// Another reference to the file, with at least `access`. Only regular files and directories
    /// can be opened for anything.
    fn open(&self, access: Access) -> Result<Shared>;

    /// The host file behind this one, if there is any: it carries watches, locks and sockets.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    fn statfs(&self) -> Result<StatfsOut> {
        Ok(StatfsOut { bsize: 4096, frsize: 4096, namelen: 255, ..Default::default() })
    }
    fn is_on_writable_mount(&self) -> bool {
        false
    }
    fn read_link(&self) -> Result<CString> {
        Err(Errno::INVAL)
    }
    fn xattr(&self, _name: &CStr) -> Result<Vec<u8>> {
        Err(Errno::NODATA)
    }
    /// The names of the extended attributes, each followed by a NUL.
    fn xattr_names(&self) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
    fn update(&self, _update: Update<'_>) -> Result<()> {
        Err(Errno::ROFS)
    }

    fn lookup(&self, _name: &Name) -> Result<(Shared, Stat)> {
        Err(Errno::NOENT)
    }
    /// The attributes of `name`, as if it were on this directory's mount. It costs no descriptor.
    fn peek(&self, name: &Name) -> Result<Stat> {
        Ok(self.lookup(name)?.1)
    }
    fn peek_xattr_names(&self, name: &Name) -> Result<Vec<u8>> {
        self.lookup(name)?.0.xattr_names()
    }
    /// The directory that holds this one now. It may lie outside the export.
    fn parent(&self) -> Result<Shared> {
        Err(Errno::NOENT)
    }
    /// The entries from `offset` on: all of them, or else at least `count`.
    fn list(&self, _offset: u64, _count: usize) -> Result<Vec<Entry>> {
        Ok(Vec::new())
    }
    /// Makes a regular file that did not exist, nameless if need be, and opens it fully.
    fn create(&self, _name: Option<&Name>, _creator: Creator) -> Result<Shared> {
        Err(Errno::ROFS)
    }
    fn make(&self, _name: &Name, _file: NewFile<'_>, _creator: Creator) -> Result<()> {
        Err(Errno::ROFS)
    }
    fn link(&self, _name: &Name, _file: &dyn Object) -> Result<()> {
        Err(Errno::ROFS)
    }
    fn remove(&self, _name: &Name, _directory: bool) -> Result<()> {
        Err(Errno::ROFS)
    }
    fn rename(&self, _: &Name, _to: &dyn Object, _: &Name, _: RenameFlags) -> Result<()> {
        Err(Errno::ROFS)
    }

    fn read(&self, _into: Buffers<'_>, _offset: u64) -> Result<usize> {
        Err(Errno::ISDIR)
    }
    /// Without an offset, appends atomically.
    fn write(&self, _from: Buffers<'_>, _offset: Option<u64>) -> Result<usize> {
        Err(Errno::ROFS)
    }
    fn copy(&self, _offset: u64, _to: &dyn Object, _to_offset: u64, _len: usize) -> Result<usize> {
        Err(Errno::XDEV)
    }
    fn seek(&self, _to: SeekFrom) -> Result<u64> {
        Err(Errno::INVAL)
    }
    /// Reports the write errors that closing the file would.
    fn flush(&self) -> Result<()> {
        Ok(())
    }
    fn sync(&self, _what: Durable) -> Result<()> {
        Ok(())
    }
}

impl dyn Object {
    /// The entries from `offset` on: all of them, or else at least `limit`.
    pub fn list_all(&self, mut offset: u64, limit: usize) -> Result<Vec<Entry>> {
        const AT_ONCE: usize = 1024;
        let mut entries = Vec::new();
        while entries.len() < limit {
            let more = self.list(offset, AT_ONCE)?;
            let Some(last) = more.last() else { break };
            offset = last.next;
            entries.extend(more);
        }
        Ok(entries)
    }
}
