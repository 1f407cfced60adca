//! What is done once for a run of records instead of for each: setting times, telling the run's
//! echoes from the host's events, and checking that the guest foresaw the outcome.

use std::collections::BTreeMap;

use rustix::fs::{FileType, Timespec, Timestamps, UTIME_OMIT};

use crate::abi::stale;
use crate::backend::{Time, Update};
use crate::coherence::{CONTENTS, Change};
use crate::nodes::{NodeId, Stamp};
use crate::state::State;
use crate::{Caching, Result};

pub const UNCHANGED: Timespec = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };

#[derive(Default)]
pub struct Batch {
    /// The host's events have been taken in, so the node table can be trusted.
    informed: bool,
    changed: BTreeMap<NodeId, Times>,
    pub opened: Vec<NodeId>,
}

/// The times that the guest has given to a file.
#[derive(Default)]
struct Times {
    changed: Time,
    /// Unless the host has it already.
    modified: Option<Time>,
}

impl State {
    /// Precedes any use of the host's files. Many batches only open and close cached ones.
    pub(super) fn inform_batch(&mut self) {
        if self.journal.batch.as_mut().is_some_and(|b| !std::mem::replace(&mut b.informed, true)) {
            self.hear();
        }
    }

    /// Notes a change to a node at `time`, which with `modified` is also its new mtime.
    pub(super) fn touch(&mut self, id: NodeId, time: Time, modified: bool) {
        self.mute(id);
        if let Some(batch) = &mut self.journal.batch {
            let times = batch.changed.entry(id).or_default();
            times.changed = time;
            times.modified = modified.then_some(time).or(times.modified);
        }
        if modified {
            self.foresee(id, |stamp| stamp.mtime = time);
        }
    }

    pub(super) fn foresee(&mut self, id: NodeId, change: impl FnOnce(&mut Stamp)) {
        if let Some(stamp) = self.nodes.get_mut(id).ok().and_then(|node| node.stamp.as_mut()) {
            change(stamp);
        }
    }

    /// The mtime that the host has yet to be given.
    pub(super) fn take_mtime(&mut self, id: NodeId) -> Option<Time> {
        self.journal.batch.as_mut()?.changed.get_mut(&id)?.modified.take()
    }

    pub(super) fn is_touched(&self, id: NodeId) -> bool {
        self.journal.batch.as_ref().is_some_and(|batch| batch.changed.contains_key(&id))
    }

    /// Build tools record mtimes, so the host must keep the very one that the guest has shown. A
    /// failure shows as a difference when the batch concludes.
    pub(super) fn store_mtime(&mut self, id: NodeId) {
        let Some(time) = self.take_mtime(id) else { return };
        let times = Timestamps { last_access: UNCHANGED, last_modification: time.into() };
        self.mute(id);
        let _ = self.object(id).and_then(|object| object.update(Update::Times(times)));
    }

    pub(super) fn conclude_batch(&mut self) {
        let Some(batch) = &mut self.journal.batch else { return };
        let mut opened = std::mem::take(&mut batch.opened);
        let mut changed: Vec<_> = batch.changed.iter().map(|(id, t)| (*id, t.changed)).collect();
        changed.retain(|(id, _)| self.nodes.get(*id).is_ok_and(|n| !n.deleted || n.is_open()));
        opened.sort_unstable();
        opened.dedup();

        changed.iter().for_each(|(id, _)| self.store_mtime(*id));
        if self.coherence.echoes.are_awaited() {
            self.hear();
        }
        for (id, time) in changed {
            if !self.is_as_foreseen(id, time).unwrap_or(false) {
                self.announce(Change::of(id, CONTENTS));
            }
        }
        for id in opened {
            if self.follow_open(id).is_err() {
                self.announce(Change::of(id, stale::ATTRIBUTES));
            }
        }
    }

    /// An open file needs a descriptor before the host can delete it. On a volume, opening is also
    /// when changes show that raise no event.
    fn follow_open(&mut self, id: NodeId) -> Result<()> {
        let Ok(node) = self.nodes.get(id) else { return Ok(()) };
        let access = node.access();
        if node.is_open() {
            self.inform_batch();
            self.opened(id, access)?;
        }
        if self.caching == Caching::Shared && !self.nodes.get(id)?.deleted {
            self.inform_batch();
            self.glance(id)?;
        }
        Ok(())
    }

    fn is_as_foreseen(&mut self, id: NodeId, changed: Time) -> Result<bool> {
        let (stat, foreseen) = self.restat(id)?;
        self.nodes.alias_ctime(id, stat.ctime, changed)?;
        let (node, now) = (self.nodes.get(id)?, Stamp::of(&stat));
        let matches = |foreseen: Stamp| match node.kind {
            FileType::RegularFile => foreseen == now,
            _ => foreseen.permissions == now.permissions,
        };
        Ok(foreseen.is_some_and(matches) && !node.contended && self.is_watched(id))
    }
}
