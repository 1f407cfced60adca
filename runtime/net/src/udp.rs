//! Relayed UDP. Each guest socket has one on the host, so it keeps one port toward every peer.

mod message;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use pvisor_protocol::net::socket::{self, canonical, set_option};
use pvisor_protocol::net::{Datagram, Kind, ToGuest};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use crate::session::{Session, Source};

const MAX_FLOWS: usize = 512;
/// As long as connection tracking remembers a UDP stream.
const IDLE: Duration = Duration::from_secs(180);
/// Reads from one socket before the others get a turn.
const BATCH: usize = 32;
/// How many clients a server may answer whatever an egress policy says.
const MAX_CLIENTS: usize = 64;

pub struct UdpSocket {
    fd: OwnedFd,
    /// Where the guest's socket is bound.
    guest: SocketAddr,
    v6_only: bool,
    /// Whether the host's socket has the same address.
    is_mirror: bool,
    /// The latest peers that an egress policy would not have let it reach first.
    clients: RefCell<VecDeque<SocketAddr>>,
}

impl UdpSocket {
    pub fn new(fd: OwnedFd, guest: SocketAddr, v6_only: bool) -> Result<Self, Errno> {
        set_option(&fd, libc::SOL_IP, libc::IP_RECVERR, 1)?;
        if guest.is_ipv4() {
            set_option(&fd, libc::SOL_IP, libc::IP_PKTINFO, 1)?;
        } else {
            set_option(&fd, libc::SOL_IPV6, libc::IPV6_RECVERR, 1)?;
            set_option(&fd, libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        }
        Ok(Self { fd, guest, v6_only, is_mirror: true, clients: RefCell::default() })
    }

    pub fn has_heard_from(&self, peer: SocketAddr) -> bool {
        self.clients.borrow().contains(&peer)
    }

    fn note_client(&self, session: &Session, peer: SocketAddr) {
        let guard = session.machine.guard().filter(|_| self.is_mirror);
        if guard.is_some_and(|guard| !guard.would_permit(peer)) && !self.has_heard_from(peer) {
            let mut clients = self.clients.borrow_mut();
            clients.truncate(MAX_CLIENTS - 1);
            clients.push_front(peer);
        }
    }

    pub fn speaks(&self, address: SocketAddr) -> bool {
        address.is_ipv6() || !self.v6_only
    }

    pub fn send(&self, session: &mut Session, datagram: &Datagram) -> Result<(), Errno> {
        let in_family = |ip| match ip {
            IpAddr::V4(ip) if self.guest.is_ipv6() => ip.to_ipv6_mapped().into(),
            ip => ip,
        };
        let to = SocketAddr::new(in_family(datagram.to.ip()), datagram.to.port());
        let source = self.is_mirror.then(|| in_family(datagram.from.ip()));
        let send = || message::send(&self.fd, source, to, &datagram.data);
        // An earlier datagram's error fails the next call, whatever that one's destination.
        let sent = send().or_else(|_| {
            self.report_errors(session);
            send()
        });
        match sent {
            Err(Errno::AGAIN | Errno::NOBUFS) => Ok(()),
            other => other,
        }
    }

    pub fn receive(&self, session: &mut Session) {
        for turn in 0..BATCH {
            match message::receive(&self.fd, 0) {
                Ok(got) => {
                    let ip = got.destination.filter(|_| self.is_mirror).unwrap_or(self.guest.ip());
                    let to = canonical(SocketAddr::new(ip, self.guest.port()));
                    let from = canonical(got.address);
                    self.note_client(session, from);
                    session.send(ToGuest::Datagram(Datagram { from, to, data: got.data }));
                }
                Err(Errno::AGAIN) if turn > 0 => return,
                Err(_) => return self.report_errors(session),
            }
        }
    }

    fn report_errors(&self, session: &mut Session) {
        for _ in 0..BATCH {
            let Ok(got) = message::receive(&self.fd, libc::MSG_ERRQUEUE) else { return };
            let to = canonical(got.address);
            // An ICMP error arrives at the address that the datagram left from.
            let ip = got.destination.filter(|_| self.is_mirror).unwrap_or(self.guest.ip());
            let from = canonical(SocketAddr::new(ip, self.guest.port()));
            if let Some(errno) = got.errno {
                session.send(ToGuest::Undeliverable { from, to, errno });
            }
        }
    }
}

/// Host sockets for the guest's sockets that were never bound, and whose end is not reported.
#[derive(Default)]
pub struct Flows {
    by_number: BTreeMap<u64, (UdpSocket, Instant)>,
    by_source: BTreeMap<SocketAddr, u64>,
    next_expiry: Option<Instant>,
}

impl Flows {
    pub fn send(&mut self, session: &mut Session, datagram: &Datagram) -> Result<(), Errno> {
        let number = match self.by_source.get(&datagram.from) {
            Some(number) => *number,
            None => self.open(session, datagram.from)?,
        };
        self.touch(number).map_or(Ok(()), |socket| socket.send(session, datagram))
    }

    pub fn serve(&mut self, session: &mut Session, number: u64) {
        if let Some(socket) = self.touch(number) {
            socket.receive(session);
        }
    }

    /// Closes idle flows, and tells how long the next one has.
    pub fn expire(&mut self) -> Option<Duration> {
        let now = Instant::now();
        if self.next_expiry? <= now {
            self.close_unused_since(now - IDLE);
            // The slack closes a burst of flows in one wake-up.
            self.next_expiry = self.oldest().map(|used| used + IDLE + IDLE / 8);
        }
        Some(self.next_expiry? - now)
    }

    fn touch(&mut self, number: u64) -> Option<&UdpSocket> {
        let (socket, used) = self.by_number.get_mut(&number)?;
        *used = Instant::now();
        Some(socket)
    }

    fn oldest(&self) -> Option<Instant> {
        self.by_number.values().map(|(_, used)| *used).min()
    }

    fn close_unused_since(&mut self, moment: Instant) {
        self.by_number.retain(|_, (_, used)| *used > moment);
        self.by_source.retain(|_, number| self.by_number.contains_key(number));
    }

    fn open(&mut self, session: &mut Session, from: SocketAddr) -> Result<u64, Errno> {
        if self.by_number.len() >= MAX_FLOWS
            && let Some(oldest) = self.oldest()
        {
            self.close_unused_since(oldest);
        }
        let fd = socket::open(socket::family(from), Kind::Datagram, SocketFlags::NONBLOCK)?;
        // Beyond loopback the host's routes know the source better than the guest's.
        let local = match from.ip() {
            ip if ip.is_loopback() => ip,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        if from.is_ipv6() {
            net::sockopt::set_ipv6_v6only(&fd, true)?;
        }
        net::bind(&fd, &SocketAddr::new(local, 0))?;
        let number = session.number();
        session.watch(&fd, Source::Flow(number), EventFlags::IN)?;
        let socket = UdpSocket { is_mirror: false, ..UdpSocket::new(fd, from, from.is_ipv6())? };
        let now = Instant::now();
        self.by_number.insert(number, (socket, now));
        self.by_source.insert(from, number);
        self.next_expiry.get_or_insert(now + IDLE + IDLE / 8);
        Ok(number)
    }
}
