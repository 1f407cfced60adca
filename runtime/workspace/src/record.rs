//! The record of a run, and how two differ.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use crate::stored::FORMAT;
use crate::{Changes, Name, Result, Version, escape, stored};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Isolation {
    Vm,
    Process,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub stage: String,
    pub workspace: PathBuf,
    #[serde(flatten)]
    pub run: Run,
    pub confinement: Confinement,
    pub started: String,
    pub ended: Option<String>,
    pub resources: Option<Resources>,
    /// What the stage held at the end, from earlier runs too.
    pub changes: BTreeMap<Name, Version>,
    pub connections: Vec<Connection>,
    /// The stage's runs before this one, in their order.
    pub earlier: Vec<Run>,
}

/// What it takes to run a command again, and how that ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    /// With `<env:NAME>` in place of the value of each variable that was passed.
    pub command: Vec<String>,
    pub directory: PathBuf,
    pub image: Option<String>,
    pub image_digest: Option<String>,
    pub isolation: Isolation,
    /// Names only.
    pub env: Vec<String>,
    pub mounts: Vec<String>,
    pub publish: Vec<String>,
    pub allow: Vec<String>,
    pub later: Vec<LaterRule>,
    /// Absent while it runs, and if pvisor was killed or failed.
    pub exit_status: Option<u8>,
}

/// One that was added while the command ran.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaterRule {
    pub allows: bool,
    pub rule: String,
}

/// What really stood between the command and the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    /// `kvm` or `emulated`, if there was a VM.
    pub engine: Option<String>,
    /// The version that the host's kernel enforced, if any.
    pub landlock: Option<u32>,
    pub seccomp: bool,
}

/// What the host spent on the command, or on its VM.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Resources {
    pub elapsed_seconds: f64,
    pub user_seconds: f64,
    pub system_seconds: f64,
    /// Of the largest process, in bytes.
    pub peak_memory: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connection {
    /// `tcp`, `udp` or `dns`.
    pub protocol: String,
    pub to: String,
    pub allowed: bool,
    pub count: u64,
}

/// Shorter values are switches such as `1`, which would match all over a command.
const SHORTEST_SECRET: usize = 6;

pub fn redact(text: &str, env: &[(String, String)]) -> String {
    let mut secrets: Vec<_> = env.iter().filter(|(_, it)| it.len() >= SHORTEST_SECRET).collect();
    secrets.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
    let pairs = secrets.into_iter().map(|(name, value)| (value.clone(), format!("<env:{name}>")));
    substitute(text, &pairs.collect::<Vec<_>>())
}

pub fn unredact(text: &str, env: &[(String, String)]) -> String {
    let pairs = env.iter().map(|(name, value)| (format!("<env:{name}>"), value.clone()));
    substitute(text, &pairs.collect::<Vec<_>>())
}

/// In one pass, so that no replacement is replaced in turn.
fn substitute(mut text: &str, pairs: &[(String, String)]) -> String {
    let mut out = String::new();
    while let Some(next) = text.chars().next() {
        let (used, new) = match pairs.iter().find(|(old, _)| text.starts_with(old.as_str())) {
            Some((old, new)) => (old.len(), new.as_str()),
            None => (next.len_utf8(), &text[..next.len_utf8()]),
        };
        out.push_str(new);
        text = &text[used..];
    }
    out
}

impl Record {
    pub fn load(path: &Path) -> Result<Self> {
        stored::read(
            path,
            "give a stage's name, or a run record as `pvisor review --json` shows it",
        )
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        stored::write(path, self, true)
    }

    pub fn note(&mut self, changes: &Changes) {
        self.changes =
            changes.0.iter().map(|(name, it)| (name.clone(), it.after.clone())).collect();
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.earlier.iter().chain([&self.run])
    }

    /// One harmless line for each way in which `again` went otherwise.
    pub fn differences(&self, again: &Self) -> Vec<String> {
        let mut found = Vec::new();
        for (number, (then, now)) in (1..).zip(self.runs().zip(again.runs())) {
            let status = |run: &Run| run.exit_status.map_or("none".into(), |code| code.to_string());
            if then.exit_status != now.exit_status {
                found.push(format!(
                    "run {number}: exit status {}, not {}",
                    status(now),
                    status(then)
                ));
            }
            if then.image_digest != now.image_digest {
                let [then, now] =
                    [then, now].map(|run| run.image_digest.as_deref().unwrap_or("none"));
                found.push(format!("run {number}: the image is {now}, not {then}"));
            }
        }
        let names: BTreeSet<_> = self.changes.keys().chain(again.changes.keys()).collect();
        // A commit has its time in it, and so is never the same.
        found.extend(names.into_iter().filter(|name| name.git_dir().is_none()).filter_map(
            |name| {
                let how = match (self.changes.get(name), again.changes.get(name)) {
                    (None, _) => "changed only in the replay",
                    (_, None) => "not changed in the replay",
                    (then, now) => (then != now).then_some("changed in another way")?,
                };
                Some(format!("{name}: {how}"))
            },
        ));
        let [then, now] = [self, again].map(|record| {
            let describe = |it: &Connection| {
                format!(
                    "{} {} {}",
                    it.protocol,
                    it.to,
                    if it.allowed { "allowed" } else { "refused" }
                )
            };
            record.connections.iter().map(describe).collect::<BTreeSet<_>>()
        });
        found.extend(now.difference(&then).map(|it| format!("{it}: only in the replay")));
        found.extend(then.difference(&now).map(|it| format!("{it}: not in the replay")));
        found.iter().map(|line| escape(line.as_bytes())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_leave_a_command_and_come_back() {
        let env = [("KEY", "secret"), ("LONGER", "secret-too"), ("CI", "1"), ("ODD", "<env:KEY>")];
        let env = env.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let command = "é secret secret-too 1 <env:KEY>";
        let stored = redact(command, &env);
        assert_eq!(stored, "é <env:KEY> <env:LONGER> 1 <env:ODD>");
        assert_eq!(unredact(&stored, &env), command);
    }
}
