//! Requests on open files.
//!
//! A handle holds no descriptor. All handles of a node share the node's, which is open for what
//! they need together, and is opened again if the cache has closed it.

use rustix::fs::inotify::ReadFlags;
use rustix::fs::{FallocateFlags, FileType, SeekFrom};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::attributes::drop_set_id_bits;
use super::names::creator;
use super::{Answer, Request};
use crate::abi::{
    self, CopyIn, CreateIn, FOPEN_DIRECT_IO, FOPEN_KEEP_CACHE, FOPEN_LIGHT, FallocateIn, FlushIn,
    FsyncIn, LseekIn, OpenIn, OpenOut, Size, TransferIn, feature,
};
use crate::backend::{Access, Durable, Medium, Shared, Update};
use crate::coherence::Echo;
use crate::descriptors::Key;
use crate::locks::Owner;
use crate::nodes::{NodeId, Stamp};
use crate::state::{Handle, State};
use crate::{Caching, Result};

const MAX_HANDLES: usize = 1 << 20;
/// The most that one request copies, so that others get their turn. The caller asks for the rest.
const MAX_COPY: u64 = 64 << 20;

impl State {
    pub fn handle(&self, id: NodeId, handle: u64) -> Result<Handle> {
        self.nodes.get(id)?;
        self.handles.get(&handle).filter(|open| open.node == id).copied().ok_or(Errno::BADF)
    }

    /// The file behind a handle that was opened for `access`.
    fn file(&mut self, id: NodeId, handle: u64, access: Access) -> Result<Shared> {
        if !self.handle(id, handle)?.access.allows(access) {
            return Err(Errno::BADF);
        }
        self.opened(id, access)
    }

    pub fn check_handle_room(&self) -> Result<()> {
        if self.handles.len() < MAX_HANDLES { Ok(()) } else { Err(Errno::NFILE) }
    }

    pub(super) fn add_handle(&mut self, id: NodeId, access: Access) -> Result<u64> {
        self.last_handle += 1;
        self.insert_handle(id, self.last_handle, access)?;
        Ok(self.last_handle)
    }

    pub fn insert_handle(&mut self, id: NodeId, handle: u64, access: Access) -> Result<()> {
        let node = self.nodes.get_mut(id)?;
        if !node.is_dir() {
            node.readers += u32::from(access.read);
            node.writers += u32::from(access.write);
        }
        self.rerank(id);
        self.handles.insert(handle, Handle { node: id, access });
        Ok(())
    }

    pub fn close_handle(&mut self, handle: u64) {
        let Some(Handle { node: id, access }) = self.handles.remove(&handle) else { return };
        self.descriptors.remove(Key::Listing(handle));
        self.old_listings.remove(&handle);
        self.unlock_closed(id, |holder| holder.handle == handle);
        if let Some(node) = self.nodes.get_mut(id).ok().filter(|node| !node.is_dir()) {
            node.readers -= u32::from(access.read);
            node.writers -= u32::from(access.write);
            self.stop_writing(id);
            self.rerank(id);
            self.poll_if_unwatched(id);
        }
    }

    /// Closes the host's file for writing once the guest has, so that the host's watchers hear of
    /// it and the file can be executed.
    pub fn stop_writing(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get_mut(id).ok().filter(|node| node.writers == 0) else {
            return;
        };
        node.newborn = false;
        let needs_descriptor =
            node.is_open() || node.appended || node.names.is_empty() || id == node.export;
        let writer = self.descriptors.get(Key::Node(id)).filter(|held| held.access().write);
        match writer.map(|writer| needs_descriptor.then(|| writer.open(Access::NONE))) {
            Some(Some(Ok(object))) => self.hold(id, object),
            Some(None) => self.descriptors.remove(Key::Node(id)),
            _ => return,
        }
        self.hear_except(vec![Echo::Closed(id)]);
        // The next request on this node meets any error again.
        let _ = self.glance(id);
    }

