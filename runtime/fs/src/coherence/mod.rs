//! Keeps the guest's caches right.
//!
//! What the server watches, the guest may cache for long, because it is told of each change. All
//! else is leased for a second, and its data is dropped on each open.

mod channel;
mod echoes;
mod events;
mod watcher;

use std::collections::HashSet;
use std::time::{Duration, Instant};

pub use self::channel::Change;
use self::channel::Channel;
use self::echoes::PostedEchoes;
pub use self::events::Echo;
pub use self::watcher::Listener;
use self::watcher::Watcher;
use crate::abi::{feature, stale};
use crate::backend::{Medium, Shared, Stat};
use crate::descriptors::Key;
use crate::nodes::{CAPACITY, NodeId, Stamp, Watch};
use crate::state::State;
use crate::{Caching, Result};

const LONG_LEASE: Duration = Duration::from_secs(24 * 3600);
const BRIEF_LEASE: Duration = Duration::from_secs(1);
/// The peer starts a lease when it gets the reply, and rounds it up to its clock's tick.
const LEASE_SLACK: Duration = Duration::from_millis(100);

pub const CONTENTS: u32 = stale::ATTRIBUTES | stale::DATA;

pub struct Coherence {
    pub watcher: Watcher,
    pub channel: Channel,
    pub echoes: PostedEchoes,
    /// When the newest brief lease runs out, unless it was revoked.
    brief_until: Option<Instant>,
    /// Open files that nothing watches.
    polled: HashSet<NodeId>,
    next_poll: Instant,
    /// Files where an event taken for the guest's own write may have hidden another's.
    doubted: HashSet<NodeId>,
    /// The load of the node table at which the guest is next asked to forget.
    crowded_at: usize,
}

impl Coherence {
    pub fn new() -> Coherence {
        Coherence {
            watcher: Watcher::new(),
            channel: Channel::default(),
            echoes: PostedEchoes::default(),
            brief_until: None,
            polled: HashSet::new(),
            next_poll: Instant::now(),
            doubted: HashSet::new(),
            crowded_at: CAPACITY / 2,
        }
    }

    pub fn forget(&mut self, id: NodeId) {
        self.polled.remove(&id);
        self.doubted.remove(&id);
    }

    pub fn doubts(&self, id: NodeId) -> bool {
        self.doubted.contains(&id)
    }

    pub fn poll_delay(&self) -> Option<Duration> {
        (!self.polled.is_empty()).then_some(BRIEF_LEASE)
    }

    /// When the leases run out that [`State::announce_everything`] could not revoke.
    pub fn unrevocable_lease(&self) -> Option<Instant> {
        self.brief_until
    }

    /// True when the node table passes half its capacity, and at each further eighth.
    pub fn newly_crowded(&mut self, load: usize) -> bool {
        let crowded = load >= self.crowded_at;
        let next = (load + CAPACITY / 8).max(CAPACITY / 2);
        self.crowded_at = if crowded { next } else { self.crowded_at.min(next) };
        crowded
    }
}

impl State {
    pub fn announce(&mut self, change: Change) {
        if !self.has_feature(feature::HOST_CHANGES) {
            return;
        }
        let record = change.record;
        self.coherence.channel.push(change);
        self.show_lag();
        if record.stale & stale::DATA != 0
            && let Ok(node) = self.nodes.get_mut(record.node)
        {
            node.announced = self.coherence.channel.last();
            node.stamp = None;
            self.coherence.doubted.remove(&record.node);
        }
    }

    /// Queues all that the host has changed, or may have changed unseen.
    pub fn announce_everything(&mut self) {
        self.hear();
        if !self.has_feature(feature::HOST_CHANGES) {
            return;
        }
        if self.coherence.brief_until.take().is_some_and(|expiry| expiry > Instant::now()) {
            self.announce(Change::everywhere(stale::BRIEF));
        }
        let unsure = self.coherence.doubted.union(&self.coherence.polled);
        for id in unsure.copied().collect::<Vec<_>>() {
            self.announce(Change::of(id, CONTENTS));
        }
    }

    /// Whether the guest will be told when the node changes; for a directory, also its names.
    pub fn is_watched(&self, id: NodeId) -> bool {
        let Ok(node) = self.nodes.get(id) else { return false };
        let watch = match (node.watch, node.parent()) {
            (Watch::Parent, Some(parent)) => self.nodes.get(parent).map(|dir| dir.watch).ok(),
            (Watch::Parent, None) if node.deleted && !node.is_open() => Some(Watch::Needless),
            (watch, _) => Some(watch),
        };
        match watch {
            Some(Watch::Own(_)) => self.has_feature(feature::HOST_CHANGES),
            Some(Watch::Needless) => true,
            _ => false,
        }
    }

    /// For how many seconds the guest may cache a node's attributes, or a directory's names.
    pub fn lease(&mut self, id: NodeId) -> u64 {
        if self.is_watched(id) {
            return LONG_LEASE.as_secs();
        }
        self.coherence.brief_until = Some(Instant::now() + BRIEF_LEASE + LEASE_SLACK);
        BRIEF_LEASE.as_secs()
    }

    /// Whether the data that the guest has cached of a node is known to be right.
    pub fn is_cached_right(&self, id: NodeId) -> bool {
        let applied =
            |node: &crate::nodes::Node| self.coherence.channel.has_applied(node.announced);
        self.is_watched(id) && self.nodes.get(id).is_ok_and(applied)
    }

