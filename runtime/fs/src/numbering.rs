//! The inode numbers that the guest sees, and what else it has shown of a file before the host could.

use std::collections::HashMap;

use crate::abi::{GUEST_INODES, GUEST_PREFIX};
use crate::backend::{Identity, Stat, Time};
use crate::nodes::NodeId;

/// What the guest has shown of a file that it made or changed ahead of the host. Tools such as git
/// and tar take a new inode number or ctime for a change, and the host can be given neither.
#[derive(Clone, Copy, Default)]
pub struct Alias {
    /// Zero if the host's will do.
    pub ino: u64,
    /// The host's ctime, and what to show for as long as it has that one.
    pub ctime: (Time, Time),
}

#[derive(Default)]
pub struct Numbering {
    /// The top bits of the guest's inode numbers, by device and by range of the host's.
    prefixes: HashMap<(u64, u16, bool), u16>,
    last_prefix: u16,
    zero_taken: bool,
    /// The aliases of files that the guest has forgotten, by export, with their generations.
    shelved: HashMap<(NodeId, Identity), (u64, Alias)>,
}

impl Numbering {
    /// A number for a host's file. It differs between the host's file systems, which share one
    /// device number in the guest, and it outlasts a FORGET without costing memory.
    pub fn number(&mut self, identity: Identity) -> u64 {
        const LOW_BITS: u32 = 48;
        if identity == Identity::default() {
            return u64::MAX;
        }
        let (high, low) =
            ((identity.inode >> LOW_BITS) as u16, identity.inode & ((1 << LOW_BITS) - 1));
        let reserved = GUEST_INODES.contains(&low);
        let key = (identity.device, high, reserved);
        let prefix = match self.prefixes.get(&key) {
            Some(prefix) => *prefix,
            // Only a file system that hashes its inode numbers gets here.
            None if self.last_prefix == GUEST_PREFIX - 1 => high,
            None if !reserved && !std::mem::replace(&mut self.zero_taken, true) => {
                *self.prefixes.entry(key).or_insert(0)
            }
            None => {
                self.last_prefix += 1;
                *self.prefixes.entry(key).or_insert(self.last_prefix)
            }
        };
        u64::from(prefix) << LOW_BITS | low
    }

    pub fn shelve(&mut self, export: NodeId, identity: Identity, generation: u64, alias: Alias) {
        self.shelved.insert((export, identity), (generation, alias));
    }

    pub fn unshelve(&mut self, export: NodeId, stat: &Stat) -> Option<Alias> {
        let (generation, alias) = self.shelved.remove(&(export, stat.identity))?;
        (generation == stat.generation).then_some(alias)
    }

    pub fn clear_shelf(&mut self, export: NodeId) {
        self.shelved.retain(|(owner, _), _| *owner != export);
    }

    pub fn shelved(&self) -> usize {
        self.shelved.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::abi::{GUEST_ID, guest_ino};

    #[test]
    fn the_hosts_numbers_never_meet_those_that_the_guest_picks() {
        let mut numbering = Numbering::default();
        let mut number = |inode| numbering.number(Identity { mount: 1, device: 1, inode });
        let picked = [1, (1 << 30) - 1, 1 << 30].map(|serial| guest_ino(GUEST_ID | serial));

        assert!(picked.iter().all(|ino| !picked.contains(&number(*ino))));
        assert_eq!(picked[..2], [0xc000_0001, u32::MAX.into()]);
    }
}
