//! The wire format. Mirrors Linux's `include/uapi/linux/fuse.h` (protocol 7.41), and
//! `fs/fuse/changes.h` and `journal.h` of the guest kernel's patches.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAJOR: u32 = 7;
pub const MINOR: u32 = 41;
/// Linux 5.4, the first with virtio-fs. Older peers use shorter structures.
pub const OLDEST_MINOR: u32 = 31;
/// The most data in one READ or WRITE: the kernel's own limit of 256 pages.
pub const MAX_TRANSFER: usize = 1 << 20;
/// Holds the largest transfer and its headers.
pub const MAX_MESSAGE: usize = MAX_TRANSFER + 4096;
pub const NAME_MAX: usize = 255;
pub const PATH_MAX: usize = 4095;

macro_rules! opcodes {
    ($($name:ident = $number:literal,)*) => {
        pub mod op {
            $(pub const $name: u32 = $number;)*

            pub fn name(opcode: u32) -> &'static str {
                match opcode {
                    $($name => stringify!($name),)*
                    _ => "UNKNOWN",
                }
            }
        }
    };
}

opcodes! {
    LOOKUP = 1, FORGET = 2, GETATTR = 3, SETATTR = 4, READLINK = 5, SYMLINK = 6, MKNOD = 8,
    MKDIR = 9, UNLINK = 10, RMDIR = 11, RENAME = 12, LINK = 13, OPEN = 14, READ = 15, WRITE = 16,
    STATFS = 17, RELEASE = 18, FSYNC = 20, SETXATTR = 21, GETXATTR = 22, LISTXATTR = 23,
    REMOVEXATTR = 24, FLUSH = 25, INIT = 26, OPENDIR = 27, READDIR = 28, RELEASEDIR = 29,
    FSYNCDIR = 30, GETLK = 31, SETLK = 32, SETLKW = 33, ACCESS = 34, CREATE = 35, INTERRUPT = 36,
    DESTROY = 38, IOCTL = 39, POLL = 40, BATCH_FORGET = 42, FALLOCATE = 43, READDIRPLUS = 44,
    RENAME2 = 45, LSEEK = 46, COPY_FILE_RANGE = 47, SYNCFS = 50, TMPFILE = 51, STATX = 52,
    AWAIT_CHANGES = 4200,
}

/// Features negotiated by INIT.
pub mod feature {
    pub const ASYNC_READ: u64 = 1 << 0;
    pub const POSIX_LOCKS: u64 = 1 << 1;
    pub const BIG_WRITES: u64 = 1 << 5;
    pub const DONT_MASK: u64 = 1 << 6;
    pub const FLOCK_LOCKS: u64 = 1 << 10;
    pub const AUTO_INVAL_DATA: u64 = 1 << 12;
    pub const DO_READDIRPLUS: u64 = 1 << 13;
    pub const ASYNC_DIO: u64 = 1 << 15;
    pub const PARALLEL_DIROPS: u64 = 1 << 18;
    pub const POSIX_ACL: u64 = 1 << 20;
    pub const MAX_PAGES: u64 = 1 << 22;
    pub const CACHE_SYMLINKS: u64 = 1 << 23;
    pub const HANDLE_KILLPRIV_V2: u64 = 1 << 28;
    pub const SETXATTR_EXT: u64 = 1 << 29;
    pub const INIT_EXT: u64 = 1 << 30;
    pub const DIRECT_IO_ALLOW_MMAP: u64 = 1 << 36;
    pub const ALLOW_IDMAP: u64 = 1 << 40;
    /// The peer posts requests to a ring in its memory.
    pub const JOURNAL: u64 = 1 << 62;
    /// The peer keeps an AWAIT_CHANGES request parked.
    pub const HOST_CHANGES: u64 = 1 << 63;
}

/// Bits of [`SetattrIn::valid`].
pub mod set {
    pub const MODE: u32 = 1 << 0;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
    pub const KILL_SUIDGID: u32 = 1 << 11;
}

