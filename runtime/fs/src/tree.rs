//! From nodes to files and back.
//!
//! A node is reached by walking its names down from its export's root, one component at a time,
//! and checking each file's identity. A descriptor kept from an earlier walk follows its file
//! wherever the host moves it, so it is used only while the file is known to be in the export.

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::Result;
use crate::abi::{self, Attr, EntryOut, stale};
use crate::backend::{Access, Medium, Shared, Stat};
use crate::coherence::Change;
use crate::descriptors::{Key, Rank};
use crate::nodes::{CAPACITY, Name, Node, NodeId, Watch};
use crate::state::State;

impl State {
    /// The file of a node.
    pub fn object(&mut self, id: NodeId) -> Result<Shared> {
        let node = self.nodes.get(id)?;
        if node.is_dir() {
            return self.directory(id);
        }
        let held = self.descriptors.get(Key::Node(id));
        // As on any Unix, an open file stays usable wherever it goes.
        if let Some(held) = &held
            && (node.is_open() || node.deleted || self.is_tracked(id))
        {
            return Ok(held.clone());
        }
        let mut failure = Errno::STALE;
        for (dir, name) in node.names.clone().into_iter().rev() {
            match self.directory(dir).and_then(|dir| self.step(&dir, &name, id)) {
                Ok(object) => return Ok(object),
                Err(errno) => failure = errno,
            }
        }
        held.filter(|held| held.stat().is_ok_and(|stat| stat.links == 0)).ok_or(failure)
    }

    pub fn directory(&mut self, id: NodeId) -> Result<Shared> {
        if !self.nodes.get(id)?.is_dir() {
            return Err(Errno::NOTDIR);
        }
        let (mut at, mut below) = (id, Vec::new());
        let mut object = loop {
            if let Some(held) = self.descriptors.get(Key::Node(at)) {
                if self.is_tracked(at) || self.is_inside(&held, self.nodes.get(at)?.export) {
                    break held;
                }
                self.descriptors.remove(Key::Node(at));
            }
            let (parent, name) = self.nodes.get(at)?.names.last().ok_or(Errno::STALE)?;
            below.push((name.clone(), at));
            at = *parent;
        };
        for (name, id) in below.into_iter().rev() {
            object = self.step(&object, &name, id)?;
        }
        Ok(object)
    }

    /// Opens `name`, which must still be the node `id`.
    fn step(&mut self, dir: &Shared, name: &Name, id: NodeId) -> Result<Shared> {
        let (object, stat) = match dir.lookup(name) {
            Err(Errno::NOENT) => Err(Errno::STALE),
            found => found,
        }?;
        let node = self.nodes.get(id)?;
        if !node.is(&stat) {
            // Without privilege, an overlay renumbers a copied file once it has left the host's cache.
            // Had the file been replaced, there would have been an event.
            let renumbered = node.medium == Medium::Overlay
                && (node.kind, node.identity.mount) == (stat.kind(), stat.identity.mount)
                && !node.is_dir()
                && self.is_watched(id);
            if !renumbered {
                return Err(Errno::STALE);
            }
            self.nodes.renumber(id, &stat)?;
        }
        self.hold(id, object.clone());
        Ok(object)
    }

    /// Whether the node has a path from its export's root on which every move would be reported.
    fn is_tracked(&self, id: NodeId) -> bool {
        self.nodes
            .ancestry(id)
            .take_while(|(at, node)| *at == id || matches!(node.watch, Watch::Own(_)))
            .any(|(at, node)| at == node.export)
    }

    /// Whether climbing from `dir` on the host passes the root of `export`.
    fn is_inside(&self, dir: &Shared, export: NodeId) -> bool {
        let Ok(root) = self.nodes.get(export) else { return false };
        let (mut at, mut previous) = (dir.clone(), None);
        loop {
            let Ok(Stat { identity, .. }) = at.stat() else { return false };
            if identity == root.identity {
                return true;
            }
            match at.parent() {
                Ok(parent) if previous != Some(identity) => {
                    (at, previous) = (parent, Some(identity))
                }
                _ => return false,
            }
        }
    }

