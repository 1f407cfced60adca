//! The runtime, for one container.
//!
//! What has to fork is left to the `pvisor` program, because the shim has threads and reaps every
//! child. The rest is asked of the container's VM directly.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use containerd_shim::monitor::{Subscription, Topic, monitor_subscribe, wait_pid};
use containerd_shim::protos::shim::oci::CheckpointOptions;
use containerd_shim::{Error, Result};
use pvisor_sandbox::{CgroupDriver, Container, ContainerId, Runtime, SHIM_ROOT, oci};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::stdio::Wiring;
use crate::{Context, failure};

const PID_FILE: &str = "init.pid";
/// What the container's stand-in and monitor log, for as long as they run.
const LOG: &str = "log.json";

/// The `pvisor` beside the shim. It is held open, so that a pod keeps its release through an upgrade.
static PROGRAM: LazyLock<Option<File>> =
    LazyLock::new(|| File::open(std::env::current_exe().ok()?.with_file_name("pvisor")).ok());

pub struct Pvisor {
    runtime: Runtime,
    id: ContainerId,
    bundle: PathBuf,
    /// Replaces pVisor's usual config.toml.
    settings: Option<PathBuf>,
}

/// A stand-in that has fallen to the shim, and where its exit will be heard of.
pub struct Child {
    pub pid: u32,
    pub exits: Subscription,
}

impl Pvisor {
    pub fn new(namespace: &str, id: &str, bundle: &Path) -> Result<Self> {
        let root = Path::new(SHIM_ROOT).join(namespace);
        let runtime =
            Runtime { root, cgroup_driver: CgroupDriver::Disabled, profile: None, guest_init: &[] };
        let id = id.parse().map_err(translate)?;
        Ok(Self { runtime, id, bundle: bundle.to_owned(), settings: None })
    }

    pub fn with_settings(self, settings: Option<&Path>) -> Self {
        Self { settings: settings.map(Path::to_owned), ..self }
    }

    pub fn bundle(&self) -> &Path {
        &self.bundle
    }

    pub fn ask<T>(
        &self,
        ask: impl FnOnce(&mut Container) -> pvisor_sandbox::Result<T>,
    ) -> Result<T> {
        self.runtime.container(&self.id).and_then(|mut found| ask(&mut found)).map_err(translate)
    }

    pub fn create(&self, wiring: Wiring) -> Result<Child> {
        self.make(&["create".into()], wiring)
    }

    /// Unlike a created container, a restored one runs at once.
    pub fn restore(&self, checkpoint: &Path, wiring: Wiring) -> Result<Child> {
        self.make(
            &["restore".into(), "--detach".into(), "--image-path".into(), checkpoint.into()],
            wiring,
        )
    }

    pub fn checkpoint(&self, directory: &Path, options: &CheckpointOptions) -> Result<()> {
        let mut args = vec!["checkpoint".into(), "--image-path".into(), directory.into()];
        let flags = [
            ("--leave-running", !options.exit),
            ("--tcp-established", options.open_tcp),
            ("--ext-unix-sk", options.external_unix_sockets),
            ("--shell-job", options.terminal),
            ("--file-locks", options.file_locks),
        ];
        args.extend(flags.into_iter().filter(|(_, set)| *set).map(|(flag, _)| flag.into()));
        self.call(&args, Stdio::null())
    }

    fn make(&self, verb: &[OsString], wiring: Wiring) -> Result<Child> {
        let config: oci::Config = oci::load(&self.bundle.join("config.json")).map_err(failure)?;
        let is_scope = config.linux.cgroups_path.split(':').count() == 3;
        let log = self.bundle.join(LOG);
        File::create(&log).cannot(format_args!("create {log:?}"))?;
        let mut command = self.command(&log);
        command.args(is_scope.then_some("--systemd-cgroup"));
        command.args(verb).args(["--for-shim", "--bundle"]).arg(&self.bundle);
        self.adopt(command, &log, wiring, &self.bundle.join(PID_FILE))
    }

    /// `process` is the specification's object of that name, as JSON.
    pub fn exec(&self, process: &[u8], wiring: Wiring) -> Result<Child> {
        let (log, process, pid_file) = (self.file(b"")?, self.file(process)?, self.file(b"")?);
        let mut command = self.command(log.path());
        command.args(["exec", "--detach", "--process"]).arg(process.path());
        self.adopt(command, log.path(), wiring, pid_file.path())
    }

    pub fn start(&self) -> Result<()> {
        self.call(&["start".into()], Stdio::null())
    }

    pub fn update(&self, resources: &[u8]) -> Result<()> {
        let file = self.file(resources)?;
        self.call(&["update".into(), "--resources".into(), file.path().into()], Stdio::null())
    }