    /// A node's attributes, after a change that the guest made and so knows of.
    pub fn restamp(&mut self, id: NodeId, object: &Shared) -> Result<(Stat, Option<Stamp>)> {
        let mut stat = object.stat()?;
        if self.start_watching(id, object, &stat)? {
            stat = object.stat()?;
        }
        self.poll_if_unwatched(id);
        Ok((stat, self.nodes.update(id, &stat)?))
    }

    /// [`Self::restamp`], without opening the file if that can be helped.
    pub fn restat(&mut self, id: NodeId) -> Result<(Stat, Option<Stamp>)> {
        let closed = !self.descriptors.contains(Key::Node(id)) && !self.nodes.get(id)?.is_dir();
        if let Some(stat) = closed.then(|| self.peek(id)).flatten() {
            return Ok((stat, self.nodes.update(id, &stat)?));
        }
        let object = self.object(id)?;
        self.restamp(id, &object)
    }

    /// A node's attributes. Tells the guest if they show a change that no event announced.
    pub fn refresh(&mut self, id: NodeId, object: &Shared) -> Result<Stat> {
        let stamps = self.restamp(id, object)?;
        self.compare(id, stamps)
    }

    /// [`Self::refresh`], without opening the file if that can be helped.
    pub fn glance(&mut self, id: NodeId) -> Result<Stat> {
        let stamps = self.restat(id)?;
        self.compare(id, stamps)
    }

    pub fn compare(&mut self, id: NodeId, (stat, before): (Stat, Option<Stamp>)) -> Result<Stat> {
        let (now, is_dir) = (Stamp::of(&stat), self.nodes.get(id)?.is_dir());
        match before {
            Some(before) if !is_dir && (before.size, before.mtime) != (now.size, now.mtime) => {
                self.announce(Change::of(id, CONTENTS));
                self.nodes.get_mut(id)?.stamp = Some(now);
            }
            Some(before) if before.permissions != now.permissions => {
                self.announce(Change::of(id, stale::ATTRIBUTES));
            }
            _ => {}
        }
        Ok(stat)
    }

    /// Gives a node a watch if its directory's would miss changes. Returns whether it did.
    ///
    /// A directory has one chance, before any of its names is looked up: a later watch would vouch
    /// for names that it never saw.
    fn start_watching(&mut self, id: NodeId, object: &Shared, stat: &Stat) -> Result<bool> {
        let node = self.nodes.get(id)?;
        let is_mount =
            |dir| self.nodes.get(dir).is_ok_and(|d| d.identity.mount != node.identity.mount);
        let needs_own = node.is_dir()
            || stat.links > 1
            || id == node.export
            || node.parent().map_or(node.is_open(), is_mount);
        if node.watch != Watch::Parent || !needs_own {
            return Ok(false);
        }
        let reports_changes = match node.medium {
            Medium::Local | Medium::Overlay | Medium::Foreign => true,
            // Under a root file system it is fuse-overlayfs or an image, and no network's.
            Medium::Fuse => self.caching == Caching::Private,
            Medium::Constant | Medium::Remote | Medium::Generated => false,
        };
        // A guest can guess the id of an export's root, and look up names in it first.
        let in_time = node.children.is_empty();
        let add = || self.coherence.watcher.add(&self.host, &**object, id, node.is_dir());
        let watch = (reports_changes && in_time).then(add).flatten();
        self.nodes.get_mut(id)?.watch = watch.map_or(Watch::Missing, Watch::Own);
        Ok(watch.is_some())
    }

    pub fn poll_if_unwatched(&mut self, id: NodeId) {
        if self.has_feature(feature::HOST_CHANGES)
            && self.nodes.get(id).is_ok_and(|node| node.is_open())
            && !self.is_watched(id)
        {
            self.coherence.polled.insert(id);
        } else {
            self.coherence.polled.remove(&id);
        }
    }

    /// The guest reads an open file from its cache without asking, so the server must look.
    pub fn poll_unwatched(&mut self) {
        if Instant::now() < self.coherence.next_poll {
            return;
        }
        self.coherence.next_poll = Instant::now() + BRIEF_LEASE - LEASE_SLACK;
        for id in std::mem::take(&mut self.coherence.polled) {
            let unstamped = self.nodes.get(id).is_ok_and(|node| node.stamp.is_none());
            if unstamped {
                self.announce(Change::of(id, CONTENTS));
            }
            if self.object(id).and_then(|object| self.refresh(id, &object)).is_err() {
                self.announce(Change::of(id, CONTENTS));
            }
        }
    }

    /// Follows a write by the guest, which must have left the file `size` long if that is given.
    ///
    /// inotify does not say who wrote, and merges equal events, so another's write in the same
    /// microseconds looks like the echo. It is caught by the size, by that writer's next write or
    /// close, by an earlier write of its, or else by the next [`Self::announce_everything`].
    pub fn wrote(&mut self, id: NodeId, object: &Shared, size: Option<u64>) -> Result<Stat> {
        self.journal.clock.follow_posted(object);
        self.hear_except(vec![Echo::Data(id)]);
        let (stat, _) = self.restamp(id, object)?;
        let node = self.nodes.get(id)?;
        if node.contended || size.is_some_and(|size| size != stat.size) {
            self.announce(Change::of(id, CONTENTS));
        } else if self.caching == Caching::Shared && !node.newborn {
            self.coherence.doubted.insert(id);
        }
        Ok(stat)
    }
}
