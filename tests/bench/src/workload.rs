//! This binary is also the program that runs in guests. A benchmark names its own entry point.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, anyhow};

use crate::benchmarks;
use crate::process::output_of;

/// Where guests find it. Its one argument is the name of a workload.
pub const PATH: &str = "/bin/workload";

pub struct Workload {
    pub name: &'static str,
    pub run: fn() -> Result<()>,
}

/// Copies this binary and its libraries into a root file system.
pub fn install(rootfs: &Path) -> Result<()> {
    let program = env::current_exe()?;
    let libraries = output_of(Command::new("ldd").arg(&program))?;
    let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
    for (from, to) in libraries.map(|path| (Path::new(path), path)).chain([(&*program, PATH)]) {
        let to = rootfs.join(to.trim_start_matches('/'));
        fs::create_dir_all(to.parent().unwrap_or(rootfs))?;
        fs::copy(from, &to).with_context(|| format!("cannot copy {from:?} to {to:?}"))?;
    }
    Ok(())
}

/// Runs a workload if this process was started as one.
pub fn run_if_asked() -> Option<Result<()>> {
    let mut args = env::args_os();
    args.next().filter(|program| program == PATH)?;
    let name = args.next().unwrap_or_default();
    Some(match benchmarks::WORKLOADS.iter().find(|workload| name == workload.name) {
        Some(workload) => (workload.run)(),
        None => Err(anyhow!("there is no workload {name:?}")),
    })
}
