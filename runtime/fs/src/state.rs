//! Everything that a server knows, and how exports and nodes come and go.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::abi::stale;
use crate::backend::{Access, Empty, Host, HostFile, Identity, Medium, Object};
use crate::coherence::{Change, Coherence};
use crate::descriptors::{Descriptors, Key, Rank};
use crate::journal::Journal;
use crate::locks::Locks;
use crate::nodes::{Name, NodeId, Nodes, ROOT, Watch};
use crate::parked::Parking;
use crate::snapshot::saved;
use crate::{Caching, Counters, Error, Result, timer};

pub struct Export {
    pub read_only: bool,
    /// The guest has asked to change something in it.
    pub written: bool,
    /// The guest may post changes to it.
    pub pliant: bool,
}

/// A file or directory that the guest has open.
#[derive(Clone, Copy)]
pub struct Handle {
    pub node: NodeId,
    pub access: Access,
}

pub struct State {
    pub caching: Caching,
    pub host: Arc<Host>,
    /// What INIT agreed on; nothing before it.
    pub features: Option<u64>,
    /// By root node.
    pub exports: BTreeMap<NodeId, Export>,
    pub nodes: Nodes,
    pub descriptors: Descriptors,
    pub handles: HashMap<u64, Handle>,
    pub last_handle: u64,
    /// The entries of directories that were open at a restore, by handle.
    pub old_listings: HashMap<u64, Vec<saved::Entry>>,
    pub coherence: Coherence,
    pub journal: Journal,
    pub locks: Locks,
    pub parking: Parking,
    pub counters: Counters,
    /// Runs only while something must be polled: a host's lock, or an open file with no watch.
    pub timer: OwnedFd,
    alarm: Option<Instant>,
}

impl State {
    pub fn new(caching: Caching, host: Host, descriptors: usize) -> Result<State> {
        let mut state = State {
            caching,
            host: Arc::new(host),
            features: None,
            exports: BTreeMap::new(),
            nodes: Nodes::default(),
            descriptors: Descriptors::new(descriptors),
            handles: HashMap::new(),
            last_handle: 0,
            old_listings: HashMap::new(),
            coherence: Coherence::new(),
            journal: Journal::new()?,
            locks: Locks::default(),
            parking: Parking::new()?,
            counters: Counters::default(),
            timer: timer::new()?,
            alarm: None,
        };
        let root = Empty(Identity::default());
        let id = state.nodes.insert(None, &root.stat()?, Medium::Constant);
        state.descriptors.put(Key::Node(id), Arc::new(root), Rank::Pinned);
        Ok(state)
    }

    pub fn export(&mut self, name: &str, root: OwnedFd, read_only: bool) -> Result<(), Error> {
        let (entry, name) = (export_name(name), name.to_owned());
        let Some(entry) = entry else { return Err(Error::Name { name }) };
        if self.nodes.child(ROOT, &entry).is_some() {
            return Err(Error::Duplicate { name });
        }
        let failed = |errno: Errno| Error::Root { name: name.clone(), source: errno.into() };
        let root = HostFile::root(self.host.clone(), root).map_err(failed)?;
        let stat = root.stat().map_err(failed)?;
        if stat.kind() == FileType::Symlink {
            return Err(Error::Symlink { name });
        }
        let id = self.nodes.insert(None, &stat, root.medium());
        if !self.descriptors.can_pin(Key::Node(id)) {
            self.nodes.remove(id);
            return Err(Error::Descriptors { name });
        }
        self.nodes.link(ROOT, &entry, id).map_err(failed)?;
        let pliant = self.is_pliant(&root, read_only);
        self.descriptors.put(Key::Node(id), root, Rank::Pinned);
        self.exports.insert(id, Export { read_only, written: false, pliant });
        self.check_disks();
        Ok(())
    }