    fn open_reply(&mut self, id: NodeId, open_flags: u32) -> Result<OpenOut> {
        let access = Access::of(open_flags);
        // The guest's cache would split an append at a page's end, and file it at an offset that
        // another appender may have taken. But past the cache, it misses that set-id bits go.
        let node = self.nodes.get(id)?;
        let set_id = |stamp: Stamp| stamp.permissions.0 & (libc::S_ISUID | libc::S_ISGID) != 0;
        let appends = self.caching == Caching::Shared
            && !node.stamp.is_some_and(set_id)
            && access.write
            && open_flags as i32 & libc::O_APPEND != 0
            && (!access.read || self.has_feature(feature::DIRECT_IO_ALLOW_MMAP));
        let direct = appends || node.medium == Medium::Generated;
        let flags = if direct { FOPEN_DIRECT_IO } else { 0 }
            | if self.is_cached_right(id) { FOPEN_KEEP_CACHE } else { 0 }
            | if access.write && self.journal.ring.is_some() { FOPEN_LIGHT } else { 0 };
        let handle = self.add_handle(id, access)?;
        self.poll_if_unwatched(id);
        Ok(OpenOut { handle, flags, backing_id: 0 })
    }

    pub(super) fn open(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (id, OpenIn { flags, .. }) = (request.header.node, request.input.read()?);
        self.check_handle_room()?;
        let object = self.opened(id, Access::of(flags))?;
        self.refresh(id, &object)?;
        Ok(Answer::of(&self.open_reply(id, flags)?))
    }

    pub(super) fn create(&mut self, mut request: Request<'_>, named: bool) -> Result<Answer> {
        let (dir, CreateIn { flags, mode, umask, .. }) =
            (request.header.node, request.input.read()?);
        let name = named.then(|| request.input.name()).transpose()?;
        self.check_handle_room()?;
        let parent = self.directory_to_extend(dir)?;
        // Node 0 has no descriptor, so this asks for room for one more.
        if !named && !self.descriptors.can_pin(Key::Node(0)) {
            return Err(Errno::NFILE);
        }
        let object = match parent.create(name.as_ref(), creator(&request.header, mode, umask)) {
            // The host made the file first. The guest has checked no permission on it, and ESTALE
            // makes it look the name up again and open what it finds.
            Err(Errno::EXIST) if flags as i32 & libc::O_EXCL == 0 => Err(Errno::STALE),
            created => created,
        }?;
        let export = self.nodes.get(dir)?.export;
        let id = self.nodes.insert(Some(export), &object.stat()?, object.medium());
        match &name {
            Some(name) => self.nodes.link(dir, name, id)?,
            None => self.nodes.get_mut(id)?.deleted = true,
        }
        let node = self.nodes.get_mut(id)?;
        (node.newborn, node.copied_up) = (true, true);
        let opened = self.open_reply(id, flags)?;
        self.hold(id, object.clone());
        self.hear_except(
            name.iter().map(|name| Echo::Name(dir, name, ReadFlags::CREATE)).collect(),
        );
        let entry =
            self.entry(dir, id, &object).inspect_err(|_| self.close_handle(opened.handle))?;
        Ok(Answer::Bytes([entry.as_bytes(), opened.as_bytes()].concat()))
    }

    pub(super) fn release(&mut self, mut request: Request<'_>) -> Result<Answer> {
        self.close_handle(request.input.read()?);
        Ok(Answer::EMPTY)
    }

    pub(super) fn flush(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (id, FlushIn { handle, lock_owner, .. }) = (request.header.node, request.input.read()?);
        let writes = self.handle(id, handle)?.access.write;
        self.unlock_closed(id, |holder| holder.owner == Owner::Ranges(lock_owner));
        if let Some(object) = self.descriptors.get(Key::Node(id)).filter(|_| writes) {
            object.flush()?;
        }
        Ok(Answer::EMPTY)
    }

    pub(super) fn read(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let TransferIn { handle, offset, size, .. } = request.input.read()?;
        if size as usize > abi::MAX_TRANSFER {
            return Err(Errno::INVAL);
        }
        let into = request.output.take(size as usize)?;
        let len = self.file(request.header.node, handle, Access::READ)?.read(into, offset)?;
        self.counters.bytes_read += len as u64;
        Ok(Answer::Filled(len))
    }