    /// The regular file of a node, open for at least `access`.
    pub fn opened(&mut self, id: NodeId, access: Access) -> Result<Shared> {
        let node = self.nodes.get(id)?;
        let wanted = access.with(node.access());
        match node.kind {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR),
            _ => return Err(Errno::PERM),
        }
        if access.write {
            self.check_writable(id)?;
        }
        let held = self.object(id)?;
        if held.access().allows(access) {
            return Ok(held);
        }
        let object = held.open(wanted)?;
        self.hold(id, object.clone());
        // Opening for writing copies a file up, which can change its identity.
        if wanted.write {
            self.refresh(id, &object)?;
            self.nodes.get_mut(id)?.copied_up = true;
        }
        Ok(object)
    }

    fn rank(&self, id: NodeId) -> Rank {
        let Ok(node) = self.nodes.get(id) else { return Rank::Idle };
        match (node.names.is_empty(), node.is_open()) {
            _ if id == node.export => Rank::Pinned,
            (true, true) => Rank::Pinned,
            (true, false) if !node.is_dir() || node.deleted => Rank::Busy,
            (false, true) => Rank::Busy,
            _ => Rank::Idle,
        }
    }

    /// Makes `object` the node's descriptor.
    pub fn hold(&mut self, id: NodeId, object: Shared) {
        self.descriptors.put(Key::Node(id), object, self.rank(id));
    }

    pub fn rerank(&mut self, id: NodeId) {
        self.descriptors.set_rank(Key::Node(id), self.rank(id));
    }

    /// Fails unless the guest may learn of one more node.
    pub fn check_room(&mut self) -> Result<()> {
        let load = self.nodes.load();
        if self.coherence.newly_crowded(load) {
            self.announce(Change::everywhere(stale::UNUSED));
        }
        if load < CAPACITY { Ok(()) } else { Err(Errno::NFILE) }
    }

    /// Finds or makes the node for the file that was found as `name` in `dir`. Without an `object`
    /// it must have one link, and be on the directory's mount.
    pub fn enter(
        &mut self,
        dir: NodeId,
        name: &Name,
        stat: &Stat,
        object: Option<&Shared>,
    ) -> Result<NodeId> {
        let same = |id: &NodeId| self.nodes.get(*id).is_ok_and(|node| node.is(stat));
        let id = match self.nodes.child(dir, name).filter(same) {
            Some(id) => id,
            None => {
                self.check_room()?;
                let &Node { export, medium, .. } = self.nodes.get(dir)?;
                let medium = object.map_or(medium, |object| object.medium());
                let known = self.nodes.find(export, stat).filter(|id| *id != export);
                let id = match known {
                    Some(id) if !object.is_some_and(|o| self.would_part(id, o, stat)) => id,
                    _ => self.nodes.insert(Some(export), stat, medium),
                };
                self.nodes.link(dir, name, id)?;
                id
            }
        };
        if let Some(object) = object.filter(|_| !self.descriptors.contains(Key::Node(id))) {
            self.hold(id, object.clone());
        }
        self.rerank(id);
        Ok(id)
    }

    /// Whether its directory's watch covers a file, so that it needs no descriptor to be watched.
    pub fn is_plain(&self, dir: NodeId, stat: &Stat) -> bool {
        let on_mount = |dir: &Node| dir.identity.mount == stat.identity.mount;
        !stat.kind().is_dir() && stat.links == 1 && self.nodes.get(dir).is_ok_and(on_mount)
    }

    /// The attributes of a plain file, by its newest name.
    pub fn peek(&mut self, id: NodeId) -> Option<Stat> {
        let (dir, name) = self.nodes.get(id).ok()?.names.last()?.clone();
        let stat = self.directory(dir).ok()?.peek(&name).ok()?;
        (self.is_plain(dir, &stat) && self.nodes.get(id).ok()?.is(&stat)).then_some(stat)
    }

    /// Hard links in an overlay's lower layer part when one is written, and a request does not say
    /// by which name its node was reached, so each such name needs a node of its own. Only inotify
    /// tells them from lasting links: it gives them different watches.
    fn would_part(&mut self, id: NodeId, object: &Shared, stat: &Stat) -> bool {
        let Ok(node) = self.nodes.get(id) else { return false };
        let Watch::Own(watch) = node.watch else { return false };
        node.medium == Medium::Overlay
            && !node.is_dir()
            && stat.links > 1
            && self.coherence.watcher.is_of_another_file(watch, &self.host, &**object)
    }

    /// Gives the guest one more reference to a node that it reached through `dir`.
    pub fn entry(&mut self, dir: NodeId, id: NodeId, object: &Shared) -> Result<EntryOut> {
        let stat = self.refresh(id, object)?;
        self.entry_of(dir, id, &stat, || object.xattr_names())
    }

    /// The same, from attributes that have just been taken in.
    pub fn entry_of(
        &mut self,
        dir: NodeId,
        id: NodeId,
        stat: &Stat,
        xattr_names: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<EntryOut> {
        let attr = self.attributes(id, stat, xattr_names)?;
        self.nodes.get_mut(id)?.lookups += 1;
        let (entry_valid, attr_valid) = (self.lease(dir), self.lease(id));
        Ok(EntryOut { node: id, entry_valid, attr_valid, attr, ..Default::default() })
    }

    pub fn attributes(
        &mut self,
        id: NodeId,
        stat: &Stat,
        xattr_names: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Attr> {
        let ctime = self.nodes.ctime(id, stat.ctime);
        Ok(Attr {
            ino: self.nodes.inode_number(id)?,
            size: stat.size,
            blocks: stat.blocks,
            atime: stat.atime.seconds,
            mtime: stat.mtime.seconds,
            ctime: ctime.seconds,
            atimensec: stat.atime.nanoseconds,
            mtimensec: stat.mtime.nanoseconds,
            ctimensec: ctime.nanoseconds,
            mode: stat.mode,
            nlink: stat.links,
            uid: stat.uid,
            gid: stat.gid,
            rdev: abi::encode_device(stat.rdev),
            blksize: 4096,
            flags: self.traits(id, stat, xattr_names),
        })
    }

    /// Notes that a name of `id` was deleted. Returns whether the file went with it.
    pub fn name_deleted(&mut self, id: NodeId, had_other_links: bool) -> bool {
        let Ok(node) = self.nodes.get_mut(id) else { return false };
        node.deleted = node.names.is_empty();
        let gone = node.deleted && (node.is_dir() || !had_other_links);
        node.gone = gone;
        if gone {
            self.nodes.retire(id);
        }
        gone
    }
}