    pub fn pids(&self) -> Result<Vec<u32>> {
        let mut output = self.file(b"")?;
        let stdout = output.reopen().cannot("open a file in the bundle")?;
        self.call(&["ps".into(), "--format=json".into()], stdout.into())?;
        Ok(serde_json::from_reader::<_, Option<_>>(&mut output)?.unwrap_or_default())
    }

    /// Removes the container, whatever its state, and whether or not it exists.
    pub fn delete(&self) -> Result<()> {
        self.call(&["delete".into(), "--force".into()], Stdio::null())
    }

    pub fn pid_of_container(&self) -> Result<u32> {
        read_pid(&self.bundle.join(PID_FILE))
    }

    /// Passes on to containerd's log what the container's processes on the host have said.
    pub fn relay_log(&self) {
        self.relay(&self.bundle.join(LOG))
            .iter()
            .for_each(|error| log::error!("{}: {error}", self.id));
    }

    /// A file that is removed on drop, or with the bundle if the shim is killed.
    fn file(&self, contents: &[u8]) -> Result<NamedTempFile> {
        let write = || {
            let mut file = NamedTempFile::new_in(&self.bundle)?;
            file.write_all(contents)?;
            file.rewind().map(|()| file)
        };
        write().cannot(format_args!("write to the bundle {:?}", self.bundle))
    }

    fn command(&self, log: &Path) -> Command {
        let held = PROGRAM.as_ref().map(|file| format!("/proc/self/fd/{}", file.as_raw_fd()));
        let mut command = Command::new(held.as_deref().unwrap_or("pvisor"));
        command.arg0("pvisor");
        command.envs(self.settings.iter().map(|path| ("PVISOR_CONFIG", path)));
        command.arg("--root").arg(&self.runtime.root).arg("--log").arg(log);
        command.arg("--log-format=json").current_dir(&self.bundle);
        command
    }

    fn call(&self, args: &[OsString], stdout: Stdio) -> Result<()> {
        let log = self.file(b"")?;
        let mut command = self.command(log.path());
        command.args(args).stdin(Stdio::null()).stdout(stdout).stderr(Stdio::null());
        self.finish(command, log.path())
    }

    fn adopt(
        &self,
        mut command: Command,
        log: &Path,
        wiring: Wiring,
        pid_file: &Path,
    ) -> Result<Child> {
        command.arg("--pid-file").arg(pid_file);
        wiring.apply(&mut command);
        // The process may have exited by the time that its pid is known.
        let exits = monitor_subscribe(Topic::Pid)?;
        self.finish(command, log)?;
        Ok(Child { pid: read_pid(pid_file)?, exits })
    }

    fn finish(&self, mut command: Command, log: &Path) -> Result<()> {
        let exits = monitor_subscribe(Topic::Pid)?;
        let pid = command.arg("--").arg(self.id.as_str()).spawn().map(|child| child.id());
        // Its copies of the container's streams would keep them from ending.
        drop(command);
        let pid = pid.cannot("run pvisor, which belongs beside the shim")?;
        match (wait_pid(pid as i32, exits), self.relay(log)) {
            (0, _) => Ok(()),
            (_, Some(error)) => Err(Error::Other(error)),
            (code, None) => Err(failure(format_args!("pvisor ended with status {code}"))),
        }
    }

    /// Empties a log. Warnings go to containerd's, and the last error is returned.
    fn relay(&self, log: &Path) -> Option<String> {
        /// A guest can cause warnings without end.
        const MOST: u64 = 1 << 20;
        let (file, mut text) = (File::options().read(true).write(true).open(log).ok()?, Vec::new());
        (&file).take(MOST).read_to_end(&mut text).and_then(|_| file.set_len(0)).ok()?;
        let mut error = None;
        for entry in serde_json::Deserializer::from_slice(&text)
            .into_iter::<Value>()
            .map_while(|entry| entry.ok())
        {
            let message = entry["msg"].as_str().unwrap_or_default();
            match entry["level"].as_str() {
                Some("error") => error = Some(message.to_owned()),
                _ => log::warn!("{}: {}", self.id, message.escape_debug()),
            }
        }
        error
    }
}

fn read_pid(path: &Path) -> Result<u32> {
    Ok(fs::read_to_string(path).cannot(format_args!("read {path:?}"))?.parse()?)
}

/// containerd acts on the kind of an error.
fn translate(error: pvisor_sandbox::Error) -> Error {
    use pvisor_sandbox::Error::{BadId, NotFound, NotRunning, WrongStatus};
    match error {
        BadId { .. } => Error::InvalidArgument(error.to_string()),
        NotFound { .. } | NotRunning { .. } => Error::NotFoundError(error.to_string()),
        WrongStatus { .. } => Error::FailedPreconditionError(error.to_string()),
        _ => failure(error),
    }
}
