//! Saving locks, and taking them again on the host.

use std::collections::HashSet;
use std::io;

use rustix::io::Errno;

use super::ranges::{Kind, Range};
use super::{FIRST_RETRY, Locks, Owner, Wish, host};
use crate::Result;
use crate::backend::Access;
use crate::descriptors::Rank;
use crate::nodes::NodeId;
use crate::snapshot::{ensure, saved};
use crate::state::State;

impl Wish {
    fn save(&self) -> saved::Lock {
        let Wish { node, handle, pid, range: Range { start, end }, .. } = *self;
        let (Owner::File(owner) | Owner::Ranges(owner)) = self.owner;
        let (flock, write) = (matches!(self.owner, Owner::File(_)), self.kind == Some(Kind::Write));
        saved::Lock { node, handle, owner, flock, pid, start, end, write }
    }

    fn restore(lock: &saved::Lock) -> io::Result<Wish> {
        let saved::Lock { node, handle, owner, flock, pid, start, end, write } = *lock;
        ensure(start <= end && end <= host::END, "a lock's range is impossible")?;
        let owner = if flock { Owner::File(owner) } else { Owner::Ranges(owner) };
        let kind = Some(if write { Kind::Write } else { Kind::Read });
        Ok(Wish { node, handle, owner, pid, range: Range { start, end }, kind })
    }
}

impl Locks {
    /// The locks on the nodes in `kept`, and every wait.
    pub fn save(&self, kept: &HashSet<NodeId>) -> saved::Locks {
        let mut held = Vec::new();
        for (&node, holders) in self.holders.iter().filter(|(node, _)| kept.contains(node)) {
            for holder in holders {
                let (owner, handle, pid) = (holder.owner, holder.handle, holder.pid);
                let wish =
                    |(range, kind)| Wish { node, handle, owner, pid, range, kind: Some(kind) };
                held.extend(holder.ranges.iter().map(|range| wish(range).save()));
            }
        }
        held.sort_by_key(|lock| lock.node);
        let waiting = self.waiters.iter().map(|(request, wish)| ((*request).into(), wish.save()));
        saved::Locks { held, waiting: waiting.collect() }
    }
}

impl State {
    pub fn restore_locks(&mut self, saved: &saved::Locks) -> io::Result<()> {
        let holder = |lock: &saved::Lock| (lock.node, lock.flock, lock.owner);
        for locks in saved.held.chunk_by(|one, other| holder(one) == holder(other)) {
            let wishes: Vec<_> = locks.iter().map(Wish::restore).collect::<io::Result<_>>()?;
            // A file that has vanished takes its locks with it.
            if self.nodes.get(wishes[0].node).is_ok() {
                self.lock_again(&wishes).map_err(|errno| {
                    let why = match errno {
                        Errno::AGAIN => {
                            "another process holds it; end that process and try again".into()
                        }
                        _ => format!("{errno}; check its mount, and the limit on open files"),
                    };
                    let file = self.describe(wishes[0].node);
                    io::Error::new(
                        errno.kind(),
                        format!("cannot restore the lock on {file}: {why}"),
                    )
                })?;
            }
        }
        for (request, lock) in &saved.waiting {
            self.locks.waiters.push((request.into(), Wish::restore(lock)?));
        }
        self.locks.retry = FIRST_RETRY;
        Ok(())
    }

    /// Takes the locks of one owner, which may have come through handles with different access.
    fn lock_again(&mut self, wishes: &[Wish]) -> Result<()> {
        let first = wishes[0];
        let needs = |wish: &Wish| match (wish.owner, wish.kind) {
            (Owner::File(_), _) => Access::NONE,
            (_, Some(Kind::Write)) => Access::WRITE,
            _ => Access::READ,
        };
        let access = self.handle(first.node, first.handle)?.access;
        let access = wishes.iter().map(needs).fold(access, Access::with);
        let file = self.object(first.node)?.open(access)?;
        self.descriptors.put(first.key(), file, Rank::Busy);
        wishes.iter().try_for_each(|wish| self.try_lock(wish))
    }
}
