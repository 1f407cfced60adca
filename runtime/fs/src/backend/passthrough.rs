//! The back end that serves host files as they are.

use std::any::Any;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, RawDir, RenameFlags, SeekFrom, StatVfsMountFlags,
    StatxAttributes, StatxFlags, StatxTimestamp, Uid,
};
use rustix::io::{Errno, retry_on_intr};
use rustix::path::DecInt;

use super::{
    Access, Creator, Durable, Empty, Entry, Host, Identity, Medium, NewFile, Object, Shared, Stat,
    Time, Update,
};
use crate::Result;
use crate::abi::StatfsOut;
use crate::buffers::Buffers;
use crate::nodes::Name;

const REFERENCE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub struct HostFile {
    host: Arc<Host>,
    fd: OwnedFd,
    access: Access,
    kind: FileType,
    medium: Medium,
    /// The mount that `medium` was found for.
    mount: u64,
}

impl HostFile {
    /// The root of an export.
    pub fn root(host: Arc<Host>, fd: OwnedFd) -> Result<Shared> {
        Ok(HostFile::adopt(host, fd, None)?.0)
    }

    /// procfs would hand the guest this process's memory and descriptors. Its directories appear
    /// empty, so they still serve as mount points, and a file is served only as an export's root.
    fn adopt(host: Arc<Host>, fd: OwnedFd, dir: Option<&HostFile>) -> Result<(Shared, Stat)> {
        let stat = stat(fd.as_fd(), c"")?;
        let mount = stat.identity.mount;
        let medium = match dir {
            Some(dir) if dir.mount == mount => dir.medium,
            _ => medium(fd.as_fd())?,
        };
        match (medium, stat.kind()) {
            (Medium::Generated, FileType::Directory) => {
                let empty = Empty(stat.identity);
                Ok((Arc::new(empty), empty.stat()?))
            }
            (Medium::Generated, _) if dir.is_some() => Err(Errno::ACCESS),
            (_, kind) => {
                let file = HostFile { host, fd, access: Access::NONE, kind, medium, mount };
                let stat = file.normal(stat);
                Ok((Arc::new(file), stat))
            }
        }
    }

    /// Copying up gives a file a new birth time.
    fn normal(&self, stat: Stat) -> Stat {
        if self.medium == Medium::Overlay { Stat { generation: 0, ..stat } } else { stat }
    }

    fn beside(&self, fd: OwnedFd, kind: FileType, access: Access) -> Shared {
        Arc::new(HostFile { host: self.host.clone(), fd, access, kind, ..*self })
    }

    /// This file's name in `/proc/self/fd`. Following that link ends at the file itself, even if
    /// the file is a symbolic link.
    fn number(&self) -> DecInt {
        DecInt::from_fd(&self.fd)
    }

    fn path(&self) -> Result<DecInt> {
        self.host.path(self.fd.as_fd())
    }

    fn reopen(&self, flags: OFlags, access: Access) -> Result<Shared> {
        // NONBLOCK: never wait for a host process to give up a lease.
        let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let fd = fs::openat(self.host.descriptors(), self.number(), flags, Mode::empty())?;
        Ok(self.beside(fd, self.kind, access))
    }
}

impl Object for HostFile {
    fn stat(&self) -> Result<Stat> {
        Ok(self.normal(stat(self.fd.as_fd(), c"")?))
    }

    fn medium(&self) -> Medium {
        self.medium
    }

    fn access(&self) -> Access {
        self.access
    }

    fn open(&self, access: Access) -> Result<Shared> {
        match access {
            Access::NONE => self.reopen(OFlags::PATH, access),
            _ if !matches!(self.kind, FileType::RegularFile | FileType::Directory) => {
                Err(Errno::PERM)
            }
            Access::READ => self.reopen(OFlags::RDONLY, access),
            // Opening for both spares a second descriptor when a reader comes.
            _ => match self.reopen(OFlags::RDWR, Access::BOTH) {
                Err(Errno::ACCESS) if !access.read => self.reopen(OFlags::WRONLY, access),
                opened => opened,
            },
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.fd.as_fd())
    }

