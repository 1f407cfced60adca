//! Carries out one record. `fs/fuse/journal.h` of the guest kernel's patches gives their layout.

use rustix::fs::inotify::ReadFlags;
use rustix::fs::{FileType, RenameFlags, Timestamps};
use rustix::io::Errno;

use super::batch::UNCHANGED;
use crate::abi::{self, Post, board, op, set, stale};
use crate::backend::{Access, Creator, Medium, NewFile, Shared, Stat, Time, Update};
use crate::buffers::Buffers;
use crate::coherence::{CONTENTS, Change};
use crate::descriptors::Key;
use crate::nodes::{Name, NodeId, Stamp};
use crate::state::State;
use crate::{Caching, Result};

impl State {
    pub(super) fn carry_out(&mut self, post: Post, payload: Buffers<'_>) {
        self.counters.count_posted(post.opcode);
        match post.opcode {
            op::FORGET => self.nodes.forget(post.node, post.value),
            // If this fails, so does each use of the handle.
            op::OPEN | op::OPENDIR => _ = self.posted_open(post),
            op::RELEASE | op::RELEASEDIR => self.posted_release(post),
            _ => {
                self.inform_batch();
                self.journal.clock.posted(post.time);
                if let Err(errno) = self.posted_change(post, payload) {
                    self.take_back(post, payload, errno);
                }
            }
        }
    }

    fn posted_change(&mut self, post: Post, mut payload: Buffers<'_>) -> Result<()> {
        if self.caching != Caching::Private {
            return Err(Errno::PROTO);
        }
        match post.opcode {
            op::CREATE | op::MKDIR | op::SYMLINK => self.posted_make(post, payload),
            op::LINK => self.posted_link(post, &payload.name()?),
            op::UNLINK | op::RMDIR => self.posted_remove(post, &payload.name()?),
            op::RENAME => self.posted_rename(post, &payload.name()?, &payload.name()?),
            op::WRITE => self.posted_write(post, payload),
            op::SETATTR => self.posted_setattr(post, payload.read()?),
            _ => Err(Errno::PROTO),
        }
    }

    /// Makes the guest forget a change that it has made in its caches only.
    fn take_back(&mut self, post: Post, mut payload: Buffers<'_>, errno: Errno) {
        self.hear();
        let mut change = Change::of(post.node, CONTENTS);
        if !self.is_overtaken(post, errno) {
            let errno =
                if matches!(errno, Errno::NOSPC | Errno::DQUOT) { errno } else { Errno::IO };
            change.record.error = errno.raw_os_error() as u32;
            self.journal.loss = Some(errno);
            self.counters.lost += 1;
            if let (op::WRITE | op::SETATTR, Ok(node)) =
                (post.opcode, self.nodes.get_mut(post.node))
            {
                node.damage = Some(errno);
            }
            self.journal.ring.iter().for_each(|ring| ring.store(board::ROOMY, false));
        }
        self.announce(change);
        let dirs = match post.opcode {
            op::WRITE | op::SETATTR => &[][..],
            op::RENAME => &[post.dir, post.value],
            _ => &[post.dir],
        };
        for &dir in dirs {
            if let Ok(name) = payload.name() {
                self.announce(Change::of(0, stale::NAME).at(dir, &name));
            }
        }
    }

    /// Whether a change on the host got in the way that might as well have come a moment later. For
    /// new data that is only a deletion: a file that was moved would have kept it.
    fn is_overtaken(&self, post: Post, errno: Errno) -> bool {
        let is_deleted = |id| self.nodes.get(id).map_or(true, |node| node.deleted || node.gone);
        let is_missing = matches!(errno, Errno::STALE | Errno::NOENT);
        !self.coherence.channel.is_settled()
            && match post.opcode {
                op::WRITE | op::SETATTR => is_missing && is_deleted(post.node),
                op::CREATE | op::MKDIR | op::SYMLINK => is_missing && is_deleted(post.dir),
                op::RMDIR => is_missing || errno == Errno::NOTEMPTY,
                _ => is_missing,
            }
    }

