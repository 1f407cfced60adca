//! Socket calls that both relays make.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use super::{Kind, User};

pub fn open(family: AddressFamily, kind: Kind, flags: SocketFlags) -> Result<OwnedFd, Errno> {
    let kind = match kind {
        Kind::Stream => SocketType::STREAM,
        Kind::Datagram => SocketType::DGRAM,
        Kind::Sequenced => SocketType::SEQPACKET,
    };
    net::socket_with(family, kind, flags | SocketFlags::CLOEXEC, None)
}

pub fn family(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

/// `address` with IPv4 no longer mapped into IPv6.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

pub fn errno(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

/// For the integer options that `rustix` lacks.
pub fn set_option(socket: impl AsFd, level: i32, name: i32, value: i32) -> Result<(), Errno> {
    let (fd, length) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the kernel reads `length` bytes of `value`.
    let result = unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), length) };
    if result < 0 { Err(errno(&io::Error::last_os_error())) } else { Ok(()) }
}

/// Makes the close of a TCP socket a reset.
pub fn abort(socket: impl AsFd) {
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}

/// Runs `connect` so that the listener sees `user` as its peer. File access stays the caller's,
/// because whoever asked has passed that check already, with groups that are not known here.
pub fn connect_as(user: User, connect: impl FnOnce() -> Result<(), Errno>) -> Result<(), Errno> {
    let own = (geteuid(), getegid());
    if (user.uid, user.gid) == (own.0.as_raw(), own.1.as_raw()) {
        return connect();
    }
    // To the kernel this id means "leave as it is".
    if user.uid == u32::MAX || user.gid == u32::MAX {
        return Err(Errno::ACCESS);
    }
    let changed = set_thread_res_gid(None, Gid::from_raw(user.gid), None)
        .and_then(|()| set_thread_res_uid(None, Uid::from_raw(user.uid), None));
    // SAFETY: the call takes no pointers, and changes this thread only.
    unsafe { libc::setfsuid(own.0.as_raw()) };
    let result = changed.map_err(|_| Errno::ACCESS).and_then(|()| connect());
    set_thread_res_uid(None, own.0, None)?;
    set_thread_res_gid(None, own.1, None)?;
    result
}