    pub(super) fn write(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (id, TransferIn { handle, offset, size, transfer_flags, flags, .. }) =
            (request.header.node, request.input.read()?);
        if size as usize > abi::MAX_TRANSFER {
            return Err(Errno::INVAL);
        }
        let from = request.input.take(size as usize)?;
        let object = self.file(id, handle, Access::WRITE)?;
        if transfer_flags & abi::WRITE_KILL_SUIDGID != 0 {
            drop_set_id_bits(&object)?;
        }
        // A mapped page goes back where it belongs, whichever handle carries it.
        let appends = flags as i32 & libc::O_APPEND != 0 && transfer_flags & abi::WRITE_CACHE == 0;
        let len = object.write(from, (!appends).then_some(offset))?;
        self.counters.bytes_written += len as u64;
        let end = offset.saturating_add(len as u64);
        let known = self.nodes.get(id)?.stamp.map(|stamp| stamp.size.max(end));
        self.wrote(id, &object, if appends { Some(end) } else { known })?;
        Ok(Answer::of(&Size { size: len as u32, padding: 0 }))
    }

    pub(super) fn fallocate(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (id, FallocateIn { handle, offset, length, mode, .. }) =
            (request.header.node, request.input.read()?);
        let object = self.file(id, handle, Access::WRITE)?;
        object.update(Update::Allocate(FallocateFlags::from_bits_retain(mode), offset, length))?;
        self.wrote(id, &object, None)?;
        Ok(Answer::EMPTY)
    }

    pub(super) fn copy(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let copy: CopyIn = request.input.read()?;
        let from = self.file(request.header.node, copy.handle, Access::READ)?;
        let to = self.file(copy.to_node, copy.to_handle, Access::WRITE)?;
        let len =
            from.copy(copy.offset, &*to, copy.to_offset, copy.length.min(MAX_COPY) as usize)?;
        self.wrote(copy.to_node, &to, None)?;
        Ok(Answer::of(&Size { size: len as u32, padding: 0 }))
    }

    pub(super) fn seek(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (id, LseekIn { handle, offset, whence, .. }) =
            (request.header.node, request.input.read()?);
        let to = match whence as i32 {
            libc::SEEK_DATA => SeekFrom::Data(offset),
            libc::SEEK_HOLE => SeekFrom::Hole(offset),
            _ => return Err(Errno::INVAL),
        };
        let access = self.handle(id, handle)?.access;
        Ok(Answer::of(&self.opened(id, access)?.seek(to)?))
    }

    pub(super) fn fsync(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (id, FsyncIn { handle, flags, .. }) = (request.header.node, request.input.read()?);
        self.journal.report_loss()?;
        self.nodes.get(id)?.damage.map_or(Ok(()), Err)?;
        let access = self.handle(id, handle)?.access;
        let object = match self.nodes.get(id)?.is_dir() {
            true => self.directory(id)?.open(Access::READ)?,
            false => self.opened(id, access)?,
        };
        let what = if flags & abi::FSYNC_FDATASYNC != 0 { Durable::Data } else { Durable::File };
        let ticket = self.parking.run(request.header.unique, move || object.sync(what))?;
        Ok(ticket.map_or(Answer::EMPTY, Answer::Parked))
    }

    /// Syncs the file systems of every export that the guest has written to.
    pub(super) fn syncfs(&mut self, request: Request<'_>) -> Result<Answer> {
        self.journal.report_loss()?;
        let sync = |object: &Shared| object.open(Access::READ)?.sync(Durable::FileSystem);
        let mounts = self.nodes.iter().filter(|(id, node)| {
            let parent = node.parent().and_then(|parent| self.nodes.get(parent).ok());
            matches!(node.kind, FileType::Directory | FileType::RegularFile)
                && node.medium != Medium::Generated
                && self.exports.get(&node.export).is_some_and(|export| export.written)
                && (*id == node.export
                    || parent.is_some_and(|parent| parent.identity.mount != node.identity.mount))
        });
        let mut roots = Vec::new();
        for id in mounts.map(|(id, _)| id).collect::<Vec<_>>() {
            match self.object(id) {
                // The roots of exports are open anyway, so a job may keep any number of them.
                Ok(object) if self.exports.contains_key(&id) => roots.push(object),
                Ok(object) => sync(&object)?,
                Err(Errno::STALE) => {}
                Err(errno) => return Err(errno),
            }
        }
        if roots.is_empty() {
            return Ok(Answer::EMPTY);
        }
        let job = move || roots.iter().try_for_each(sync);
        Ok(self.parking.run(request.header.unique, job)?.map_or(Answer::EMPTY, Answer::Parked))
    }
}
