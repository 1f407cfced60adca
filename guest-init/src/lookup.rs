//! What is looked up in the container's own files: the command and the home directory.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Access, AtFlags, CWD, accessat};

/// An image could make `/etc/passwd` endless.
const MAX_PASSWD: u64 = 16 << 20;

/// The value that `name` has in `env`.
pub fn variable<'a>(env: &'a [String], name: &str) -> Option<&'a str> {
    env.iter().rev().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}

/// Finds `name` as the current user. Engines choose their exit codes by these errors' words.
pub fn command(name: &str, env: &[String]) -> Result<PathBuf> {
    let found = if name.contains('/') {
        fs::metadata(name)
            .with_context(|| format!("stat {name}"))
            .and_then(|_| Ok(executable(Path::new(name))?))
    } else {
        let dirs = variable(env, "PATH").into_iter().flat_map(|path| path.split(':'));
        dirs.map(|dir| if dir.is_empty() { "." } else { dir })
            .find_map(|dir| executable(&Path::new(dir).join(name)).ok())
            .context("executable file not found in $PATH")
    };
    found.with_context(|| format!("exec: {name:?}"))
}

fn executable(path: &Path) -> io::Result<PathBuf> {
    accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS)?;
    if !fs::metadata(path)?.is_file() {
        return Err(rustix::io::Errno::ACCESS.into());
    }
    Ok(path.to_owned())
}

pub fn home(uid: u32) -> Option<String> {
    let passwd = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/etc/passwd");
    BufReader::new(passwd.ok()?.take(MAX_PASSWD)).split(b'\n').map_while(Result::ok).find_map(
        |line| {
            let line = String::from_utf8_lossy(&line);
            let fields: Vec<_> = line.trim().split(':').collect();
            (fields.get(2)?.parse() == Ok(uid))
                .then(|| fields.get(5).map(|home| home.to_string()))?
        },
    )
}
