//! Taking changes into the workspace.
//!
//! Every new file is first written whole, and synced, in a directory of drafts. So a full disk changes
//! nothing, and after a crash each path has its old version or its new one. The stage keeps its
//! copies, and a second `apply` finds what is left to do by comparing.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, RenameFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use crate::tree::Tree;
use crate::{Change, Changes, Context, Error, Name, Result, Stage, Version, digest};

/// Beyond this many files, syncing their whole file system is quicker.
const MOST_SYNCS: usize = 128;
const MOST_NAMED: usize = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnConflict {
    Refuse,
    Skip,
    Overwrite,
}

pub struct Applied {
    pub done: Changes,
    pub skipped: Changes,
    /// Directories that were to go, but hold something else.
    pub kept: Vec<Name>,
}

pub fn drafts_of(stage: &str) -> Name {
    Name(format!(".pvisor-apply-{stage}").into_bytes())
}

impl Stage {
    pub fn apply(&mut self, paths: &[OsString], on_conflict: OnConflict) -> Result<Applied> {
        let (host, upper) = self.trees()?;
        let drafts = drafts_of(&self.name);
        let clear = || host.remove(&drafts).cannot(format_args!("remove {drafts}"));
        clear()?;
        let mut chosen = self.changes(paths)?;
        // The guest must not get to fill the place where drafts are kept.
        chosen.0.retain(|name, _| !name.is_within(&drafts));
        let (done, skipped) = split(chosen, on_conflict)?;
        let mut kept = Vec::new();
        if !done.is_empty() {
            let outcome = Writer::new(&host, &drafts).and_then(|writer| {
                writer.draft(&upper, &done).map_err(|error| {
                    Error::Refused(format!("{error}; nothing has been applied"))
                })?;
                writer.commit(&done, &mut kept).map_err(|error| {
                    Error::Refused(format!("{error}; mend that, and apply again for the rest"))
                })
            });
            outcome.and(clear())?;
        }
        for name in done.0.keys() {
            self.ledger.entries.get_mut(name).expect("changes come from entries").agree();
        }
        // The next command comes to the same by comparing.
        let _ = self.save();
        Ok(Applied { done, skipped, kept })
    }
}

/// Into those to make and those to leave.
fn split(chosen: Changes, on_conflict: OnConflict) -> Result<(Changes, Changes)> {
    let conflicts: Vec<_> = chosen.0.values().filter(|change| change.conflict).collect();
    if conflicts.is_empty() || on_conflict == OnConflict::Overwrite {
        return Ok((chosen, Changes::default()));
    }
    if on_conflict == OnConflict::Refuse {
        let mut names: Vec<_> =
            conflicts.iter().take(MOST_NAMED).map(|change| change.path.to_string()).collect();
        if conflicts.len() > MOST_NAMED {
            names.push(format!("{} more", conflicts.len() - MOST_NAMED));
        }
        return Err(Error::Refused(format!(
            "the host has changed {} meanwhile, so nothing has been applied; name other paths, \
             or use --skip-conflicts, or --force to overwrite",
            names.join(", ")
        )));
    }
    // Half of a commit would damage a repository, and the next one would undo a commit without its files.
    let places: BTreeSet<_> =
        conflicts.iter().flat_map(|it| it.path.ancestors().chain([Name::default()])).collect();
    let (left, made) = chosen.0.into_iter().partition(|(name, change)| {
        change.conflict || name.git_dir().is_some_and(|git| places.contains(&git.parent()))
    });
    Ok((Changes(made), Changes(left)))
}

/// The host's ACLs and labels stay with the name, as far as they can. Its capabilities were for other code.
fn keep_attributes(old: &File, new: &File) {
    let (mut names, mut value) = ([0; 4096], [0; 4096]);
    let length = fs::flistxattr(old, &mut names).unwrap_or(0);
    for name in names[..length].split(|&byte| byte == 0).filter(|it| *it != b"security.capability")
    {
        if let Ok(length) = fs::fgetxattr(old, name, &mut value) {
            let _ = fs::fsetxattr(new, name, &value[..length], fs::XattrFlags::empty());
        }
    }
}

struct Writer<'a> {
    host: &'a Tree,
    /// Each draft is named for its change's place in the list.
    drafts: OwnedFd,
}

impl<'a> Writer<'a> {
    fn new(host: &'a Tree, name: &Name) -> Result<Self> {
        let made = fs::mkdirat(host.root(), name.as_os_str(), Mode::RWXU);
        let drafts = made.and_then(|()| host.open(name, OFlags::DIRECTORY));
        Ok(Self { host, drafts: drafts.cannot("write to the workspace")? })
    }

    fn draft(&self, upper: &Tree, changes: &Changes) -> Result<()> {
        let mut unsynced = Vec::new();
        // The files are all new to the host's build tools, but keep their order in time.
        let times: BTreeSet<_> = changes.0.values().map(|change| change.written).collect();
        let (times, now) = (Vec::from_iter(times), clock_gettime(ClockId::RealtimeCoarse));
        for (number, change) in changes.0.values().enumerate() {
            let later = Timespec {
                tv_sec: 0,
                tv_nsec: times.partition_point(|it| *it < change.written) as i64,
            };
            let file = self.draft_one(upper, change, &number.to_string(), now + later);
            let file = file.cannot(format_args!("write {}", change.path))?;
            unsynced.extend(file.filter(|_| unsynced.len() <= MOST_SYNCS));
        }
        self.sync(unsynced.into_iter().map(Ok))
    }