    fn posted_open(&mut self, post: Post) -> Result<()> {
        let access = match self.nodes.get(post.node)?.kind {
            FileType::Directory => Access::READ,
            FileType::RegularFile => {
                self.journal.batch.iter_mut().for_each(|batch| batch.opened.push(post.node));
                self.nodes.get_mut(post.node)?.appended |= appends(post);
                Access::of(post.flags)
            }
            _ => return Err(Errno::PERM),
        };
        self.add_posted_handle(post.node, post.value, access)
    }

    fn add_posted_handle(&mut self, id: NodeId, handle: u64, access: Access) -> Result<()> {
        self.check_handle_room()?;
        if handle & abi::GUEST_ID == 0 || self.handles.contains_key(&handle) {
            return Err(Errno::BADF);
        }
        self.insert_handle(id, handle, access)
    }

    fn posted_release(&mut self, post: Post) {
        let (id, Ok(handle)) = (post.node, self.handle(post.node, post.value)) else { return };
        let is_last_user = self.nodes.get(id).is_ok_and(|node| {
            (node.writers, node.readers) == (1, handle.access.read.into())
                && !node.names.is_empty()
                && !node.appended
                && id != node.export
        });
        // The batch will look at this file anyway, which saves doing so now.
        if is_last_user && handle.access.write && self.is_touched(id) {
            self.store_mtime(id);
            self.mute(id);
            self.descriptors.remove(Key::Node(id));
        } else if handle.access.write {
            self.inform_batch();
            self.store_mtime(id);
        }
        self.close_handle(post.value);
    }

    /// Follows a change to a name, which raises `event`.
    fn name_posted(&mut self, dir: NodeId, name: &Name, event: ReadFlags, time: Time) {
        self.coherence.echoes.await_name(dir, name, event);
        self.touch(dir, time, true);
        if !self.is_watched(dir) {
            self.announce(Change::of(0, stale::NAME).at(dir, name));
        }
    }

    fn posted_make(&mut self, post: Post, mut payload: Buffers<'_>) -> Result<()> {
        let Post { dir, node: id, mode, uid, gid, .. } = post;
        let (name, time) = (payload.name()?, Time::from_nanoseconds(post.time));
        if id & abi::GUEST_ID == 0 || self.nodes.get(id).is_ok() {
            return Err(Errno::PROTO);
        }
        let parent = self.directory_to_extend(dir)?;
        let creator = Creator { uid, gid, mode, umask: 0 };
        let (kind, made) = match post.opcode {
            op::CREATE => (FileType::RegularFile, parent.create(Some(&name), creator).map(Some)),
            op::MKDIR => (
                FileType::Directory,
                parent.make(&name, NewFile::Directory, creator).map(|()| None),
            ),
            _ => {
                let link = NewFile::Symlink(&payload.string(abi::PATH_MAX)?);
                (FileType::Symlink, parent.make(&name, link, creator).map(|()| None))
            }
        };
        let (object, stat) = match &made {
            Ok(Some(object)) => (object.clone(), object.stat()?),
            Ok(None) => parent.lookup(&name)?,
            Err(Errno::EXIST) => take_over(&parent, &name, post)?,
            Err(errno) => return Err(*errno),
        };
        if stat.kind() != kind {
            return Err(Errno::EXIST);
        }

        let export = self.nodes.get(dir)?.export;
        self.nodes.insert_for_guest(id, export, &stat, object.medium());
        self.nodes.link(dir, &name, id)?;
        if made.is_ok() {
            self.name_posted(dir, &name, ReadFlags::CREATE, time);
        }
        match kind {
            FileType::RegularFile => {
                self.nodes.get_mut(id)?.appended = appends(post);
                self.add_posted_handle(id, post.value, Access::of(post.flags))?
            }
            FileType::Directory => {
                self.restamp(id, &object)?;
                if !self.is_known_empty(id, &object) {
                    self.announce(Change::of(id, CONTENTS));
                }
            }
            _ => {}
        }
        self.hold(id, object);
        let foreseen = Stamp { size: 0, mtime: time, permissions: (mode, uid, gid) };
        self.nodes.get_mut(id)?.stamp = Some(foreseen);
        self.touch(id, time, true);
        Ok(())
    }

