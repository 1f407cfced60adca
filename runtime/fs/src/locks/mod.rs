//! `flock` and `fcntl` locks that hold against the host.
//!
//! Each owner in the guest locks through a host descriptor of its own, so the host's kernel judges
//! every conflict. A request that must wait is parked and tried again: at once when the guest
//! unlocks, and by timer for the host's locks. No thread blocks, so a wait is plain data.

mod host;
mod persist;
mod ranges;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use rustix::io::Errno;

use self::ranges::{Kind, Range, Ranges};
use crate::Result;
use crate::abi::{FileLock, LK_FLOCK, LockIn};
use crate::backend::{Access, Shared};
use crate::coherence::{CONTENTS, Change, Echo};
use crate::descriptors::{Key, Rank};
use crate::nodes::NodeId;
use crate::ops::{Answer, Request};
use crate::parked::Parked;
use crate::state::State;

/// Each parked request occupies the transport's queue, which must keep room for the unlock.
const MAX_WAITERS: usize = 256;
/// Bounds the host kernel's memory and the cost of a search.
const MAX_RANGES: usize = 16384;
const MAX_HOLDERS: usize = 16384;
const FIRST_RETRY: Duration = Duration::from_millis(1);
const SLOWEST_RETRY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// `flock`, by handle.
    File(u64),
    /// `fcntl`, by the guest's token for a process or an open file.
    Ranges(u64),
}

pub struct Holder {
    pub owner: Owner,
    /// The handle that it last locked through.
    pub handle: u64,
    pid: u32,
    ranges: Ranges,
}

#[derive(Clone, Copy)]
struct Wish {
    node: NodeId,
    handle: u64,
    owner: Owner,
    pid: u32,
    range: Range,
    /// None to unlock.
    kind: Option<Kind>,
}

impl Wish {
    fn read(request: &mut Request<'_>) -> Result<Wish> {
        let LockIn { handle, owner, lock, flags, .. } = request.input.read()?;
        if lock.start > lock.end || lock.end > host::END {
            return Err(Errno::INVAL);
        }
        let (owner, range) = match flags & LK_FLOCK {
            0 => (Owner::Ranges(owner), Range { start: lock.start, end: lock.end }),
            _ => (Owner::File(handle), Range { start: 0, end: host::END }),
        };
        let kind = host::decode_kind(lock.kind)?;
        Ok(Wish { node: request.header.node, handle, owner, pid: lock.pid, range, kind })
    }

    fn key(&self) -> Key {
        Key::Lock(self.node, self.owner)
    }
}

#[derive(Default)]
pub struct Locks {
    holders: HashMap<NodeId, Vec<Holder>>,
    holder_count: usize,
    range_count: usize,
    waiters: Vec<(Parked, Wish)>,
    retry: Duration,
}

impl Locks {
    pub fn retry_delay(&self) -> Option<Duration> {
        (!self.waiters.is_empty()).then_some(self.retry)
    }

    pub fn back_off(&mut self) {
        self.retry = (self.retry * 2).min(SLOWEST_RETRY);
    }

    fn holder(&self, wish: &Wish) -> Option<&Holder> {
        self.holders.get(&wish.node)?.iter().find(|holder| holder.owner == wish.owner)
    }

    /// Records what the host has granted. Returns whether the owner still holds anything.
    fn record(&mut self, wish: &Wish) -> bool {
        let Wish { owner, handle, pid, .. } = *wish;
        let holders = self.holders.entry(wish.node).or_default();
        let index = holders.iter().position(|holder| holder.owner == owner).unwrap_or_else(|| {
            holders.push(Holder { owner, handle, pid, ranges: Ranges::default() });
            self.holder_count += 1;
            holders.len() - 1
        });
        let holder = &mut holders[index];
        if wish.kind.is_some() {
            (holder.handle, holder.pid) = (handle, pid);
        }
        self.range_count -= holder.ranges.iter().len();
        holder.ranges.set(wish.range, wish.kind);
        self.range_count += holder.ranges.iter().len();
        holder.ranges.iter().len() > 0
    }

