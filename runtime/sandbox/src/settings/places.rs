//! Where settings, kernels and programs are on this host.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use crate::{Result, oci, process};

const SYSTEM_FILE: &str = "/etc/pvisor/config.toml";
pub const SYSTEM_KERNEL: &str = "/var/lib/pvisor/vmlinux";

/// `$variable`, or `~/fallback`. The machine's root uses the system's places only.
pub fn user_dir(variable: &str, fallback: &str) -> Option<PathBuf> {
    let dir = |name| env::var_os(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let base = dir(variable).or_else(|| Some(dir("HOME")?.join(fallback)))?;
    (!process::is_real_root()).then_some(base)
}

pub fn user_kernel() -> Option<PathBuf> {
    Some(user_dir("XDG_DATA_HOME", ".local/share")?.join("pvisor/vmlinux"))
}

/// The one that came with this program, which then is `PREFIX/bin/pvisor`.
pub fn packaged_kernel() -> Option<PathBuf> {
    let program = env::current_exe().ok()?;
    Some(program.parent()?.parent()?.join("lib/pvisor/vmlinux")).filter(|path| path.is_file())
}

/// The one that replaces all others.
pub fn chosen_file() -> Option<PathBuf> {
    env::var_os("PVISOR_CONFIG").map(PathBuf::from)
}

/// The files that are read, in order. The last is the one that `setup` writes.
pub fn files() -> Vec<PathBuf> {
    if let Some(only) = chosen_file() {
        return vec![only];
    }
    let user = user_dir("XDG_CONFIG_HOME", ".config").map(|dir| dir.join("pvisor/config.toml"));
    [SYSTEM_FILE.into()].into_iter().chain(user).collect()
}

/// Engines call the runtime without a `PATH`, so the usual places count too.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let usual = ["/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin"].map(PathBuf::from);
    let dirs = env::split_paths(&path).filter(|dir| dir.is_absolute()).chain(usual);
    dirs.map(|dir| dir.join(name)).find(|program| program.is_file())
}

pub fn read_optional(path: &Path) -> Result<Option<String>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        _ => oci::read_text(path).map(Some),
    }
}
