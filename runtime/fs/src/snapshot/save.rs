//! Turns the state into plain data.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use super::saved::{self, Orphan, Saved};
use crate::backend::Stat;
use crate::journal::Ring;
use crate::nodes::{NodeId, ROOT, Stamp};
use crate::state::State;
use crate::{Caching, Result};

/// The most entries of open directories that are saved.
const MAX_LISTED: usize = 1 << 20;

impl State {
    pub(super) fn save(&mut self, ring: Option<&Ring>, to: &mut dyn Write) -> io::Result<Saved> {
        let began = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        self.hear();
        let mut stats = HashMap::new();
        for id in self.named_nodes() {
            stats.extend(self.look_at(id).map(|stat| (id, stat)));
        }
        // A change is now either queued for the guest, or newer than those attributes.
        self.hear();
        self.settle();

        let orphans = self.orphans();
        let nameless: HashSet<_> = orphans.iter().map(|kept| kept.id).collect();
        let mut nodes = Vec::new();
        for id in self.named_nodes().into_iter().filter(|id| !nameless.contains(id)) {
            nodes.push(self.save_node(id, stats.get(&id), None, began)?);
        }
        let mut paths = self.other_paths(&orphans);
        for kept in &orphans {
            let orphan = match paths.remove(&kept.id) {
                Some(path) => Orphan::Elsewhere { path },
                None => self.store_orphan(kept, to).map_err(|error| {
                    let file = self.describe(kept.id);
                    let message = format!(
                        "cannot save {file}, which is still open: {error}; \
                         make room for the checkpoint, or close the file"
                    );
                    io::Error::new(error.kind(), message)
                })?,
            };
            nodes.push(self.save_node(kept.id, Some(&kept.stat), Some(orphan), began)?);
        }

        // The other nodes are out of reach already, and give ESTALE either way.
        let kept: HashSet<_> = nodes.iter().map(|node| node.id).chain([ROOT]).collect();
        Ok(Saved {
            shared: self.caching == Caching::Shared,
            features: self.features,
            id_limit: self.host.id_limit(),
            last_node: self.nodes.last_id,
            last_handle: self.last_handle,
            exports: self.save_exports()?,
            nodes,
            handles: self.save_handles(&kept),
            numbering: self.nodes.numbering.save(),
            locks: self.locks.save(&kept),
            channel: self.coherence.channel.save(),
            parking: self.parking.save(),
            ring: ring.map(Ring::save),
            loss: self.journal.loss.map(|errno| errno.raw_os_error()),
            counters: self.counters.clone(),
        })
    }

    /// The nodes that have a path, depth first, which keeps their directories' descriptors at hand.
    fn named_nodes(&self) -> Vec<NodeId> {
        let (mut order, mut seen) = (Vec::new(), HashSet::new());
        let mut next: Vec<_> = self.exports.keys().rev().copied().collect();
        while let Some(id) = next.pop() {
            if let Some(node) = self.nodes.get(id).ok().filter(|_| seen.insert(id)) {
                order.push(id);
                next.extend(node.children.values().rev());
            }
        }
        order
    }

    fn look_at(&mut self, id: NodeId) -> Result<Stat> {
        self.peek(id).map_or_else(|| self.object(id)?.stat(), Ok)
    }

    fn save_node(
        &mut self,
        id: NodeId,
        stat: Option<&Stat>,
        orphan: Option<Orphan>,
        began: u128,
    ) -> Result<saved::Node> {
        let ino = self.nodes.inode_number(id)?;
        let node = self.nodes.get(id)?;
        let names =
            node.names.iter().filter(|(dir, _)| orphan.is_none() && self.nodes.is_rooted(*dir));
        let is_known = |stat: &Stat| {
            is_settled(stat, began)
                && (node.is_dir() || node.stamp.is_none_or(|stamp| stamp == Stamp::of(stat)))
        };
        Ok(saved::Node {
            id,
            export: node.export,
            kind: node.kind.as_raw_mode(),
            names: names
                .map(|(dir, name)| saved::Link { dir: *dir, name: saved::bytes(name) })
                .collect(),
            orphan,
            lookups: node.lookups,
            file: saved::File::new(node.identity, node.generation),
            alias: saved::Alias {
                ino,
                ..node.alias.as_deref().copied().unwrap_or_default().save()
            },
            attributes: stat.map(saved::Attributes::of),
            trusted: stat.is_some_and(is_known)
                && self.is_watched(id)
                && !node.contended
                && !self.coherence.doubts(id),
            copied_up: node.copied_up,
            newborn: node.newborn,
            appended: node.appended,
            deleted: node.deleted,
            damage: node.damage.map(|errno| errno.raw_os_error()),
        })
    }

    fn save_exports(&self) -> Result<Vec<saved::Export>> {
        let export = |(name, &node)| {
            let export = self.exports.get(&node)?;
            let (name, written, pliant) = (saved::bytes(name), export.written, export.pliant);
            Some(saved::Export { name, node, written, pliant })
        };
        Ok(self.nodes.get(ROOT)?.children.iter().filter_map(export).collect())
    }

    fn save_handles(&mut self, kept: &HashSet<NodeId>) -> Vec<saved::Handle> {
        let mut handles: Vec<_> =
            self.handles.iter().map(|(handle, open)| (*handle, *open)).collect();
        handles.retain(|(_, open)| kept.contains(&open.node));
        handles.sort_unstable_by_key(|(handle, _)| *handle);
        let mut left = MAX_LISTED;
        let handles = handles.into_iter().map(|(handle, open)| {
            let listing = self.save_listing(open.node, handle, &mut left);
            let (read, write) = (open.access.read, open.access.write);
            saved::Handle { handle, node: open.node, read, write, listing }
        });
        handles.collect()
    }
}

/// Whether any change after `now`, in nanoseconds, is sure to give the file another ctime.
fn is_settled(stat: &Stat, now: u128) -> bool {
    // The kernel's clock ticks at least every 10 ms. Some file systems store only whole seconds.
    let tick = if stat.ctime.nanoseconds == 0 { 2_000_000_000 } else { 20_000_000 };
    let ctime = i128::from(stat.ctime.seconds) * 1_000_000_000 + i128::from(stat.ctime.nanoseconds);
    ctime + tick < now as i128
}
