//! Files that the guest holds, though none of its names leads to them.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::sync::Arc;

use rustix::fs::{FileType, MemfdFlags, Timestamps, XattrFlags, memfd_create};
use rustix::io::Errno;
use serde_bytes::ByteBuf;

use super::saved::{self, Attributes, Orphan};
use super::{contents, damaged};
use crate::Result;
use crate::backend::{Access, Creator, HostFile, Identity, Remnant, Shared, Stat, Time, Update};
use crate::descriptors::Key;
use crate::nodes::{Name, NodeId};
use crate::state::State;

/// The most entries of an export that are searched for other names, while the guest stands still.
const MAX_SEARCHED: usize = 200_000;

/// A node, and the descriptor that keeps its file.
pub struct Kept {
    pub id: NodeId,
    pub object: Shared,
    pub stat: Stat,
}

impl State {
    /// The open or deleted files that only a descriptor leads to, by node id.
    pub(super) fn orphans(&mut self) -> Vec<Kept> {
        let nodes = self.nodes.iter().filter(|(id, node)| {
            *id != node.export && (node.is_open() || node.deleted && node.names.is_empty())
        });
        let mut ids: Vec<_> = nodes.map(|(id, _)| id).collect();
        ids.sort_unstable();
        let kept = |id| {
            let object = self.descriptors.get(Key::Node(id))?;
            let stat = object.stat().ok()?;
            let names = self.nodes.get(id).ok()?.names.clone();
            let leads_there = |(dir, name): (NodeId, Name)| {
                let found = self.nodes.is_rooted(dir).then(|| self.directory(dir)?.lookup(&name));
                matches!(found, Some(Ok((_, found))) if found.identity == stat.identity)
            };
            (!names.into_iter().any(leads_there)).then_some(Kept { id, object, stat })
        };
        ids.into_iter().filter_map(kept).collect()
    }

    /// The paths of those that the host has moved, or that have a link which the guest never used.
    pub(super) fn other_paths(&mut self, orphans: &[Kept]) -> HashMap<NodeId, Vec<ByteBuf>> {
        let mut wanted: HashMap<NodeId, HashMap<Identity, NodeId>> = HashMap::new();
        for Kept { id, stat, .. } in orphans.iter().filter(|kept| kept.stat.links > 0) {
            if let Some(node) = self.nodes.get(*id).ok().filter(|node| node.is_open()) {
                wanted.entry(node.export).or_default().insert(stat.identity, *id);
            }
        }
        let mut paths = HashMap::new();
        for (export, wanted) in wanted {
            paths.extend(self.directory(export).iter().flat_map(|root| search(root, &wanted)));
        }
        paths
    }

    /// Stores what a restore needs to make a file again.
    pub(super) fn store_orphan(&self, kept: &Kept, to: &mut dyn Write) -> io::Result<Orphan> {
        let node = self.nodes.get(kept.id)?;
        if !node.is_open() {
            let target = kept.object.read_link().ok().map(|target| target.into_bytes().into());
            return Ok(Orphan::Remnant { target });
        }
        let file = match kept.object.access().read {
            true => kept.object.clone(),
            false => kept.object.open(Access::READ)?,
        };
        contents::store(&*file, kept.stat.size, to)?;
        let names = file.xattr_names().unwrap_or_default();
        let xattr = |name: &[u8]| {
            let value = file.xattr(&saved::string(name).ok()?).ok()?;
            Some((ByteBuf::from(name), ByteBuf::from(value)))
        };
        let xattrs = names.split(|byte| *byte == 0).filter_map(xattr).collect();

        // Only on its own mount can the guest still give it a name.
        let is_home = |id: &NodeId| {
            self.nodes.get(*id).is_ok_and(|dir| {
                (dir.export, dir.identity.mount) == (node.export, node.identity.mount)
                    && dir.is_dir()
                    && self.nodes.is_rooted(*id)
            })
        };
        let ids = std::iter::once(node.export).chain(self.nodes.iter().map(|(id, _)| id));
        Ok(Orphan::Stored { home: ids.into_iter().find(is_home).unwrap_or(node.export), xattrs })
    }

