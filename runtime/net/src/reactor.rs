//! The namespace's thread.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use pvisor_protocol::net::socket::errno;
use pvisor_protocol::net::{Answer, Binding, Datagram, Kind, Question, ToGuest, ToHost};
use pvisor_protocol::printable;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use crate::egress::{DNS_PORT, Protocol};
use crate::links::Links;
use crate::mirrors::Mirrors;
use crate::session::{Session, Source};
use crate::streams::Streams;
use crate::udp::Flows;
use crate::unix::UnixSockets;
use crate::warden::Warden;
use crate::{Error, Machine, Namespace, Waiter};

/// How many of the guest's complaints about entries are logged, ever.
const MAX_WARNINGS: usize = 32;
/// The longest that the guest may take over its last data.
const LINGER: Duration = Duration::from_secs(10);

struct Reactor {
    session: Session,
    links: Links,
    mirrors: Mirrors,
    streams: Streams,
    flows: Flows,
    unix: UnixSockets,
    warden: Option<Warden>,
    private: bool,
    /// Whether the guest has accepted the session.
    opened: bool,
    /// Whether the guest is working on a layout. Changes meanwhile are sent as one.
    configuring: bool,
    /// Waiters for the layout that the guest is working on, and for the one after it.
    waiting: Vec<Waiter>,
    waiting_next: Vec<Waiter>,
    warnings: usize,
    /// When the thread ends, once the namespace has been given up.
    deadline: Option<Instant>,
}

/// Returns when `waiters` is closed.
pub fn run(
    machine: Arc<dyn Machine>,
    namespace: Namespace,
    container: String,
    bell: &OwnedFd,
    waiters: &Receiver<Waiter>,
) -> Result<(), Error> {
    let session = Session::open(machine, container).map_err(Error::during("reach the guest"))?;
    // SAFETY: this parts the working directory and umask from other threads', not the descriptors.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }
        .map_err(Error::during("give the network's thread a directory of its own"))?;
    if let Namespace::Private(fd) | Namespace::Lent(fd) = &namespace {
        rustix::thread::move_into_link_name_space(fd.as_fd(), Some(LinkNameSpaceType::Network))
            .map_err(Error::during("enter the container's network namespace"))?;
    }
    let private = matches!(namespace, Namespace::Private(_));
    let links = Links::new(&session, private).map_err(Error::during("open a netlink socket"))?;
    session.watch(bell, Source::Bell, EventFlags::IN).map_err(Error::during("watch an eventfd"))?;
    let warden = session.machine.guard().map(|guard| Warden::new(&session, guard)).transpose();
    let warden = warden.map_err(Error::during("make an eventfd"))?;
    let mut reactor = Reactor {
        session,
        links,
        mirrors: Mirrors::default(),
        streams: Streams::default(),
        flows: Flows::default(),
        unix: UnixSockets::default(),
        warden,
        private,
        opened: false,
        configuring: false,
        waiting: Vec::new(),
        waiting_next: Vec::new(),
        warnings: 0,
        deadline: None,
    };
    reactor.serve(bell, waiters).inspect_err(|error| {
        if reactor.opened && reactor.deadline.is_none() {
            reactor.session.machine.warn(&format!("the container has lost its network: {error}"));
        }
        for waiter in reactor.waiting.iter().chain(&reactor.waiting_next) {
            let _ = waiter.send(Err(error.clone()));
        }
    })
}

impl Reactor {
    fn serve(&mut self, bell: &OwnedFd, waiters: &Receiver<Waiter>) -> Result<(), Error> {
        while self.deadline.is_none_or(|deadline| Instant::now() < deadline) {
            self.configure()?;
            // A guest that has hung up may have said why, which the next read finds.
            match self.session.flush() {
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
                other => other.map_err(Error::during("write to the guest's relay"))?,
            }
            let left = self.deadline.map(|at| at.saturating_duration_since(Instant::now()));
            let ready = self.session.wait(left.or(self.flows.expire()));
            for source in ready.map_err(Error::during("wait for network events"))? {
                match source {
                    Source::Bell => {
                        let _ = rustix::io::read(bell, &mut [0; 8]);
                        loop {
                            match waiters.try_recv() {
                                Ok(waiter) => self.waiting_next.push(waiter),
                                Err(TryRecvError::Empty) => break,
                                Err(TryRecvError::Disconnected) => break self.finish(),
                            }
                        }
                        self.links.notice();
                    }
                    Source::Guest => self.listen_to_guest()?,
                    Source::Netlink => self.links.notice(),
                    other => self.serve_socket(other),
                }
            }
        }
        Ok(())
    }

    /// Lets the guest send what its programs have left in their sockets.
    fn finish(&mut self) {
        let used = self.links.reaches_out() || self.streams.any_spliced();
        self.deadline = Some(Instant::now() + if used { LINGER } else { Duration::ZERO });
        self.session.send(ToGuest::Finish);
    }

    fn configure(&mut self) -> Result<(), Error> {
        if !self.configuring {
            self.waiting.append(&mut self.waiting_next);
            if let Some(layout) = self.links.refresh()? {
                self.session.send(ToGuest::Configure(layout));
                self.configuring = true;
            }
        }
        if self.opened && !self.configuring {
            self.release_waiters();
        }
        Ok(())
    }

    fn release_waiters(&mut self) {
        self.waiting.drain(..).for_each(|waiter| drop(waiter.send(Ok(()))));
    }

