//! Putting the guest kernel in place.

use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::error::Context;
use crate::{Error, Result, paths};

/// The files of `kernel-config/`, each with its path in that directory.
pub type Recipe = &'static [(&'static str, &'static str)];

/// Builds the kernel, or finds it in the cache. The build shows its progress on stderr.
pub fn build(recipe: Recipe, source: Option<&Path>) -> Result<PathBuf> {
    let dir = std::env::temp_dir().join(format!("pvisor-kernel-config.{}", std::process::id()));
    DirBuilder::new().mode(0o700).create(&dir).cannot(format_args!("create {dir:?}"))?;
    let run = || {
        for (name, text) in recipe {
            let path = dir.join(name);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, text)?;
        }
        let mut command = Command::new("bash");
        command
            .arg(dir.join("build"))
            .args(source.iter().flat_map(|source| [Path::new("--source"), source]));
        command.stderr(Stdio::inherit()).output()
    };
    let output = run();
    let _ = fs::remove_dir_all(&dir);
    let output = output.cannot("run the kernel's build script")?;
    if !output.status.success() {
        let remedy = "mend the cause above, or give a built one with --kernel";
        return Err(Error::Reported(format!("the guest kernel was not built; {remedy}")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
}

pub fn check(kernel: &Path) -> Result<()> {
    let mut magic = [0; 5];
    let mut file = File::open(kernel).cannot(format_args!("open the guest kernel {kernel:?}"))?;
    if file.read_exact(&mut magic).is_err() || magic != *b"\x7fELF\x02" {
        return Err(Error::file(
            kernel,
            "it is not an uncompressed 64-bit vmlinux; let `pvisor setup` build one",
        ));
    }
    Ok(())
}

/// Returns whether `target` changed. VMs that are running keep the kernel that they booted.
pub fn install(kernel: &Path, target: &Path) -> Result<bool> {
    check(kernel)?;
    let bytes = fs::read(kernel).cannot(format_args!("read {kernel:?}"))?;
    if fs::read(target).is_ok_and(|installed| installed == bytes) {
        return Ok(false);
    }
    super::setup::create_parent(target)?;
    paths::write_durably(target, &bytes)
        .and_then(|()| fs::set_permissions(target, fs::Permissions::from_mode(0o644)))
        .cannot(format_args!("install the guest kernel as {target:?}"))?;
    Ok(true)
}
