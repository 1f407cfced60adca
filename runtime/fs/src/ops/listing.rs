//! Reading directories.

use rustix::fs::FileType;
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::{Answer, Request, old_listing};
use crate::Result;
use crate::abi::{self, Dirent, EntryOut, FOPEN_CACHE_DIR, FOPEN_KEEP_CACHE, OpenOut, TransferIn};
use crate::backend::{Access, Entry, Identity};
use crate::descriptors::{Key, Rank};
use crate::nodes::{Name, NodeId, ROOT};
use crate::state::State;

const LARGEST_REPLY: usize = 128 << 10;
const _: () = assert!(
    size_of::<EntryOut>() + size_of::<Dirent>() + abi::NAME_MAX < abi::LISTING_SLACK,
    "a reply that is cut short must not look like the last"
);

impl State {
    pub(super) fn opendir(&mut self, request: Request<'_>) -> Result<Answer> {
        let id = request.header.node;
        self.directory(id)?;
        self.check_handle_room()?;
        let cached = id != ROOT && self.is_watched(id);
        let flags = if cached { FOPEN_CACHE_DIR | FOPEN_KEEP_CACHE } else { 0 };
        Ok(Answer::of(&OpenOut {
            handle: self.add_handle(id, Access::READ)?,
            flags,
            backing_id: 0,
        }))
    }

    pub(super) fn readdir(&mut self, mut request: Request<'_>, plus: bool) -> Result<Answer> {
        let (id, TransferIn { handle, offset, size, .. }) =
            (request.header.node, request.input.read()?);
        self.handle(id, handle)?;
        let dir = self.directory(id)?;
        let room = (size as usize).min(request.output.len()).min(LARGEST_REPLY);
        let fixed = size_of::<Dirent>() + if plus { size_of::<EntryOut>() } else { 0 };
        let count = room / (fixed + 8) + 1;
        if offset == 0 {
            self.old_listings.remove(&handle);
        }
        let entries = if id == ROOT {
            self.export_entries(offset)
        } else if let Some(old) = self.old_listings.get(&handle) {
            old_listing::resume(old, &dir, offset, count)?
        } else {
            // Some file systems keep a listing stable only for the open file that began it.
            let key = Key::Listing(handle);
            let listing = self.descriptors.get(key).map_or_else(|| dir.open(Access::READ), Ok)?;
            self.descriptors.put(key, listing.clone(), Rank::Busy);
            listing.list(offset, count)?
        };

        let mut reply = Vec::new();
        for entry in entries {
            let name = entry.name.to_bytes();
            if reply.len() + fixed + name.len().next_multiple_of(8) > room {
                // An empty reply would mean the end of the directory.
                return if reply.is_empty() { Err(Errno::INVAL) } else { Ok(Answer::Bytes(reply)) };
            }
            let mut ino = self.listed_inode(id, &entry)?;
            if plus {
                // An entry without a node leaves the guest to look it up, and to see any error.
                let found = Name::new(&entry.name).and_then(|name| match entry.kind {
                    FileType::Directory => self.find_entry(id, &dir, &name),
                    _ => self.list_entry(id, &dir, &name),
                });
                ino = found.map_or(ino, |found| found.attr.ino);
                reply.extend(found.unwrap_or_default().as_bytes());
            }
            let kind = match entry.kind {
                FileType::Unknown => 0,
                kind => kind.as_raw_mode() >> 12,
            };
            let name_len = name.len() as u32;
            reply.extend(Dirent { ino, next: entry.next, name_len, kind }.as_bytes());
            abi::push_name(&mut reply, name);
        }
        Ok(Answer::Bytes(reply))
    }

    fn listed_inode(&mut self, dir: NodeId, entry: &Entry) -> Result<u64> {
        let known = match entry.name.to_bytes() {
            b"." => Some(dir),
            b".." => self.nodes.get(dir)?.parent(),
            _ => Name::new(&entry.name).ok().and_then(|name| self.nodes.child(dir, &name)),
        };
        let identity = Identity { inode: entry.inode, ..self.nodes.get(dir)?.identity };
        match known {
            Some(id) => self.nodes.inode_number(id),
            None => Ok(self.nodes.numbering.number(identity)),
        }
    }

    /// The exports in the order of their node ids, which serve as offsets.
    fn export_entries(&self, offset: u64) -> Vec<Entry> {
        let entry = |(&id, _)| {
            let node = self.nodes.get(id).ok()?;
            let name = node.names.last()?.1.as_c_str().to_owned();
            Some(Entry { name, inode: id, kind: node.kind, next: id + 1 })
        };
        self.exports.range(offset..).filter_map(entry).collect()
    }
}
