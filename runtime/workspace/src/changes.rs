//! What applying a stage would do.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use serde::Serialize;

use crate::ledger::{Entry, Ledger};
use crate::tree::{Stamp, Version};
use crate::{Error, Name, Result, hazard};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Added,
    Modified,
    Deleted,
    Renamed,
}

#[derive(Clone, Debug, Serialize)]
pub struct Change {
    pub path: Name,
    pub status: Status,
    /// The other name of a file that was renamed.
    #[serde(rename = "from", skip_serializing_if = "Option::is_none")]
    pub partner: Option<Name>,
    /// What the host has now.
    pub before: Version,
    pub after: Version,
    /// Whether the host has changed it too.
    pub conflict: bool,
    /// How it could get code run on the host.
    pub hazard: Option<&'static str>,
    #[serde(skip)]
    pub(crate) stamp: Stamp,
    /// The mtime of the staged file.
    #[serde(skip)]
    pub(crate) written: i64,
}

/// By path. A renamed file is here under both its names.
#[derive(Clone, Debug, Default)]
pub struct Changes(pub(crate) BTreeMap<Name, Change>);

impl Change {
    fn new(path: &Name, entry: &Entry) -> Self {
        let (before, after) = (entry.host.version.clone(), entry.staged.version.clone());
        let status = match (before.exists(), after.exists()) {
            (false, _) => Status::Added,
            (_, false) => Status::Deleted,
            _ => Status::Modified,
        };
        // An `apply` that was cut short leaves this, between removing one kind and making the other.
        let is_half_done = !before.exists()
            && entry.base.as_ref().is_some_and(|base| base.is_dir() || after.is_dir());
        let conflict = entry.base.as_ref() != Some(&before) && !is_half_done;
        let (hazard, stamp) = (hazard::of(path, &after), entry.host.stamp);
        Self {
            path: path.clone(),
            status,
            partner: None,
            before,
            after,
            conflict,
            hazard,
            stamp,
            written: entry.staged.stamp.written,
        }
    }

    /// Whether a file or a link takes the place of a directory.
    pub(crate) fn replaces_dir(&self) -> bool {
        self.before.is_dir() && self.after.exists() && !self.after.is_dir()
    }
}

impl Changes {
    pub(crate) fn of(ledger: &Ledger) -> Self {
        let mut changes = Self::default();
        let mut needed = BTreeSet::new();
        // What is in a directory comes before the directory.
        for (name, entry) in ledger.entries.iter().rev() {
            if entry.is_pending() || (needed.contains(name) && !entry.host.version.is_dir()) {
                changes.0.insert(name.clone(), Change::new(name, entry));
            }
            if needed.contains(name) || (entry.is_pending() && entry.staged.version.exists()) {
                needed.insert(name.parent());
            }
        }
        changes.pair_renames();
        changes.spread_conflicts(ledger);
        changes
    }

    /// Only files with the same content are paired, those that keep their last name first.
    fn pair_renames(&mut self) {
        for keeps_last in [true, false] {
            let key = |change: &Change, version: &Version| match version {
                Version::File { digest, .. } if change.path.git_dir().is_none() => {
                    Some((digest.clone(), keeps_last.then(|| change.path.last().to_vec())))
                }
                _ => None,
            };
            let mut gone: HashMap<_, Vec<Name>> = HashMap::new();
            let deleted = self.0.values().rev().filter(|it| it.status == Status::Deleted);
            for change in deleted.filter(|it| it.stamp.size > 0 && !it.conflict) {
                if let Some(key) = key(change, &change.before) {
                    gone.entry(key).or_default().push(change.path.clone());
                }
            }
            let added = self.0.values().filter(|it| it.status == Status::Added);
            let pairs: Vec<_> = added
                .filter_map(|it| {
                    Some((gone.get_mut(&key(it, &it.after)?)?.pop()?, it.path.clone()))
                })
                .collect();
            for (old, new) in pairs {
                for (own, other) in [(&old, &new), (&new, &old)] {
                    let change = self.0.get_mut(own).expect("it was just listed");
                    (change.status, change.partner) = (Status::Renamed, Some(other.clone()));
                }
            }
        }
    }

