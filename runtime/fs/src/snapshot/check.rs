//! Checks that the saved nodes and handles fit together, before a restore acts on any.

use std::collections::{HashMap, HashSet};
use std::io;

use rustix::fs::FileType;

use super::saved::{Node, Orphan, Saved};
use super::{ensure, is_count};
use crate::abi::GUEST_ID;
use crate::nodes::{NodeId, ROOT};

/// Returns the nodes by id.
pub fn check(saved: &Saved) -> io::Result<HashMap<NodeId, &Node>> {
    let counters = &saved.counters;
    let counts = [saved.last_handle, counters.lost, counters.bytes_read, counters.bytes_written];
    let mut counts =
        counts.iter().chain(counters.requests.values()).chain(counters.posted.values());
    ensure(counts.all(|count| is_count(*count)), "a counter is out of range")?;
    ensure(saved.last_node >= ROOT && is_count(saved.last_node), "node ids are out of range")?;

    let nodes: HashMap<_, _> = saved.nodes.iter().map(|node| (node.id, node)).collect();
    ensure(nodes.len() == saved.nodes.len(), "two nodes have one id")?;
    let roots: HashSet<_> = saved.exports.iter().map(|export| export.node).collect();
    let is_root =
        |id| nodes.get(id).is_some_and(|node| node.export == node.id && node.id < GUEST_ID);
    ensure(roots.len() == saved.exports.len(), "two exports have one root")?;
    ensure(roots.iter().all(is_root), "an export has no root")?;

    for node in &saved.nodes {
        let is_home = |dir| {
            nodes.get(&dir).is_some_and(|dir| {
                (dir.export, dir.kind()) == (node.export, FileType::Directory)
                    && dir.orphan.is_none()
            })
        };
        let is_in_range = node.id > ROOT && is_given(node.id, saved.last_node);
        ensure(is_in_range && is_count(node.lookups), "a node is out of range")?;
        ensure(roots.contains(&node.export), "a node is in no export")?;
        ensure(node.names.iter().all(|link| is_home(link.dir)), "a name is in no directory")?;
        let is_regular = node.kind() == FileType::RegularFile;
        let is_whole = match &node.orphan {
            _ if node.id == node.export => node.names.is_empty() && node.orphan.is_none(),
            None if node.kind() == FileType::Directory => node.names.len() == 1,
            None => !node.names.is_empty(),
            Some(_) if !node.names.is_empty() || node.attributes.is_none() => false,
            Some(Orphan::Elsewhere { path }) => is_regular && !path.is_empty(),
            Some(Orphan::Stored { home, .. }) => {
                is_regular && (*home == node.export || is_home(*home))
            }
            Some(Orphan::Remnant { .. }) => true,
        };
        ensure(is_whole, "a node has the wrong names")?;
    }

    let mut handles = HashSet::new();
    for open in &saved.handles {
        let is_new = is_given(open.handle, saved.last_handle) && handles.insert(open.handle);
        ensure(is_new, "a handle is out of range")?;
        ensure(open.node == ROOT || nodes.contains_key(&open.node), "a handle has no node")?;
    }
    let opened: HashSet<_> = saved.handles.iter().map(|open| (open.node, open.handle)).collect();
    let mut locks = saved.locks.held.iter();
    ensure(locks.all(|lock| opened.contains(&(lock.node, lock.handle))), "a lock has no handle")?;
    Ok(nodes)
}

/// Whether the server will never give out this id again.
fn is_given(id: u64, last: u64) -> bool {
    id <= last || id & GUEST_ID != 0
}
