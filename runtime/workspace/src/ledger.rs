//! For each path that a stage covers: what the sandbox found there, and what both sides have now.
//!
//! Nothing is noted when a stage is made. A path's base is the host's file when the path first shows
//! in the stage, provided that its ctime is older than the run.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::tree::{Seen, Tree, Version};
use crate::{Context, LONGEST_PATH, Name, Result, stored};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub format: u32,
    pub workspace: PathBuf,
    /// When the last run began, in nanoseconds since 1970.
    pub since: i64,
    /// Whether the entries have been brought up to date since that run.
    pub is_settled: bool,
    /// The record of the last run.
    pub record: Option<PathBuf>,
    pub entries: BTreeMap<Name, Entry>,
    /// Directories with a path in them that is too long to be opened.
    pub too_deep: BTreeSet<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Unknown if the host changed it during the run.
    pub base: Option<Version>,
    /// The base before the host came to agree with the stage. If the host goes back to it, so does the base.
    pub former_base: Option<Version>,
    pub host: Seen,
    pub staged: Seen,
    /// Whether the host's files below it are hidden from the sandbox.
    pub is_opaque: bool,
}

/// What holds for all that is in a directory.
#[derive(Clone, Copy, Default)]
struct Within {
    /// Whether the stage has no such directory.
    is_removed: bool,
    hides_host: bool,
    /// Whether the host may have put another directory in its place during the run.
    is_suspect: bool,
}

impl Entry {
    pub fn is_pending(&self) -> bool {
        self.base.as_ref() != Some(&self.staged.version)
    }

    pub fn agree(&mut self) {
        if self.is_pending() {
            self.former_base = self.base.replace(self.staged.version.clone());
        }
    }
}

impl Ledger {
    pub fn new(workspace: PathBuf) -> Self {
        let (entries, too_deep) = Default::default();
        let format = stored::FORMAT;
        Self { format, workspace, since: 0, is_settled: true, record: None, entries, too_deep }
    }

    /// The same ledger, brought up to date. It reads no more of `host` than `upper` covers.
    pub fn refreshed(&self, host: &Tree, upper: &Tree) -> Result<Self> {
        let mut new = Self {
            since: self.since,
            record: self.record.clone(),
            ..Self::new(self.workspace.clone())
        };
        let mut ahead = vec![(Name::default(), Within::default())];
        while let Some((dir, within)) = ahead.pop() {
            let mut names = BTreeSet::new();
            if !within.is_removed {
                names.extend(upper.list(&dir).cannot(format_args!("list the stage's {dir}/"))?);
            }
            match within.hides_host.then(|| host.list(&dir)).transpose() {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                listed => {
                    names.extend(listed.cannot(format_args!("list {dir}/"))?.unwrap_or_default())
                }
            }
            for name in names.iter().map(|name| dir.join(name)) {
                if name.0.len() > LONGEST_PATH {
                    new.too_deep.insert(dir.clone());
                    continue;
                }
                let entry = self.examine(&name, host, upper, within);
                let entry = entry.cannot(format_args!("examine {name}"))?;
                let inner = Within {
                    is_removed: !entry.staged.version.is_dir(),
                    hides_host: entry.is_opaque && entry.host.version.is_dir(),
                    is_suspect: within.is_suspect || self.was_moved(&entry.host),
                };
                if !inner.is_removed || inner.hides_host {
                    ahead.push((name.clone(), inner));
                }
                new.entries.insert(name, entry);
            }
        }
        new.excuse_moves(self);
        Ok(new)
    }