    fn statfs(&self) -> Result<StatfsOut> {
        let volume = fs::fstatfs(&self.fd)?;
        Ok(StatfsOut {
            blocks: volume.f_blocks,
            bfree: volume.f_bfree,
            bavail: volume.f_bavail,
            files: volume.f_files,
            ffree: volume.f_ffree,
            bsize: volume.f_bsize as u32,
            namelen: volume.f_namelen as u32,
            frsize: volume.f_frsize as u32,
            ..Default::default()
        })
    }

    fn is_on_writable_mount(&self) -> bool {
        fs::fstatvfs(&self.fd).is_ok_and(|disk| !disk.f_flag.contains(StatVfsMountFlags::RDONLY))
    }

    fn read_link(&self) -> Result<CString> {
        fs::readlinkat(&self.fd, c"", Vec::new())
    }

    fn xattr(&self, name: &CStr) -> Result<Vec<u8>> {
        let path = self.path()?;
        read_whole(|value| fs::getxattr(path.as_c_str(), name, value))
    }

    fn xattr_names(&self) -> Result<Vec<u8>> {
        if self.access != Access::NONE {
            return read_whole(|names| fs::flistxattr(&self.fd, names));
        }
        let path = self.path()?;
        read_whole(|names| fs::listxattr(path.as_c_str(), names))
    }

    fn update(&self, update: Update<'_>) -> Result<()> {
        let (links, follow) = (self.host.descriptors(), AtFlags::empty());
        let is_open = self.access != Access::NONE;
        match update {
            Update::Mode(_) if self.kind == FileType::Symlink => Err(Errno::OPNOTSUPP),
            Update::Mode(mode) if is_open => {
                fs::fchmod(&self.fd, Mode::from_raw_mode(mode & 0o7777))
            }
            Update::Mode(mode) => {
                fs::chmodat(links, self.number(), Mode::from_raw_mode(mode & 0o7777), follow)
            }
            Update::Owner(uid, gid) if uid == Some(u32::MAX) || gid == Some(u32::MAX) => {
                Err(Errno::INVAL)
            }
            Update::Owner(uid, gid) => {
                let (uid, gid) = (uid.map(Uid::from_raw), gid.map(Gid::from_raw));
                fs::chownat(&self.fd, c"", uid, gid, AtFlags::EMPTY_PATH)
            }
            Update::Size(size) => fs::ftruncate(&self.fd, size),
            Update::Times(times) if is_open => fs::futimens(&self.fd, &times),
            Update::Times(times) => fs::utimensat(links, self.number(), &times, follow),
            Update::SetXattr(name, value, flags) => fs::setxattr(self.path()?, name, value, flags),
            Update::RemoveXattr(name) => fs::removexattr(self.path()?, name),
            Update::Allocate(mode, offset, len) => {
                retry_on_intr(|| fs::fallocate(&self.fd, mode, offset, len))
            }
        }
    }

    fn lookup(&self, name: &Name) -> Result<(Shared, Stat)> {
        let fd = fs::openat(&self.fd, name.as_c_str(), REFERENCE, Mode::empty())?;
        HostFile::adopt(self.host.clone(), fd, Some(self))
    }

    fn peek(&self, name: &Name) -> Result<Stat> {
        Ok(self.normal(stat(self.fd.as_fd(), name.as_c_str())?))
    }

    fn peek_xattr_names(&self, name: &Name) -> Result<Vec<u8>> {
        let path = [self.path()?.as_bytes(), b"/", name.as_c_str().to_bytes()].concat();
        read_whole(|names| fs::llistxattr(&path[..], names))
    }

    fn parent(&self) -> Result<Shared> {
        let fd = fs::openat(&self.fd, c"..", REFERENCE, Mode::empty())?;
        Ok(HostFile::adopt(self.host.clone(), fd, Some(self))?.0)
    }

