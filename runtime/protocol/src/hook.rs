//! OCI lifecycle hooks, which run on both sides of the VM.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};
use serde::{Deserialize, Serialize};

use crate::describe;

/// How much of a failed hook's output is quoted.
const QUOTED_OUTPUT: u64 = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hook {
    pub path: String,
    pub args: Vec<String>,
    /// Without it, the hook inherits the environment.
    pub env: Option<Vec<String>>,
    pub timeout: Option<Duration>,
}

/// Runs the hooks of `stage` in order with `state` on their stdin, up to the first that fails.
pub fn run_hooks(stage: &str, hooks: &[Hook], state: &str) -> Result<(), String> {
    hooks.iter().enumerate().try_for_each(|(index, hook)| {
        hook.run(state).map_err(|error| {
            format!("error running hook #{index} ({stage}, {:?}): {}", hook.path, describe(&error))
        })
    })
}

impl Hook {
    fn run(&self, state: &str) -> io::Result<()> {
        // Files instead of pipes: neither side can block, whatever the hook reads or leaves running.
        let mut input = File::from(memfd_create("hook-state", MemfdFlags::CLOEXEC)?);
        let mut output = File::from(memfd_create("hook-output", MemfdFlags::CLOEXEC)?);
        input.write_all(state.as_bytes())?;
        input.rewind()?;

        let mut command = Command::new(&self.path);
        command.stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);
        if let Some((name, args)) = self.args.split_first() {
            command.arg0(name).args(args);
        }
        if let Some(env) = &self.env {
            command.env_clear().envs(env.iter().filter_map(|entry| entry.split_once('=')));
        }
        let mut child = command.spawn()?;
        if let Some(limit) = self.timeout
            && !exits_within(&child, limit)?
        {
            child.kill()?;
            child.wait()?;
            return Err(io::Error::other(format!("it ran past its timeout of {limit:?}")));
        }
        let status = child.wait()?;
        let ending = match (status.code(), status.signal()) {
            (Some(0), _) => return Ok(()),
            (Some(code), _) => format!("exit status {code}"),
            (_, signal) if signal == Some(Signal::SYS.as_raw()) => "bad system call".to_owned(),
            _ => status.to_string(),
        };
        let mut said = Vec::new();
        output.rewind()?;
        output.take(QUOTED_OUTPUT).read_to_end(&mut said)?;
        let said = String::from_utf8_lossy(&said);
        Err(io::Error::other(format!("{ending}, output: {:?}", said.trim_end())))
    }
}

fn exits_within(child: &Child, limit: Duration) -> io::Result<bool> {
    let exited = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let timeout = Timespec::try_from(limit).ok();
    let mut fds = [PollFd::new(&exited, PollFlags::IN)];
    Ok(rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))? > 0)
}