/// Bits of [`ChangeOut::stale`]: what the guest must stop trusting.
pub mod stale {
    /// The name, and the directory's listing and attributes.
    pub const NAME: u32 = 1 << 0;
    pub const ATTRIBUTES: u32 = 1 << 1;
    pub const DATA: u32 = 1 << 2;
    /// The node is deleted.
    pub const GONE: u32 = 1 << 3;
    /// Every name and attribute that was about to expire anyway.
    pub const BRIEF: u32 = 1 << 4;
    /// Everything: changes were lost.
    pub const ALL: u32 = 1 << 5;
    /// Nothing is stale, but the guest should forget the nodes that it does not use.
    pub const UNUSED: u32 = 1 << 6;
}

/// Bits of [`Attr::flags`], for a peer with a journal.
pub mod traits {
    /// Every change by the host is reported, and opening it will succeed.
    pub const STEADY: u32 = 1 << 31;
    /// It has no extended attributes.
    pub const BARE: u32 = 1 << 30;
    /// Changing or removing it will succeed, as will changing the names in it.
    pub const PLIANT: u32 = 1 << 29;
    /// A change copies little on the host; a directory can be renamed.
    pub const LIGHT: u32 = 1 << 28;
    /// In a reply to MKDIR: it was still empty once it was watched.
    pub const EMPTY: u32 = 1 << 27;
}

/// The offsets in `struct fuse_journal_board`.
pub mod board {
    pub const HEAD: usize = 0;
    pub const DUE: usize = 4;
    pub const TAIL: usize = 64;
    pub const AWAKE: usize = 68;
    pub const ROOMY: usize = 72;
    pub const IDS: usize = 76;
    pub const BEHIND: usize = 80;
    pub const PRIVATE: usize = 84;
    pub const NOW: usize = 88;
    pub const SIZE: u64 = 128;
}

/// Marks the node ids and handles that the guest picks.
pub const GUEST_ID: u64 = 1 << 63;
/// The inode numbers that the guest picks first, and the top 16 bits of those that follow.
pub const GUEST_INODES: std::ops::Range<u64> = 3 << 30..1 << 32;
pub const GUEST_PREFIX: u16 = u16::MAX;

pub fn guest_ino(node: u64) -> u64 {
    let serial = node & !GUEST_ID;
    let first = if serial < 1 << 30 { GUEST_INODES.start } else { u64::from(GUEST_PREFIX) << 48 };
    first.wrapping_add(serial)
}

/// A peer with a journal takes a listing that leaves this much room unused for the last.
pub const LISTING_SLACK: usize = 512;

pub const FOPEN_DIRECT_IO: u32 = 1 << 0;
pub const FOPEN_KEEP_CACHE: u32 = 1 << 1;
pub const FOPEN_CACHE_DIR: u32 = 1 << 3;
pub const FOPEN_LIGHT: u32 = 1 << 31;
pub const WRITE_CACHE: u32 = 1 << 0;
pub const WRITE_KILL_SUIDGID: u32 = 1 << 2;
pub const FSYNC_FDATASYNC: u32 = 1 << 0;
pub const LK_FLOCK: u32 = 1 << 0;
pub const SETXATTR_ACL_KILL_SGID: u32 = 1 << 0;

