//! Directory streams that began before a restore.
//!
//! An offset means nothing to a copy of the directory, nor to a new mount of an overlay. So until
//! it is rewound, such a stream goes on through the names that were saved with it.

use rustix::fs::FileType;
use rustix::io::Errno;

use crate::Result;
use crate::backend::{Access, Entry, Medium, Shared};
use crate::descriptors::Key;
use crate::nodes::{Name, NodeId, ROOT};
use crate::snapshot::saved;
use crate::state::State;

impl State {
    /// The entries of an open directory, unless there are more than are `left` to be saved.
    pub fn save_listing(
        &mut self,
        id: NodeId,
        handle: u64,
        left: &mut usize,
    ) -> Option<Vec<saved::Entry>> {
        let entries = match self.old_listings.get(&handle) {
            _ if id == ROOT || *left == 0 => return None,
            Some(entries) => entries.clone(),
            None => {
                let dir = self.directory(id).ok()?;
                // An overlay's offsets belong to the open file, and reading from 0 renews them.
                let own = self.descriptors.get(Key::Listing(handle));
                let entries =
                    match own.filter(|_| matches!(dir.medium(), Medium::Overlay | Medium::Fuse)) {
                        Some(own) => own.list_all(1, *left),
                        None => dir.open(Access::READ).and_then(|dir| dir.list_all(0, *left)),
                    };
                let save = |Entry { name, next, .. }| saved::Entry {
                    name: name.into_bytes().into(),
                    next,
                };
                entries.ok()?.into_iter().map(save).collect()
            }
        };
        *left = left.saturating_sub(entries.len());
        (*left > 0).then_some(entries)
    }
}

/// At most `count` of the entries from `offset` on that `dir` still has.
pub fn resume(old: &[saved::Entry], dir: &Shared, offset: u64, count: usize) -> Result<Vec<Entry>> {
    let start = match old.iter().position(|entry| entry.next == offset) {
        Some(index) => index + 1,
        // The entry at `offset` was deleted. Each entry's own offset is the `next` before it.
        None if old.is_sorted_by_key(|entry| entry.next) => {
            match old.partition_point(|entry| entry.next < offset) {
                0 => 0,
                index => index + 1,
            }
        }
        None => 0,
    };
    let present = |entry: &saved::Entry| {
        let name = saved::string(&entry.name).ok()?;
        let (inode, kind) = match Name::new(&name).map(|name| dir.peek(&name)) {
            Ok(Ok(stat)) => (stat.identity.inode, stat.kind()),
            Ok(Err(Errno::NOENT)) => return None,
            Ok(Err(errno)) => return Some(Err(errno)),
            Err(_) if matches!(name.to_bytes(), b"." | b"..") => (0, FileType::Directory),
            Err(_) => return None,
        };
        Some(Ok(Entry { name, inode, kind, next: entry.next }))
    };
    old.iter().skip(start).filter_map(present).take(count).collect()
}