    /// The guest's own range locks that are in the way.
    fn blockers(&self, wish: Wish) -> impl Iterator<Item = (&Holder, Range, Kind)> {
        let holders = self.holders.get(&wish.node).into_iter().flatten();
        holders.filter_map(move |holder| match (holder.owner, wish.owner) {
            (Owner::Ranges(theirs), Owner::Ranges(ours)) if theirs != ours => {
                let (range, kind) = holder.ranges.conflict(wish.range, wish.kind?)?;
                Some((holder, range, kind))
            }
            _ => None,
        })
    }

    /// Whether waiting would close a circle of the guest's processes.
    fn would_deadlock(&self, wish: Wish) -> bool {
        let (mut seen, mut wishes) = (HashSet::new(), vec![wish]);
        while let Some(next) = wishes.pop() {
            for (holder, ..) in self.blockers(next) {
                if holder.owner == wish.owner {
                    return true;
                }
                if seen.insert(holder.owner) {
                    let waiting = self.waiters.iter().map(|(_, wish)| *wish);
                    wishes.extend(waiting.filter(|wish| wish.owner == holder.owner));
                }
            }
        }
        false
    }
}

impl State {
    pub fn test_lock(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let wish = Wish::read(&mut request)?;
        let access = self.handle(wish.node, wish.handle)?.access;
        let kind = wish.kind.ok_or(Errno::INVAL)?;
        let in_guest = self.locks.blockers(wish).next();
        let (found, pid) = match in_guest.map(|(holder, range, kind)| (range, kind, holder.pid)) {
            Some((range, kind, pid)) => (Some((range, kind)), pid),
            None => {
                let own = self.descriptors.get(wish.key());
                let file = own.map_or_else(|| self.opened(wish.node, access), Ok)?;
                (host::conflict(&*file, wish.range, kind)?, 0)
            }
        };
        let Range { start, end } = found.map_or(wish.range, |(range, _)| range);
        let kind = host::encode_kind(found.map(|(_, kind)| kind));
        Ok(Answer::of(&FileLock { start, end, kind, pid }))
    }

    pub fn set_lock(&mut self, mut request: Request<'_>, wait: bool) -> Result<Answer> {
        let (wish, unique) = (Wish::read(&mut request)?, request.header.unique);
        let crowded = self.locks.waiters.len() + self.coherence.channel.held() >= MAX_WAITERS;
        if crowded && wish.kind.is_some() {
            return Err(Errno::NOLCK);
        }
        let result = self.try_lock(&wish);
        // An unlock, a downgrade and a failed conversion of a `flock` each free something.
        self.retry_locks();
        match result {
            Ok(()) if wish.kind.is_none() || self.catch_up(wish.node) => Ok(Answer::EMPTY),
            Ok(()) => {
                let parked = self.parking.park(unique);
                self.coherence.channel.hold(parked, &self.parking);
                Ok(Answer::Parked(parked.ticket))
            }
            Err(Errno::AGAIN) if wait && self.parking.was_interrupted(unique) => Err(Errno::INTR),
            Err(Errno::AGAIN) if wait && self.locks.would_deadlock(wish) => Err(Errno::DEADLK),
            Err(Errno::AGAIN) if wait => {
                let parked = self.parking.park(unique);
                self.locks.waiters.push((parked, wish));
                self.locks.retry = FIRST_RETRY;
                Ok(Answer::Parked(parked.ticket))
            }
            Err(errno) => Err(errno),
        }
    }

    /// Whoever takes a lock must see what its last holder wrote. Returns whether the guest does
    /// already; if not, the changes that it must apply first are queued.
    fn catch_up(&mut self, id: NodeId) -> bool {
        self.hear();
        let refreshed = self.object(id).and_then(|object| self.refresh(id, &object));
        if refreshed.is_err() || !self.is_watched(id) {
            self.announce(Change::of(id, CONTENTS));
        }
        self.coherence.channel.has_applied(self.coherence.channel.last())
    }

