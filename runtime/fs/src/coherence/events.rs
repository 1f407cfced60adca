//! Turns the host's events into updates of the node table and changes for the guest.
//!
//! Events are taken in before each request, and again after each one that changes something. So
//! the events of that change, its echo, are among the few that arrived during the request.

use rustix::fs::inotify::ReadFlags;

use super::watcher::Event;
use super::{CONTENTS, Change};
use crate::abi::stale;
use crate::backend::Medium;
use crate::nodes::{CAPACITY, Name, NodeId, Watch};
use crate::state::State;

const NAME_EVENTS: ReadFlags = ReadFlags::CREATE
    .union(ReadFlags::DELETE)
    .union(ReadFlags::MOVED_FROM)
    .union(ReadFlags::MOVED_TO);
const NOTHING: ReadFlags = ReadFlags::empty();

/// Events that the guest caused, and has raised for its own watchers already.
#[derive(Clone, Copy, PartialEq)]
pub enum Echo<'a> {
    /// One event of this kind, for this name in this directory.
    Name(NodeId, &'a Name, ReadFlags),
    Data(NodeId),
    Attributes(NodeId),
    Closed(NodeId),
}

impl State {
    pub fn hear(&mut self) {
        self.hear_except(Vec::new());
    }

    /// The caller must then look at the nodes whose echoes it names, in case an echo hid a change.
    pub fn hear_except(&mut self, mut echoes: Vec<Echo<'_>>) {
        let posted = &mut std::mem::take(&mut self.coherence.echoes);
        for event in self.coherence.watcher.events() {
            match event {
                Event::Changed { node, name: Some(name), what, cookie }
                    if what.intersects(NAME_EVENTS) =>
                {
                    let echo = Echo::Name(node, &name, what & NAME_EVENTS);
                    match echoes.iter().position(|expected| *expected == echo) {
                        Some(index) => drop(echoes.swap_remove(index)),
                        None if posted.take_name(node, &name, what & NAME_EVENTS) => {}
                        None => self.name_changed(node, &name, what, cookie),
                    }
                }
                Event::Changed { node, name, .. } if posted.is_muted(node, &name) => {}
                Event::Changed { node, name, what, .. } => {
                    self.file_changed(node, name.as_ref(), what, &echoes);
                }
                Event::Unwatched(id) => self.watch_ended(id),
                Event::Lost => {
                    // Any name may be wrong now, so every node must be found afresh.
                    self.descriptors.close_idle();
                    self.announce(Change::everywhere(stale::ALL));
                }
            }
        }
        self.coherence.watcher.all_passed_on();
    }

    fn file_changed(&mut self, at: NodeId, name: Option<&Name>, what: ReadFlags, echoes: &[Echo]) {
        let id = name.map_or(Some(at), |name| self.nodes.child(at, name)).unwrap_or(0);
        let mut what = what;
        for (event, echo) in [
            (ReadFlags::MODIFY, Echo::Data(id)),
            (ReadFlags::ATTRIB, Echo::Attributes(id)),
            (ReadFlags::CLOSE_WRITE, Echo::Closed(id)),
        ] {
            if echoes.contains(&echo) {
                what.remove(event);
            }
        }
        // Writes through a mapping raise no event but the close.
        let stale = match what {
            _ if what.intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE) => CONTENTS,
            _ if what.contains(ReadFlags::ATTRIB) => stale::ATTRIBUTES,
            _ => return,
        };
        let mut hears_itself = false;
        if let Ok(node) = self.nodes.get_mut(id) {
            hears_itself = matches!(node.watch, Watch::Own(_));
            if stale == CONTENTS {
                node.contended = !what.contains(ReadFlags::CLOSE_WRITE);
                node.newborn = false;
            }
        }
        let change = Change::of(id, stale);
        self.announce(match name {
            Some(name) if hears_itself => change.at(at, name).raising(what, NOTHING, 0),
            Some(name) => change.at(at, name).raising(what, what, 0),
            None => change.raising(NOTHING, what, 0),
        });
    }

    /// Events may be old by now, so the table follows what the directory holds, not what they say.
    pub fn name_changed(&mut self, dir: NodeId, name: &Name, what: ReadFlags, cookie: u32) {
        let before = self.nodes.child(dir, name);
        let (now, linked) = self.identify(dir, name, before);
        let mut change = Change::of(before.unwrap_or(0), stale::NAME | stale::ATTRIBUTES);
        let mut on_node = NOTHING;
        if let Some(old) = before.filter(|_| before != now) {
            self.nodes.unlink(dir, name);
            self.poll_if_unwatched(old);
            if what.intersects(ReadFlags::DELETE | ReadFlags::MOVED_TO) {
                let node = self.nodes.get(old);
                let had_other_links = node.is_ok_and(|node| node.links > 1);
                if node.is_ok_and(|node| node.watch == Watch::Parent) {
                    on_node = ReadFlags::ATTRIB;
                }
                if self.name_deleted(old, had_other_links) {
                    change.record.stale |= stale::GONE;
                }
            }
        } else if before.is_some() {
            // It may be a new file that took over a deleted one's inode.
            change.record.stale |= stale::DATA;
        }
        if what.contains(ReadFlags::MOVED_FROM) {
            on_node = ReadFlags::MOVE_SELF;
        }
        self.announce(change.at(dir, name).raising(what, on_node, cookie));

        if let Some(new) = now.filter(|_| before != now)
            && self.nodes.load() < CAPACITY
            && self.nodes.link(dir, name, new).is_ok()
        {
            self.rerank(new);
            self.poll_if_unwatched(new);
        }
        // Its count of links or its ctime changed, and it may have been written while it was away.
        if let Some(other) = linked.filter(|_| linked != before) {
            self.announce(Change::of(other, CONTENTS));
        }
    }

    /// The node that `name` leads to now, and the node that has its inode. They differ only for
    /// an overlay's hard links, which are left for a lookup to tell apart.
    fn identify(
        &mut self,
        dir: NodeId,
        name: &Name,
        expected: Option<NodeId>,
    ) -> (Option<NodeId>, Option<NodeId>) {
        let found = self.directory(dir).and_then(|dir| dir.lookup(name));
        let (Ok((object, stat)), Ok(dir)) = (found, self.nodes.get(dir)) else {
            return (None, None);
        };
        if expected.is_some_and(|id| self.nodes.get(id).is_ok_and(|node| node.is(&stat))) {
            return (expected, expected);
        }
        let known = self.nodes.find(dir.export, &stat).filter(|id| *id != dir.export);
        let may_part = object.medium() == Medium::Overlay && stat.links > 1;
        (known.filter(|_| !may_part || stat.kind().is_dir()), known)
    }

    /// The inode is gone, so a file that turns up with its number is another one.
    fn watch_ended(&mut self, id: NodeId) {
        let Ok(node) = self.nodes.get_mut(id) else { return };
        (node.watch, node.gone) = (Watch::Missing, true);
        if id != node.export {
            for (dir, name) in node.names.clone() {
                self.announce(Change::of(id, stale::NAME | CONTENTS).at(dir, &name));
            }
            self.nodes.unlink_all(id);
            self.nodes.retire(id);
        }
    }
}