    fn list(&self, offset: u64, count: usize) -> Result<Vec<Entry>> {
        /// Holds an entry with a usual name.
        const USUAL_ROOM: usize = 32;
        /// Holds an entry with the longest name.
        const LEAST_ROOM: usize = 512;
        fs::seek(&self.fd, SeekFrom::Start(offset))?;
        let mut buffer = Vec::with_capacity(LEAST_ROOM + count * USUAL_ROOM);
        let mut listing = RawDir::new(&self.fd, buffer.spare_capacity_mut());
        let mut entries = Vec::new();
        while let Some(entry) = listing.next() {
            let entry = entry?;
            entries.push(Entry {
                name: entry.file_name().to_owned(),
                inode: entry.ino(),
                kind: entry.file_type(),
                next: entry.next_entry_cookie(),
            });
            if entries.len() >= count && listing.is_buffer_empty() {
                break;
            }
        }
        Ok(entries)
    }

    fn create(&self, name: Option<&Name>, creator: Creator) -> Result<Shared> {
        let (name, flags) = match name {
            Some(name) => (name.as_c_str(), OFlags::CREATE | OFlags::EXCL),
            None => (c".", OFlags::TMPFILE),
        };
        let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
        let fd = self.host.create_as(creator, |mode| fs::openat(&self.fd, name, flags, mode))?;
        Ok(self.beside(fd, FileType::RegularFile, Access::BOTH))
    }

    fn make(&self, name: &Name, file: NewFile<'_>, creator: Creator) -> Result<()> {
        let name = name.as_c_str();
        self.host.create_as(creator, |mode| match file {
            NewFile::Directory => fs::mkdirat(&self.fd, name, mode),
            NewFile::Symlink(target) => fs::symlinkat(target, &self.fd, name),
            NewFile::Node(kind, (major, minor)) => {
                fs::mknodat(&self.fd, name, kind, mode, fs::makedev(major, minor))
            }
        })
    }

    fn link(&self, name: &Name, file: &dyn Object) -> Result<()> {
        let (links, file) = (self.host.descriptors(), peer(file)?.number());
        fs::linkat(links, file, &self.fd, name.as_c_str(), AtFlags::SYMLINK_FOLLOW)
    }

    fn remove(&self, name: &Name, directory: bool) -> Result<()> {
        let flags = if directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        fs::unlinkat(&self.fd, name.as_c_str(), flags)
    }

    fn rename(&self, old: &Name, to: &dyn Object, new: &Name, flags: RenameFlags) -> Result<()> {
        fs::renameat_with(&self.fd, old.as_c_str(), &peer(to)?.fd, new.as_c_str(), flags)
    }

    fn read(&self, into: Buffers<'_>, offset: u64) -> Result<usize> {
        let fd = self.fd.as_raw_fd();
        transfer(into, offset, |vectors, count, offset| {
            // SAFETY: `transfer` passes `count` vectors over memory that stays mapped meanwhile.
            // It is only ever accessed as volatile, so the kernel may write to it.
            unsafe { libc::preadv(fd, vectors, count, offset) }
        })
    }

    fn write(&self, from: Buffers<'_>, offset: Option<u64>) -> Result<usize> {
        let fd = self.fd.as_raw_fd();
        let flags = if offset.is_none() { libc::RWF_APPEND } else { 0 };
        transfer(from, offset.unwrap_or(0), |vectors, count, offset| {
            // SAFETY: `transfer` passes `count` vectors over memory that stays mapped meanwhile.
            unsafe { libc::pwritev2(fd, vectors, count, offset, flags) }
        })
    }

    fn copy(&self, mut from: u64, to: &dyn Object, mut at: u64, len: usize) -> Result<usize> {
        fs::copy_file_range(&self.fd, Some(&mut from), &peer(to)?.fd, Some(&mut at), len)
    }

    fn seek(&self, to: SeekFrom) -> Result<u64> {
        fs::seek(&self.fd, to)
    }

    fn flush(&self) -> Result<()> {
        if !self.access.write
            || matches!(self.medium, Medium::Local | Medium::Overlay | Medium::Foreign)
        {
            return Ok(());
        }
        let copy = rustix::io::fcntl_dupfd_cloexec(&self.fd, 0)?;
        // SAFETY: `into_raw_fd` gives up the only claim on the copy, which is closed once.
        let closed = unsafe { libc::close(copy.into_raw_fd()) };
        if closed == 0 { Ok(()) } else { Err(last_errno()) }
    }

