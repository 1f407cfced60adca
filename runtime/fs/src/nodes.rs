//! The files that the guest knows, and the names that lead to them. Plain data: no descriptors.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::CStr;
use std::sync::Arc;

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::Result;
use crate::abi::{NAME_MAX, guest_ino};
use crate::backend::{Access, Identity, Medium, Stat, Time};
use crate::numbering::{Alias, Numbering};

/// Never reused, so a request for a dropped node cannot reach another file.
pub type NodeId = u64;

/// The synthetic directory that holds the exports.
pub const ROOT: NodeId = 1;

/// The most nodes, and the most names, that a guest can make the server remember.
pub const CAPACITY: usize = 1 << 21;

/// One path component: it cannot lead anywhere but into its directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(Arc<CStr>);

impl Name {
    pub fn new(name: &CStr) -> Result<Name> {
        match name.to_bytes() {
            b"" | b"." | b".." => Err(Errno::INVAL),
            bytes if bytes.contains(&b'/') => Err(Errno::INVAL),
            bytes if bytes.len() > NAME_MAX => Err(Errno::NAMETOOLONG),
            _ => Ok(Name(name.into())),
        }
    }

    pub fn as_c_str(&self) -> &CStr {
        &self.0
    }
}

/// How the server hears of the host's changes to a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    /// Through the directory that names it.
    Parent,
    /// Through an inotify watch of its own.
    Own(i32),
    /// There are none.
    Needless,
    /// It does not.
    Missing,
}

/// The attributes that the guest last learnt, to notice changes that nothing announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub size: u64,
    pub mtime: Time,
    pub permissions: (u32, u32, u32),
}

impl Stamp {
    pub fn of(stat: &Stat) -> Stamp {
        Stamp { size: stat.size, mtime: stat.mtime, permissions: (stat.mode, stat.uid, stat.gid) }
    }
}

pub struct Node {
    /// The root node of its export.
    pub export: NodeId,
    pub identity: Identity,
    pub generation: u64,
    pub kind: FileType,
    pub medium: Medium,
    /// Its count of hard links on the host, when last seen.
    pub links: u32,
    /// Its known names, newest last. A directory has at most one, and is never its own ancestor.
    pub names: Vec<(NodeId, Name)>,
    pub children: BTreeMap<Name, NodeId>,
    /// The references that the guest must FORGET.
    pub lookups: u64,
    pub readers: u32,
    pub writers: u32,
    /// It lost its last name by deletion, not by a move.
    pub deleted: bool,
    pub watch: Watch,
    pub stamp: Option<Stamp>,
    /// The sequence number of the last change of it that was queued for the guest.
    pub announced: u64,
    /// The guest made it, and has not finished its first writing.
    pub newborn: bool,
    /// Someone else is writing to it.
    pub contended: bool,
    /// If it is on an overlay, it is known to be in the upper layer.
    pub copied_up: bool,
    /// The host no longer has it.
    pub gone: bool,
    /// The guest appends to it, as to a log that the host may move away at any time.
    pub appended: bool,
    /// Why it lacks data that the guest was told it has.
    pub damage: Option<Errno>,
    pub alias: Option<Box<Alias>>,
}

impl Node {
    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    /// What the guest has it open for.
    pub fn access(&self) -> Access {
        Access { read: self.readers > 0, write: self.writers > 0 }
    }

    pub fn is_open(&self) -> bool {
        self.access() != Access::NONE
    }

    pub fn parent(&self) -> Option<NodeId> {
        self.names.last().map(|(parent, _)| *parent)
    }

    pub fn is(&self, stat: &Stat) -> bool {
        (self.identity, self.generation, self.kind) == (stat.identity, stat.generation, stat.kind())
    }
}

#[derive(Default)]
pub struct Nodes {
    nodes: HashMap<NodeId, Box<Node>>,
    /// Finds the node of a file that turns up under another name.
    by_identity: HashMap<(NodeId, Identity), NodeId>,
    sockets: BTreeSet<NodeId>,
    pub last_id: NodeId,
    name_count: usize,
    /// Nodes that lost a name, a child or a reference, and may have no use any more.
    loose: Vec<NodeId>,
    pub numbering: Numbering,
}