    /// To the changes that cannot be made without one that conflicts.
    fn spread_conflicts(&mut self, ledger: &Ledger) {
        for (name, _) in ledger.entries.iter().filter(|(_, entry)| entry.host.version.exists()) {
            if self.0.get(name).is_none_or(|change| change.conflict) {
                for dir in name.ancestors() {
                    let dir = self.0.get_mut(&dir).filter(|dir| dir.replaces_dir());
                    dir.into_iter().for_each(|dir| dir.conflict = true);
                }
            }
        }
        let mut blocked = BTreeSet::new();
        for (name, change) in &mut self.0 {
            change.conflict |= change.after.exists() && blocked.contains(&name.parent());
            if change.conflict && !change.before.is_dir() {
                blocked.insert(name.clone());
            }
        }
        for change in self.0.values_mut() {
            change.conflict |= change.partner.as_ref().is_some_and(|other| blocked.contains(other));
        }
    }

    /// One for each thing that was done: a renamed file under its new name, and no directory that
    /// only came or went with what is in it.
    pub fn listed(&self) -> impl Iterator<Item = &Change> {
        let parents: BTreeSet<_> = self.0.keys().map(Name::parent).collect();
        self.0.values().filter(move |change| match change.status {
            Status::Renamed => change.after.exists(),
            Status::Modified => true,
            _ => !parents.contains(&change.path) || change.conflict,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those at or below `paths`, with all that they need. Without any path, all.
    pub(crate) fn select(self, workspace: &Path, paths: &[OsString]) -> Result<Self> {
        if paths.is_empty() {
            return Ok(self);
        }
        let mut ahead = Vec::new();
        for path in paths {
            let name = relative(workspace, Name::parse(path))?;
            let below = self.0.range(name.clone()..).map(|(other, _)| other);
            let below = below.take_while(|other| other.0.starts_with(&name.0));
            let count = ahead.len();
            ahead.extend(below.filter(|other| other.is_within(&name)).cloned());
            if ahead.len() == count {
                return Err(Error::Refused(format!(
                    "the stage has no change at {name}; give paths as `pvisor review` lists them"
                )));
            }
        }
        let mut chosen = Self::default();
        while let Some(name) = ahead.pop() {
            let Some(change) = self.0.get(&name).filter(|_| !chosen.0.contains_key(&name)) else {
                continue;
            };
            ahead.extend(change.partner.clone());
            if change.after.exists() {
                let parent = self.0.get(&name.parent()).filter(|dir| !dir.before.is_dir());
                ahead.extend(parent.map(|dir| dir.path.clone()));
            }
            if change.replaces_dir() {
                ahead.extend(self.0.keys().filter(|other| other.is_within(&name)).cloned());
            }
            chosen.0.insert(name, change.clone());
        }
        Ok(chosen)
    }
}

/// As in git's names of blobs, a path that begins with a dot or two starts at the working directory.
fn relative(workspace: &Path, given: Name) -> Result<Name> {
    let path = Path::new(given.as_os_str());
    let is_local = path.starts_with(".") || path.starts_with("..");
    let here = std::env::current_dir().ok().filter(|here| is_local && here.starts_with(workspace));
    let mut whole = here.unwrap_or(workspace.into());
    for part in path.components() {
        if part == Component::ParentDir { _ = whole.pop() } else { whole.push(part) }
    }
    let name =
        whole.strip_prefix(workspace).ok().map(|rest| Name(rest.as_os_str().as_bytes().into()));
    name.filter(|_| !given.0.is_empty()).ok_or_else(|| {
        Error::Refused(format!("{path:?} is not in {workspace:?}; give a path from there on"))
    })
}