    /// Runs a change that makes an overlay copy the node up, and so perhaps renumber it.
    fn copying_up(&mut self, id: NodeId, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let node = self.nodes.get(id)?;
        if node.medium != Medium::Overlay || node.copied_up {
            return change();
        }
        let object = self.object(id)?;
        change()?;
        self.nodes.renumber(id, &object.stat()?)
    }

    fn posted_link(&mut self, post: Post, name: &Name) -> Result<()> {
        let (dir, id, time) = (post.dir, post.node, Time::from_nanoseconds(post.time));
        let parent = self.directory_to_extend(dir)?;
        self.check_same_export(dir, id)?;
        let (links, object) = (self.nodes.get(id)?.links, self.object(id)?);
        self.copying_up(id, || parent.link(name, &*object))?;
        self.nodes.link(dir, name, id)?;
        self.nodes.get_mut(id)?.links = links.saturating_add(1);
        self.name_posted(dir, name, ReadFlags::CREATE, time);
        self.touch(id, time, false);
        Ok(())
    }

    /// Follows the deletion of a name. The guest posts that only for a file that it is not using.
    fn name_dropped(&mut self, dir: NodeId, name: &Name, time: Time) {
        let Some(id) = self.nodes.child(dir, name) else { return };
        self.touch(id, time, false);
        self.nodes.unlink(dir, name);
        let Ok(node) = self.nodes.get_mut(id) else { return };
        node.links = node.links.saturating_sub(1);
        let has_other_links = node.links > 0;
        if self.name_deleted(id, has_other_links) && self.nodes.get(id).is_ok_and(|n| !n.is_open())
        {
            self.descriptors.remove(Key::Node(id));
        }
    }

    /// The host may have given the name to another file, which the guest never meant.
    fn check_name(&self, dir: NodeId, name: &Name, id: NodeId) -> Result<()> {
        if self.nodes.child(dir, name) == Some(id) { Ok(()) } else { Err(Errno::STALE) }
    }

    fn posted_remove(&mut self, post: Post, name: &Name) -> Result<()> {
        let (dir, time) = (post.dir, Time::from_nanoseconds(post.time));
        self.check_writable(dir)?;
        self.check_name(dir, name, post.node)?;
        self.directory(dir)?.remove(name, post.opcode == op::RMDIR)?;
        self.name_posted(dir, name, ReadFlags::DELETE, time);
        self.name_dropped(dir, name, time);
        Ok(())
    }

    fn posted_rename(&mut self, post: Post, old: &Name, new: &Name) -> Result<()> {
        let Post { dir: old_dir, node: id, value: new_dir, .. } = post;
        let time = Time::from_nanoseconds(post.time);
        self.check_writable(old_dir)?;
        self.check_same_export(old_dir, new_dir)?;
        self.check_name(old_dir, old, id)?;
        if self.nodes.child(new_dir, new) == Some(id) {
            return Ok(());
        }
        self.check_may_replace(id, new_dir, new)?;
        let flags = RenameFlags::from_bits_retain(post.flags) & RenameFlags::NOREPLACE;
        let (from, to) = (self.directory(old_dir)?, self.directory(new_dir)?);
        self.copying_up(id, || from.rename(old, &*to, new, flags))?;
        self.name_posted(old_dir, old, ReadFlags::MOVED_FROM, time);
        self.name_posted(new_dir, new, ReadFlags::MOVED_TO, time);
        self.name_dropped(new_dir, new, time);
        self.nodes.unlink(old_dir, old);
        self.nodes.link(new_dir, new, id)?;
        self.touch(id, time, false);
        Ok(())
    }

