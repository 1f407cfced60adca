//! Where one line stands for many changes: git's own data, and large directories that came or went whole.

use std::collections::BTreeMap;

use crate::{Change, Changes, Name, Status};

/// A directory with more changes than this is one line.
const MOST_LISTED: usize = 100;

#[derive(Default)]
pub struct Group {
    pub written: usize,
    pub deleted: usize,
}

pub struct Groups<'a> {
    pub singles: Vec<&'a Change>,
    /// By the directory that holds them.
    pub groups: BTreeMap<Name, Group>,
}

/// A branch, a tag, the stash or a hook is worth a line of its own.
fn repository_of(changes: &Changes, change: &Change) -> Option<Name> {
    let git = change.path.git_dir()?;
    let is_gone = changes.0.get(&git).is_some_and(|it| it.status == Status::Deleted);
    let is_named = ["refs", "packed-refs", "HEAD", "config", "hooks"]
        .iter()
        .any(|part| change.path.is_within(&git.join(part.as_bytes())));
    (is_gone || !is_named).then_some(git)
}

fn whole_dir_of(changes: &Changes, change: &Change) -> Option<Name> {
    let is_whole = |dir: &Name| changes.0.get(dir).is_some_and(|it| it.status == change.status);
    let dirs = change.path.ancestors().take_while(is_whole);
    dirs.last().filter(|_| matches!(change.status, Status::Added | Status::Deleted))
}

impl<'a> Groups<'a> {
    /// No change that has a warning is ever in a group.
    pub fn of(changes: &'a Changes, folds_dirs: bool) -> Self {
        let mut by_dir: BTreeMap<Name, Vec<&Change>> = BTreeMap::new();
        let mut own = Self { singles: Vec::new(), groups: BTreeMap::new() };
        for change in changes.listed() {
            let dir = match change.path.git_dir() {
                Some(_) => repository_of(changes, change),
                None => whole_dir_of(changes, change).filter(|_| folds_dirs),
            };
            match dir.filter(|_| change.hazard.is_none() && !change.conflict) {
                Some(dir) => by_dir.entry(dir).or_default().push(change),
                None => own.singles.push(change),
            }
        }
        for (dir, members) in by_dir {
            if dir.git_dir().is_none() && members.len() <= MOST_LISTED {
                own.singles.extend(members);
                continue;
            }
            let deleted = members.iter().filter(|it| it.status == Status::Deleted).count();
            own.groups.insert(dir, Group { written: members.len() - deleted, deleted });
        }
        own.singles.sort_by_key(|change| &change.path);
        own
    }
}
