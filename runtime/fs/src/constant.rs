//! A tree that never changes, mounted on the host: an image.
//!
//! [`Server`](crate::Server) serves one request at a time and keeps a record of each node that its
//! peer knows. Here a read may wait for the network while all else goes on, and there is nothing to
//! record: the kernel may cache everything for ever, and opens nothing.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{self, Scope};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::mount::MountFlags;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{
    self, Attr, AttrOut, Dirent, EntryOut, InHeader, InitIn, InitOut, Size, StatfsOut, TransferIn,
    feature, op,
};
use crate::parked::reply_header;
use crate::{Error, Result};

const FOR_EVER: u64 = u32::MAX as u64;
/// Beyond this many reads that wait, the next holds up the thread that has taken it.
const MOST_WAITING: usize = 256;
/// Nothing is written, so a request is a header and a name. The kernel wants at least this.
const REQUEST: usize = 16 << 10;

type Bytes = Box<[u8]>;

/// Nodes are known by their place in a list, whose first is the root.
#[derive(Debug, Default)]
pub struct Node {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub size: u64,
    pub mtime: (i64, u32),
    pub device: (u32, u32),
    pub target: Bytes,
    pub xattrs: Vec<(Bytes, Bytes)>,
    pub parent: u32,
    /// Sorted by name.
    pub children: Vec<(Bytes, u32)>,
}

impl Node {
    pub fn is_dir(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFDIR
    }

    pub fn is_file(&self) -> bool {
        self.mode & libc::S_IFMT == libc::S_IFREG
    }

    pub fn child(&self, name: &[u8]) -> Option<usize> {
        let place = self.children.binary_search_by(|(own, _)| own[..].cmp(name)).ok()?;
        Some(self.children[place].1 as usize)
    }
}

/// The bytes of regular files. A range may reach past the end of its file.
pub trait Contents: Sync {
    /// Returns nothing if that would take long.
    fn read_now(&self, node: usize, offset: u64, len: u64) -> Option<Vec<u8>>;
    /// May take long, but should give up once `is_awaited` says no.
    fn read(
        &self,
        node: usize,
        offset: u64,
        len: u64,
        is_awaited: &dyn Fn() -> bool,
    ) -> Result<Vec<u8>>;
}

/// Returns the device to [`serve`].
pub fn mount(path: &Path) -> Result<OwnedFd, Error> {
    let attached = crate::mount::attach(path, OFlags::empty(), MountFlags::RDONLY);
    attached.map_err(|source| Error::Mount { path: path.to_owned(), source })
}

/// Returns once the last user of the mount has gone.
pub fn serve(device: &OwnedFd, nodes: &[Node], contents: &dyn Contents) -> io::Result<()> {
    let session = &Session { device, nodes, contents, waiting: AtomicUsize::new(0) };
    let threads = thread::available_parallelism().map_or(1, |cpus| cpus.get().min(4));
    thread::scope(|scope| {
        (1..threads).for_each(|_| _ = scope.spawn(|| session.take_requests(scope)));
        Ok(session.take_requests(scope)?)
    })
}

struct Session<'a> {
    device: &'a OwnedFd,
    nodes: &'a [Node],
    contents: &'a dyn Contents,
    waiting: AtomicUsize,
}

fn parse<T: FromBytes>(bytes: &[u8]) -> Result<(T, &[u8])> {
    T::read_from_prefix(bytes).map_err(|_| Errno::INVAL)
}

fn name(bytes: &[u8]) -> &[u8] {
    bytes.strip_suffix(&[0]).unwrap_or(bytes)
}

/// The kernel sends INTERRUPT for any signal, and a page that fails to load is a SIGBUS. So only a
/// reader that has been killed is let go.
fn is_killed(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let pending = status
        .lines()
        .filter_map(|line| line.strip_prefix("SigPnd:").or(line.strip_prefix("ShdPnd:")));
    pending
        .filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .any(|mask| mask & 1 << (libc::SIGKILL - 1) != 0)
}

