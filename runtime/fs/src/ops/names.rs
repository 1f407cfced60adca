//! Requests that look up, make, move and remove names.

use rustix::fs::inotify::ReadFlags;
use rustix::fs::{FileType, RenameFlags};
use rustix::io::Errno;

use super::{Answer, Request};
use crate::Result;
use crate::abi::{self, EntryOut, InHeader, MkdirIn, MknodIn, Rename2In, op, stale, traits};
use crate::backend::{Creator, NewFile, Shared, Stat};
use crate::coherence::{CONTENTS, Change, Echo};
use crate::descriptors::Key;
use crate::nodes::{Name, NodeId, ROOT};
use crate::state::State;

pub fn creator(header: &InHeader, mode: u32, umask: u32) -> Creator {
    Creator { uid: header.uid, gid: header.gid, mode, umask }
}

/// A known node whose name is about to change, and its file.
type Named = Option<(NodeId, Shared)>;

impl State {
    pub(super) fn lookup(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (dir, name) = (request.header.node, request.input.name()?);
        let parent = self.directory(dir)?;
        match self.find_entry(dir, &parent, &name) {
            // An absence is cached like a presence, except where exports appear.
            Err(Errno::NOENT) if dir != ROOT => {
                self.nodes.unlink(dir, &name);
                Ok(Answer::of(&EntryOut { entry_valid: self.lease(dir), ..Default::default() }))
            }
            entry => Ok(Answer::of(&entry?)),
        }
    }

    pub(super) fn find_entry(
        &mut self,
        dir: NodeId,
        parent: &Shared,
        name: &Name,
    ) -> Result<EntryOut> {
        if dir == ROOT {
            let id = self.nodes.child(ROOT, name).ok_or(Errno::NOENT)?;
            let object = self.object(id)?;
            return self.entry(dir, id, &object);
        }
        // The descriptor is kept, so that the file can be opened even if the host replaces it.
        let (object, stat) = parent.lookup(name)?;
        let id = self.enter(dir, name, &stat, Some(&object))?;
        if self.is_plain(dir, &stat) {
            return self.plain_entry(dir, id, stat, || object.xattr_names());
        }
        self.entry(dir, id, &object)
    }

    /// [`Self::find_entry`] for a file that is not likely to be opened next.
    pub(super) fn list_entry(
        &mut self,
        dir: NodeId,
        parent: &Shared,
        name: &Name,
    ) -> Result<EntryOut> {
        let stat = if dir == ROOT { None } else { Some(parent.peek(name)?) };
        let Some(stat) = stat.filter(|stat| self.is_plain(dir, stat)) else {
            return self.find_entry(dir, parent, name);
        };
        let id = self.enter(dir, name, &stat, None)?;
        self.plain_entry(dir, id, stat, || parent.peek_xattr_names(name))
    }

