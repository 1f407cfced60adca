//! A socket that QEMU connects to, for its network device, which refuses an inherited one.
//!
//! The address is abstract, so it needs no directory. Others can reach it too, and are turned away.

use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::socket_peercred;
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
            if socket_peercred(&stream).is_ok_and(|peer| peer.pid == qemu) {
                return Ok(Some(stream));
            }
        }
    }
}
