//! Carries bytes between a program's socket and the host's, a thread each way.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;

use pvisor_protocol::net::{Kind, records, socket};
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};

/// The vsock device has room for 2048 connections, and exec sessions must still find some.
pub const MAX_STREAMS: usize = 1536;

#[derive(Default)]
pub struct Traffic {
    streams: AtomicUsize,
    /// Streams that have not passed on the end of a program's output.
    pub sending: AtomicUsize,
    /// Grows with every byte for the host.
    pub sent: AtomicUsize,
}

/// Room for one stream.
pub struct Ticket<'a>(&'a Traffic);

impl Traffic {
    pub fn admit(&self) -> Result<Ticket<'_>, Errno> {
        let before = self.streams.fetch_add(1, Relaxed);
        Some(Ticket(self)).filter(|_| before < MAX_STREAMS).ok_or(Errno::NOBUFS)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.0.streams.fetch_sub(1, Relaxed);
    }
}

struct End {
    socket: OwnedFd,
    /// Whether it has been told that nothing more will come.
    told: AtomicBool,
}

/// Returns when both directions have ended.
pub fn carry(ticket: Ticket<'_>, local: OwnedFd, kind: Kind, far: OwnedFd) {
    if kind != Kind::Stream {
        let _ = records::relay(local.as_fd(), kind, &UnixStream::from(far));
        return;
    }
    let traffic = ticket.0;
    let [local, far] = [local, far].map(|socket| End { socket, told: AtomicBool::new(false) });
    traffic.sending.fetch_add(1, Relaxed);
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(super::STACK);
        if thread.spawn_scoped(scope, || copy(&far, &local, &AtomicUsize::new(0))).is_ok() {
            copy(&local, &far, &traffic.sent);
        }
        traffic.sending.fetch_sub(1, Relaxed);
    });
}

fn copy(from: &End, to: &End, counter: &AtomicUsize) {
    let mut buffer = Vec::with_capacity(64 << 10);
    let gone = loop {
        buffer.clear();
        match retry_on_intr(|| {
            net::recv(&from.socket, spare_capacity(&mut buffer), RecvFlags::empty())
        }) {
            // vsock has no reset, but a peer that has only finished sending can still be sent to.
            Ok((0, _)) => {
                let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
                break net::send(&from.socket, &[], flags) == Err(Errno::PIPE)
                    && !from.told.load(SeqCst);
            }
            Ok(_) if send_all(&to.socket, &buffer).is_ok() => {
                counter.fetch_add(buffer.len(), Relaxed)
            }
            Ok(_) => {
                let _ = net::shutdown(&from.socket, Shutdown::Read);
                return;
            }
            Err(_) => break true,
        };
    };
    to.told.store(true, SeqCst);
    if gone {
        socket::abort(&to.socket);
    }
    // Ending the other direction's read leads to the close, which for TCP is then a reset.
    let _ = net::shutdown(&to.socket, if gone { Shutdown::Read } else { Shutdown::Write });
}

fn send_all(socket: &OwnedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| net::send(socket, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}
