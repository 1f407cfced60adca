//! Changes as a patch for `git apply`, which passes over the comments between files.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use similar::{Algorithm, ChangeTag, capture_diff_slices_deadline, group_diff_ops};

use super::{BOLD, CYAN, GREEN, Groups, RED, Review, binary};
use crate::name::is_deceptive;
use crate::tree::Tree;
use crate::{Change, Context, Name, Result, Version, escape};

const LARGEST: u64 = 64 << 20;
/// After this, the rest of one file's diff is right but not the shortest.
const PATIENCE: Duration = Duration::from_secs(2);
const CONTEXT: usize = 3;

/// A file or a link, as git sees it.
struct Blob {
    mode: u32,
    /// Absent if it is too large, or closed to us.
    bytes: Option<Vec<u8>>,
}

impl Blob {
    fn read(tree: &Tree, name: &Name, version: &Version) -> io::Result<Option<Self>> {
        Ok(match version {
            Version::Symlink { target } => {
                Some(Self { mode: 0o120000, bytes: Some(target.0.clone()) })
            }
            Version::File { mode, .. } => {
                let read = match tree.file(name) {
                    Ok((file, size @ ..=LARGEST)) => {
                        let mut bytes = Vec::new();
                        file.take(size).read_to_end(&mut bytes).map(|_| Some(bytes))?
                    }
                    Err(error) if error.kind() != io::ErrorKind::PermissionDenied => {
                        return Err(error);
                    }
                    _ => None,
                };
                let mode = if mode & 0o100 == 0 { 0o100644 } else { 0o100755 };
                Some(Self { mode, bytes: read })
            }
            _ => None,
        })
    }
}

/// Whether it can go to a terminal as it is.
fn is_harmless(bytes: &[u8]) -> bool {
    let is_plain = |line: &str| !line.contains(|c| is_deceptive(c) && c != '\t');
    str::from_utf8(bytes).is_ok_and(|text| text.lines().all(is_plain))
}

/// Git reads the name up to a tab.
fn label(side: &str, name: &Name, blob: Option<&Blob>) -> String {
    match blob {
        None => "/dev/null".into(),
        Some(_) if name.0.contains(&b' ') => format!("{}\t", Name(side.into()).join(&name.0)),
        Some(_) => Name(side.into()).join(&name.0).to_string(),
    }
}

