//! Showing changes. Nothing that a guest wrote reaches the output unescaped, in any form.

mod binary;
mod groups;
mod patch;

use std::io::{self, Write};

use self::groups::{Group, Groups};
use crate::{Change, Changes, Name, Stage, Status, Version};

const RED: &str = "31";
const GREEN: &str = "32";
const YELLOW: &str = "33";
const CYAN: &str = "36";
const BOLD: &str = "1";

pub struct Review<'a> {
    pub stage: &'a Stage,
    pub changes: &'a Changes,
    pub out: &'a mut dyn Write,
    pub is_coloured: bool,
}

fn mark(status: Status) -> (char, &'static str) {
    match status {
        Status::Added => ('A', GREEN),
        Status::Modified => ('M', ""),
        Status::Deleted => ('D', RED),
        Status::Renamed => ('R', CYAN),
    }
}

impl Review<'_> {
    /// With `folds_dirs`, a large directory that came or went whole is one line.
    pub fn list(&mut self, folds_dirs: bool) -> io::Result<()> {
        let Groups { singles, groups } = Groups::of(self.changes, folds_dirs);
        singles.into_iter().try_for_each(|change| self.entry(change))?;
        groups.iter().try_for_each(|(dir, group)| self.group("", dir, group))
    }

    fn group(&mut self, margin: &str, dir: &Name, group: &Group) -> io::Result<()> {
        let status = self.changes.0.get(dir).map_or(Status::Modified, |change| change.status);
        let ((letter, colour), is_git) = (mark(status), dir.git_dir().is_some());
        let counts = [(group.written, "written"), (group.deleted, "deleted")].into_iter();
        let counts: Vec<_> =
            counts.filter(|(n, _)| *n > 0).map(|(n, how)| format!("{n} {how}")).collect();
        let (what, counts) = (if is_git { "git's own data" } else { "files" }, counts.join(", "));
        self.line(colour, format_args!("{margin}{letter}  {dir}/  ({what}: {counts})"))?;
        if is_git && status == Status::Deleted {
            self.line(
                YELLOW,
                format_args!("{margin}   ! this deletes the repository, with its history"),
            )?;
        }
        Ok(())
    }

    fn entry(&mut self, change: &Change) -> io::Result<()> {
        let (letter, colour) = mark(change.status);
        let from = change.partner.as_ref().map(|from| format!("{from} -> ")).unwrap_or_default();
        let detail = self.detail(change).map(|text| format!("  ({text})")).unwrap_or_default();
        self.line(colour, format_args!("{letter}  {from}{}{detail}", change.path))?;
        self.warnings("   ", change)
    }

    /// What the host has of it, under whichever name.
    fn origin<'a>(changes: &'a Changes, change: &'a Change) -> &'a Change {
        change.partner.as_ref().and_then(|old| changes.0.get(old)).unwrap_or(change)
    }

    fn detail(&self, change: &Change) -> Option<String> {
        use Version::{Absent, Directory, File, Symlink};
        Some(match (&Self::origin(self.changes, change).before, &change.after) {
            (_, Symlink { target }) => format!("symlink to {target}"),
            (File { mode: old, .. }, File { mode, .. })
            | (Directory { mode: old }, Directory { mode }) => {
                (old != mode).then(|| format!("mode {old:o} to {mode:o}"))?
            }
            (Absent, File { mode, .. }) => (mode & 0o111 != 0).then_some("executable")?.into(),
            (Absent, Directory { .. }) | (Directory { .. }, Absent) => "directory".into(),
            (_, Directory { .. }) => "now a directory".into(),
            (_, File { .. }) => "now a file".into(),
            _ => return None,
        })
    }

    fn warnings(&mut self, margin: &str, change: &Change) -> io::Result<()> {
        if let Some(hazard) = change.hazard {
            self.line(YELLOW, format_args!("{margin}! can run code on the host: {hazard}"))?;
        }
        if change.conflict {
            self.line(YELLOW, format_args!("{margin}! conflict: the host has changed it too"))?;
        }
        Ok(())
    }

    fn line(&mut self, colour: &str, text: impl std::fmt::Display) -> io::Result<()> {
        match self.is_coloured && !colour.is_empty() {
            true => writeln!(self.out, "\x1b[{colour}m{text}\x1b[m"),
            false => writeln!(self.out, "{text}"),
        }
    }
}
