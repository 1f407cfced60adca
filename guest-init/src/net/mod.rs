//! The keeper of one network namespace: it copies the host's layout and relays what has no wire.

mod device;
mod drain;
mod inject;
mod links;
mod pump;
mod replay;
mod tcp;
mod unix;

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result};
use pvisor_protocol::Channel;
use pvisor_protocol::lock;
use pvisor_protocol::net::netlink::Netlink;
use pvisor_protocol::net::socket::errno;
use pvisor_protocol::net::{
    Answer, Arrival, Binding, Datagram, Kind, Layout, Question, ToGuest, ToHost,
};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::registry::Entry;
use crate::rejoin::{Line, Role};
use crate::report::explain;
use crate::{sys, vsock};
use device::{Device, Event, Reply};
use inject::Injector;
use links::Links;
use pump::Traffic;
use replay::Bound;

/// How long a connection that is known to be on its way may take to arrive.
const PATIENCE: Duration = Duration::from_secs(30);
const STACK: usize = 128 << 10;

type Continuation = Box<dyn FnOnce(Answer) + Send>;

struct Relay {
    host: Line,
    device: Device,
    questions: AtomicU64,
    unanswered: Mutex<HashMap<u64, Continuation>>,
    bound: Bound,
    injector: Injector,
    traffic: Traffic,
    tcp: tcp::State,
    unix: unix::State,
}

/// Returns when the host is done with the namespace. The process must then exit, to end its threads.
pub fn serve(host: Channel, container: &str) -> Result<()> {
    let opened = enter(container);
    let _ = host.send(&opened.as_ref().map(drop).map_err(explain));
    let Ok((mut links, device)) = opened else { return Ok(()) };
    let relay: &'static Relay = Box::leak(Box::new(Relay {
        host: Line::new(host),
        device,
        questions: AtomicU64::new(0),
        unanswered: Mutex::default(),
        bound: Bound::default(),
        injector: Injector::default(),
        traffic: Traffic::default(),
        tcp: tcp::State::default(),
        unix: unix::State::default(),
    }));
    spawn(|| {
        let Err(error) = relay.serve_kernel();
        // Programs would wait for ever on a relay that does not answer.
        sys::log(format_args!("cannot read the network relay's events: {error}"));
        std::process::exit(1);
    })?;

    let mut is_restored = false;
    loop {
        let Ok(message) = relay.host.recv() else {
            if !relay.host.renew(container, Role::Network)? {
                break;
            }
            let unanswered = std::mem::take(&mut *lock(&relay.unanswered));
            unanswered.into_values().for_each(|then| then(Answer::Failed(libc::ECONNRESET)));
            // The new links may look like the old ones, but their neighbours are others.
            links.apply(Layout::default())?;
            is_restored = true;
            continue;
        };
        match message {
            ToGuest::Configure(layout) => {
                let remote = layout.links.iter().any(|link| link.vlan.is_none());
                relay.device.set_remote(remote)?;
                match links.apply(layout).map_err(|error| explain(&error)) {
                    Ok(complaints) if std::mem::take(&mut is_restored) => {
                        replay::bind_again(relay, complaints);
                    }
                    outcome => relay.tell(&ToHost::Configured(outcome)),
                }
            }
            ToGuest::Answer(number, answer) => {
                let continuation = lock(&relay.unanswered).remove(&number);
                continuation.into_iter().for_each(|continuation| continuation(answer));
            }
            ToGuest::Accepted(number, arrival) => {
                if spawn(move || relay.receive(number, arrival)).is_err() {
                    relay.tell(&ToHost::Deliver(number, None));
                }
            }
            ToGuest::Datagram(datagram) => relay.injector.datagram(&datagram),
            ToGuest::Undeliverable { from, to, errno } => {
                relay.injector.reject_datagram(from, to, errno);
            }
            ToGuest::Finish => {
                drain::wait(&relay.traffic);
                relay.tell(&ToHost::Finished);
            }
        }
    }
    links.remove_all();
    Ok(())
}

fn enter(container: &str) -> Result<(Links, Device)> {
    let path = format!("/proc/{}/ns/net", Entry::find(container)?.pid);
    let namespace = File::open(&path).context("container not running")?;
    let outside = Netlink::open(0)?;
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
        .context("enter the container's network namespace")?;
    let descriptors = Some(8 * pump::MAX_STREAMS as u64);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors })?;
    // A container may join a namespace just as its last one leaves, whose relay is still finishing.
    let began = Instant::now();
    let device = loop {
        match Device::open() {
            Err(error)
                if error.kind() == io::ErrorKind::ResourceBusy && began.elapsed() < PATIENCE =>
            {
                thread::sleep(Duration::from_millis(10));
            }
            other => break other,
        }
    };
    let device = device
        .context("open the relay device; run `pvisor setup` to install this release's kernel")?;
    Ok((Links::new(namespace.into(), outside)?, device))
}

