//! Requests about a node's attributes.

use rustix::fs::{FileType, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;

use super::{Answer, Request};
use crate::Result;
use crate::abi::{AttrOut, SetattrIn, feature, set};
use crate::backend::{Access, Shared, Stat, Update};
use crate::coherence::Echo;
use crate::nodes::NodeId;
use crate::state::State;

const CHANGES: u32 = set::MODE | set::UID | set::GID | set::SIZE | set::ATIME | set::MTIME;

/// Clears the set-id bits as a write by an unprivileged user does. The host does not, because the
/// server is privileged.
pub fn drop_set_id_bits(object: &Shared) -> Result<()> {
    let stat = object.stat()?;
    let setgid = if stat.mode & libc::S_IXGRP != 0 { libc::S_ISGID } else { 0 };
    let bits = stat.mode & (libc::S_ISUID | setgid);
    if bits == 0 || stat.kind() != FileType::RegularFile {
        return Ok(());
    }
    match object.update(Update::Mode(stat.mode & !bits)) {
        // Then the server is not privileged, and the host will.
        Err(Errno::PERM) => Ok(()),
        result => result,
    }
}

impl State {
    pub(super) fn getattr(&mut self, request: Request<'_>) -> Result<Answer> {
        let id = request.header.node;
        let object = self.object(id)?;
        let stat = self.refresh(id, &object)?;
        self.attribute_reply(id, &stat)
    }

    fn attribute_reply(&mut self, id: NodeId, stat: &Stat) -> Result<Answer> {
        let object = self.object(id);
        let attr = self.attributes(id, stat, || object?.xattr_names())?;
        Ok(Answer::of(&AttrOut { attr_valid: self.lease(id), attr, ..Default::default() }))
    }

    pub(super) fn setattr(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (id, new) = (request.header.node, request.input.read::<SetattrIn>()?);
        self.check_writable(id)?;
        let resizes = new.valid & set::SIZE != 0;
        let result = self.apply(id, &new).and_then(|object| {
            let mut echoes = vec![Echo::Attributes(id)];
            // inotify reports a new mtime as a write.
            if resizes || new.valid & (set::ATIME | set::MTIME) == set::MTIME {
                echoes.push(Echo::Data(id));
            }
            self.hear_except(echoes);
            if resizes {
                return self.wrote(id, &object, Some(new.size));
            }
            Ok(self.restamp(id, &object)?.0)
        });
        if resizes {
            self.stop_writing(id);
        }
        self.attribute_reply(id, &result?)
    }

    fn apply(&mut self, id: NodeId, new: &SetattrIn) -> Result<Shared> {
        let has = |bits| new.valid & bits != 0;
        let object = if has(set::SIZE) { self.opened(id, Access::WRITE) } else { self.object(id) }?;
        // An empty request is how the kernel asks before a write, a fallocate or a copy.
        if has(set::KILL_SUIDGID) || !has(CHANGES) && self.has_feature(feature::HANDLE_KILLPRIV_V2)
        {
            drop_set_id_bits(&object)?;
        }
        // In this order, because a new owner clears mode bits and a new size sets the times.
        if has(set::UID | set::GID) {
            let (uid, gid) = (has(set::UID).then_some(new.uid), has(set::GID).then_some(new.gid));
            object.update(Update::Owner(uid, gid))?;
        }
        if has(set::MODE) {
            object.update(Update::Mode(new.mode))?;
        }
        if has(set::SIZE) {
            object.update(Update::Size(new.size))?;
            self.nodes.get_mut(id)?.damage.take_if(|_| new.size == 0);
        }
        if has(set::ATIME | set::MTIME) {
            let time = |given, now, tv_sec, nanoseconds: u32| match (has(given), has(now)) {
                (false, _) => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
                (true, true) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
                (true, false) => Timespec { tv_sec, tv_nsec: nanoseconds.into() },
            };
            object.update(Update::Times(Timestamps {
                last_access: time(set::ATIME, set::ATIME_NOW, new.atime, new.atimensec),
                last_modification: time(set::MTIME, set::MTIME_NOW, new.mtime, new.mtimensec),
            }))?;
        }
        Ok(object)
    }

    pub(super) fn readlink(&mut self, request: Request<'_>) -> Result<Answer> {
        Ok(Answer::Bytes(self.object(request.header.node)?.read_link()?.into_bytes()))
    }

    pub(super) fn statfs(&mut self, request: Request<'_>) -> Result<Answer> {
        Ok(Answer::of(&self.object(request.header.node)?.statfs()?))
    }
}