    /// The file of a saved orphan, unless it has vanished.
    pub(super) fn recover_orphan(
        &mut self,
        node: &saved::Node,
        orphan: &Orphan,
        from: &mut dyn Read,
    ) -> io::Result<Option<Shared>> {
        let attributes = node.attributes.as_ref().ok_or_else(|| damaged("a file has no mode"))?;
        let root = self.object(node.export)?;
        match orphan {
            Orphan::Elsewhere { path } => {
                let path: Vec<_> =
                    path.iter().map(|name| saved::name(name)).collect::<Result<_, _>>()?;
                Ok(walk(&root, &path).ok())
            }
            Orphan::Remnant { target } => {
                let target = target.as_ref().map(|target| saved::string(target)).transpose()?;
                let Attributes { mode, uid, gid, rdev, size, atime, mtime, ctime } = *attributes;
                let (atime, mtime, ctime) = (atime.into(), mtime.into(), ctime.into());
                let stat =
                    Stat { mode, uid, gid, rdev, size, atime, mtime, ctime, ..Stat::default() };
                Ok(Some(Arc::new(Remnant { stat, target, root })))
            }
            Orphan::Stored { home, xattrs } => {
                let file = self.nameless_file(node.export, *home)?;
                file.update(Update::Size(attributes.size))?;
                contents::load(&*file, attributes.size, from)?;
                dress(&file, attributes, xattrs)?;
                Ok(Some(file))
            }
        }
    }

    /// An empty file on the mount of `home`, or in memory if that takes none without a name.
    fn nameless_file(&mut self, export: NodeId, home: NodeId) -> Result<Shared> {
        let creator = Creator { uid: 0, gid: 0, mode: 0o600, umask: 0 };
        if self.exports.get(&export).is_some_and(|export| !export.read_only) {
            let dir = self.directory(home).or_else(|_| self.directory(export));
            match dir.and_then(|dir| dir.create(None, creator)) {
                Err(errno) if !matches!(errno, Errno::NOSPC | Errno::DQUOT) => {}
                made => return made,
            }
        }
        let memory = memfd_create("pvisor-deleted", MemfdFlags::CLOEXEC)?;
        HostFile::root(self.host.clone(), memory)?.open(Access::BOTH)
    }
}

/// Gives a file its attributes, as far as this server and its file system allow.
fn dress(file: &Shared, attributes: &Attributes, xattrs: &[(ByteBuf, ByteBuf)]) -> io::Result<()> {
    let Attributes { mode, uid, gid, atime, mtime, .. } = *attributes;
    // It may have inherited one from a directory that it was never in.
    let _ = file.update(Update::RemoveXattr(c"system.posix_acl_access"));
    // A new owner clears capabilities and set-id bits, so it comes first.
    let owned = file.update(Update::Owner(Some(uid), Some(gid))).is_ok();
    for (name, value) in xattrs {
        let _ = file.update(Update::SetXattr(&saved::string(name)?, value, XattrFlags::empty()));
    }
    file.update(Update::Mode(if owned { mode } else { mode & !(libc::S_ISUID | libc::S_ISGID) }))?;
    let [last_access, last_modification] = [atime, mtime].map(|time| Time::from(time).into());
    Ok(file.update(Update::Times(Timestamps { last_access, last_modification }))?)
}

fn walk(root: &Shared, path: &[Name]) -> Result<Shared> {
    path.iter().try_fold(root.clone(), |dir, name| Ok(dir.lookup(name)?.0))
}

/// Looks through a tree, the top first.
fn search(root: &Shared, wanted: &HashMap<Identity, NodeId>) -> HashMap<NodeId, Vec<ByteBuf>> {
    let (mut found, mut left) = (HashMap::new(), MAX_SEARCHED);
    let mut paths = VecDeque::from([Vec::new()]);
    while let Some(path) = paths.pop_front().filter(|_| left > 0 && found.len() < wanted.len()) {
        let Ok(dir) = walk(root, &path).and_then(|dir| dir.open(Access::READ)) else { continue };
        let Ok(Stat { identity, .. }) = dir.stat() else { continue };
        let entries = dir.list_all(0, left).unwrap_or_default();
        left = left.saturating_sub(entries.len() + path.len());
        for entry in entries {
            let Ok(name) = Name::new(&entry.name) else { continue };
            let path = || path.iter().chain([&name]);
            if entry.kind == FileType::Directory {
                paths.push_back(path().cloned().collect());
            } else if wanted.keys().any(|file| file.inode == entry.inode)
                && let Ok(stat) = dir.peek(&name)
                && let Some(id) = wanted.get(&Identity { mount: identity.mount, ..stat.identity })
            {
                found.insert(*id, path().map(saved::bytes).collect());
            }
        }
    }
    found
}
