//! An egress policy on a guest's relays. With one, no interface is tapped, so all passes here.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use pvisor_protocol::net::{Datagram, ToGuest};
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;

use crate::egress::{Guard, Protocol};
use crate::session::{Session, Source};

const IDLE: Duration = Duration::from_secs(5);

pub struct Warden {
    pub guard: Arc<Guard>,
    /// Answers come from other threads, which then ring.
    answers: (mpsc::Sender<Datagram>, mpsc::Receiver<Datagram>),
    bell: Arc<OwnedFd>,
}

impl Warden {
    pub fn new(session: &Session, guard: Arc<Guard>) -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        session.watch(&bell, Source::Names, EventFlags::IN)?;
        Ok(Self { guard, answers: mpsc::channel(), bell: Arc::new(bell) })
    }

    pub fn permit(&self, protocol: Protocol, to: SocketAddr) -> Result<(), Errno> {
        self.guard.permit(protocol, to).then_some(()).ok_or(Errno::CONNREFUSED)
    }

    pub fn resolve(&self, Datagram { from, to, data }: Datagram) {
        let (answers, bell) = (self.answers.0.clone(), self.bell.clone());
        self.guard.answer_datagram(data, move |data| {
            let _ = answers.send(Datagram { from: to, to: from, data });
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        });
    }

    /// The guest's end of a connection to the name server.
    pub fn name_server(&self) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(IDLE))?;
        ours.set_write_timeout(Some(IDLE))?;
        self.guard.answer_stream(ours);
        Ok(theirs.into())
    }

    pub fn deliver_answers(&self, session: &mut Session) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        self.answers.1.try_iter().for_each(|answer| session.send(ToGuest::Datagram(answer)));
    }
}