    fn examine(&self, name: &Name, host: &Tree, upper: &Tree, within: Within) -> io::Result<Entry> {
        let old = self.entries.get(name);
        let found = host.glance(name, old.map(|old| &old.host))?;
        let mut staged = upper.look(name, old.map(|old| &old.staged))?;
        let is_stale_lock =
            name.git_dir().is_some() && name.0.ends_with(b".lock") && !staged.version.is_dir();
        // A whiteout is a device. No other special file is worth taking either.
        if staged.version == Version::Special || is_stale_lock {
            staged = Seen::default();
        }
        let is_opaque = within.hides_host
            || !staged.version.is_dir()
            || upper.attribute(name, "user.overlay.opaque")?.is_some_and(|value| value == b"y");

        let mut former_base = old.and_then(|old| old.former_base.clone());
        let base = match (old, &found.version, &staged.version) {
            (Some(old), version, _) => former_base.take_if(|it| it == version).or(old.base.clone()),
            // The host has put it there since, below something that the sandbox has removed.
            (None, _, Version::Absent) if self.is_settled => Some(Version::Absent),
            (None, Version::Absent, Version::File { .. }) => {
                (!self.was_removed_by_host(name, host, upper)?).then_some(Version::Absent)
            }
            (None, Version::Absent, _) => Some(Version::Absent),
            (None, version @ Version::Directory { .. }, _) => {
                (!self.was_moved(&found)).then(|| version.clone())
            }
            (None, version, _) => {
                (found.stamp.changed <= self.since && !within.is_suspect).then(|| version.clone())
            }
        };
        // The host's mode stays, unless it is known that only the sandbox has changed it.
        let both_made_it = found.version.is_dir()
            && staged.version.is_dir()
            && !base.as_ref().is_some_and(Version::is_dir);
        let mut entry = Entry { base, former_base, host: found, staged, is_opaque };
        if entry.host.version == entry.staged.version || both_made_it {
            entry.agree();
        }
        Ok(entry)
    }

    /// What is in a directory keeps its ctime when that is moved. Changing what is in it sets both its times.
    fn was_moved(&self, dir: &Seen) -> bool {
        dir.stamp.changed > self.since && dir.stamp.changed != dir.stamp.written
    }

    /// If the sandbox has removed a file too, a copy that the host lacks is more likely that one, moved.
    fn excuse_moves(&mut self, old: &Self) {
        let new = self.entries.iter_mut().filter(|(name, _)| !old.entries.contains_key(*name));
        let (copies, others): (Vec<_>, Vec<_>) =
            new.map(|(_, it)| it).partition(|it| !it.host.version.exists());
        if others.iter().any(|it| it.is_pending() && !it.staged.version.exists()) {
            copies.into_iter().for_each(|copy| _ = copy.base.get_or_insert(Version::Absent));
        }
    }

    /// An overlay marks what it has copied from the host. The sandbox may also have moved it here,
    /// which is certain only if the host has not touched the directory.
    fn was_removed_by_host(&self, name: &Name, host: &Tree, upper: &Tree) -> io::Result<bool> {
        if upper.attribute(name, "user.overlay.origin")?.is_none() {
            return Ok(false);
        }
        for dir in name.ancestors().chain([Name::default()]) {
            if let Some((.., stamp)) = host.status(&dir)? {
                return Ok(stamp.changed > self.since);
            }
        }
        Ok(false)
    }

    /// Takes out of `upper` what holds no change, so that the host's files show there again.
    pub fn prune(&mut self, upper: &Tree) -> Result<()> {
        let pending = self.entries.iter().filter(|(_, entry)| entry.is_pending());
        let mut kept = BTreeSet::new();
        for name in pending.map(|(name, _)| name).chain(&self.too_deep) {
            kept.insert(name.clone());
            name.ancestors().take_while(|dir| kept.insert(dir.clone())).for_each(drop);
        }
        let mut left: BTreeMap<Name, Entry> = BTreeMap::new();
        // Directories come before what is in them.
        for (name, entry) in &self.entries {
            let parent = name.parent();
            let is_hidden = match left.get(&parent) {
                Some(parent) => parent.is_opaque,
                None if parent.0.is_empty() => false,
                None => continue,
            };
            if is_hidden || kept.contains(name) {
                left.insert(name.clone(), entry.clone());
            } else {
                upper.remove(name).cannot(format_args!("remove the stage's copy of {name}"))?;
            }
        }
        self.entries = left;
        Ok(())
    }
}