    /// A file to write to. Opening it compares it with what the guest expects, mtime included.
    fn posted_file(&mut self, id: NodeId) -> Result<Shared> {
        if !self.descriptors.get(Key::Node(id)).is_some_and(|held| held.access().write) {
            self.store_mtime(id);
        }
        self.opened(id, Access::WRITE)
    }

    fn posted_write(&mut self, post: Post, mut data: Buffers<'_>) -> Result<()> {
        let (id, mut offset) = (post.node, post.value);
        let object = self.posted_file(id)?;
        self.touch(id, Time::from_nanoseconds(post.time), true);
        while data.len() > 0 {
            let len = object.write(data, (!appends(post)).then_some(offset))?;
            if len == 0 {
                return Err(Errno::IO);
            }
            data.take(len)?;
            offset = offset.saturating_add(len as u64);
            self.counters.bytes_written += len as u64;
        }
        self.foresee(id, |stamp| stamp.size = stamp.size.max(offset));
        Ok(())
    }

    fn posted_setattr(&mut self, post: Post, [accessed, modified]: [i64; 2]) -> Result<()> {
        let (id, has) = (post.node, |bit| post.flags & bit != 0);
        let (uid, gid) = (has(set::UID).then_some(post.uid), has(set::GID).then_some(post.gid));
        let (accessed, modified) =
            (Time::from_nanoseconds(accessed), Time::from_nanoseconds(modified));
        self.check_writable(id)?;
        let object = if has(set::SIZE) { self.posted_file(id) } else { self.object(id) }?;
        self.touch(id, Time::from_nanoseconds(post.time), false);
        if has(set::MTIME) {
            self.take_mtime(id);
        }

        let mut updates = Vec::new();
        updates.extend(has(set::UID | set::GID).then_some(Update::Owner(uid, gid)));
        updates.extend(has(set::MODE).then_some(Update::Mode(post.mode)));
        updates.extend(has(set::SIZE).then_some(Update::Size(0)));
        updates.extend(has(set::ATIME | set::MTIME).then_some(Update::Times(Timestamps {
            last_access: if has(set::ATIME) { accessed.into() } else { UNCHANGED },
            last_modification: if has(set::MTIME) { modified.into() } else { UNCHANGED },
        })));
        self.copying_up(id, || updates.into_iter().try_for_each(|update| object.update(update)))?;

        self.foresee(id, |Stamp { size, mtime, permissions: (mode, owner, group) }| {
            (*owner, *group) = (uid.unwrap_or(*owner), gid.unwrap_or(*group));
            if has(set::MODE) {
                *mode = *mode & libc::S_IFMT | post.mode;
            }
            if has(set::SIZE) {
                *size = 0;
            }
            if has(set::MTIME) {
                *mtime = modified;
            }
        });
        if has(set::SIZE) {
            self.nodes.get_mut(id)?.damage = None;
            self.stop_writing(id);
        }
        Ok(())
    }
}

fn appends(post: Post) -> bool {
    post.flags as i32 & libc::O_APPEND != 0
}

/// The host has just made what the guest meant to make, so the guest's comes second.
fn take_over(parent: &Shared, name: &Name, post: Post) -> Result<(Shared, Stat)> {
    let (object, stat) = parent.lookup(name)?;
    match (post.opcode, stat.kind()) {
        // The guest has checked no permission on it.
        _ if ![0, stat.uid].contains(&post.uid) => Err(Errno::EXIST),
        (op::MKDIR, FileType::Directory) => Ok((object, stat)),
        (op::CREATE, FileType::RegularFile) if post.flags as i32 & libc::O_EXCL == 0 => {
            let object = object.open(Access::BOTH)?;
            if post.flags as i32 & libc::O_TRUNC != 0 {
                object.update(Update::Size(0))?;
            }
            Ok((object, stat))
        }
        _ => Err(Errno::EXIST),
    }
}