impl Session<'_> {
    fn take_requests<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) -> Result<()> {
        let mut buffer = vec![0; REQUEST];
        loop {
            let len = match rustix::io::read(self.device, &mut buffer[..]) {
                Ok(len) => len,
                Err(Errno::INTR | Errno::NOENT) => continue,
                Err(Errno::NODEV) => return Ok(()),
                Err(errno) => return Err(errno),
            };
            let (header, input) = parse::<InHeader>(&buffer[..len])?;
            let node =
                Some(header.node.wrapping_sub(1) as usize).filter(|&node| node < self.nodes.len());
            match (header.opcode, node) {
                (op::FORGET | op::BATCH_FORGET | op::INTERRUPT, _) => {}
                (op::INIT, _) => self.reply(header, self.init(input)),
                (op::READ, Some(node)) => self.read(scope, header, node, parse(input)?.0),
                (opcode, Some(node)) => self.reply(header, self.answer(opcode, node, input)),
                (_, None) => self.reply(header, Err(Errno::NOSYS)),
            }
        }
    }

    fn reply(&self, to: InHeader, body: Result<Vec<u8>>) {
        let header = reply_header(to.unique, body.as_ref().map(Vec::len).map_err(|&errno| errno));
        let parts = [header.as_bytes(), body.as_deref().unwrap_or_default()].map(io::IoSlice::new);
        // Nobody may wait for it any more. If the mount has gone, the next read says so.
        let _ = rustix::io::writev(self.device, &parts);
    }

    fn read<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        header: InHeader,
        node: usize,
        range: TransferIn,
    ) {
        let (offset, len) = (range.offset, u64::from(range.size));
        if let Some(bytes) = self.contents.read_now(node, offset, len) {
            return self.reply(header, Ok(bytes));
        }
        let wait = move || {
            self.reply(header, self.contents.read(node, offset, len, &|| !is_killed(header.pid)));
            self.waiting.fetch_sub(1, Relaxed);
        };
        let has_room = self.waiting.fetch_add(1, Relaxed) < MOST_WAITING;
        if !has_room
            || thread::Builder::new().name("read".into()).spawn_scoped(scope, wait).is_err()
        {
            wait();
        }
    }

    fn init(&self, input: &[u8]) -> Result<Vec<u8>> {
        let offer: InitIn = parse(input)?.0;
        let mut wanted = feature::ASYNC_READ
            | feature::DO_READDIRPLUS
            | feature::PARALLEL_DIROPS
            | feature::MAX_PAGES
            | feature::CACHE_SYMLINKS;
        // With this the kernel asks each file for its ACL.
        if self
            .nodes
            .iter()
            .flat_map(|node| &node.xattrs)
            .any(|(name, _)| name.starts_with(b"system.posix_acl_"))
        {
            wanted |= feature::POSIX_ACL;
        }
        let init = InitOut {
            major: abi::MAJOR,
            minor: abi::MINOR.min(offer.minor),
            max_readahead: offer.max_readahead,
            flags: offer.flags & wanted as u32,
            max_background: 128,
            congestion_threshold: 96,
            max_write: 4096,
            max_pages: (abi::MAX_TRANSFER / 4096) as u16,
            time_gran: 1,
            ..Default::default()
        };
        Ok(init.as_bytes().into())
    }

    fn answer(&self, opcode: u32, id: usize, input: &[u8]) -> Result<Vec<u8>> {
        let node = &self.nodes[id];
        let sized = |value: Vec<u8>| match parse::<Size>(input)?.0.size as usize {
            0 => Ok(Size { size: value.len() as u32, padding: 0 }.as_bytes().into()),
            room if room < value.len() => Err(Errno::RANGE),
            _ => Ok(value),
        };
        match opcode {
            op::LOOKUP if name(input).len() > abi::NAME_MAX => Err(Errno::NAMETOOLONG),
            op::LOOKUP => Ok(self.entry(node.child(name(input))).as_bytes().into()),
            op::GETATTR => {
                Ok(AttrOut { attr_valid: FOR_EVER, attr: self.attr(id), ..Default::default() }
                    .as_bytes()
                    .into())
            }
            op::READLINK => Ok(node.target.to_vec()),
            op::READDIR | op::READDIRPLUS => {
                Ok(self.list(id, parse(input)?.0, opcode == op::READDIRPLUS))
            }
            op::GETXATTR => {
                let wanted = name(parse::<Size>(input)?.1);
                sized(
                    node.xattrs
                        .iter()
                        .find(|(own, _)| **own == *wanted)
                        .ok_or(Errno::NODATA)?
                        .1
                        .to_vec(),
                )
            }
            op::LISTXATTR => {
                sized(node.xattrs.iter().flat_map(|(name, _)| [&name[..], &[0]].concat()).collect())
            }
            op::STATFS => {
                let statfs = StatfsOut {
                    bsize: 4096,
                    frsize: 4096,
                    namelen: abi::NAME_MAX as u32,
                    files: self.nodes.len() as u64,
                    ..Default::default()
                };
                Ok(statfs.as_bytes().into())
            }
            // After this answer to OPEN or OPENDIR, the kernel opens by itself and keeps its cache.
            _ => Err(Errno::NOSYS),
        }
    }

    fn attr(&self, id: usize) -> Attr {
        let Node { mode, uid, gid, links, size, mtime: (time, nanoseconds), device, .. } =
            self.nodes[id];
        Attr {
            ino: id as u64 + 1,
            size,
            blocks: size.div_ceil(512),
            atime: time,
            mtime: time,
            ctime: time,
            atimensec: nanoseconds,
            mtimensec: nanoseconds,
            ctimensec: nanoseconds,
            mode,
            nlink: links,
            uid,
            gid,
            rdev: abi::encode_device(device),
            blksize: 4096,
            flags: 0,
        }
    }

    /// Node 0 says that there is no such name, which is cached too.
    fn entry(&self, id: Option<usize>) -> EntryOut {
        let attr = id.map(|id| self.attr(id)).unwrap_or_default();
        EntryOut {
            node: attr.ino,
            entry_valid: FOR_EVER,
            attr_valid: FOR_EVER,
            attr,
            ..Default::default()
        }
    }

    fn list(&self, id: usize, range: TransferIn, with_entries: bool) -> Vec<u8> {
        let node = &self.nodes[id];
        let dots = [(&b"."[..], id as u32), (&b".."[..], node.parent)];
        let all =
            dots.into_iter().chain(node.children.iter().map(|(name, child)| (&name[..], *child)));
        let mut out = Vec::new();
        for (place, (name, child)) in all.enumerate().skip(range.offset as usize) {
            let (before, entry) = (out.len(), self.entry(Some(child as usize)));
            if with_entries {
                out.extend(entry.as_bytes());
            }
            let kind = entry.attr.mode >> 12;
            out.extend(
                Dirent {
                    ino: entry.node,
                    next: place as u64 + 1,
                    name_len: name.len() as u32,
                    kind,
                }
                .as_bytes(),
            );
            abi::push_name(&mut out, name);
            if out.len() > range.size as usize {
                out.truncate(before);
                break;
            }
        }
        out
    }
}
