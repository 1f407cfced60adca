//! A logging program, as a `binary://` URI names it.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use pvisor_sandbox::is_ready;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

const START_PATIENCE: Duration = Duration::from_secs(60);
/// How long it gets to end by itself once its input has, and then after SIGTERM.
const END_PATIENCE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(12)];
/// It reads stdout from descriptor 3 and stderr from 4, and closes 5 when it is ready.
const RENUMBER: &str = r#"exec "$0" "$@" 3<&0 4<&1 5>&2 </dev/null >/dev/null 2>&1"#;

/// The program is ended on drop. It is gone already if this holds nothing.
pub struct Logger(Option<OwnedFd>);

impl Logger {
    /// Also returns where to write stdout and stderr. The URI's `query` becomes its arguments.
    pub fn start(
        program: &Path,
        query: &str,
        namespace: &str,
        id: &str,
    ) -> io::Result<(Self, [OwnedFd; 2])> {
        rustix::fs::access(program, rustix::fs::Access::EXEC_OK)?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", RENUMBER]).arg(program);
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            command.arg(&*key).args((!value.is_empty()).then_some(&*value));
        }
        command.env_clear().envs([("CONTAINER_ID", id), ("CONTAINER_NAMESPACE", namespace)]);

        let ((stdout, to_stdout), (stderr, to_stderr)) = (io::pipe()?, io::pipe()?);
        let (ready, to_ready) = io::pipe()?;
        command.stdin(stdout).stdout(stderr).stderr(to_ready);
        let pid = command.spawn().map(|child| Pid::from_child(&child))?;
        drop(command);
        let logger = Self(pidfd_open(pid, PidfdFlags::empty()).ok());
        if !is_ready(&ready, START_PATIENCE) {
            return Err(io::Error::other(format!(
                "it did not close descriptor 5 in {START_PATIENCE:?}"
            )));
        }
        // It may write a byte instead of closing, which must not fail.
        std::thread::Builder::new().spawn(move || io::copy(&mut &ready, &mut io::sink()))?;
        Ok((logger, [to_stdout.into(), to_stderr.into()]))
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        let Some(pidfd) = &self.0 else { return };
        for (patience, signal) in END_PATIENCE.into_iter().zip([Signal::TERM, Signal::KILL]) {
            if !is_ready(pidfd, patience) {
                let _ = pidfd_send_signal(pidfd, signal);
            }
        }
    }
}
