//! The stored format. Checkpoints outlive releases: keep each field's name and meaning, and give a
//! new field `#[serde(default)]`.

use std::ffi::CString;
use std::io;

use rustix::fs::FileType;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::damaged;
use crate::{Counters, Ticket, backend, nodes, parked};

/// All that a server knows of its guest, as plain data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub(crate) shared: bool,
    pub(crate) features: Option<u64>,
    /// The server had every right over files with ids below this.
    pub(crate) id_limit: u32,
    pub(crate) last_node: u64,
    pub(crate) last_handle: u64,
    pub(crate) exports: Vec<Export>,
    /// A directory comes before the directories in it.
    pub(crate) nodes: Vec<Node>,
    pub(crate) handles: Vec<Handle>,
    pub(crate) numbering: Numbering,
    pub(crate) locks: Locks,
    pub(crate) channel: Channel,
    pub(crate) parking: Parking,
    pub(crate) ring: Option<Ring>,
    /// The errno of a lost change that the guest has yet to be told of.
    pub(crate) loss: Option<i32>,
    pub(crate) counters: Counters,
}

impl Saved {
    /// Leaves out what is of no use once a root file system is a copy: the inode numbers of files
    /// that the guest has forgotten, which only the host's own lead to.
    pub fn suit_to_copies(&mut self) {
        if !self.shared {
            self.numbering.shelved = Vec::new();
        }
    }
}

macro_rules! stored {
    ($($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct $name { $($(#[$meta])* pub $field: $type,)* }
    )*};
}

stored! {
    Export {
        name: ByteBuf,
        node: u64,
        written: bool,
        pliant: bool,
    }
    Node {
        id: u64,
        export: u64,
        /// The `S_IFMT` bits.
        kind: u32,
        /// Oldest first. An export's root has none.
        names: Vec<Link>,
        orphan: Option<Orphan>,
        lookups: u64,
        file: File,
        /// What the guest sees. The inode number is never left to the host.
        alias: Alias,
        /// Absent if the host would not say.
        attributes: Option<Attributes>,
        /// The guest's caches are right for as long as the host has these attributes.
        trusted: bool,
        copied_up: bool,
        newborn: bool,
        appended: bool,
        deleted: bool,
        damage: Option<i32>,
    }
    Link {
        dir: u64,
        name: ByteBuf,
    }
    /// Which file it was on the host.
    File {
        mount: u64,
        device: u64,
        inode: u64,
        generation: u64,
    }
    Alias {
        ino: u64,
        host_ctime: Time,
        guest_ctime: Time,
        made: bool,
    }
    Attributes {
        mode: u32,
        uid: u32,
        gid: u32,
        rdev: (u32, u32),
        size: u64,
        atime: Time,
        mtime: Time,
        ctime: Time,
    }
    Handle {
        handle: u64,
        node: u64,
        read: bool,
        write: bool,
        /// A directory's entries, with the offsets that the guest knows them by.
        listing: Option<Vec<Entry>>,
    }
    Entry {
        name: ByteBuf,
        next: u64,
    }
    Numbering {
        prefixes: Vec<Prefix>,
        last_prefix: u16,
        zero_taken: bool,
        shelved: Vec<Shelved>,
    }
    Prefix {
        device: u64,
        high: u16,
        round: u16,
        prefix: u16,
    }
    Shelved {
        export: u64,
        file: File,
        alias: Alias,
    }
    Locks {
        held: Vec<Lock>,
        waiting: Vec<(Parked, Lock)>,
    }
    Lock {
        node: u64,
        handle: u64,
        /// The handle for `flock`, and else the guest's token.
        owner: u64,
        flock: bool,
        pid: u32,
        start: u64,
        end: u64,
        write: bool,
    }
    Channel {
        queue: Vec<Change>,
        last: u64,
        sent: u64,
        applied: u64,
        /// The guest's request, and the room in its reply.
        poll: Option<(Parked, u32)>,
        /// Requests that succeed once the change with that number is applied.
        held: Vec<(u64, Parked)>,
    }
    Change {
        dir: u64,
        node: u64,
        name: Option<ByteBuf>,
        stale: u32,
        dir_events: u32,
        node_events: u32,
        cookie: u32,
        error: u32,
    }
    Parking {
        last_ticket: u64,
        early_interrupts: Vec<u64>,
        /// Whole replies that the transport has yet to fetch, by ticket.
        replies: Vec<(u64, ByteBuf)>,
        /// Requests that wait for the host's disk.
        syncing: Vec<Parked>,
    }
    Parked {
        ticket: u64,
        unique: u64,
    }
    Ring {
        board: u64,
        start: u64,
        size: u32,
        tail: u32,
    }
}

/// Seconds and nanoseconds.
pub type Time = (i64, u32);

/// How to get back a file that none of the guest's names leads to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Orphan {
    /// It has this other path in its export.
    Elsewhere { path: Vec<ByteBuf> },
    /// Its data is next in the contents. It was on the mount of the directory `home`.
    Stored { home: u64, xattrs: Vec<(ByteBuf, ByteBuf)> },
    /// Only its attributes are left, and its target if it is a symbolic link.
    Remnant { target: Option<ByteBuf> },
}

pub fn bytes(name: &nodes::Name) -> ByteBuf {
    ByteBuf::from(name.as_c_str().to_bytes())
}

pub fn string(bytes: &[u8]) -> io::Result<CString> {
    CString::new(bytes).map_err(|_| damaged("a name has a NUL in it"))
}

pub fn name(bytes: &[u8]) -> io::Result<nodes::Name> {
    nodes::Name::new(&string(bytes)?).map_err(|_| damaged("a name is not one path component"))
}

pub fn errno(number: Option<i32>) -> io::Result<Option<Errno>> {
    match number {
        Some(1..512) | None => Ok(number.map(Errno::from_raw_os_error)),
        Some(_) => Err(damaged("an error number is out of range")),
    }
}

impl Node {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.kind)
    }
}

impl File {
    pub fn new(identity: backend::Identity, generation: u64) -> File {
        let backend::Identity { mount, device, inode } = identity;
        File { mount, device, inode, generation }
    }

    /// Mounts and devices are numbered anew each time that a file system is mounted.
    pub fn is(&self, stat: &backend::Stat) -> bool {
        (self.inode, self.generation) == (stat.identity.inode, stat.generation)
    }
}

impl Attributes {
    pub fn of(stat: &backend::Stat) -> Attributes {
        let backend::Stat { mode, uid, gid, rdev, size, atime, mtime, ctime, .. } = *stat;
        let (atime, mtime, ctime) = (atime.into(), mtime.into(), ctime.into());
        Attributes { mode, uid, gid, rdev, size, atime, mtime, ctime }
    }

    /// Reading is no change.
    pub fn are(&self, stat: &backend::Stat) -> bool {
        *self == Attributes { atime: self.atime, ..Attributes::of(stat) }
    }
}

impl From<backend::Time> for Time {
    fn from(time: backend::Time) -> Time {
        (time.seconds, time.nanoseconds)
    }
}

impl From<Time> for backend::Time {
    fn from((seconds, nanoseconds): Time) -> backend::Time {
        backend::Time { seconds, nanoseconds }
    }
}

impl From<parked::Parked> for Parked {
    fn from(request: parked::Parked) -> Parked {
        Parked { ticket: request.ticket.0, unique: request.unique }
    }
}

impl From<&Parked> for parked::Parked {
    fn from(request: &Parked) -> parked::Parked {
        parked::Parked { ticket: Ticket(request.ticket), unique: request.unique }
    }
}