impl Review<'_> {
    pub fn patch(&mut self) -> Result<()> {
        let (host, upper) = self.stage.trees()?;
        let (Groups { singles, groups }, prefix) = (Groups::of(self.changes, false), self.prefix());
        for (dir, group) in &groups {
            self.group("# ", dir, group).cannot("write the patch")?;
        }
        for change in singles {
            let origin = Self::origin(self.changes, change);
            let read = Blob::read(&host, &origin.path, &origin.before)
                .and_then(|old| Ok((old, Blob::read(&upper, &change.path, &change.after)?)));
            let (old, new) = read.cannot(format_args!("read {}", change.path))?;
            self.change(&prefix, change, old.as_ref(), new.as_ref()).cannot("write the patch")?;
        }
        Ok(())
    }

    /// Git takes a patch's paths from the top of the repository, and passes over those that lead elsewhere.
    fn prefix(&self) -> Name {
        let workspace = self.stage.workspace();
        let top = workspace.ancestors().find(|dir| dir.join(".git").exists()).unwrap_or(workspace);
        Name(workspace.strip_prefix(top).unwrap_or(top).as_os_str().as_encoded_bytes().into())
    }

    fn change(
        &mut self,
        prefix: &Name,
        change: &Change,
        old: Option<&Blob>,
        new: Option<&Blob>,
    ) -> io::Result<()> {
        let is_same = old.zip(new).is_some_and(|(old, new)| {
            old.mode == new.mode && old.bytes.is_some() && old.bytes == new.bytes
        });
        let obstacle = if change.path.git_dir().is_some() {
            Some("git applies nothing to its own directory")
        } else if change.conflict {
            Some("it would undo the host's change")
        } else if old.or(new).is_none() || (is_same && change.partner.is_none()) {
            Some("git has no way to say that")
        } else if old.into_iter().chain(new).any(|blob| blob.bytes.is_none())
            && change.partner.is_none()
        {
            Some("it is over 64 MiB, or cannot be read")
        } else {
            None
        };
        if obstacle.is_some() || change.hazard.is_some() || change.conflict {
            let detail = self.detail(change).map(|text| format!(" ({text})")).unwrap_or_default();
            self.line(BOLD, format_args!("# {}{detail}", change.path))?;
            self.warnings("# ", change)?;
        }
        if let Some(obstacle) = obstacle {
            self.line("", format_args!("# This is no part of the patch: {obstacle}."))?;
            return self.preview(old, new);
        }
        match (old, new) {
            (Some(old), Some(new)) if old.mode >> 12 != new.mode >> 12 => {
                self.file(prefix, change, Some(old), None)?;
                self.file(prefix, change, None, Some(new))
            }
            _ => self.file(prefix, change, old, new),
        }
    }

    /// The difference as comments, unless it is of binary files.
    fn preview(&mut self, old: Option<&Blob>, new: Option<&Blob>) -> io::Result<()> {
        let [old, new] = [old, new].map(|it| it.map_or(Some(&[][..]), |it| it.bytes.as_deref()));
        // A NUL or two must not hide what has become of a script.
        let is_text = |bytes: &[u8]| !bytes[..bytes.len().min(64)].contains(&0);
        match old.zip(new).filter(|(old, new)| is_text(old) && is_text(new)) {
            Some((old, new)) => self.hunks(old, new, true),
            None => Ok(()),
        }
    }

    fn file(
        &mut self,
        prefix: &Name,
        change: &Change,
        old: Option<&Blob>,
        new: Option<&Blob>,
    ) -> io::Result<()> {
        let names = [change.partner.as_ref().unwrap_or(&change.path), &change.path];
        let [from, to] = &names.map(|name| prefix.join(&name.0));
        let [before, after] = [old, new].map(|blob| blob.and_then(|blob| blob.bytes.as_deref()));
        let (old_bytes, new_bytes) = (before.unwrap_or_default(), after.unwrap_or_default());
        let is_text = is_harmless(old_bytes) && is_harmless(new_bytes);
        let has_hunks = old_bytes != new_bytes;
        if has_hunks && !is_text {
            self.line(BOLD, format_args!("# {to} is binary, or has control characters"))?;
            self.preview(old, new)?;
        }

        let [a, b] = [("a", from), ("b", to)].map(|(side, name)| Name(side.into()).join(&name.0));
        let mut header = vec![format!("diff --git {a} {b}")];
        match (old, new) {
            (None, Some(new)) => header.push(format!("new file mode {:o}", new.mode)),
            (Some(old), None) => header.push(format!("deleted file mode {:o}", old.mode)),
            (Some(old), Some(new)) if old.mode != new.mode => {
                header.extend([
                    format!("old mode {:o}", old.mode),
                    format!("new mode {:o}", new.mode),
                ]);
            }
            _ => {}
        }
        if from != to {
            header.push("similarity index 100%".into());
            header.extend([format!("rename from {from}"), format!("rename to {to}")]);
        } else if before != after {
            let kept = old.zip(new).filter(|(old, new)| old.mode == new.mode);
            let mode = kept.map(|(old, _)| format!(" {:o}", old.mode)).unwrap_or_default();
            let [before, after] = [before, after].map(binary::blob_name);
            header.push(format!("index {before}..{after}{mode}"));
        }
        if has_hunks && is_text {
            header.push(format!("--- {}", label("a", from, old)));
            header.push(format!("+++ {}", label("b", to, new)));
        }
        header.iter().try_for_each(|line| self.line(BOLD, line))?;
        match (has_hunks, is_text) {
            (false, _) => Ok(()),
            (true, true) => self.hunks(old_bytes, new_bytes, false),
            (true, false) => writeln!(self.out, "GIT binary patch\n{}", binary::literal(new_bytes)),
        }
    }

    fn hunks(&mut self, old: &[u8], new: &[u8], as_comments: bool) -> io::Result<()> {
        let [old, new] = [old, new].map(|it| Vec::from_iter(it.split_inclusive(|&b| b == b'\n')));
        let deadline = Some(Instant::now() + PATIENCE);
        let steps = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
        let margin = if as_comments { "# " } else { "" };
        for hunk in group_diff_ops(steps, CONTEXT) {
            let (Some(first), Some(last)) = (hunk.first(), hunk.last()) else { continue };
            let span = |start, end| format!("{},{}", start + usize::from(end > start), end - start);
            let before = span(first.old_range().start, last.old_range().end);
            let after = span(first.new_range().start, last.new_range().end);
            self.line(CYAN, format_args!("{margin}@@ -{before} +{after} @@"))?;
            for line in hunk.iter().flat_map(|step| step.iter_changes(&old, &new)) {
                let (sign, colour) = match line.tag() {
                    ChangeTag::Equal => (' ', ""),
                    ChangeTag::Delete => ('-', RED),
                    ChangeTag::Insert => ('+', GREEN),
                };
                let whole = line.value().strip_suffix(b"\n");
                let text = whole.unwrap_or(line.value());
                let text =
                    if as_comments { escape(text).into() } else { String::from_utf8_lossy(text) };
                self.line(colour, format_args!("{margin}{sign}{text}"))?;
                if whole.is_none() {
                    self.line("", format_args!("{margin}\\ No newline at end of file"))?;
                }
            }
        }
        Ok(())
    }
}
