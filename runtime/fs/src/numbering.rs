//! The inode numbers that the guest sees, and what else it has shown of a file before the host could.

use std::collections::{HashMap, HashSet};
use std::io;

use crate::abi::{GUEST_INODES, GUEST_PREFIX};
use crate::backend::{Identity, Stat, Time};
use crate::nodes::NodeId;
use crate::snapshot::{ensure, saved};

/// How much of the host's inode number the guest sees.
const LOW_BITS: u32 = 48;

/// What the guest has shown of a file that it made or changed ahead of the host. Tools such as git
/// and tar take a new inode number or ctime for a change, and the host can be given neither.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Alias {
    /// Zero if the host's will do.
    pub ino: u64,
    /// The host's ctime, and what to show for as long as it has that one.
    pub ctime: (Time, Time),
    /// The guest made this very file, so on an overlay it is in the upper layer.
    pub made: bool,
}

impl Alias {
    pub fn save(self) -> saved::Alias {
        let Alias { ino, ctime: (host, guest), made } = self;
        saved::Alias { ino, host_ctime: host.into(), guest_ctime: guest.into(), made }
    }
}

impl From<&saved::Alias> for Alias {
    fn from(&saved::Alias { ino, host_ctime, guest_ctime, made }: &saved::Alias) -> Alias {
        Alias { ino, ctime: (host_ctime.into(), guest_ctime.into()), made }
    }
}

/// The mounts and devices on which a restore has found the files of those that were saved.
#[derive(Default)]
pub struct Moves {
    mounts: HashMap<(NodeId, u64), u64>,
    devices: HashMap<u64, u64>,
}

impl Moves {
    pub fn note(&mut self, export: NodeId, old: &saved::File, new: Identity) {
        self.mounts.entry((export, old.mount)).or_insert(new.mount);
        self.devices.entry(old.device).or_insert(new.device);
    }

    fn device(&self, old: u64) -> u64 {
        self.devices.get(&old).copied().unwrap_or(old)
    }
}

#[derive(Default)]
pub struct Numbering {
    /// The top bits of the guest's inode numbers, by device, range of the host's and round. A
    /// number that is not free in one round is tried in the next.
    prefixes: HashMap<(u64, u16, u16), u16>,
    /// Numbers that files kept in a restore, and which the host may give to others.
    reserved: HashSet<u64>,
    last_prefix: u16,
    zero_taken: bool,
    /// The aliases of files that the guest has forgotten, by export, with their generations.
    shelved: HashMap<(NodeId, Identity), (u64, Alias)>,
}

impl Numbering {
    /// A number for a host's file. It differs between the host's file systems, which share one
    /// device number in the guest, and it outlasts a FORGET without costing memory.
    pub fn number(&mut self, identity: Identity) -> u64 {
        if identity == Identity::default() {
            return u64::MAX;
        }
        let (high, low) =
            ((identity.inode >> LOW_BITS) as u16, identity.inode & ((1 << LOW_BITS) - 1));
        let mut round = u16::from(GUEST_INODES.contains(&low));
        loop {
            let number = u64::from(self.prefix(identity.device, high, round)) << LOW_BITS | low;
            if !self.reserved.contains(&number) || round == u16::MAX {
                return number;
            }
            round += 1;
        }
    }

    fn prefix(&mut self, device: u64, high: u16, round: u16) -> u16 {
        let key = (device, high, round);
        match self.prefixes.get(&key) {
            Some(prefix) => *prefix,
            // Only a file system that hashes its inode numbers gets here.
            None if self.last_prefix == GUEST_PREFIX - 1 => high,
            None if round == 0 && !std::mem::replace(&mut self.zero_taken, true) => {
                *self.prefixes.entry(key).or_insert(0)
            }
            None => {
                self.last_prefix += 1;
                *self.prefixes.entry(key).or_insert(self.last_prefix)
            }
        }
    }

    /// Keeps a number from the host's files. Returns whether they could have had it until now.
    pub fn reserve(&mut self, ino: u64) -> bool {
        let is_guests = GUEST_INODES.contains(&ino) || ino >> LOW_BITS == u64::from(GUEST_PREFIX);
        !is_guests && self.reserved.insert(ino)
    }

    pub fn save(&self) -> saved::Numbering {
        let prefixes = self.prefixes.iter();
        let shelved =
            self.shelved.iter().map(|(&(export, identity), &(generation, alias))| saved::Shelved {
                export,
                file: saved::File::new(identity, generation),
                alias: alias.save(),
            });
        saved::Numbering {
            prefixes: prefixes
                .map(|(&(device, high, round), &prefix)| saved::Prefix {
                    device,
                    high,
                    round,
                    prefix,
                })
                .collect(),
            last_prefix: self.last_prefix,
            zero_taken: self.zero_taken,
            shelved: shelved.collect(),
        }
    }

    /// A file that the guest has forgotten keeps its number if the host's is the same.
    pub fn restore(&mut self, saved: &saved::Numbering, moves: &Moves) -> io::Result<()> {
        let mut prefixes: Vec<_> = saved.prefixes.iter().collect();
        let fits = prefixes.iter().all(|old| old.prefix <= saved.last_prefix);
        ensure(fits && saved.last_prefix < GUEST_PREFIX, "inode numbers are out of range")?;
        (self.last_prefix, self.zero_taken) = (saved.last_prefix, saved.zero_taken);
        // Where two devices have become one, a device that was found goes first.
        prefixes.sort_by_key(|old| (!moves.devices.contains_key(&old.device), old.prefix));
        for old in prefixes {
            self.prefixes
                .entry((moves.device(old.device), old.high, old.round))
                .or_insert(old.prefix);
        }
        for saved::Shelved { export, file, alias } in &saved.shelved {
            let Some(&mount) = moves.mounts.get(&(*export, file.mount)) else { continue };
            let identity = Identity { mount, device: moves.device(file.device), inode: file.inode };
            self.reserve(alias.ino);
            // An overlay has no generations, so in a copy the number may be another file's.
            self.shelve(*export, identity, file.generation, Alias { made: false, ..alias.into() });
        }
        Ok(())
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
