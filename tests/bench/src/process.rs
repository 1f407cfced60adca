//! Child processes that can neither hang a benchmark nor outlive it.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// How long any one wait may take. It is generous because the lab is slow.
pub const PATIENCE: Duration = Duration::from_secs(120);

fn await_readable(fd: impl AsFd, patience: Duration) -> io::Result<()> {
    let timeout = patience.try_into().map_err(io::Error::other)?;
    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
    match rustix::io::retry_on_intr(|| poll(&mut fds, Some(&timeout)))? {
        0 => Err(io::Error::new(io::ErrorKind::TimedOut, format!("waited {patience:?} in vain"))),
        _ => Ok(()),
    }
}

/// A running child. Reading it reads its stdout, and dropping it kills it.
pub struct Process {
    name: String,
    child: Child,
    stdout: PipeReader,
    stderr: File,
    /// How long a read may wait.
    pub patience: Duration,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Self::spawn_with_stdin(command, Stdio::null())
    }

    pub fn spawn_with_stdin(command: &mut Command, stdin: Stdio) -> Result<Self> {
        let name = command.get_program().display().to_string();
        let stderr = tempfile::tempfile()?;
        let (stdout, writer) = io::pipe()?;
        let child = command.stdin(stdin).stdout(writer).stderr(stderr.try_clone()?).spawn();
        // The command would keep the pipe open, and with that hide the end of the output.
        command.stdout(Stdio::null());
        let child = child.with_context(|| format!("cannot run {name}"))?;
        Ok(Self { name, child, stdout, stderr, patience: PATIENCE })
    }

    pub fn has_exited(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_some())
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        if !self.has_exited()? {
            let pidfd = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
            await_readable(pidfd, PATIENCE)
                .map_err(|error| self.fault(&format!("did not exit: {error}")))?;
        }
        Ok(self.child.wait()?)
    }

    pub fn expect_success(&mut self) -> Result<()> {
        let status = self.wait()?;
        ensure!(status.success(), self.fault(&format!("ended with {status}")));
        Ok(())
    }

    /// Reads one line and no further. It may end as on a serial console.
    pub fn read_line(&mut self) -> io::Result<String> {
        let (mut line, mut byte) = (Vec::new(), [0]);
        while line.len() < 4096 && !line.ends_with(b"\n") {
            match self.read(&mut byte)? {
                0 if line.is_empty() => return Err(io::ErrorKind::UnexpectedEof.into()),
                0 => break,
                _ => line.push(byte[0]),
            }
        }
        Ok(String::from_utf8_lossy(&line).trim_end().to_owned())
    }

    pub fn expect_line(&mut self, wanted: &str) -> Result<()> {
        let line = self.read_line();
        let line = line.map_err(|error| self.fault(&format!("did not say {wanted:?}: {error}")))?;
        ensure!(line == wanted, self.fault(&format!("said {line:?}, not {wanted:?}")));
        Ok(())
    }

    /// An error that quotes the end of the child's stderr.
    pub fn fault(&self, what: &str) -> anyhow::Error {
        // A runtime may close its output a moment before it says why.
        std::thread::sleep(Duration::from_secs(3));
        let mut tail = [0; 1000];
        let length = self.stderr.metadata().map_or(0, |metadata| metadata.len());
        let offset = length.saturating_sub(tail.len() as u64);
        let count = self.stderr.read_at(&mut tail, offset);
        let said = String::from_utf8_lossy(&tail[..count.unwrap_or(0)]);
        anyhow!("{} {what}; its stderr: {:?}", self.name, said.trim())
    }
}

impl Read for Process {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        await_readable(&self.stdout, self.patience)?;
        self.stdout.read(buffer)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either fails only if the child is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs a command that must succeed, and returns its stdout.
pub fn output_of(command: &mut Command) -> Result<String> {
    let mut process = Process::spawn(command)?;
    let mut output = String::new();
    process.read_to_string(&mut output).map_err(|error| process.fault(&error.to_string()))?;
    process.expect_success()?;
    Ok(output)
}