    fn draft_one(
        &self,
        upper: &Tree,
        change: &Change,
        draft: &str,
        time: Timespec,
    ) -> io::Result<Option<OwnedFd>> {
        let file = match &change.after {
            Version::Symlink { target } => {
                fs::symlinkat(target.as_os_str(), &self.drafts, draft)?;
                None
            }
            Version::File { mode, digest } => {
                let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
                let copy =
                    File::from(fs::openat(&self.drafts, draft, flags, Mode::RUSR | Mode::WUSR)?);
                let (source, size) = upper.file(&change.path)?;
                copy.set_len(size)?;
                digest::for_data(&source, size, |at, block| copy.write_all_at(block, at))?;
                if digest::of(&change.path, &copy, size)? != *digest {
                    return Err(io::Error::other(
                        "its staged copy has changed since it was listed",
                    ));
                }
                if let Ok((old, _)) = self.host.file(&change.path) {
                    keep_attributes(&old, &copy);
                }
                fs::fchmod(&copy, Mode::from_raw_mode(*mode))?;
                fs::futimens(&copy, &Timestamps { last_access: time, last_modification: time })?;
                Some(copy.into())
            }
            _ => return Ok(None),
        };
        self.give_owner(&self.drafts, draft.as_bytes(), &change.path)?;
        Ok(file)
    }

    /// That of what it replaces, or else of the directory above. Only root can always do so.
    fn give_owner(&self, dir: &OwnedFd, file: &[u8], path: &Name) -> io::Result<()> {
        for model in [path.clone()].into_iter().chain(path.ancestors()).chain([Name::default()]) {
            if let Some((_, status, _)) = self.host.status(&model)? {
                let (uid, gid) = (Uid::from_raw(status.st_uid), Gid::from_raw(status.st_gid));
                let give = |uid| fs::chownat(dir, file, uid, Some(gid), AtFlags::SYMLINK_NOFOLLOW);
                let _ = give(Some(uid)).or_else(|_| give(None));
                break;
            }
        }
        Ok(())
    }

    fn commit(&self, changes: &Changes, kept: &mut Vec<Name>) -> Result<()> {
        let must_go = |it: &&Change| {
            it.before.exists() && (!it.after.exists() || it.before.is_dir() != it.after.is_dir())
        };
        for change in changes.0.values().rev().filter(must_go) {
            match self.remove(change) {
                Err(error)
                    if error.kind() == io::ErrorKind::DirectoryNotEmpty
                        && !change.after.exists() =>
                {
                    kept.push(change.path.clone());
                }
                removed => removed.cannot(format_args!("remove {}", change.path))?,
            }
        }
        for (number, change) in changes.0.values().enumerate().filter(|(_, it)| it.after.exists()) {
            let replaces = change.before.exists() && !must_go(&change);
            let placed = self.place(change, &number.to_string(), replaces);
            placed.cannot(format_args!("put {} in place", change.path))?;
        }
        for change in changes.0.values().rev() {
            if let Version::Directory { mode } = change.after {
                let set = self.host.open(&change.path, OFlags::DIRECTORY).and_then(|dir| {
                    let inherited = fs::fstat(&dir)?.st_mode & 0o3000;
                    fs::fchmod(dir, Mode::from_raw_mode(mode | inherited))
                });
                set.cannot(format_args!("set the mode of {}", change.path))?;
            }
        }
        let dirs: BTreeSet<_> = changes.0.keys().map(Name::parent).collect();
        let dirs = dirs.iter().map(|dir| self.host.open(dir, OFlags::DIRECTORY));
        self.sync(
            dirs.filter(|dir| !matches!(dir, Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))),
        )
    }

    /// The directory to act in, unless the host has changed the file since it was compared.
    fn approach(&self, change: &Change, replaces: bool) -> io::Result<OwnedFd> {
        if replaces && !change.before.is_dir() {
            let stamp = self.host.status(&change.path)?.map(|(.., stamp)| stamp);
            // Replacing one of a file's hard links changes the ctime of all.
            if stamp != Some(change.stamp)
                && self.host.glance(&change.path, None)?.version != change.before
            {
                return Err(io::Error::other("the host has just changed it"));
            }
        }
        Ok(self.host.open(&change.path.parent(), OFlags::PATH | OFlags::DIRECTORY)?)
    }

    fn remove(&self, change: &Change) -> io::Result<()> {
        let flags = if change.before.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        Ok(fs::unlinkat(self.approach(change, true)?, change.path.last(), flags)?)
    }

    fn place(&self, change: &Change, draft: &str, replaces: bool) -> io::Result<()> {
        let (dir, name) = (self.approach(change, replaces)?, change.path.last());
        match change.after {
            Version::Directory { .. } if replaces => Ok(()),
            Version::Directory { mode } => {
                fs::mkdirat(&dir, name, Mode::from_raw_mode(mode) | Mode::RWXU)?;
                self.give_owner(&dir, name, &change.path.parent())
            }
            _ => {
                let flags = if replaces { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
                match fs::renameat_with(&self.drafts, draft, &dir, name, flags) {
                    // NFS has no flags.
                    Err(Errno::INVAL) => Ok(fs::renameat(&self.drafts, draft, &dir, name)?),
                    renamed => Ok(renamed?),
                }
            }
        }
    }

    fn sync(&self, files: impl Iterator<Item = Result<OwnedFd, Errno>>) -> Result<()> {
        let synced = match files.take(MOST_SYNCS + 1).collect::<Result<Vec<_>, _>>() {
            Ok(files) if files.len() <= MOST_SYNCS => files.iter().try_for_each(fs::fsync),
            _ => fs::syncfs(&self.drafts),
        };
        synced.cannot("sync the workspace")
    }
}
