//! Finds the saved nodes among the files that are exported now.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};

use rustix::fs::FileType;
use rustix::io::Errno;

use super::check::check;
use super::ensure;
use super::saved::{self, Orphan, Saved};
use crate::abi::stale;
use crate::backend::{Access, Creator, Durable, NewFile, Shared, Stat};
use crate::coherence::{CONTENTS, Change};
use crate::descriptors::{Key, Rank};
use crate::nodes::{Name, NodeId, ROOT};
use crate::numbering::{Alias, Moves};
use crate::state::{Export, State};
use crate::{Caching, Result};

/// The exports that were added for the restore, by name.
type Roots = BTreeMap<Name, (Shared, Export)>;

struct Restore<'a> {
    state: &'a mut State,
    handles: HashMap<NodeId, Vec<&'a saved::Handle>>,
    moves: Moves,
    /// Nodes whose caches may be stale, though nothing shows a change.
    doubted: Vec<NodeId>,
    /// Something differs from when it was saved.
    changed: bool,
}

impl State {
    pub fn restore(&mut self, saved: &Saved, contents: &mut dyn Read) -> io::Result<()> {
        if self.features.is_some() {
            return Err(refusal("it has a guest already; restore into a new server"));
        }
        if saved.shared != (self.caching == Caching::Shared) {
            return Err(refusal("the state is the other device's; restore each into its own"));
        }
        let restored = self.rebuild(saved, contents);
        if restored.is_err() {
            // Lets go of the locks that were taken.
            self.end_session();
        }
        self.settle();
        restored
    }

    fn rebuild(&mut self, saved: &Saved, contents: &mut dyn Read) -> io::Result<()> {
        let nodes = check(saved)?;
        let ring = saved.ring.as_ref().map(|ring| self.saved_ring(ring)).transpose()?;
        let loss = saved::errno(saved.loss)?;
        self.parking.restore(&saved.parking)?;
        self.coherence.channel.restore(&saved.channel)?;
        let mut roots = self.take_exports()?;
        (self.features, self.last_handle) = (saved.features, saved.last_handle);
        (self.nodes.last_id, self.counters) = (saved.last_node, saved.counters.clone());

        let mut handles: HashMap<_, Vec<_>> = HashMap::new();
        saved.handles.iter().for_each(|open| handles.entry(open.node).or_default().push(open));
        // The traits that the guest has cached depend on the server's rights.
        let changed = saved.id_limit != self.host.id_limit() && !saved.nodes.is_empty();
        let (moves, doubted) = Default::default();
        let mut restore = Restore { state: self, handles, moves, doubted, changed };
        restore.reopen(ROOT)?;
        for export in &saved.exports {
            restore.export(export, nodes[&export.node], &mut roots)?;
        }
        let below = || saved.nodes.iter().filter(|node| node.id != node.export);
        let is_dir = |node: &&saved::Node| node.kind() == FileType::Directory;
        for node in below().filter(is_dir).chain(below().filter(|node| !is_dir(node))) {
            match &node.orphan {
                None => restore.named(node)?,
                Some(orphan) => restore.orphan(node, orphan, contents)?,
            }
        }
        let Restore { moves, doubted, changed, .. } = restore;

        self.nodes.numbering.restore(&saved.numbering, &moves)?;
        self.nodes.keep_numbers(saved.nodes.iter().map(|node| (node.id, node.alias.ino)));
        for (name, (root, export)) in roots {
            let id = self.nodes.insert(None, &root.stat()?, root.medium());
            self.mount(id, &name, root, export)?;
        }
        if changed {
            self.announce(Change::everywhere(stale::ALL));
        } else {
            doubted.into_iter().for_each(|id| self.announce(Change::of(id, CONTENTS)));
        }
        self.restore_locks(&saved.locks)?;
        self.finish_syncs(&saved.parking.syncing);
        self.journal.loss = loss;
        if let Some(ring) = ring {
            self.resume_journal(ring);
        }
        Ok(())
    }

