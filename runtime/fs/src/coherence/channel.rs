//! Carries changes to the guest.
//!
//! The guest keeps one AWAIT_CHANGES request parked. The reply is a batch of changes, and the next
//! request says that the batch is applied. Changes are numbered from 1, to wait for that.

use std::collections::VecDeque;
use std::io;

use rustix::fs::inotify::ReadFlags;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use crate::Result;
use crate::abi::{self, ChangeOut, NAME_MAX, stale};
use crate::nodes::{Name, NodeId};
use crate::parked::{Parked, Parking};
use crate::snapshot::{ensure, is_count, saved};

/// The most changes that wait for the guest. More collapse into one that drops all its caches.
const MAX_QUEUED: usize = 16384;
const LEAST_BATCH: usize = size_of::<ChangeOut>() + NAME_MAX + 1;
const LARGEST_BATCH: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub record: ChangeOut,
    name: Option<Name>,
}

impl Change {
    /// Makes the guest drop the `stale` parts of a node. Its watchers hear nothing.
    pub fn of(node: NodeId, stale: u32) -> Change {
        Change { record: ChangeOut { node, stale, ..Default::default() }, name: None }
    }

    pub fn everywhere(stale: u32) -> Change {
        Change::of(0, stale)
    }

    pub fn at(mut self, dir: NodeId, name: &Name) -> Change {
        (self.record.dir, self.name) = (dir, Some(name.clone()));
        self
    }

    /// Raises inotify events in the guest, on the directory and on the node.
    pub fn raising(mut self, on_dir: ReadFlags, on_node: ReadFlags, cookie: u32) -> Change {
        (self.record.dir_events, self.record.node_events) = (on_dir.bits(), on_node.bits());
        self.record.cookie = cookie;
        self
    }
}

#[derive(Default)]
pub struct Channel {
    queue: VecDeque<Change>,
    last: u64,
    sent: u64,
    applied: u64,
    /// The guest's request, and the room in its reply.
    poll: Option<(Parked, usize)>,
    /// Empty replies that go out once the change with that number is applied.
    held: Vec<(u64, Parked)>,
}

impl Channel {
    /// The number of the newest change.
    pub fn last(&self) -> u64 {
        self.last
    }

    pub fn has_applied(&self, change: u64) -> bool {
        self.applied >= change
    }

    /// Whether the guest has applied every change.
    pub fn is_settled(&self) -> bool {
        self.has_applied(self.last)
    }

    pub fn push(&mut self, change: Change) {
        if self.queue.back() == Some(&change) {
            return;
        }
        self.last += 1;
        if self.queue.len() < MAX_QUEUED {
            self.queue.push_back(change);
        } else {
            self.queue = VecDeque::from([Change::everywhere(stale::ALL)]);
        }
    }

    /// Takes the guest's next request, which acknowledges the last batch.
    pub fn poll(&mut self, request: Parked, room: usize, parking: &Parking) -> Result<()> {
        if self.poll.is_some() || room < LEAST_BATCH {
            return Err(Errno::INVAL);
        }
        self.poll = Some((request, room.min(LARGEST_BATCH)));
        self.acknowledge(self.sent, parking);
        Ok(())
    }

    fn acknowledge(&mut self, applied: u64, parking: &Parking) {
        self.applied = applied;
        for (_, request) in self.held.extract_if(.., |(change, _)| *change <= applied) {
            parking.answer(request, Ok(&[]));
        }
    }

    /// Answers `request` with success once the guest has applied every change so far.
    pub fn hold(&mut self, request: Parked, parking: &Parking) {
        self.held.push((self.last, request));
        self.acknowledge(self.applied, parking);
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn deliver(&mut self, parking: &Parking) {
        let Some((request, room)) = self.poll.take_if(|_| !self.queue.is_empty()) else { return };
        let mut batch = Vec::new();
        while batch.len() + LEAST_BATCH <= room
            && let Some(Change { record, name }) = self.queue.pop_front()
        {
            let name = name.as_ref().map_or(&[][..], |name| name.as_c_str().to_bytes());
            batch.extend(ChangeOut { name_len: name.len() as u32, ..record }.as_bytes());
            abi::push_name(&mut batch, name);
        }
        self.sent = self.last - self.queue.len() as u64;
        parking.answer(request, Ok(&batch));
    }

    /// Returns whether `unique` was the guest's request.
    pub fn interrupt(&mut self, unique: u64, parking: &Parking) -> bool {
        let poll = self.poll.take_if(|(request, _)| request.unique == unique);
        poll.inspect(|(request, _)| parking.answer(*request, Err(Errno::INTR))).is_some()
    }

    pub fn save(&self) -> saved::Channel {
        let change = |Change { record, name }: &Change| {
            let ChangeOut { dir, node, stale, dir_events, node_events, cookie, error, .. } =
                *record;
            let name = name.as_ref().map(saved::bytes);
            saved::Change { dir, node, name, stale, dir_events, node_events, cookie, error }
        };
        saved::Channel {
            queue: self.queue.iter().map(change).collect(),
            last: self.last,
            sent: self.sent,
            applied: self.applied,
            poll: self.poll.map(|(request, room)| (request.into(), room as u32)),
            held: self.held.iter().map(|&(change, request)| (change, request.into())).collect(),
        }
    }

    pub fn restore(&mut self, saved: &saved::Channel) -> io::Result<()> {
        let saved::Channel { last, sent, applied, .. } = *saved;
        let in_order =
            [applied, sent, sent.saturating_add(saved.queue.len() as u64), last].is_sorted();
        let in_reach = saved.held.iter().all(|(change, _)| *change <= last);
        ensure(in_order && in_reach && is_count(last), "changes are misnumbered")?;
        let poll = saved.poll.as_ref().map(|(request, room)| (request.into(), *room as usize));
        let fits = poll.is_none_or(|(_, room)| (LEAST_BATCH..=LARGEST_BATCH).contains(&room));
        ensure(fits, "a request has no room for changes")?;
        let change = |change: &saved::Change| {
            let saved::Change { dir, node, stale, dir_events, node_events, cookie, error, .. } =
                *change;
            let record =
                ChangeOut { dir, node, stale, dir_events, node_events, cookie, name_len: 0, error };
            Ok(Change {
                record,
                name: change.name.as_ref().map(|name| saved::name(name)).transpose()?,
            })
        };
        let queue = saved.queue.iter().map(change).collect::<io::Result<_>>()?;
        let held = saved.held.iter().map(|(change, request)| (*change, request.into())).collect();
        *self = Channel { queue, last, sent, applied, poll, held };
        Ok(())
    }

    /// The guest is gone, and its caches with it.
    pub fn reset(&mut self, parking: &Parking) {
        if let Some((request, _)) = self.poll.take() {
            parking.answer(request, Err(Errno::NOTCONN));
        }
        self.queue.clear();
        self.sent = self.last;
        self.acknowledge(self.last, parking);
    }
}