    fn try_lock(&mut self, wish: &Wish) -> Result<()> {
        let access = self.handle(wish.node, wish.handle)?.access;
        let holder = self.locks.holder(wish);
        let held = holder.map_or(0, |holder| holder.ranges.iter().len());
        if wish.kind.is_none() && held == 0 {
            return Ok(());
        }
        let splits =
            |(old, _): (Range, Kind)| old.start < wish.range.start && wish.range.end < old.end;
        let grows = wish.kind.is_some() || holder.is_some_and(|h| h.ranges.iter().any(splits));
        if (grows && self.locks.range_count >= MAX_RANGES)
            || (holder.is_none() && self.locks.holder_count >= MAX_HOLDERS)
            || !self.descriptors.can_pin(wish.key())
        {
            return Err(Errno::NOLCK);
        }
        let file = self.lock_descriptor(wish, access)?;
        let result = match wish.owner {
            Owner::File(_) => host::lock_file(&*file, wish.kind),
            Owner::Ranges(_) => host::lock_range(&*file, wish.range, wish.kind),
        };
        let holds = match (result, wish.owner) {
            (Ok(()), _) => self.locks.record(wish),
            // Linux gives up the old `flock` before it finds that the new one conflicts.
            (Err(_), _) if held == 0 => self.locks.record(&Wish { kind: None, ..*wish }),
            (Err(Errno::AGAIN), Owner::File(_)) => self.locks.record(&Wish { kind: None, ..*wish }),
            (Err(_), _) => true,
        };
        self.descriptors.put(wish.key(), file, if holds { Rank::Pinned } else { Rank::Busy });
        result
    }

    /// The owner's descriptor, open for whatever the handle is.
    fn lock_descriptor(&mut self, wish: &Wish, access: Access) -> Result<Shared> {
        let old = self.descriptors.get(wish.key());
        if let Some(old) = old.filter(|old| wish.kind.is_none() || old.access().allows(access)) {
            return Ok(old);
        }
        // Only read locks can be moved without letting go of them.
        let held = self.locks.holder(wish).into_iter().flat_map(|holder| holder.ranges.iter());
        let held: Vec<_> = held.collect();
        let access = if held.is_empty() { access } else { access.with(Access::READ) };
        let file = self.object(wish.node)?.open(access)?;
        for (range, kind) in held {
            host::lock_range(&*file, range, Some(kind)).map_err(|_| Errno::NOLCK)?;
        }
        // Closes the old one, whose locks would stand in their own owner's way.
        self.descriptors.remove(wish.key());
        Ok(file)
    }

    pub fn retry_locks(&mut self) {
        for (request, wish) in std::mem::take(&mut self.locks.waiters) {
            match self.try_lock(&wish) {
                Ok(()) => {
                    self.catch_up(wish.node);
                    self.coherence.channel.hold(request, &self.parking);
                }
                Err(Errno::AGAIN) => self.locks.waiters.push((request, wish)),
                Err(errno) => self.parking.answer(request, Err(errno)),
            }
        }
    }

    /// Returns whether `unique` was waiting for a lock.
    pub fn interrupt_lock(&mut self, unique: u64) -> bool {
        let found =
            self.locks.waiters.extract_if(.., |(request, _)| request.unique == unique).next();
        found.inspect(|(request, _)| self.parking.answer(*request, Err(Errno::INTR))).is_some()
    }

    /// Lets go of the locks on a node that `doomed` picks. Returns whether it picked any.
    pub fn drop_locks(&mut self, id: NodeId, doomed: impl Fn(&Holder) -> bool) -> bool {
        let Some(holders) = self.locks.holders.get_mut(&id) else { return false };
        let before = self.locks.holder_count;
        for holder in holders.extract_if(.., |holder| doomed(holder)) {
            self.locks.holder_count -= 1;
            self.locks.range_count -= holder.ranges.iter().len();
            self.descriptors.remove(Key::Lock(id, holder.owner));
        }
        if holders.is_empty() {
            self.locks.holders.remove(&id);
        }
        self.locks.holder_count < before
    }

    /// The guest has closed a file, which ends the locks that `doomed` picks.
    pub fn unlock_closed(&mut self, id: NodeId, doomed: impl Fn(&Holder) -> bool) {
        if self.drop_locks(id, doomed) {
            self.hear_except(vec![Echo::Closed(id)]);
            self.retry_locks();
        }
    }
}
