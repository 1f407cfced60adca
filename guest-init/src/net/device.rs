//! `/dev/pvisor-relay`. The definitions mirror `net/core/pvisor_relay.c` of the kernel's patches.

use std::fs::File;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd};

use pvisor_protocol::net::socket::{canonical, set_option};
use pvisor_protocol::net::{Binding, Kind, User};
use rustix::io::{Errno, retry_on_intr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::sys::check;

/// UDP's segmentation offload sends no more than this at once.
pub const LARGEST_EVENT: usize = size_of::<RawEvent>() + (64 << 10) + UDP_HEADER;
const UDP_HEADER: usize = 8;

const SET_LISTENER: libc::Ioctl = 0x70e0;
const SET_REMOTE: libc::Ioctl = 0x70e1;

const BIND: u16 = 1;
const LISTEN: u16 = 2;
const CLOSE: u16 = 3;
const PACKET: u16 = 4;
const UNIX_BIND: u16 = 5;
const UNIX_CONNECT: u16 = 6;

const IPV6: u16 = 1;
const IPV6_ONLY: u16 = 2;
const REUSE: u16 = 4;

/// Marks a socket's packets as the relay's own, which the kernel does not hand back.
#[derive(Clone, Copy)]
pub enum Mark {
    /// For a program's socket.
    Local = 0x7076_0001,
    /// A SYN for the relay's listener.
    Accept = 0x7076_0002,
}

impl Mark {
    pub fn apply(self, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        set_option(socket, libc::SOL_SOCKET, libc::SO_PRIORITY, self as i32)
    }
}

#[derive(FromBytes)]
#[repr(C)]
struct RawEvent {
    question: u64,
    socket: u64,
    inode: u64,
    device: u32,
    uid: u32,
    gid: u32,
    kind: u16,
    socket_type: u16,
    flags: u16,
    segment_size: u16,
    source_port: u16,
    port: u16,
    source: [u8; 16],
    address: [u8; 16],
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct RawAnswer {
    question: u64,
    socket: u64,
    error: i32,
    fd: i32,
}

/// A program waits for the reply to each `question`.
pub enum Event<'a> {
    Bind {
        question: u64,
        binding: Binding,
        listen: bool,
    },
    Closed(u64),
    Syn {
        from: SocketAddr,
        to: SocketAddr,
        segment: &'a [u8],
    },
    /// One datagram for each `size` bytes.
    Datagrams {
        from: SocketAddr,
        to: SocketAddr,
        data: &'a [u8],
        size: usize,
    },
    Unix {
        question: u64,
        file: SocketFile,
        call: UnixCall<'a>,
    },
}

#[derive(Clone, Copy)]
pub struct SocketFile {
    pub device: u64,
    pub inode: u64,
}

pub enum UnixCall<'a> {
    Bind { socket: u64, kind: Kind, path: &'a [u8] },
    Listen { socket: u64 },
    Connect { kind: Kind, user: User },
}

pub enum Reply<'a> {
    Done,
    Failed(i32),
    /// A socket file leads to a program's socket with this number.
    Reported(u64),
    /// A socket file leads to this socket.
    Socket(BorrowedFd<'a>),
}

pub struct Device(File);

impl Device {
    /// The device serves the caller's network namespace.
    pub fn open() -> io::Result<Self> {
        File::options().read(true).write(true).open("/dev/pvisor-relay").map(Self)
    }

    /// Tells whether routes lead other machines' addresses to the loopback device.
    pub fn set_remote(&self, remote: bool) -> io::Result<()> {
        self.control(SET_REMOTE, remote.into())
    }

    pub fn set_listener(&self, listener: BorrowedFd<'_>) -> io::Result<()> {
        self.control(SET_LISTENER, listener.as_raw_fd().into())
    }

    fn control(&self, request: libc::Ioctl, value: libc::c_long) -> io::Result<()> {
        // SAFETY: both requests take a number, not a pointer.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, value) }.into()).map(drop)
    }

    pub fn next<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Event<'a>> {
        let length = loop {
            match retry_on_intr(|| rustix::io::read(&self.0, &mut *buffer)) {
                // A packet that no socket could have sent, now dropped.
                Err(Errno::MSGSIZE) => {}
                other => break other?,
            }
        };
        let (raw, data) =
            RawEvent::read_from_prefix(&buffer[..length]).map_err(|_| Errno::BADMSG)?;
        let RawEvent { question, socket, .. } = raw;
        let kind = match raw.socket_type.into() {
            libc::SOCK_STREAM => Kind::Stream,
            libc::SOCK_SEQPACKET => Kind::Sequenced,
            _ => Kind::Datagram,
        };
        let address = SocketAddr::from((Ipv6Addr::from(raw.address), raw.port));
        let from = canonical(SocketAddr::from((Ipv6Addr::from(raw.source), raw.source_port)));
        let to = canonical(address);
        let file = SocketFile { device: raw.device.into(), inode: raw.inode };
        let unix = |call| Event::Unix { question, file, call };
        Ok(match raw.kind {
            LISTEN if raw.port == 0 => unix(UnixCall::Listen { socket }),
            BIND | LISTEN => {
                let [v6, v6_only, reuse] = [IPV6, IPV6_ONLY, REUSE].map(|bit| raw.flags & bit != 0);
                let address = if v6 { address } else { to };
                let binding = Binding { socket, kind, address, v6_only, reuse };
                Event::Bind { question, binding, listen: raw.kind == LISTEN }
            }
            CLOSE => Event::Closed(socket),
            PACKET if kind == Kind::Stream => Event::Syn { from, to, segment: data },
            PACKET => {
                let data = data.get(UDP_HEADER..).unwrap_or_default();
                let size = if raw.segment_size == 0 { data.len() } else { raw.segment_size.into() };
                Event::Datagrams { from, to, data, size }
            }
            UNIX_BIND => unix(UnixCall::Bind { socket, kind, path: data }),
            UNIX_CONNECT => {
                unix(UnixCall::Connect { kind, user: User { uid: raw.uid, gid: raw.gid } })
            }
            _ => return Err(Errno::BADMSG.into()),
        })
    }

    /// Returns false if the program has been killed meanwhile.
    pub fn try_reply(&self, question: u64, reply: Reply<'_>) -> bool {
        let mut raw = RawAnswer { question, socket: 0, error: 0, fd: -1 };
        match reply {
            Reply::Done => {}
            Reply::Failed(errno) => raw.error = errno,
            Reply::Reported(socket) => raw.socket = socket,
            Reply::Socket(socket) => raw.fd = socket.as_raw_fd(),
        }
        rustix::io::write(&self.0, raw.as_bytes()).is_ok()
    }

    pub fn reply(&self, question: u64, reply: Reply<'_>) {
        self.try_reply(question, reply);
    }
}

/// The abstract name at which this process reaches a program's unix socket.
pub fn name_of(socket: u64) -> Vec<u8> {
    [&b"relay"[..], &socket.to_ne_bytes()].concat()
}