    fn serve_socket(&mut self, source: Source) {
        let Self { session, streams, .. } = self;
        match source {
            Source::Mirror(number) => self.mirrors.serve(session, streams, number),
            Source::Unix(number) => self.unix.serve(session, streams, number),
            Source::Dial(number) => streams.finish_dial(session, number),
            Source::Flow(number) => self.flows.serve(session, number),
            Source::Names => self.warden.iter().for_each(|it| it.deliver_answers(session)),
            Source::Bell | Source::Guest | Source::Netlink => {}
        }
    }

    fn listen_to_guest(&mut self) -> Result<(), Error> {
        let failed = || Error::during("read from the guest's relay");
        self.session.read().map_err(failed())?;
        if !self.opened {
            let Some(outcome) = self.session.message::<Result<(), String>>().map_err(failed())?
            else {
                return Ok(());
            };
            outcome.map_err(|why| Error::Guest(printable(&why)))?;
            self.opened = true;
        }
        while let Some(message) = self.session.message().map_err(failed())? {
            self.handle(message)?;
        }
        Ok(())
    }

    fn handle(&mut self, message: ToHost) -> Result<(), Error> {
        match message {
            ToHost::Configured(outcome) => {
                self.configuring = false;
                match outcome.map_err(|why| Error::Guest(printable(&why))) {
                    Ok(rejected) => rejected.iter().for_each(|why| self.warn(why)),
                    Err(error) if self.waiting.is_empty() && self.waiting_next.is_empty() => {
                        self.warn(&error.to_string());
                        self.links.resend_at_next_notice();
                    }
                    Err(error) => return Err(error),
                }
                self.release_waiters();
            }
            ToHost::Ask(number, question) => {
                if let Some(outcome) = self.consider(number, question).transpose() {
                    self.session.answer(number, outcome);
                }
            }
            ToHost::Closed(socket) => {
                self.unix.close(socket);
                self.mirrors.close(socket);
                self.links.leave_to_guest(self.mirrors.ports());
            }
            ToHost::Deliver(number, vsock_port) => {
                for listener in self.streams.deliver(&self.session, number, vsock_port) {
                    self.serve_socket(listener);
                }
            }
            ToHost::Datagram(datagram) => self.send_datagram(datagram),
            ToHost::Finished => self.deadline = self.deadline.map(|_| Instant::now()),
        }
        Ok(())
    }

    fn warn(&mut self, text: &str) {
        if self.warnings < MAX_WARNINGS {
            self.warnings += 1;
            self.session.machine.warn(&format!("network: {:.200}", printable(text)));
        }
    }

    /// `None` if the answer comes later.
    fn consider(&mut self, number: u64, question: Question) -> Result<Option<Answer>, Errno> {
        let Self { session, streams, .. } = self;
        match question {
            Question::Bind(binding) => self.mirror(binding, false)?,
            Question::Listen(binding) => self.mirror(binding, true)?,
            Question::BindUnix { socket, kind, inode, path } => {
                self.unix.bind(session, streams, socket, kind, inode, &path)?;
            }
            Question::ListenUnix { socket } => self.unix.listen(session, socket)?,
            Question::Dial { to, vsock_port } => {
                match &self.warden {
                    Some(warden) if to.port() == DNS_PORT => {
                        let server = warden.name_server().map_err(|error| errno(&error))?;
                        streams.splice(session, server, Kind::Stream, vsock_port)?;
                        return Ok(Some(Answer::Done));
                    }
                    Some(warden) => warden.permit(Protocol::Tcp, to)?,
                    None => self.links.permit(to)?,
                }
                streams.dial(session, number, to, vsock_port)?;
                return Ok(None);
            }
            Question::DialUnix { kind, inode, user, vsock_port } => {
                return self.unix.dial(session, streams, kind, inode, user, vsock_port).map(Some);
            }
        }
        Ok(Some(Answer::Done))
    }

    fn mirror(&mut self, binding: Binding, listen: bool) -> Result<(), Errno> {
        // Anyone who reaches the host could connect, and be sent anything.
        if self.warden.is_some() && !self.private {
            return Ok(());
        }
        let outcome = self.mirrors.open(&mut self.session, binding, listen);
        self.links.leave_to_guest(self.mirrors.ports());
        match outcome {
            // The guest may have addresses and protocols that the host lacks.
            Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::INVAL) => Ok(()),
            // Behind a tap the socket serves everyone but the host's loopback without a mirror.
            Err(errno) if self.private && errno != Errno::ADDRINUSE => Ok(()),
            other => other,
        }
    }

    fn send_datagram(&mut self, datagram: Datagram) {
        let Datagram { from, to, .. } = datagram;
        let mirror = self.mirrors.udp_socket(from);
        let permitted = match &self.warden {
            Some(_) if mirror.is_some_and(|socket| socket.has_heard_from(to)) => Ok(()),
            Some(warden) if to.port() == DNS_PORT => return warden.resolve(datagram),
            Some(warden) => warden.permit(Protocol::Udp, to),
            None => self.links.permit(to),
        };
        let sent = permitted.and_then(|()| match mirror {
            Some(socket) => socket.send(&mut self.session, &datagram),
            None => self.flows.send(&mut self.session, &datagram),
        });
        if let Err(errno) = sent {
            self.session.send(ToGuest::Undeliverable { from, to, errno: errno.raw_os_error() });
        }
    }
}
