//! A socket that QEMU connects to, for its network device, which refuses an inherited one.
//!
//! The address is abstract, so it needs no directory. Others can reach it too, and are turned away.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Pid;
use rustix::rand::{GetRandomFlags, getrandom};

pub struct Rendezvous {
    pub name: String,
    listener: UnixListener,
}

impl Rendezvous {
    pub fn new() -> io::Result<Self> {
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty())?;
        let name = format!("pvisor-{:032x}", u128::from_ne_bytes(random));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        Ok(Self { name, listener })
    }

    /// The connection from `qemu`, or `None` if the socket `lifeline` hangs up first.
    pub fn accept(self, qemu: Pid, lifeline: impl AsFd) -> io::Result<Option<UnixStream>> {
        loop {
            let mut fds = [
                PollFd::new(&self.listener, PollFlags::IN),
                PollFd::new(&lifeline, PollFlags::empty()),
            ];
            rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
            if !fds[1].revents().is_empty() {
                return Ok(None);
            }
            let (stream, _) = self.listener.accept()?;
            if peer_pid(&stream) == Some(qemu) {
                return Ok(Some(stream));
            }
        }
    }
}

/// `None` for a peer outside our pid namespace, which rustix's `UCred` cannot represent.
fn peer_pid(stream: &UnixStream) -> Option<Pid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut len) = (stream.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes to `peer`. A failure leaves the pid zero.
    unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    Pid::from_raw(peer.pid)
}