    pub fn unexport(&mut self, name: &str) {
        let Some(name) = export_name(name) else { return };
        let Some(root) = self.nodes.child(ROOT, &name) else { return };
        self.drain_journal();
        if self.nodes.get(root).is_ok_and(|node| node.lookups > 0) {
            // Lets the guest free what it has cached.
            self.announce(Change::of(root, stale::NAME | stale::GONE).at(ROOT, &name));
        }
        self.exports.remove(&root);
        self.drop_nodes(|_, export| export == root);
        self.nodes.numbering.clear_shelf(root);
    }

    /// Forgets the peer and all that it held. The exports stay.
    pub fn end_session(&mut self) {
        self.close_journal();
        self.features = None;
        self.drop_nodes(|id, export| id != export);
        for handle in self.handles.keys().copied().collect::<Vec<_>>() {
            self.close_handle(handle);
        }
        for root in self.exports.keys() {
            self.nodes.forget(*root, u64::MAX);
            self.nodes.numbering.clear_shelf(*root);
        }
        self.coherence.channel.reset(&self.parking);
        self.parking.forget_interrupts();
        self.retry_locks();
    }

    /// Drops the nodes that `doomed` picks by id and export, with all that depends on them.
    fn drop_nodes(&mut self, doomed: impl Fn(NodeId, NodeId) -> bool) {
        let ids = self.nodes.iter().filter(|(id, node)| doomed(*id, node.export));
        for id in ids.map(|(id, _)| id).collect::<Vec<_>>() {
            self.drop_node(id);
        }
        self.handles.retain(|handle, open| {
            let alive = self.nodes.get(open.node).is_ok();
            if !alive {
                self.descriptors.remove(Key::Listing(*handle));
                self.old_listings.remove(handle);
            }
            alive
        });
        self.retry_locks();
    }

    pub fn drop_node(&mut self, id: NodeId) {
        let Some(node) = self.nodes.remove(id) else { return };
        if let Watch::Own(watch) = node.watch {
            self.coherence.watcher.remove(watch, id);
        }
        self.coherence.forget(id);
        self.drop_locks(id, |_| true);
        self.descriptors.remove(Key::Node(id));
    }

    /// Ends every call into the server: frees what has no use any more, and passes on what the
    /// guest is waiting for.
    pub fn settle(&mut self) {
        while let Some(id) = self.nodes.pop_loose() {
            match self.nodes.get(id) {
                Ok(node) if node.lookups == 0 && node.children.is_empty() && node.export != id => {
                    self.drop_node(id);
                }
                Ok(_) => self.rerank(id),
                Err(_) => {}
            }
        }
        self.coherence.channel.deliver(&self.parking);
        if let Some(delay) = self.locks.retry_delay().or(self.coherence.poll_delay()) {
            self.wake_within(delay);
        }
    }

    fn wake_within(&mut self, delay: Duration) {
        let due = Instant::now() + delay;
        if self.alarm.is_none_or(|alarm| alarm > due) {
            timer::start(&self.timer, delay);
            self.alarm = Some(due);
        }
    }

    /// Does the polling that is due.
    pub fn tick(&mut self) {
        self.tick_journal();
        if self.alarm.is_some() && timer::has_rung(&self.timer) {
            self.alarm = None;
            self.locks.back_off();
            self.retry_locks();
            self.poll_unwatched();
        }
    }

    pub fn has_feature(&self, feature: u64) -> bool {
        self.features.is_some_and(|features| features & feature != 0)
    }

    /// Every request that changes a file asks this first.
    pub fn check_writable(&mut self, id: NodeId) -> Result<()> {
        match self.exports.get_mut(&self.nodes.get(id)?.export) {
            Some(export) if !export.read_only => {
                export.written = true;
                self.journal.report_loss()
            }
            _ => Err(Errno::ROFS),
        }
    }
}

fn export_name(name: &str) -> Option<Name> {
    Name::new(&CString::new(name).ok()?).ok()
}