impl Relay {
    /// A host that has gone ends the session at its next read.
    fn tell(&self, message: &ToHost) {
        let _ = self.host.send(message);
    }

    /// `continuation` runs on the thread that reads from the host, so it must not wait.
    fn ask(&self, question: Question, continuation: impl FnOnce(Answer) + Send + 'static) {
        let number = self.questions.fetch_add(1, Ordering::Relaxed);
        lock(&self.unanswered).insert(number, Box::new(continuation));
        self.tell(&ToHost::Ask(number, question));
    }

    fn ask_and_wait(&self, question: Question) -> Answer {
        let (sender, answer) = mpsc::channel();
        self.ask(question, move |answer| sender.send(answer).unwrap_or(()));
        answer.recv().unwrap_or(Answer::Failed(libc::EIO))
    }

    /// Passes the kernel's question on, and the answer back.
    fn forward(&'static self, number: u64, question: Question) {
        self.ask(question.clone(), move |answer| match answer {
            Answer::Failed(errno) => self.device.reply(number, Reply::Failed(errno)),
            _ => {
                self.bound.add(question);
                self.device.reply(number, Reply::Done);
            }
        });
    }

    fn serve_kernel(&'static self) -> io::Result<std::convert::Infallible> {
        let mut buffer = vec![0; device::LARGEST_EVENT];
        loop {
            match self.device.next(&mut buffer)? {
                Event::Bind { question, binding, listen } => {
                    let ask: fn(Binding) -> _ =
                        if listen { Question::Listen } else { Question::Bind };
                    self.forward(question, ask(binding));
                }
                Event::Closed(socket) => {
                    self.bound.remove(socket);
                    self.tell(&ToHost::Closed(socket));
                }
                Event::Syn { from, to, segment } => tcp::dial(self, from, to, segment),
                Event::Datagrams { from, to, data, size } => {
                    let empty = data.is_empty().then_some(data);
                    for data in data.chunks(size.max(1)).chain(empty) {
                        self.tell(&ToHost::Datagram(Datagram { from, to, data: data.to_vec() }));
                    }
                }
                Event::Unix { question, file, .. } if !self.unix.is_on_volume(file) => {
                    self.device.reply(question, Reply::Failed(libc::ECONNREFUSED));
                }
                Event::Unix { question, file, call } => unix::serve(self, question, file, call),
            }
        }
    }

    /// Carries a connection that the host has accepted to the listener that it was meant for.
    fn receive(&self, number: u64, arrival: Arrival) {
        let prepared = self.traffic.admit().and_then(|ticket| {
            let (local, kind) = match arrival {
                Arrival::Tcp { peer, local } => (tcp::connect(peer, local)?, Kind::Stream),
                Arrival::Unix { socket, kind, user } => (unix::connect(socket, kind, user)?, kind),
            };
            Ok((ticket, local, kind, Door::open()?))
        });
        self.tell(&ToHost::Deliver(number, prepared.as_ref().ok().map(|(.., door)| door.port)));
        if let Ok((ticket, local, kind, door)) = prepared
            && let Ok(far) = door.accept()
        {
            pump::carry(ticket, local, kind, far);
        }
    }
}

/// A vsock port that waits for one connection from the host.
struct Door {
    listener: OwnedFd,
    port: u32,
}

impl Door {
    fn open() -> Result<Self, Errno> {
        let listener = vsock::listen(libc::VMADDR_PORT_ANY).map_err(|error| errno(&error))?;
        set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE))?;
        let address = rustix::net::getsockname(&listener)?;
        // SAFETY: the name of a vsock socket is a `sockaddr_vm`, and `address` holds it.
        let address = unsafe { address.as_ptr().cast::<libc::sockaddr_vm>().read_unaligned() };
        Ok(Self { listener, port: address.svm_port })
    }

    fn accept(self) -> Result<OwnedFd, Errno> {
        let stream = vsock::accept(&self.listener).map_err(|error| errno(&error))?;
        set_socket_timeout(&stream, Timeout::Recv, None)?;
        Ok(stream)
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(STACK).spawn(work).map(drop)
}