    fn sync(&self, what: Durable) -> Result<()> {
        match what {
            Durable::Data => fs::fdatasync(&self.fd),
            Durable::File => fs::fsync(&self.fd),
            Durable::FileSystem => fs::syncfs(&self.fd),
        }
    }
}

fn peer(object: &dyn Object) -> Result<&HostFile> {
    (object as &dyn Any).downcast_ref().ok_or(Errno::XDEV)
}

/// Of `name` in `fd`, or of `fd` itself if that is empty.
fn stat(fd: BorrowedFd<'_>, name: &CStr) -> Result<Stat> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
    let flags = AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW;
    let stat = fs::statx(fd, name, flags, wanted)?;
    let time = |time: StatxTimestamp| Time { seconds: time.tv_sec, nanoseconds: time.tv_nsec };
    Ok(Stat {
        identity: Identity {
            mount: stat.stx_mnt_id,
            device: fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
        },
        generation: (stat.stx_btime.tv_sec as u64) << 30 | u64::from(stat.stx_btime.tv_nsec),
        mode: stat.stx_mode.into(),
        links: stat.stx_nlink,
        uid: stat.stx_uid,
        gid: stat.stx_gid,
        rdev: (stat.stx_rdev_major, stat.stx_rdev_minor),
        size: stat.stx_size,
        blocks: stat.stx_blocks,
        atime: time(stat.stx_atime),
        mtime: time(stat.stx_mtime),
        ctime: time(stat.stx_ctime),
        fixed: stat.stx_attributes.intersects(StatxAttributes::IMMUTABLE | StatxAttributes::APPEND),
    })
}

/// A file system that is not known to be local counts as remote.
fn medium(fd: BorrowedFd<'_>) -> Result<Medium> {
    // From `include/uapi/linux/magic.h`, and OpenZFS.
    const LOCAL: [u32; 10] = [
        0x0000_ef53, // ext2, ext3, ext4
        0x5846_5342, // XFS
        0x9123_683e, // Btrfs
        0xf2f5_2010, // F2FS
        0xca45_1a4e, // bcachefs
        0x2fc1_2fc1, // ZFS
        0x0102_1994, // tmpfs
        0x8584_58f6, // ramfs
        0x7371_7368, // SquashFS
        0xe0f5_e1e2, // EROFS
    ];
    const FOREIGN: [u32; 3] = [
        0x0000_9660, // ISO 9660
        0x0000_4d44, // FAT
        0x2011_bab0, // exFAT
    ];
    Ok(match fs::fstatfs(fd)?.f_type as u32 {
        0x0000_9fa0 => Medium::Generated,
        0x794c_7630 => Medium::Overlay,
        0x6573_5546 => Medium::Fuse,
        magic if LOCAL.contains(&magic) => Medium::Local,
        magic if FOREIGN.contains(&magic) => Medium::Foreign,
        _ => Medium::Remote,
    })
}

/// Reads an extended attribute or a list of them, trying the usual size before the largest.
fn read_whole(read: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let attempt = |room| {
        let mut bytes = vec![0; room];
        let len = read(&mut bytes)?;
        bytes.truncate(len);
        Ok(bytes)
    };
    match attempt(256) {
        Err(Errno::RANGE) => attempt(65536),
        result => result,
    }
}

/// Runs a vectored system call straight on the guest's memory.
fn transfer(
    buffers: Buffers<'_>,
    offset: u64,
    call: impl Fn(*const libc::iovec, i32, i64) -> isize,
) -> Result<usize> {
    let guards: Vec<_> = buffers.pieces().map(|piece| piece.ptr_guard_mut()).collect();
    let vectors: Vec<_> = guards
        .iter()
        .map(|guard| libc::iovec { iov_base: guard.as_ptr().cast(), iov_len: guard.len() })
        .collect();
    let count = i32::try_from(vectors.len()).map_err(|_| Errno::INVAL)?;
    let offset = i64::try_from(offset).map_err(|_| Errno::INVAL)?;
    retry_on_intr(|| {
        usize::try_from(call(vectors.as_ptr(), count, offset)).map_err(|_| last_errno())
    })
}

pub fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)
}