    /// Empties the node table, since the exports must get their old ids.
    fn take_exports(&mut self) -> Result<Roots> {
        let mut roots = Roots::new();
        for (name, id) in self.nodes.get(ROOT)?.children.clone() {
            let root = self.object(id)?;
            roots.extend(self.exports.remove(&id).map(|export| (name, (root, export))));
            self.drop_node(id);
        }
        Ok(roots)
    }

    fn mount(&mut self, id: NodeId, name: &Name, root: Shared, export: Export) -> Result<()> {
        self.nodes.link(ROOT, name, id)?;
        self.descriptors.put(Key::Node(id), root, Rank::Pinned);
        self.exports.insert(id, export);
        Ok(())
    }

    /// The files may be copies that nobody has synced, so whole file systems are.
    fn finish_syncs(&mut self, requests: &[saved::Parked]) {
        if requests.is_empty() {
            return;
        }
        let roots = self.exports.iter().filter(|(_, export)| export.written).map(|(id, _)| *id);
        let synced = roots
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|id| self.object(id)?.open(Access::READ)?.sync(Durable::FileSystem));
        for request in requests {
            self.parking.answer(request.into(), synced.map(|()| &[][..]));
        }
    }
}

impl Restore<'_> {
    fn export(
        &mut self,
        saved: &saved::Export,
        node: &saved::Node,
        roots: &mut Roots,
    ) -> io::Result<()> {
        let name = saved::name(&saved.name)?;
        let shown = name.as_c_str();
        let Some((root, export)) = roots.remove(&name) else {
            return Err(refusal(&format!(
                "the export {shown:?} is missing; restore with the mounts of the checkpoint"
            )));
        };
        let stat = root.stat()?;
        if stat.kind() != node.kind() {
            return Err(refusal(&format!(
                "the export {shown:?} was a {:?} and is a {:?}; mount what the checkpoint had",
                node.kind(),
                stat.kind()
            )));
        }
        self.changed |= export.pliant != saved.pliant;
        self.insert(node, &root, &stat)?;
        self.state.mount(
            node.id,
            &name,
            root.clone(),
            Export { written: saved.written, ..export },
        )?;
        self.compare(node, &root);
        Ok(())
    }

    fn named(&mut self, node: &saved::Node) -> io::Result<()> {
        let mut found = Vec::new();
        let mut best: Option<(Shared, Stat)> = None;
        for link in &node.names {
            let name = saved::name(&link.name)?;
            match self.find(node, link.dir, &name) {
                Ok((object, stat)) if stat.kind() == node.kind() => {
                    found.push((link.dir, name, stat.identity));
                    // If links have parted, the node goes with its old file, or its newest name.
                    if !best.as_ref().is_some_and(|(_, best)| node.file.is(best)) {
                        best = Some((object, stat));
                    }
                }
                Ok(_) | Err(Errno::NOENT | Errno::STALE | Errno::NOTDIR | Errno::ACCESS) => {}
                Err(errno) => {
                    let (name, dir) = (name.as_c_str(), self.state.describe(link.dir));
                    let message = format!(
                        "cannot restore {name:?} in {dir}: {errno}; check that it can be read"
                    );
                    return Err(io::Error::new(errno.kind(), message));
                }
            }
        }
        found.retain(|(.., identity)| best.as_ref().is_some_and(|b| b.1.identity == *identity));
        self.changed |= found.len() < node.names.len();
        // A node that is left out gives ESTALE.
        let Some((object, stat)) = best else { return Ok(()) };
        self.insert(node, &object, &stat)?;
        for (dir, name, _) in found {
            ensure(self.state.nodes.child(dir, &name).is_none(), "two nodes have one name")?;
            self.state.nodes.link(dir, &name, node.id)?;
        }
        self.state.hold(node.id, object.clone());
        self.compare(node, &object);
        Ok(())
    }

    fn find(&mut self, node: &saved::Node, dir: NodeId, name: &Name) -> Result<(Shared, Stat)> {
        let parent = self.state.directory(dir)?;
        // An archive of a root file system has no sockets, but the guest may still listen on them.
        if let Some(&saved::Attributes { uid, gid, mode, .. }) = node.attributes.as_ref()
            && node.kind() == FileType::Socket
            && self.state.caching == Caching::Private
            && self.state.check_writable(dir).is_ok()
        {
            // This fails if the name is taken, and the lookup tells the rest.
            let socket = NewFile::Node(FileType::Socket, (0, 0));
            let _ = parent.make(name, socket, Creator { uid, gid, mode, umask: 0 });
        }
        parent.lookup(name)
    }

    fn orphan(
        &mut self,
        node: &saved::Node,
        orphan: &Orphan,
        from: &mut dyn Read,
    ) -> io::Result<()> {
        let failed = |state: &State, error: io::Error, remedy| {
            let export = state.describe(node.export);
            let message = format!("cannot restore a deleted file of {export}: {error}; {remedy}");
            io::Error::new(error.kind(), message)
        };
        if self.handles.contains_key(&node.id)
            && !self.state.descriptors.can_pin(Key::Node(node.id))
        {
            return Err(failed(self.state, Errno::NFILE.into(), "raise the limit on open files"));
        }
        let object =
            self.state.recover_orphan(node, orphan, from).map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => error,
                _ => failed(
                    self.state,
                    error,
                    "check that the checkpoint is whole and the disk has room",
                ),
            })?;
        let found = object.and_then(|object| Some((object.stat().ok()?, object)));
        let Some((stat, object)) = found.filter(|(stat, _)| stat.kind() == node.kind()) else {
            self.changed = true;
            return Ok(());
        };
        self.insert(node, &object, &stat)?;
        self.state.hold(node.id, object.clone());
        if matches!(orphan, Orphan::Elsewhere { .. }) {
            self.state.nodes.get_mut(node.id)?.deleted = node.deleted;
            self.state.nodes.enrol(node.id);
            self.compare(node, &object);
            return Ok(());
        }
        let made = self.state.nodes.get_mut(node.id)?;
        (made.deleted, made.gone, made.copied_up) = (true, true, true);
        self.state.rerank(node.id);
        self.state.restamp(node.id, &object)?;
        if let Some(attributes) = &node.attributes {
            let shown = self.state.nodes.ctime(node.id, attributes.ctime.into());
            self.state.nodes.alias_ctime(node.id, stat.ctime, shown)?;
        }
        self.doubted.push(node.id);
        Ok(())
    }

    fn insert(&mut self, saved: &saved::Node, object: &Shared, stat: &Stat) -> io::Result<()> {
        let is_same = saved.file.is(stat);
        if saved.orphan.is_none() {
            self.moves.note(saved.export, &saved.file, stat.identity);
        }
        // The inode number is settled once every file is found.
        let alias =
            Alias { ino: 0, made: saved.alias.made && is_same, ..Alias::from(&saved.alias) };
        let alias = (alias != Alias::default()).then_some(alias);
        let node = self.state.nodes.insert_as(saved.id, saved.export, stat, object.medium(), alias);
        (node.lookups, node.copied_up) = (saved.lookups, saved.copied_up && is_same);
        (node.newborn, node.appended) = (saved.newborn, saved.appended);
        node.damage = saved::errno(saved.damage)?;
        self.reopen(saved.id)
    }

    fn reopen(&mut self, id: NodeId) -> io::Result<()> {
        for open in self.handles.remove(&id).unwrap_or_default() {
            let access = Access { read: open.read, write: open.write };
            self.state.insert_handle(id, open.handle, access)?;
            if let Some(listing) = &open.listing {
                self.state.old_listings.insert(open.handle, listing.clone());
            }
        }
        Ok(())
    }

    /// Watches a node, and only then looks at it, so that no change falls in between.
    fn compare(&mut self, node: &saved::Node, object: &Shared) {
        let stat = self.state.restamp(node.id, object).map(|(stat, _)| stat);
        let both = stat.ok().zip(node.attributes.as_ref());
        if !both.is_some_and(|(stat, saved)| node.file.is(&stat) && saved.are(&stat)) {
            self.changed = true;
        } else if !node.trusted || !self.state.is_watched(node.id) {
            self.doubted.push(node.id);
        }
    }
}

fn refusal(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("cannot restore the file server: {why}"))
}
