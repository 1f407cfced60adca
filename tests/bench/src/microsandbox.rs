//! The peer microsandbox, whose VMs are libkrun's, with a kernel of its own.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::host::Host;
use crate::process::output_of;

pub const NAME: &str = "microsandbox";

/// An installation that shares nothing with the user's.
pub struct Microsandbox {
    directory: TempDir,
}

impl Microsandbox {
    /// `programs` holds `bin/msb` and its kernel in `lib`. Like pvisor, they run from a copy.
    pub fn install(host: &Host, programs: &Path) -> Result<Self> {
        // Its sockets are below this, so the path has to be short. tests/engines makes it private.
        let directory = TempDir::with_prefix_in("msb", "/var/lib/containers")?;
        let copy = |from: &Path, to| output_of(Command::new("cp").arg("-a").arg(from).arg(to));
        copy(&programs.join("."), directory.path().to_owned())?;
        // It writes to the root that it is given.
        copy(&host.rootfs, directory.path().join("rootfs"))?;
        host.flush()?;
        Ok(Self { directory })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Runs `args` in a new sandbox of the usual shape, on the busybox root, with no network.
    pub fn run(&self, host: &Host, args: &[&str]) -> Command {
        let mut command = Command::new(self.path("bin/msb"));
        command.env_clear().env("HOME", self.directory.path()).env("MSB_HOME", self.path("home"));
        command.args(["run", "--quiet", "--no-stdin", "--no-net", "--pull=never"]);
        command.args([format!("--cpus={}", host.vcpus), format!("--memory={}M", host.memory_mib)]);
        command.arg(self.path("rootfs")).arg("--").args(args);
        command
    }
}
