//! A process's streams: containerd's FIFOs, a file or a logging program, and perhaps a terminal.
//!
//! Without a terminal, the stand-in writes straight to their destination.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use containerd_shim::{Error, Result};
use crossbeam_channel::{Receiver, bounded};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::termios::{Winsize, tcsetwinsize};
use tempfile::TempDir;

use crate::Context;
use crate::logger::Logger;

/// How long containerd's client gets to open its end of a FIFO.
const READER_PATIENCE: Duration = Duration::from_secs(30);
/// How long a terminal's last output gets to reach its reader.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);
const SOCKET: &str = "socket";

/// The streams as containerd names them. An empty name is no stream.
#[derive(Clone)]
pub struct Names {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

/// What `pvisor` is given for a new process.
pub struct Wiring {
    streams: [Option<OwnedFd>; 3],
    console_socket: Option<PathBuf>,
}

impl Wiring {
    pub fn apply(self, command: &mut Command) {
        let [stdin, stdout, stderr] = self.streams.map(|fd| fd.map_or(Stdio::null(), Stdio::from));
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        if let Some(socket) = self.console_socket {
            command.arg("--console-socket").arg(socket);
        }
    }
}

/// The shim's share of a process's streams.
#[derive(Default)]
pub struct Streams {
    /// A writer of the input FIFO, so that the input outlasts its clients until it is closed.
    input_holder: Option<OwnedFd>,
    /// A reader of each output FIFO, so that the output waits while containerd restarts.
    output_holders: Vec<OwnedFd>,
    /// Where the input goes, and a terminal's output, until they are connected.
    input: Option<OwnedFd>,
    screen: Option<OwnedFd>,
    console: Option<(UnixListener, TempDir)>,
    terminal: Option<File>,
    /// Disconnects when the terminal's output has been copied.
    copying: Option<Receiver<()>>,
    logger: Option<Logger>,
}

impl Streams {
    pub fn open(names: &Names, bundle: &Path, namespace: &str, id: &str) -> Result<(Self, Wiring)> {
        let mut ours = Self::default();
        let [stdout, stderr] = ours.open_outputs(names, namespace, id)?;
        if names.terminal {
            let (listener, dir) = listen(bundle).cannot(format_args!("listen in {bundle:?}"))?;
            let console_socket = Some(dir.path().join(SOCKET));
            (ours.console, ours.screen) = (Some((listener, dir)), stdout);
            return Ok((ours, Wiring { streams: Default::default(), console_socket }));
        }
        let pipe = (!names.stdin.is_empty()).then(io::pipe).transpose().cannot("make a pipe")?;
        let (stdin, input) = pipe.map(|(reader, writer)| (reader.into(), writer.into())).unzip();
        ours.input = input;
        Ok((ours, Wiring { streams: [stdin, stdout, stderr], console_socket: None }))
    }

    fn open_outputs(
        &mut self,
        names: &Names,
        namespace: &str,
        id: &str,
    ) -> Result<[Option<OwnedFd>; 2]> {
        let uri = &names.stdout;
        let (scheme, rest) = uri.split_once("://").filter(|_| !uri.starts_with('/')).unzip();
        let rest = rest.unwrap_or_default();
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let path: Vec<u8> = percent_encoding::percent_decode_str(path).collect();
        let path = Path::new(OsStr::from_bytes(&path));
        let both = match scheme {
            None | Some("fifo") => {
                let stderr = if names.terminal { "" } else { &names.stderr };
                return Ok([self.open_fifo(uri)?, self.open_fifo(stderr)?]);
            }
            Some("file") => append_to(path).cannot(format_args!("open the log file {path:?}"))?,
            Some("binary") => {
                let started = Logger::start(path, query, namespace, id);
                let (logger, both) = started.cannot(format_args!("start the logger {path:?}"))?;
                self.logger = Some(logger);
                both
            }
            Some(_) => {
                let problem = format!("cannot log to {uri:?}: use a FIFO, file:// or binary://");
                return Err(Error::InvalidArgument(problem));
            }
        };
        Ok(both.map(Some))
    }

