//! The host's end of a process's descriptors.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{io, mem};

use pvisor_protocol::{Descriptor, Stdio, Streams, WindowSize};
use rustix::fs::{FileType, OFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions};

use crate::error::Context;
use crate::{Error, Result, oci, paths, process, sys};

/// Each costs a thread or two, on both sides.
const MAX_PRESERVED: u32 = 256;

#[derive(Clone, Debug, Default)]
pub struct StdioOptions {
    /// Whether the command returns while the process runs.
    pub detach: bool,
    /// Where to send the terminal of a detached process.
    pub console_socket: Option<PathBuf>,
    /// How many descriptors after stderr the process inherits.
    pub preserve_fds: u32,
}

#[derive(Default)]
pub struct HostStdio {
    inputs: Vec<(u16, OwnedFd)>,
    outputs: Vec<(u16, OwnedFd)>,
    /// The terminal whose size counts.
    window: Option<OwnedFd>,
    /// Whether that terminal is one we made, for the stand-in to be the session leader of.
    owns_window: bool,
}

impl HostStdio {
    /// Returns our end, and what the guest has to make of its own.
    pub fn open(process: &oci::Process, options: &StdioOptions) -> Result<(Self, Stdio)> {
        if options.preserve_fds > MAX_PRESERVED {
            return Err(Error::invalid("--preserve-fds", format!("the limit is {MAX_PRESERVED}")));
        }
        let invalid = |problem| Err(Error::invalid("--console-socket", problem));
        let (mut host, mut guest) = (Self::default(), Stdio::default());
        let size =
            process.console_size.map(|size| WindowSize { rows: size.height, columns: size.width });
        match (&options.console_socket, process.terminal, options.detach) {
            (None, true, true) => {
                return invalid(
                    "cannot allocate a tty for a detached process without a console socket to send it to",
                );
            }
            (Some(_), false, _) | (Some(_), _, false) => {
                return invalid(
                    "cannot use a console socket unless the process is detached and has a terminal",
                );
            }
            (Some(socket), true, true) => host.make_terminal(socket, size.unwrap_or_default())?,
            (None, true, false) => {
                host.borrow_terminal().cannot("use the caller's terminal")?;
                guest.plain_newlines = true;
            }
            (None, false, _) => {}
        }
        if process.terminal {
            guest.terminal =
                Some(host.window.as_ref().and_then(WindowSize::of).or(size).unwrap_or_default());
            guest.descriptors = vec![Descriptor::Terminal; 3];
        }
        for number in guest.descriptors.len() as u16..3 + options.preserve_fds as u16 {
            guest.descriptors.push(host.inherit(number)?);
        }
        Ok((host, guest))
    }

    /// For a sandbox, whose terminal is wholly raw, and whose stderr need not go there.
    pub fn add_lifeline(&mut self, guest: &mut Stdio, lifeline: OwnedFd) -> Result<()> {
        guest.plain_newlines = false;
        if guest.terminal.is_some() && !termios::isatty(io::stderr()) {
            guest.descriptors[2] = self.inherit(2)?;
        }
        let number = guest.descriptors.len() as u16;
        guest.descriptors.push(Descriptor::Lifeline);
        self.inputs.push((number, lifeline.try_clone().cannot("copy a socket")?));
        self.outputs.push((number, lifeline));
        Ok(())
    }

    /// Suits streams that were opened for `now` to a restored process that has `then`. What it
    /// reads or writes and we lack is `/dev/null`.
    pub fn refit(&mut self, now: &[Descriptor], then: &[Descriptor]) -> Result<()> {
        let has_terminal = |all: &[Descriptor]| all.contains(&Descriptor::Terminal);
        if has_terminal(now) != has_terminal(then) {
            let problem =
                format!("it was {} at the checkpoint, and must stay so", has_terminal(then));
            return Err(Error::invalid("process.terminal", problem));
        }
        let stdout = self.outputs.iter().find(|(id, _)| *id == 1).map(|(_, fd)| fd.try_clone());
        if let Some(copy) = stdout.filter(|_| now.get(2) == Some(&Descriptor::Stdout)) {
            self.outputs.push((2, copy.cannot("copy stdout")?));
        }
        for (ends, own) in
            [(&mut self.inputs, Descriptor::Input), (&mut self.outputs, Descriptor::Output)]
        {
            let is = |id: u16, kinds: &[Descriptor]| {
                then.get(usize::from(id)).is_some_and(|kind| kinds.contains(kind))
            };
            ends.retain(|(id, _)| {
                is(*id, &[own, Descriptor::Duplex, Descriptor::Terminal, Descriptor::Lifeline])
            });
            for id in (0..3 + MAX_PRESERVED as u16).filter(|&id| is(id, &[own, Descriptor::Duplex]))
            {
                if ends.iter().all(|(other, _)| *other != id) {
                    ends.push((id, process::open_null().cannot("open /dev/null")?.into()));
                }
            }
        }
        Ok(())
    }