    fn plain_entry(
        &mut self,
        dir: NodeId,
        id: NodeId,
        stat: Stat,
        xattr_names: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<EntryOut> {
        let before = self.nodes.update(id, &stat)?;
        self.compare(id, (stat, before))?;
        self.entry_of(dir, id, &stat, xattr_names)
    }

    /// A directory in which the guest may make a name.
    pub fn directory_to_extend(&mut self, dir: NodeId) -> Result<Shared> {
        self.check_writable(dir)?;
        self.check_room()?;
        self.directory(dir)
    }

    pub(super) fn mknod(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let MknodIn { mode, rdev, umask, .. } = request.input.read()?;
        let kind = FileType::from_raw_mode(mode);
        if matches!(kind, FileType::Directory | FileType::Symlink | FileType::Unknown) {
            return Err(Errno::INVAL);
        }
        let (name, file) = (request.input.name()?, NewFile::Node(kind, abi::decode_device(rdev)));
        self.make(request.header.node, &name, file, creator(&request.header, mode, umask))
    }

    pub(super) fn mkdir(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let MkdirIn { mode, umask } = request.input.read()?;
        let (name, creator) = (request.input.name()?, creator(&request.header, mode, umask));
        self.make(request.header.node, &name, NewFile::Directory, creator)
    }

    pub(super) fn symlink(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (name, target) = (request.input.name()?, request.input.string(abi::PATH_MAX)?);
        let creator = creator(&request.header, 0o777, 0);
        self.make(request.header.node, &name, NewFile::Symlink(&target), creator)
    }

    fn make(&mut self, dir: NodeId, name: &Name, file: NewFile, by: Creator) -> Result<Answer> {
        let parent = self.directory_to_extend(dir)?;
        parent.make(name, file, by)?;
        self.nodes.unlink(dir, name);
        self.hear_except(vec![Echo::Name(dir, name, ReadFlags::CREATE)]);
        let mut entry = self.find_entry(dir, &parent, name)?;
        if matches!(file, NewFile::Directory)
            && entry.attr.flags & traits::STEADY != 0
            && self.directory(entry.node).is_ok_and(|made| self.is_known_empty(entry.node, &made))
        {
            entry.attr.flags |= traits::EMPTY;
        }
        Ok(Answer::of(&entry))
    }

    pub(super) fn link(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let id: NodeId = request.input.read()?;
        let (dir, name) = (request.header.node, request.input.name()?);
        let parent = self.directory_to_extend(dir)?;
        self.check_same_export(dir, id)?;
        let object = self.object(id)?;
        parent.link(&name, &*object)?;
        self.nodes.link(dir, &name, id)?;
        self.rerank(id);
        self.hear_except(vec![Echo::Name(dir, &name, ReadFlags::CREATE), Echo::Attributes(id)]);
        Ok(Answer::of(&self.entry(dir, id, &object)?))
    }

    pub fn check_same_export(&self, one: NodeId, other: NodeId) -> Result<()> {
        let same = self.nodes.get(one)?.export == self.nodes.get(other)?.export;
        if same { Ok(()) } else { Err(Errno::XDEV) }
    }

    /// A file that has lost posted data must not take a good one's place, whoever heard of the loss.
    pub fn check_may_replace(&self, id: NodeId, dir: NodeId, name: &Name) -> Result<()> {
        self.nodes
            .get(id)?
            .damage
            .filter(|_| self.nodes.child(dir, name).is_some())
            .map_or(Ok(()), Err)
    }

    fn named(&mut self, dir: NodeId, name: &Name) -> Named {
        let id = self.nodes.child(dir, name)?;
        Some((id, self.object(id).ok()?))
    }

    /// An open file that loses its last name lives on only by its descriptor. If that cannot be
    /// kept, the request must fail, or the file's data would be lost.
    fn victim(&mut self, dir: NodeId, name: &Name) -> Result<Named> {
        let Some((id, object)) = self.named(dir, name) else { return Ok(None) };
        let node = self.nodes.get(id)?;
        if node.is_open() && node.names.len() == 1 && !self.descriptors.can_pin(Key::Node(id)) {
            return Err(Errno::NFILE);
        }
        Ok(Some((id, object)))
    }

    /// Keeps a file whose name the guest has just deleted until the guest forgets it.
    fn bury(&mut self, victim: &Named) {
        if let Some((id, object)) = victim {
            self.name_deleted(*id, object.stat().is_ok_and(|stat| stat.links > 0));
            self.hold(*id, object.clone());
        }
    }

    /// The name has changed whatever happens here, so a failure must not fail the request.
    fn refresh_named(&mut self, named: &Named) {
        if let Some((id, object)) = named
            && self.refresh(*id, object).is_err()
        {
            self.announce(Change::of(*id, stale::ATTRIBUTES));
        }
    }

    pub(super) fn remove(&mut self, mut request: Request<'_>, directory: bool) -> Result<Answer> {
        let (dir, name) = (request.header.node, request.input.name()?);
        self.check_writable(dir)?;
        let parent = self.directory(dir)?;
        let victim = self.victim(dir, &name)?;
        parent.remove(&name, directory)?;
        self.nodes.unlink(dir, &name);
        self.bury(&victim);
        let mut echoes = vec![Echo::Name(dir, &name, ReadFlags::DELETE)];
        echoes.extend(victim.iter().map(|(id, _)| Echo::Attributes(*id)));
        self.hear_except(echoes);
        self.refresh_named(&victim);
        Ok(Answer::EMPTY)
    }

    pub(super) fn rename(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let Rename2In { new_dir, flags, .. } = match request.header.opcode {
            op::RENAME => Rename2In { new_dir: request.input.read()?, ..Default::default() },
            _ => request.input.read()?,
        };
        let flags = RenameFlags::from_bits_retain(flags);
        let exchange = flags.contains(RenameFlags::EXCHANGE);
        let (old_dir, old, new) =
            (request.header.node, request.input.name()?, request.input.name()?);
        self.check_writable(old_dir)?;
        self.check_same_export(old_dir, new_dir)?;
        let (from, to) = (self.directory(old_dir)?, self.directory(new_dir)?);
        let moved = self.named(old_dir, &old);
        let other = if exchange { self.named(new_dir, &new) } else { self.victim(new_dir, &new)? };
        moved.iter().try_for_each(|(id, _)| self.check_may_replace(*id, new_dir, &new))?;
        from.rename(&old, &*to, &new, flags)?;

        let (moved_id, other_id) = (moved.as_ref().map(|m| m.0), other.as_ref().map(|o| o.0));
        if moved_id.is_some() && moved_id == other_id {
            // Renaming a file onto a hard link of itself does nothing.
            return Ok(Answer::EMPTY);
        }
        self.nodes.unlink(old_dir, &old);
        self.nodes.unlink(new_dir, &new);
        let mut moves = vec![((old_dir, &old), (new_dir, &new), &moved)];
        if exchange {
            moves.push(((new_dir, &new), (old_dir, &old), &other));
        }
        let mut echoes: Vec<_> = other_id.into_iter().map(Echo::Attributes).collect();
        for (source, target, named) in &moves {
            echoes.push(Echo::Name(source.0, source.1, ReadFlags::MOVED_FROM));
            echoes.push(Echo::Name(target.0, target.1, ReadFlags::MOVED_TO));
            if let Some((id, _)) = named
                && self.nodes.link(target.0, target.1, *id).is_err()
            {
                self.announce(Change::of(*id, stale::NAME).at(target.0, target.1));
            }
        }
        if !exchange {
            self.bury(&other);
        }
        self.hear_except(echoes);
        self.refresh_named(&moved);
        self.refresh_named(&other);
        for (_, (dir, name), named) in moves {
            self.confirm_move(dir, name, named.as_ref().map(|(id, _)| *id));
        }
        Ok(Answer::EMPTY)
    }

    /// The guest moves its cached entry along, lease and all. That is wrong if the host got in
    /// between, or if the new directory is not watched.
    fn confirm_move(&mut self, dir: NodeId, name: &Name, id: Option<NodeId>) {
        let found = self.directory(dir).and_then(|dir| Ok(dir.lookup(name)?.1));
        let node = id.and_then(|id| self.nodes.get(id).ok());
        if !node.zip(found.ok()).is_some_and(|(node, stat)| node.is(&stat)) {
            self.name_changed(dir, name, ReadFlags::empty(), 0);
        } else if let Some(id) = id.filter(|_| !self.is_watched(dir)) {
            self.announce(Change::of(id, stale::NAME | CONTENTS).at(dir, name));
        }
    }
}
