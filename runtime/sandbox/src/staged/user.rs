//! Who the sandbox runs for, and the few files and variables that say so inside.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rustix::fs::Mode;
use rustix::process::{getegid, geteuid, umask};
use serde::{Deserialize, Serialize};

use crate::container::rootless;
use crate::{Error, Result};

pub const HOST_NAME: &str = "pvisor";

/// These say how to show things, and nothing else.
const PASSED: [&str; 7] = ["TERM", "COLORTERM", "NO_COLOR", "LANG", "LC_ALL", "LC_CTYPE", "TZ"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub umask: u32,
    pub home: PathBuf,
    name: String,
}

/// An ordinary user becomes the root of a user namespace, who can mount, and open all of a stage.
pub fn take_charge() -> Result<()> {
    if geteuid().is_root() {
        return Ok(());
    }
    rootless::take_ids((0, 0)).map_err(|error| {
        Error::Reported(format!("{error}; allow user namespaces for pvisor, or run it as root"))
    })
}

impl User {
    /// Call it before [`take_charge`].
    pub fn current() -> Self {
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let own_mask = umask(Mode::from_raw_mode(0o022)).as_raw_mode();
        let is_plain = |name: &String| !name.is_empty() && !name.contains([':', '\n', '/']);
        let name = env::var("USER").ok().filter(is_plain).unwrap_or("user".into());
        let name = if uid == 0 { "root".into() } else { name };
        let home = env::var("HOME").ok().map(PathBuf::from);
        let home = home.filter(|home| home.is_absolute() && home.file_name().is_some());
        let home = home.unwrap_or(PathBuf::from("/home").join(&name)).components().collect();
        Self { uid, gid, umask: own_mask, home, name }
    }

    pub fn variables(&self) -> Vec<(String, String)> {
        let home = self.home.display().to_string();
        let own = [("HOME", home), ("USER", self.name.clone()), ("LOGNAME", self.name.clone())];
        let passed = PASSED.into_iter().filter_map(|name| Some((name, env::var(name).ok()?)));
        own.into_iter().chain(passed).map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// For `/etc`, in place of the host's.
    pub fn files(&self) -> Vec<(&'static str, String)> {
        let Self { uid, gid, name, home, .. } = self;
        let home = home.display();
        let passwd = format!(
            "{name}:x:{uid}:{gid}::{home}:/bin/sh\nroot:x:0:0::/root:/bin/sh\n\
             nobody:x:65534:65534::/nonexistent:/bin/false\n"
        );
        let group = format!("root:x:0:\n{name}:x:{gid}:\nnogroup:x:65534:\n");
        let switch = "passwd: files\ngroup: files\nhosts: files dns\n".into();
        vec![("passwd", passwd), ("group", group), ("nsswitch.conf", switch)]
    }

    /// The sandbox's own changes stay. Without this, git would only ask who the user is.
    pub fn furnish(&self, home: &Path) {
        if let Ok(mut file) = fs::File::create_new(home.join(".gitconfig")) {
            let _ = file.write_all(self.author().as_bytes());
        }
    }

    /// Only the name and the address of the user's git settings, whose rest may hold tokens.
    fn author(&self) -> String {
        let files = [".config/git/config", ".gitconfig"].map(|file| self.home.join(file));
        let (mut kept, mut is_users) = (String::from("[user]\n"), false);
        for text in files.into_iter().flat_map(fs::read_to_string) {
            for line in text.lines().map(str::trim) {
                match line.split('=').next().unwrap_or_default().trim() {
                    section if section.starts_with('[') => is_users = section == "[user]",
                    "name" | "email" if is_users => kept.extend([line, "\n"]),
                    _ => {}
                }
            }
        }
        kept
    }
}
