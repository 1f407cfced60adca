//! All that is known of a tree without reading its files.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, OFlags, StatxAttributes, StatxFlags, StatxTimestamp};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::tree::{self, Stamp, Tree};
use crate::{LONGEST_PATH, Name};

/// See [`super::Files::mark`].
pub const MARK: &str = "user.pvisor.lineage";

/// Extended attributes, by name.
pub type Attributes = BTreeMap<Name, Vec<u8>>;

/// A directory comes before what is in it. The root's name is empty.
#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    pub(super) nodes: BTreeMap<Name, Node>,
    /// What is left out, with all that is in it, because no call would take its path.
    #[serde(skip)]
    pub(super) too_long: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Directory,
    /// With the first name of the same file, if this is a later one.
    File(Option<Name>),
    Symlink(Name),
    /// A socket, FIFO or device, with its number.
    Special(u64),
    Mount,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub kind: Kind,
    /// With the type.
    pub mode: u32,
    pub owner: (u32, u32),
    pub stamp: Stamp,
    /// Whether any later change must alter the stamp.
    pub is_ripe: bool,
    /// A file's are read with its data.
    #[serde(default)]
    pub attributes: Attributes,
}

impl Node {
    /// Whether `now` is this one, untouched.
    pub fn is_still(&self, now: &Self) -> bool {
        self.is_ripe && self.stamp == now.stamp && self.kind == now.kind
    }

    /// Whether only a file's data and attributes can tell them apart.
    pub fn looks_like(&self, other: &Self) -> bool {
        let face = |node: &Self| (node.mode, node.owner, node.stamp.written);
        let is_file = matches!(self.kind, Kind::File(_));
        let rest = match is_file {
            true => self.stamp.size == other.stamp.size,
            false => self.attributes == other.attributes,
        };
        self.kind == other.kind && face(self) == face(other) && rest
    }

    pub fn at(dir: impl AsFd, name: &[u8], began: i64) -> io::Result<Option<(Self, fs::Statx)>> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
        let status = match fs::statx(&dir, name, flags, StatxFlags::BASIC_STATS) {
            Err(Errno::NOENT) => return Ok(None),
            found => found?,
        };
        let mode = u32::from(status.stx_mode);
        let is_mount = status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
        let kind = match FileType::from_raw_mode(mode) {
            _ if is_mount && !name.is_empty() => Kind::Mount,
            FileType::Directory => Kind::Directory,
            FileType::RegularFile => Kind::File(None),
            FileType::Symlink => Kind::Symlink(Name(fs::readlinkat(dir, name, Vec::new())?.into())),
            _ => Kind::Special(fs::makedev(status.stx_rdev_major, status.stx_rdev_minor)),
        };
        let time = |time: StatxTimestamp| {
            time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into())
        };
        let (changed, written) = (time(status.stx_ctime), time(status.stx_mtime));
        let stamp = Stamp { inode: status.stx_ino, size: status.stx_size, changed, written };
        // The kernel's clock ticks at least every 10 ms. Some file systems store only whole seconds.
        let tick = if status.stx_ctime.tv_nsec == 0 { 2_000_000_000 } else { 20_000_000 };
        let (owner, is_ripe) = ((status.stx_uid, status.stx_gid), changed < began - tick);
        Ok(Some((Self { kind, mode, owner, stamp, is_ripe, attributes: BTreeMap::new() }, status)))
    }
}

