//! Putting a tree back as an archive has it, in place and touching only what differs.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::Files;
use super::archive::{Archive, encode};
use super::listing::{self, Kind, Listing, Node};
use super::writer::Writer;
use crate::{Context, Error, Name, Result};

/// What a revert has to do. Working that out changes nothing.
pub struct Reversal<'a> {
    files: &'a Files,
    archive: &'a Archive,
    packs: &'a [File],
    removed: BTreeSet<Name>,
    written: BTreeSet<Name>,
    /// Bytes, as far as they are known.
    freed: u64,
}

impl Files {
    /// With `image_before`, this is a new copy of the archive's image, which is all that the archive
    /// had had since before that time, in nanoseconds since 1970. Another image is refused.
    pub fn reversal<'a>(
        &'a self,
        (archive, packs): (&'a Archive, &'a [File]),
        image_before: Option<i64>,
    ) -> Result<Reversal<'a>> {
        archive.check()?;
        if archive.is_upper != self.is_upper {
            let problem =
                "only a sandbox can use a sandbox's checkpoint, which holds only its changes";
            return Err(Error::Refused(problem.into()));
        }
        let (then, now) = (&archive.listing.nodes, self.list_what_can_be()?);
        let is_images = |node: &Node| image_before.is_some_and(|time| node.stamp.changed < time);
        let mut pinned = BTreeSet::new();
        for listing in [&now, &archive.listing] {
            let mounts = listing.nodes.iter().filter(|(_, node)| node.kind == Kind::Mount);
            pinned.extend(mounts.map(|(name, _)| name.clone()));
        }
        let holds_mount = |name: &Name| pinned.iter().any(|mount| mount.is_within(name));
        let is_covered = |name: &Name| pinned.iter().any(|mount| name.is_within(mount));
        let (mut removed, mut written, mut freed) = (BTreeSet::new(), BTreeSet::new(), 0);

        for (name, node) in now.nodes.iter().filter(|(name, _)| !is_covered(name)) {
            let is_dir = node.kind == Kind::Directory;
            let stays = match then.get(name) {
                Some(old) if is_dir => old.kind == Kind::Directory,
                Some(old) => {
                    let same = self.is_same(archive, name, old, node);
                    same.cannot(format_args!("read {}", self.shown(name)))?
                }
                None => is_dir && holds_mount(name),
            };
            if !stays {
                freed += if is_dir { 0 } else { node.stamp.size };
                removed.insert(name.clone());
            }
        }
        // The names of one file are made together, or they would part.
        let group = |name: &'a Name| match then.get(name).map(|node| &node.kind) {
            Some(Kind::File(Some(first))) => first,
            _ => name,
        };
        let is_missing = |name: &&Name| removed.contains(*name) || !now.nodes.contains_key(*name);
        let remade: BTreeSet<&Name> = then.keys().filter(is_missing).map(group).collect();
        let mut relinked = Vec::new();
        for (name, old) in then.iter().filter(|(name, _)| !is_covered(name)) {
            let node = now.nodes.get(name).filter(|_| !removed.contains(name));
            match node {
                Some(node) if old.kind == Kind::Directory && old.looks_like(node) => continue,
                Some(_) if old.kind == Kind::Directory => {}
                Some(_) if remade.contains(group(name)) => relinked.push(name.clone()),
                Some(_) => continue,
                None => {}
            }
            written.insert(name.clone());
        }
        removed.extend(relinked);
        if image_before.is_some() {
            self.check_image(archive, &now, (&removed, &written), &is_images)?;
        }
        removed.extend(now.too_long);
        let parents: Vec<Name> = removed.iter().chain(&written).map(Name::parent).collect();
        let is_dir = |name: &Name| then.get(name).is_some_and(|it| it.kind == Kind::Directory);
        written.extend(parents.into_iter().filter(is_dir));
        Ok(Reversal { files: self, archive, packs, removed, written, freed })
    }

    fn is_same(&self, archive: &Archive, name: &Name, old: &Node, now: &Node) -> io::Result<bool> {
        if old.is_still(now) || !old.looks_like(now) || !matches!(old.kind, Kind::File(_)) {
            return Ok(old.is_still(now) || old.looks_like(now));
        }
        Ok(self.has_data(archive, name)?
            && listing::attributes(self.tree.file(name)?.0, self.is_upper)? == old.attributes)
    }

    fn has_data(&self, archive: &Archive, name: &Name) -> io::Result<bool> {
        let Some(content) = archive.contents.get(name) else { return Ok(false) };
        let (file, size) = self.tree.file(name)?;
        Ok(encode(&file, size, archive.seed, &mut io::sink())?.1 == content.hash)
    }

    /// Times and owners may differ: they depend on how an image was unpacked.
    fn check_image(
        &self,
        archive: &Archive,
        now: &Listing,
        (removed, written): (&BTreeSet<Name>, &BTreeSet<Name>),
        is_images: &dyn Fn(&Node) -> bool,
    ) -> Result<()> {
        let then = &archive.listing.nodes;
        let refuse = |name: &Name, how| {
            Err(Error::Refused(format!(
                "the checkpoint was made for another image: /{name} {how}; use the image that it \
                 was taken of, or take it again"
            )))
        };
        // What is in a directory keeps its ctime when the container moves that.
        let was_moved = |name: &Name| {
            name.ancestors().any(|dir| !is_images(&then[&dir]) && !now.nodes.contains_key(&dir))
        };
        for name in written.iter().filter(|name| is_images(&then[name]) && !was_moved(name)) {
            let Some(node) = now.nodes.get(name) else { return refuse(name, "is missing here") };
            let is_same = match (&then[name].kind, &node.kind) {
                (Kind::File(_), Kind::File(_)) => self
                    .has_data(archive, name)
                    .cannot(format_args!("read {}", self.shown(name)))?,
                (old, new) => old == new,
            };
            if !is_same {
                return refuse(name, "differs");
            }
        }
        // An engine makes empty files to mount on.
        let is_new = |name: &&Name| {
            let node = &now.nodes[name];
            let home = name.ancestors().chain([Name::default()]).find_map(|dir| then.get(&dir));
            let has_data = matches!(node.kind, Kind::File(_)) && node.stamp.size > 0;
            has_data && !then.contains_key(name) && home.is_some_and(is_images)
        };
        removed.iter().find(is_new).map_or(Ok(()), |name| refuse(name, "is new here"))
    }
}