    fn open_fifo(&mut self, name: &str) -> Result<Option<OwnedFd>> {
        if name.is_empty() {
            return Ok(None);
        }
        // A reader that came after a short process had ended would wait for a writer for ever.
        let deadline = Instant::now() + READER_PATIENCE;
        let writer = loop {
            match open_fifo(name, OFlags::WRONLY) {
                Err(Errno::NXIO) if Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(2))
                }
                opened => break opened,
            }
        };
        let both = writer.and_then(|writer| Ok((writer, open_fifo(name, OFlags::RDONLY)?)));
        let (writer, holder) =
            both.cannot(format_args!("open the FIFO {name:?} while it has a reader"))?;
        // A process has exited only once its output is in here.
        let _ = rustix::pipe::fcntl_setpipe_size(&writer, 1 << 20);
        self.output_holders.push(holder);
        Ok(Some(writer))
    }

    /// Starts copying, now that the process exists. Clients cannot close an input any earlier, so
    /// they must not get to its end any earlier.
    pub fn connect(&mut self, names: &Names) -> Result<()> {
        if let Some((listener, _dir)) = self.console.take() {
            let receive = || {
                let terminal = receive_terminal(&listener)?;
                io::Result::Ok((terminal.try_clone()?, terminal.try_clone()?, terminal))
            };
            let (keys, mut screen, terminal) = receive().cannot("receive the terminal")?;
            let mut output: Box<dyn io::Write + Send> = match self.screen.take() {
                Some(output) => Box::new(File::from(output)),
                None => Box::new(io::sink()),
            };
            let (copying, copied) = bounded(0);
            let copy = move || drop((io::copy(&mut screen, &mut output), output, copying));
            thread::Builder::new().spawn(copy).cannot("start a thread")?;
            (self.input, self.terminal, self.copying) =
                (Some(keys.into()), Some(terminal), Some(copied));
        }
        if let Some(input) = self.input.take().filter(|_| !names.stdin.is_empty()) {
            let open = |access| {
                open_fifo(&names.stdin, access).cannot(format_args!("open {:?}", names.stdin))
            };
            let mut source = File::from(open(OFlags::RDONLY)?);
            self.input_holder = Some(open(OFlags::WRONLY)?);
            let copy = move || drop(copy_plainly(&mut source, &mut input.into()));
            thread::Builder::new().spawn(copy).cannot("start a thread")?;
        }
        Ok(())
    }

    pub fn close_input(&mut self) {
        self.input_holder = None;
    }

    pub fn resize(&self, columns: u32, rows: u32) -> Result<()> {
        let fit = |count| u16::try_from(count).unwrap_or(u16::MAX);
        let size = Winsize { ws_col: fit(columns), ws_row: fit(rows), ws_xpixel: 0, ws_ypixel: 0 };
        self.terminal
            .iter()
            .try_for_each(|terminal| tcsetwinsize(terminal, size))
            .cannot("resize the terminal")
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.copying.iter().for_each(|copying| _ = copying.recv_timeout(DRAIN_PATIENCE));
    }
}

/// Between two files `io::copy` would splice, which locks the FIFO while a terminal is full.
fn copy_plainly(from: &mut dyn io::Read, to: &mut File) -> io::Result<u64> {
    io::copy(from, to)
}

/// Never waits, but its reads and writes do.
fn open_fifo(name: &str, access: OFlags) -> rustix::io::Result<OwnedFd> {
    let path = name.trim_start_matches("fifo://");
    let fifo = rustix::fs::open(path, access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    rustix::fs::fcntl_setfl(&fifo, OFlags::empty()).map(|()| fifo)
}

fn append_to(path: &Path) -> io::Result<[OwnedFd; 2]> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::options().create(true).append(true).open(path)?;
    Ok([file.try_clone()?.into(), file.into()])
}

fn listen(bundle: &Path) -> io::Result<(UnixListener, TempDir)> {
    let dir = TempDir::new_in(bundle)?;
    // A bundle's path is too long for a socket's address.
    let held = File::open(&dir)?;
    let listener = UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET}", held.as_raw_fd()))?;
    listener.set_nonblocking(true)?;
    Ok((listener, dir))
}

fn receive_terminal(listener: &UnixListener) -> io::Result<File> {
    let (sender, _) = listener.accept()?;
    let (mut name, mut space) =
        ([0; 64], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        sender,
        &mut [IoSliceMut::new(&mut name)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    let terminal = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    Ok(terminal.ok_or(io::ErrorKind::InvalidData)?.into())
}
