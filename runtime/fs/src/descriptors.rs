//! Every host descriptor that the server keeps between requests, under one bound.

use std::collections::{BTreeMap, HashMap};

use crate::backend::Shared;
use crate::nodes::NodeId;

/// The most that are kept only in case they are used again, however large the bound is.
const MAX_IDLE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// Serves a node and all its open files.
    Node(NodeId),
    /// Holds the position of an open directory, by handle.
    Listing(u64),
    /// Holds one owner's locks on a node.
    Lock(NodeId, crate::locks::Owner),
}

/// Lower ranks are closed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Idle,
    /// In use, but it can be opened again unless the host takes its name away.
    Busy,
    /// Closing it would lose a file or a lock.
    Pinned,
}

struct Slot {
    object: Shared,
    place: (Rank, u64),
}

pub struct Descriptors {
    slots: HashMap<Key, Slot>,
    /// The slots that may be closed, the next to go first.
    order: BTreeMap<(Rank, u64), Key>,
    capacity: usize,
    idle: usize,
    clock: u64,
}

impl Descriptors {
    pub fn new(capacity: usize) -> Self {
        Descriptors { slots: HashMap::new(), order: BTreeMap::new(), capacity, idle: 0, clock: 0 }
    }

    /// Whether `key` may be pinned. A quarter of the slots always stays for ordinary work.
    pub fn can_pin(&self, key: Key) -> bool {
        self.slots.len() - self.order.len() < self.capacity - self.capacity.div_ceil(4)
            || self.slots.get(&key).is_some_and(|slot| slot.place.0 == Rank::Pinned)
    }

    pub fn contains(&self, key: Key) -> bool {
        self.slots.contains_key(&key)
    }

    pub fn get(&mut self, key: Key) -> Option<Shared> {
        let slot = self.slots.get_mut(&key)?;
        if self.order.remove(&slot.place).is_some() {
            self.clock += 1;
            slot.place.1 = self.clock;
            self.order.insert(slot.place, key);
        }
        Some(slot.object.clone())
    }

    /// Keeps `object` under `key`, closing another if need be. What cannot be pinned is busy.
    pub fn put(&mut self, key: Key, object: Shared, rank: Rank) {
        let rank = if self.can_pin(key) { rank } else { rank.min(Rank::Busy) };
        self.remove(key);
        if self.slots.len() >= self.capacity || (rank == Rank::Idle && self.idle >= MAX_IDLE) {
            self.close_next();
        }
        self.idle += usize::from(rank == Rank::Idle);
        self.clock += 1;
        let place = (rank, self.clock);
        if rank != Rank::Pinned {
            self.order.insert(place, key);
        }
        self.slots.insert(key, Slot { object, place });
    }

    pub fn set_rank(&mut self, key: Key, rank: Rank) {
        if let Some(slot) = self.slots.get(&key).filter(|slot| slot.place.0 != rank) {
            self.put(key, slot.object.clone(), rank);
        }
    }

    pub fn remove(&mut self, key: Key) {
        if let Some(slot) = self.slots.remove(&key) {
            self.order.remove(&slot.place);
            self.idle -= usize::from(slot.place.0 == Rank::Idle);
        }
    }

    pub fn close_idle(&mut self) {
        while self.idle > 0 {
            self.close_next();
        }
    }

    fn close_next(&mut self) {
        if let Some((_, &next)) = self.order.first_key_value() {
            self.remove(next);
        }
    }
}