impl Reversal<'_> {
    /// Reads all that it would write, and sees that there is room for it.
    pub fn check(&self) -> Result<()> {
        let Self { files, archive, packs, .. } = self;
        let mut needed = 0;
        for name in &self.written {
            if let Some(content) = archive.contents.get(name) {
                let read = content.decode(packs, archive.seed, |_, _| Ok(()));
                read.cannot(format_args!("bring back {}", files.shown(name)))?;
                needed += content.len();
            }
        }
        let room = rustix::fs::fstatvfs(files.tree.root()).map(|it| it.f_bavail * it.f_frsize);
        match room.map(|room| needed.saturating_sub(room.saturating_add(self.freed))) {
            Ok(lacking @ 1..) => Err(Error::Refused(format!(
                "the files of {:?} need {lacking} bytes more than its disk has; make room there",
                files.path
            ))),
            _ => Ok(()),
        }
    }

    pub fn perform(self) -> Result<()> {
        let Self { files, archive, packs, .. } = self;
        for name in &self.removed {
            match files.tree.remove(name) {
                // It has gone with its directory.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed.cannot(format_args!("remove {}", files.shown(name)))?,
            }
        }
        let mut writer = Writer::new(&files.tree, files.is_upper, false);
        for name in &self.written {
            let node = &archive.listing.nodes[name];
            let fill = |file: &File| {
                let content = archive.contents.get(name).ok_or(io::ErrorKind::InvalidData)?;
                content.decode(packs, archive.seed, |at, bytes| file.write_all_at(bytes, at))?;
                file.set_len(node.stamp.size).map(|()| node.attributes.clone())
            };
            writer
                .put(name, node, fill)
                .cannot(format_args!("bring back {}", files.shown(name)))?;
        }
        writer.finish().cannot(format_args!("bring back the directories of {:?}", files.path))
    }
}