impl Nodes {
    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.nodes.get(&id).map(|node| &**node).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.nodes.get_mut(&id).map(|node| &mut **node).ok_or(Errno::STALE)
    }

    pub fn iter(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.nodes.iter().map(|(id, node)| (*id, &**node))
    }

    pub fn child(&self, dir: NodeId, name: &Name) -> Option<NodeId> {
        self.nodes.get(&dir)?.children.get(name).copied()
    }

    /// How much of [`CAPACITY`] is in use.
    pub fn load(&self) -> usize {
        self.nodes.len().max(self.name_count)
    }

    /// Whether all that fits in a journal fits here too.
    pub fn has_ample_room(&self) -> bool {
        self.load() + self.numbering.shelved() < CAPACITY - CAPACITY / 8
    }

    /// The node of `export` for the file that `stat` describes.
    pub fn find(&self, export: NodeId, stat: &Stat) -> Option<NodeId> {
        let id = *self.by_identity.get(&(export, stat.identity))?;
        self.nodes.get(&id)?.is(stat).then_some(id)
    }

    /// Adds a nameless node. Without an `export` it is the root of a new one.
    pub fn insert(&mut self, export: Option<NodeId>, stat: &Stat, medium: Medium) -> NodeId {
        self.last_id += 1;
        let export = export.unwrap_or(self.last_id);
        let alias = self.numbering.unshelve(export, stat);
        self.insert_as(self.last_id, export, stat, medium, alias);
        self.last_id
    }

    /// Adds a nameless node that the guest has made, and holds a reference to.
    pub fn insert_for_guest(&mut self, id: NodeId, export: NodeId, stat: &Stat, medium: Medium) {
        self.numbering.unshelve(export, stat);
        let alias = Alias { ino: guest_ino(id), made: true, ..Alias::default() };
        self.insert_as(id, export, stat, medium, Some(alias)).lookups = 1;
    }

    /// Adds a nameless node under an id that no other has.
    pub fn insert_as(
        &mut self,
        id: NodeId,
        export: NodeId,
        stat: &Stat,
        medium: Medium,
        alias: Option<Alias>,
    ) -> &mut Node {
        let node = Node {
            export,
            identity: stat.identity,
            generation: stat.generation,
            kind: stat.kind(),
            medium,
            links: stat.links,
            names: Vec::with_capacity(1),
            children: BTreeMap::new(),
            lookups: 0,
            readers: 0,
            writers: 0,
            deleted: false,
            watch: if medium == Medium::Constant { Watch::Needless } else { Watch::Parent },
            stamp: None,
            announced: 0,
            newborn: false,
            contended: false,
            copied_up: alias.is_some_and(|alias| alias.made),
            gone: false,
            appended: false,
            damage: None,
            alias: alias.map(Box::new),
        };
        if stat.kind() == FileType::Socket {
            self.sockets.insert(id);
        }
        self.loose.push(id);
        self.nodes.entry(id).insert_entry(Box::new(node)).into_mut()
    }

    /// Records that `name` in `dir` leads to `id`, and to nothing else.
    pub fn link(&mut self, dir: NodeId, name: &Name, id: NodeId) -> Result<()> {
        if self.get(dir)?.children.get(name) == Some(&id) {
            return Ok(());
        }
        if self.get(id)?.is_dir() {
            // The host has moved directories in ways that the table has yet to learn.
            if self.ancestry(dir).any(|(ancestor, _)| ancestor == id) {
                return Err(Errno::STALE);
            }
            self.unlink_all(id);
        }
        self.unlink(dir, name);
        self.get_mut(dir)?.children.insert(name.clone(), id);
        self.name_count += 1;
        let node = self.get_mut(id)?;
        node.names.push((dir, name.clone()));
        node.deleted = false;
        self.enrol(id);
        Ok(())
    }

    /// Lets `id` be found by its identity.
    pub fn enrol(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get(&id) {
            self.by_identity.insert((node.export, node.identity), id);
        }
    }

    pub fn unlink(&mut self, dir: NodeId, name: &Name) -> Option<NodeId> {
        let id = self.nodes.get_mut(&dir)?.children.remove(name)?;
        self.name_count -= 1;
        self.loose.extend([dir, id]);
        self.nodes.get_mut(&id)?.names.retain(|known| (known.0, &known.1) != (dir, name));
        Some(id)
    }

    pub fn unlink_all(&mut self, id: NodeId) {
        let names = self.get_mut(id).map(|node| std::mem::take(&mut node.names));
        for (dir, name) in names.unwrap_or_default() {
            self.unlink(dir, &name);
        }
    }

    /// `id`, its parent, and so on for as long as there are names.
    pub fn ancestry(&self, id: NodeId) -> impl Iterator<Item = (NodeId, &Node)> {
        let entry = |id| Some((id, self.get(id).ok()?));
        std::iter::successors(entry(id), move |(_, node)| entry(node.parent()?))
    }

    /// Whether names lead to `id` from the root of an export.
    pub fn is_rooted(&self, id: NodeId) -> bool {
        id != ROOT && self.ancestry(id).any(|(at, node)| at == node.export)
    }

    /// Stops finding `id` by its identity, which the host may give to another file.
    pub fn retire(&mut self, id: NodeId) -> bool {
        let Some(node) = self.nodes.get(&id) else { return false };
        let key = (node.export, node.identity);
        self.by_identity.get(&key) == Some(&id) && self.by_identity.remove(&key).is_some()
    }

    /// Takes in fresh attributes, and returns the stamp that they replace.
    pub fn update(&mut self, id: NodeId, stat: &Stat) -> Result<Option<Stamp>> {
        self.renumber(id, stat)?;
        let node = self.get_mut(id)?;
        node.links = stat.links;
        Ok(node.stamp.replace(Stamp::of(stat)))
    }

    /// An overlay may renumber a file when it copies it up.
    pub fn renumber(&mut self, id: NodeId, stat: &Stat) -> Result<()> {
        let node = self.get(id)?;
        let key = (node.export, stat.identity);
        if node.identity != stat.identity && (self.retire(id) | !self.get(id)?.names.is_empty()) {
            self.by_identity.insert(key, id);
        }
        let node = self.get_mut(id)?;
        (node.identity, node.generation) = (stat.identity, stat.generation);
        Ok(())
    }

    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.lookups = node.lookups.saturating_sub(lookups);
            self.loose.push(id);
        }
    }

    pub fn pop_loose(&mut self) -> Option<NodeId> {
        self.loose.pop()
    }

    pub fn remove(&mut self, id: NodeId) -> Option<Box<Node>> {
        self.retire(id);
        self.unlink_all(id);
        while let Some(name) = self.nodes.get(&id)?.children.keys().next().cloned() {
            self.unlink(id, &name);
        }
        self.sockets.remove(&id);
        let node = self.nodes.remove(&id)?;
        if let Some(alias) = node.alias.as_deref()
            && !node.gone
            && self.numbering.shelved() < CAPACITY
        {
            self.numbering.shelve(node.export, node.identity, node.generation, *alias);
        }
        Some(node)
    }

    /// The sockets whose inode number the guest sees as `ino`: one for each export that has it.
    pub fn sockets(&mut self, ino: u64) -> Vec<NodeId> {
        let mut found: Vec<_> = self.sockets.iter().copied().collect();
        found.retain(|id| self.inode_number(*id) == Ok(ino));
        found
    }

    /// The inode number that the guest sees.
    pub fn inode_number(&mut self, id: NodeId) -> Result<u64> {
        let node = self.get(id)?;
        match node.alias.as_deref() {
            Some(alias) if alias.ino != 0 => Ok(alias.ino),
            _ => Ok(self.numbering.number(node.identity)),
        }
    }

    /// Makes restored nodes show the inode numbers that they had, and no other file show them.
    pub fn keep_numbers(&mut self, numbers: impl Iterator<Item = (NodeId, u64)> + Clone) {
        // Reserving one node's number can displace another's, so go on until none has moved.
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for (id, ino) in numbers.clone() {
                let shown = self.inode_number(id);
                if shown != Ok(ino) {
                    moved |= self.numbering.reserve(ino);
                    if let Ok(node) = self.get_mut(id) {
                        node.alias.get_or_insert_default().ino = ino;
                    }
                }
            }
        }
    }

    pub fn alias_ctime(&mut self, id: NodeId, on_host: Time, in_guest: Time) -> Result<()> {
        self.get_mut(id)?.alias.get_or_insert_default().ctime = (on_host, in_guest);
        Ok(())
    }

    /// The ctime that the guest sees.
    pub fn ctime(&self, id: NodeId, on_host: Time) -> Time {
        let alias = self.get(id).ok().and_then(|node| node.alias.as_deref());
        alias.filter(|alias| alias.ctime.0 == on_host).map_or(on_host, |alias| alias.ctime.1)
    }
}