    /// The guest's terminal does the line editing and echoing, so ours is raw.
    fn make_terminal(&mut self, socket: &Path, size: WindowSize) -> Result<()> {
        let open = || -> io::Result<_> {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = pty::openpt(flags)?;
            pty::unlockpt(&master)?;
            let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
            let mut modes = termios::tcgetattr(&slave)?;
            modes.make_raw();
            termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
            size.apply(&master)?;
            Ok((master, slave.try_clone()?, slave.try_clone()?, slave))
        };
        let (master, input, output, window) =
            open().cannot("allocate a terminal from /dev/ptmx")?;
        send_terminal(socket, &master).cannot(format_args!("send the terminal to {socket:?}"))?;
        *self = Self {
            inputs: vec![(0, input)],
            outputs: vec![(1, output)],
            window: Some(window),
            owns_window: true,
        };
        Ok(())
    }

    fn borrow_terminal(&mut self) -> io::Result<()> {
        self.inputs.push((0, io::stdin().as_fd().try_clone_to_owned()?));
        self.outputs.push((1, io::stdout().as_fd().try_clone_to_owned()?));
        let standard = (0..3).filter_map(|number| sys::inherited(number).ok()?);
        self.window = standard.into_iter().find(|fd| termios::isatty(fd));
        Ok(())
    }

    fn inherit(&mut self, number: u16) -> Result<Descriptor> {
        let action = format!("pass on descriptor {number}");
        let Some(fd) = sys::inherited(number.into()).cannot(&action)? else {
            return Ok(Descriptor::Closed);
        };
        let status = rustix::fs::fstat(&fd).cannot(&action)?;
        let kind = FileType::from_raw_mode(status.st_mode);
        if kind == FileType::CharacterDevice && status.st_rdev == rustix::fs::makedev(1, 3) {
            return Ok(Descriptor::Null);
        }
        if kind == FileType::Directory || rustix::net::sockopt::socket_acceptconn(&fd) == Ok(true) {
            let reason = "only a stream of bytes can cross into a VM";
            return Err(Error::unsupported(
                format!("descriptor {number}"),
                reason,
                "use a volume or a published port",
            ));
        }
        let is_same = |(id, other): &(u16, OwnedFd)| {
            *id == 1
                && rustix::fs::fstat(other)
                    .is_ok_and(|o| (o.st_dev, o.st_ino) == (status.st_dev, status.st_ino))
        };
        let access = rustix::fs::fcntl_getfl(&fd).cannot(&action)? & OFlags::ACCMODE;
        let descriptor = match number {
            0 => Descriptor::Input,
            2 if self.outputs.iter().any(is_same) => return Ok(Descriptor::Stdout),
            1 | 2 => Descriptor::Output,
            _ if access == OFlags::RDONLY => Descriptor::Input,
            _ if access == OFlags::WRONLY => Descriptor::Output,
            _ => Descriptor::Duplex,
        };
        if descriptor != Descriptor::Output {
            self.inputs.push((number, fd.try_clone().cannot(&action)?));
        }
        if descriptor != Descriptor::Input {
            self.outputs.push((number, fd));
        }
        Ok(descriptor)
    }

    pub(super) fn raw_fds(&self) -> impl Iterator<Item = RawFd> {
        self.inputs
            .iter()
            .chain(&self.outputs)
            .map(|(_, fd)| fd)
            .chain(&self.window)
            .map(AsRawFd::as_raw_fd)
    }

    /// As the terminal's session leader, the stand-in hears of its resizing and its hang-up. Its
    /// stderr goes there too, because containerd waits for the command's own to be closed.
    pub(super) fn take_terminal(&self) -> Result<()> {
        let Some(terminal) = self.window.as_ref().filter(|_| self.owns_window) else {
            return Ok(());
        };
        rustix::process::ioctl_tiocsctty(terminal)
            .and_then(|()| rustix::stdio::dup2_stderr(terminal))
            .cannot("take the terminal")
    }

    /// Returns the inputs, and the terminal whose size counts.
    pub(super) fn attach_outputs(
        self,
        streams: &Arc<Streams>,
    ) -> (Vec<(u16, OwnedFd)>, Option<OwnedFd>) {
        self.outputs.into_iter().for_each(|(id, fd)| streams.add_sink(id, fd));
        (self.inputs, self.window)
    }
}

fn send_terminal(socket: &Path, master: &OwnedFd) -> io::Result<()> {
    let engine = paths::by_short_path(socket, |path| UnixStream::connect(path))?;
    let fds = [master.as_fd()];
    let mut space = [mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    let name = io::IoSlice::new(b"/dev/ptmx");
    Ok(rustix::net::sendmsg(engine, &[name], &mut control, SendFlags::NOSIGNAL).map(drop)?)
}