macro_rules! wire {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

wire! {
    InHeader {
        len: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, pid: u32, padding: u32
    }
    OutHeader { len: u32, error: i32, unique: u64 }
    InitIn { major: u32, minor: u32, max_readahead: u32, flags: u32 }
    InitOut {
        major: u32, minor: u32, max_readahead: u32, flags: u32, max_background: u16,
        congestion_threshold: u16, max_write: u32, time_gran: u32, max_pages: u16,
        map_alignment: u16, flags2: u32, unused: [u32; 7]
    }
    Attr {
        ino: u64, size: u64, blocks: u64, atime: i64, mtime: i64, ctime: i64, atimensec: u32,
        mtimensec: u32, ctimensec: u32, mode: u32, nlink: u32, uid: u32, gid: u32, rdev: u32,
        blksize: u32, flags: u32
    }
    EntryOut {
        node: u64, generation: u64, entry_valid: u64, attr_valid: u64, entry_valid_nsec: u32,
        attr_valid_nsec: u32, attr: Attr
    }
    AttrOut { attr_valid: u64, attr_valid_nsec: u32, padding: u32, attr: Attr }
    ForgetOne { node: u64, lookups: u64 }
    BatchForgetIn { count: u32, padding: u32 }
    SetattrIn {
        valid: u32, padding: u32, handle: u64, size: u64, lock_owner: u64, atime: i64, mtime: i64,
        ctime: i64, atimensec: u32, mtimensec: u32, ctimensec: u32, mode: u32, unused4: u32,
        uid: u32, gid: u32, unused5: u32
    }
    MknodIn { mode: u32, rdev: u32, umask: u32, padding: u32 }
    MkdirIn { mode: u32, umask: u32 }
    Rename2In { new_dir: u64, flags: u32, padding: u32 }
    OpenIn { flags: u32, open_flags: u32 }
    CreateIn { flags: u32, mode: u32, umask: u32, open_flags: u32 }
    OpenOut { handle: u64, flags: u32, backing_id: i32 }
    FlushIn { handle: u64, unused: u32, padding: u32, lock_owner: u64 }
    /// `fuse_read_in` and `fuse_write_in`.
    TransferIn {
        handle: u64, offset: u64, size: u32, transfer_flags: u32, lock_owner: u64, flags: u32,
        padding: u32
    }
    /// `fuse_write_out`, `fuse_getxattr_in` and `fuse_getxattr_out`.
    Size { size: u32, padding: u32 }
    StatfsOut {
        blocks: u64, bfree: u64, bavail: u64, files: u64, ffree: u64, bsize: u32, namelen: u32,
        frsize: u32, spare: [u32; 7]
    }
    FsyncIn { handle: u64, flags: u32, padding: u32 }
    SetxattrIn { size: u32, flags: u32 }
    SetxattrExt { flags: u32, padding: u32 }
    FileLock { start: u64, end: u64, kind: u32, pid: u32 }
    LockIn { handle: u64, owner: u64, lock: FileLock, flags: u32, padding: u32 }
    FallocateIn { handle: u64, offset: u64, length: u64, mode: u32, padding: u32 }
    LseekIn { handle: u64, offset: u64, whence: u32, padding: u32 }
    CopyIn {
        handle: u64, offset: u64, to_node: u64, to_handle: u64, to_offset: u64, length: u64,
        flags: u64
    }
    /// Followed by the name, padded to 8 bytes.
    Dirent { ino: u64, next: u64, name_len: u32, kind: u32 }
    /// One record of a reply to AWAIT_CHANGES. Followed by the name, padded to 8 bytes. The events
    /// are inotify's bits, for the watchers of the directory and of the node.
    ChangeOut {
        dir: u64, node: u64, stale: u32, dir_events: u32, node_events: u32, cookie: u32,
        name_len: u32, error: u32
    }
    /// A record of the journal. Followed by `len` bytes, padded to 8.
    Post {
        len: u32, opcode: u32, dir: u64, node: u64, value: u64, time: i64, mode: u32, uid: u32,
        gid: u32, flags: u32
    }
}

/// Follows the flags in an INIT that offers a journal.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C, packed)]
pub struct JournalOffer {
    pub board: u64,
    pub ring: u64,
    pub size: u32,
}

/// Appends the name that ends a record, and the padding after it.
pub fn push_name(records: &mut Vec<u8>, name: &[u8]) {
    records.extend_from_slice(name);
    records.resize(records.len().next_multiple_of(8), 0);
}

/// Packs a device number as the kernel's `new_encode_dev` does.
pub fn encode_device((major, minor): (u32, u32)) -> u32 {
    (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12)
}

pub fn decode_device(device: u32) -> (u32, u32) {
    ((device & 0xfff00) >> 8, (device & 0xff) | ((device >> 12) & 0xfff00))
}
