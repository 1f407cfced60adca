//! For each path that a stage covers: what the sandbox found there, and what both sides have now.
//!
//! Nothing is noted when a stage is made. A path's base is the host's file when the path first shows
//! in the stage, provided that its ctime is older than the run.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::tree::{Seen, Tree, Version};
use crate::{Context, Name, Result, stored};

/// `PATH_MAX`, without the final NUL.
const LONGEST_PATH: usize = 4095;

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
    pub host: Seen,
    pub staged: Seen,
    /// Whether the host's files below it are hidden from the sandbox.
    pub is_opaque: bool,
}

impl Entry {
    pub fn is_pending(&self) -> bool {
        self.base.as_ref() != Some(&self.staged.version)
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
        let mut ahead = vec![(Name::default(), true, false)];
        while let Some((dir, is_staged, hides_host)) = ahead.pop() {
            let mut names = BTreeSet::new();
            for (tree, is_listed) in [(upper, is_staged), (host, hides_host)] {
                if is_listed {
                    names.extend(tree.list(&dir).cannot(format_args!("list {dir}/"))?);
                }
            }
            for name in names.iter().map(|name| dir.join(name)) {
                if name.0.len() > LONGEST_PATH {
                    new.too_deep.insert(dir.clone());
                    continue;
                }
                let entry = self.examine(&name, host, upper, hides_host);
                let entry = entry.cannot(format_args!("examine {name}"))?;
                let is_staged = entry.staged.version.is_dir();
                let hides_host = entry.is_opaque && entry.host.version.is_dir();
                if is_staged || hides_host {
                    ahead.push((name.clone(), is_staged, hides_host));
                }
                new.entries.insert(name, entry);
            }
        }
        Ok(new)
    }

    fn examine(
        &self,
        name: &Name,
        host: &Tree,
        upper: &Tree,
        is_hidden: bool,
    ) -> io::Result<Entry> {
        let old = self.entries.get(name);
        let found = host.look(name, old.map(|old| &old.host))?;
        let mut staged = upper.look(name, old.map(|old| &old.staged))?;
        // A whiteout is a device. No other special file is worth taking either.
        if staged.version == Version::Special {
            staged = Seen::default();
        }
        let is_opaque = is_hidden
            || !staged.version.is_dir()
            || upper.attribute(name, "user.overlay.opaque")?.is_some_and(|value| value == b"y");

        let mut base = match (old, &found.version, &staged.version) {
            (Some(old), ..) => old.base.clone(),
            // The host has put it there since, below something that the sandbox has removed.
            (None, _, Version::Absent) if self.is_settled => Some(Version::Absent),
            (None, Version::Absent, Version::File { .. }) => {
                (!self.was_removed_by_host(name, host, upper)?).then_some(Version::Absent)
            }
            (None, version @ (Version::Absent | Version::Directory { .. }), _) => {
                Some(version.clone())
            }
            (None, version, _) => (found.stamp.changed <= self.since).then(|| version.clone()),
        };
        let both_made_it = found.version.is_dir()
            && staged.version.is_dir()
            && !base.as_ref().is_some_and(Version::is_dir);
        if found.version == staged.version || both_made_it {
            base = Some(staged.version.clone());
        }
        Ok(Entry { base, host: found, staged, is_opaque })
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