impl Listing {
    pub(super) fn of(tree: &Tree, is_upper: bool) -> io::Result<Self> {
        let (began, mut nodes, mut linked) = (tree::now(), BTreeMap::new(), Vec::new());
        let (root, _) = Node::at(tree.root(), b"", began)?.ok_or(Errno::NOENT)?;
        let (mut ahead, mut too_long) = (vec![(Name::default(), root)], Vec::new());
        while let Some((path, mut node)) = ahead.pop() {
            let within = |error: io::Error| {
                let cause = pvisor_protocol::describe(&error);
                io::Error::other(format!("{cause}, in {:.200}/", path.to_string()))
            };
            let dir = tree.open(&path, OFlags::DIRECTORY).map_err(|it| within(it.into()))?;
            node.attributes = attributes(&dir, is_upper).map_err(within)?;
            for last in tree::names(&dir).map_err(within)? {
                let name = path.join(&last);
                if name.0.len() > LONGEST_PATH {
                    too_long.push(name);
                    continue;
                }
                match Node::at(&dir, &last, began).map_err(within)? {
                    Some((node, _)) if node.kind == Kind::Directory => ahead.push((name, node)),
                    Some((node, status)) => {
                        if status.stx_nlink > 1 && node.kind == Kind::File(None) {
                            let file = (status.stx_dev_major, status.stx_dev_minor, status.stx_ino);
                            linked.push((name.clone(), file));
                        }
                        nodes.insert(name, node);
                    }
                    None => {}
                }
            }
            nodes.insert(path, node);
        }
        linked.sort();
        let mut first = HashMap::new();
        for (name, file) in linked {
            let first = first.entry(file).or_insert_with(|| name.clone());
            if let Some(node) = nodes.get_mut(&name).filter(|_| *first != name) {
                node.kind = Kind::File(Some(first.clone()));
            }
        }
        Ok(Self { nodes, too_long })
    }

    pub(super) fn of_root(tree: &Tree) -> io::Result<Self> {
        let (root, _) = Node::at(tree.root(), b"", 0)?.ok_or(Errno::NOENT)?;
        let root = Node { attributes: attributes(tree.root(), false)?, ..root };
        Ok(Self { nodes: [(Name::default(), root)].into(), too_long: Vec::new() })
    }

    /// For a cache: another release may not read it, and then gets nothing from [`Listing::from_bytes`].
    pub fn to_bytes(&self) -> io::Result<Vec<u8>> {
        let nodes = Vec::from_iter(self.nodes.iter().map(|(name, node)| (&name.0, node)));
        postcard::to_stdvec(&(env!("CARGO_PKG_VERSION"), nodes)).map_err(io::Error::other)
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (version, nodes): (&str, Vec<(&[u8], Node)>) = postcard::from_bytes(bytes).ok()?;
        let nodes = nodes.into_iter().map(|(name, node)| (Name(name.into()), node)).collect();
        (version == env!("CARGO_PKG_VERSION")).then_some(Self { nodes, too_long: Vec::new() })
    }

    /// Where other file systems are mounted in it, as absolute paths from its root.
    pub fn mounts(&self) -> impl Iterator<Item = PathBuf> {
        let mounts = self.nodes.iter().filter(|(_, node)| node.kind == Kind::Mount);
        mounts.map(|(name, _)| Path::new("/").join(name.as_os_str()))
    }
}

/// Without the host's own: a security module's labels, and an overlay's marks unless `is_upper`.
pub fn attributes(file: impl AsFd, is_upper: bool) -> io::Result<Attributes> {
    /// As much as Linux allows for the names, and for a value.
    const LARGEST: usize = 64 << 10;
    let read = |call: &dyn Fn(&mut [u8]) -> Result<usize, Errno>| {
        let attempt = |mut bytes: Vec<u8>| call(&mut bytes).map(|length| bytes[..length].to_vec());
        match attempt(vec![0; 256]) {
            Err(Errno::RANGE) => attempt(vec![0; LARGEST]),
            read => read,
        }
    };
    let keys = match read(&|buffer| fs::flistxattr(&file, buffer)) {
        Err(Errno::NOTSUP) => Vec::new(),
        listed => listed?,
    };
    let is_kept = |key: &&[u8]| match key.strip_prefix(b"user.") {
        Some(_) if *key == MARK.as_bytes() => false,
        Some(rest) => is_upper || !rest.starts_with(b"overlay."),
        None => key.starts_with(b"system.posix_acl_") || *key == b"security.capability",
    };
    let pair = |key: &[u8]| Ok((Name(key.into()), read(&|it| fs::fgetxattr(&file, key, it))?));
    keys.split(|&byte| byte == 0).filter(is_kept).map(pair).collect()
}
