//! The guest's end of a process's descriptors.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use pvisor_protocol::{Descriptor, ProcessPlan, Stdio, Streams};
use rustix::fs::{Mode, OFlags};
use rustix::io::fcntl_dupfd_cloexec;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes};

/// Larger than the default, so that bulk output takes fewer wake-ups.
const PIPE_SIZE: usize = 256 << 10;

/// The process's ends, by descriptor number. Each lies above all of those numbers, so that putting
/// one in place never overwrites another.
pub struct ProcessEnds(pub Vec<Option<OwnedFd>>);

pub struct KeeperEnds(Vec<(u16, Descriptor, OwnedFd)>);

pub struct Terminal {
    pub master: OwnedFd,
    /// While it is open, the workload can close and reopen its terminal without a hang-up.
    pub slave: OwnedFd,
}

pub fn connect(stdio: &Stdio) -> io::Result<(ProcessEnds, KeeperEnds)> {
    let floor = stdio.descriptors.len() as i32;
    let (mut process, mut keeper) = (Vec::<Option<OwnedFd>>::new(), Vec::new());
    for (number, &kind) in (0..).zip(&stdio.descriptors) {
        let (theirs, ours) = match kind {
            Descriptor::Closed | Descriptor::Terminal => (None, None),
            Descriptor::Stdout => (process[1].as_ref().map(OwnedFd::try_clone).transpose()?, None),
            Descriptor::Null => {
                (Some(File::options().read(true).write(true).open("/dev/null")?.into()), None)
            }
            Descriptor::Input => pipe().map(|(read, write)| (Some(read), Some(write)))?,
            Descriptor::Output => pipe().map(|(read, write)| (Some(write), Some(read)))?,
            Descriptor::Duplex | Descriptor::Lifeline => {
                let (a, b) = std::os::unix::net::UnixStream::pair()?;
                (Some(a.into()), Some(b.into()))
            }
        };
        process.push(theirs.map(|fd| fcntl_dupfd_cloexec(fd, floor)).transpose()?);
        keeper.extend(ours.map(|fd| (number, kind, fd)));
    }
    Ok((ProcessEnds(process), KeeperEnds(keeper)))
}

fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
    // Any user that the workload becomes can then open /dev/stdout. The only way to a pipe is
    // through /proc, which checks who asks.
    rustix::fs::fchmod(&read, Mode::from_raw_mode(0o666))?;
    rustix::pipe::fcntl_setpipe_size(&read, PIPE_SIZE)?;
    Ok((read, write))
}

impl KeeperEnds {
    pub fn attach(self, streams: &Arc<Streams>) -> io::Result<()> {
        for (number, kind, fd) in self.0 {
            match kind {
                Descriptor::Input => streams.add_sink(number, fd),
                Descriptor::Output => streams.add_source(number, fd)?,
                _ => streams.add_socket(number, fd)?,
            }
        }
        Ok(())
    }
}

impl Terminal {
    /// Opens the process's terminal in the container, and makes it the caller's controlling one.
    pub fn open(process: &ProcessPlan) -> Result<Option<Self>> {
        let Some(size) = process.stdio.terminal else { return Ok(None) };
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).context("open /dev/ptmx; a terminal needs /dev/pts")?;
        pty::unlockpt(&master)?;
        let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
        size.apply(&master)?;
        std::os::unix::fs::fchown(&slave, Some(process.uid), None)
            .context("hand over the terminal")?;
        rustix::process::ioctl_tiocsctty(&slave)?;
        if process.stdio.plain_newlines {
            let mut modes = termios::tcgetattr(&slave)?;
            modes.output_modes.remove(OutputModes::ONLCR);
            termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
        }
        Ok(Some(Self { master, slave }))
    }

    pub fn become_console(&self) -> Result<()> {
        let create = OFlags::CREATE | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        if !std::fs::exists("/dev/console")? {
            rustix::fs::open("/dev/console", create, Mode::from_raw_mode(0o666))?;
        }
        let name = pty::ptsname(&self.master, Vec::new())?;
        Ok(rustix::mount::mount_bind(name, "/dev/console")?)
    }

    pub fn received(fds: Vec<OwnedFd>) -> Option<Self> {
        <[OwnedFd; 2]>::try_from(fds).ok().map(|[master, slave]| Self { master, slave })
    }

    pub fn attach(&self, streams: &Arc<Streams>) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&self.master, true)?;
        streams.add_sink(0, self.master.try_clone()?);
        streams.add_source(1, self.master.as_fd().try_clone_to_owned()?)
    }
}
