//! Connections on their way to the guest. Once spliced to a vsock port, a stream is the VM's.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use pvisor_protocol::net::{Answer, Arrival, Kind, ToGuest, records, socket};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, SocketFlags, sockopt};

use crate::session::{Session, Source};

const MAX_DIALS: usize = 512;
/// Further connections wait in their listener's backlog.
const MAX_ARRIVALS: usize = 64;
const MAX_POSTPONED: usize = 4096;
/// Each takes two threads.
const MAX_RECORD_RELAYS: usize = 64;

struct Dial {
    socket: OwnedFd,
    question: u64,
    vsock_port: u32,
}

#[derive(Default)]
pub struct Streams {
    dials: BTreeMap<u64, Dial>,
    arrivals: BTreeMap<u64, (OwnedFd, Kind)>,
    /// Listeners that may have connections left. They are watched by edge, so no event will say so.
    postponed: BTreeSet<Source>,
    /// Each running relay of records holds a clone.
    record_relays: Arc<()>,
    any_spliced: bool,
}

/// The program's own socket does the batching, and its keep-alive probes end in the guest.
pub fn tune(socket: impl AsFd) -> Result<(), Errno> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)
}

impl Streams {
    pub fn dial(
        &mut self,
        session: &mut Session,
        question: u64,
        to: SocketAddr,
        vsock_port: u32,
    ) -> Result<(), Errno> {
        let socket = socket::open(socket::family(to), Kind::Stream, SocketFlags::NONBLOCK)?;
        tune(&socket)?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(errno),
        }
        if self.dials.len() >= MAX_DIALS
            && let Some((_, oldest)) = self.dials.pop_first()
        {
            session.answer(oldest.question, Err(Errno::TIMEDOUT));
        }
        let number = session.number();
        session.watch(&socket, Source::Dial(number), EventFlags::OUT)?;
        self.dials.insert(number, Dial { socket, question, vsock_port });
        Ok(())
    }

    pub fn finish_dial(&mut self, session: &mut Session, number: u64) {
        let Some(Dial { socket, question, vsock_port }) = self.dials.remove(&number) else {
            return;
        };
        session.unwatch(&socket);
        // A socket can reach itself, when its ephemeral port is the one that it dials.
        let outcome = match (net::getpeername(&socket), net::getsockname(&socket)) {
            (Ok(Some(peer)), Ok(own)) if peer != own => {
                if let (Some(guard), Ok(peer)) = (session.machine.guard(), peer.try_into()) {
                    guard.follow(&socket, peer);
                }
                self.splice(session, socket, Kind::Stream, vsock_port).map(|()| Answer::Done)
            }
            _ => Err(sockopt::socket_error(&socket).flatten().err().unwrap_or(Errno::CONNREFUSED)),
        };
        session.answer(question, outcome);
    }

    /// Offers the guest what waits on `listener`. `describe` gives up on a peer that has left.
    pub fn accept(
        &mut self,
        session: &mut Session,
        source: Source,
        listener: &OwnedFd,
        describe: impl Fn(&OwnedFd) -> Option<Arrival>,
    ) {
        while self.arrivals.len() < MAX_ARRIVALS {
            match net::accept_with(listener, SocketFlags::CLOEXEC) {
                Ok(stream) => {
                    if let Some(arrival) = describe(&stream) {
                        self.offer(session, stream, arrival);
                    }
                }
                Err(Errno::CONNABORTED) => {}
                Err(Errno::AGAIN | Errno::INVAL) => return,
                Err(_) => break,
            }
        }
        self.postponed.insert(source);
        // A guest that opens and closes listeners without ever answering must not grow this.
        if self.postponed.len() > MAX_POSTPONED {
            self.postponed.pop_first();
        }
    }

    pub fn any_spliced(&self) -> bool {
        self.any_spliced
    }

    pub fn has_room(&self) -> bool {
        self.arrivals.len() < MAX_ARRIVALS
    }

    pub fn offer(&mut self, session: &mut Session, stream: OwnedFd, arrival: Arrival) {
        let kind = if let Arrival::Unix { kind, .. } = arrival { kind } else { Kind::Stream };
        let number = session.number();
        self.arrivals.insert(number, (stream, kind));
        session.send(ToGuest::Accepted(number, arrival));
    }

    /// Returns the listeners that should be served again.
    pub fn deliver(
        &mut self,
        session: &Session,
        number: u64,
        port: Option<u32>,
    ) -> BTreeSet<Source> {
        match (self.arrivals.remove(&number), port) {
            // If this fails the peer sees the connection close, and the guest stops waiting.
            (Some((stream, kind)), Some(port)) => drop(self.splice(session, stream, kind, port)),
            (Some((stream, _)), None) => socket::abort(stream),
            (None, _) => {}
        }
        std::mem::take(&mut self.postponed)
    }

    pub fn splice(
        &mut self,
        session: &Session,
        fd: OwnedFd,
        kind: Kind,
        port: u32,
    ) -> Result<(), Errno> {
        self.any_spliced = true;
        if kind == Kind::Stream {
            session.machine.connect(port, fd);
            return Ok(());
        }
        if Arc::strong_count(&self.record_relays) > MAX_RECORD_RELAYS {
            return Err(Errno::NOBUFS);
        }
        rustix::io::ioctl_fionbio(&fd, false)?;
        let (stream, far) = UnixStream::pair().map_err(|error| socket::errno(&error))?;
        let counted = self.record_relays.clone();
        let relay = move || {
            let _ = records::relay(fd.as_fd(), kind, &stream);
            drop(counted);
        };
        std::thread::Builder::new()
            .name("records".into())
            .spawn(relay)
            .map_err(|_| Errno::NOBUFS)?;
        session.machine.connect(port, far.into());
        Ok(())
    }
}
