//! A host socket at the address of each TCP and UDP socket that the guest has bound.

use std::collections::btree_map::{BTreeMap, Entry};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use pvisor_protocol::net::socket::{self, canonical};
use pvisor_protocol::net::{Arrival, Binding, Kind};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketFlags, sockopt};

use crate::session::{Session, Source};
use crate::streams::Streams;
use crate::udp::UdpSocket;

const MAX_SOCKETS: usize = 2048;

type Key = (Kind, SocketAddr);

enum Socket {
    Tcp(OwnedFd),
    Udp(UdpSocket),
}

/// Guest sockets at one address share a mirror. With `SO_REUSEPORT` on the host instead, any user
/// of the guest could join a group of the monitor's user and take its connections.
struct Mirror {
    key: Key,
    socket: Socket,
    /// Whether each of the guest's sockets listens.
    users: BTreeMap<u64, bool>,
}

#[derive(Default)]
pub struct Mirrors {
    by_number: BTreeMap<u64, Mirror>,
    by_key: BTreeMap<Key, u64>,
    by_user: BTreeMap<u64, u64>,
}

impl Mirrors {
    pub fn open(
        &mut self,
        session: &mut Session,
        binding: Binding,
        listen: bool,
    ) -> Result<(), Errno> {
        let key = (binding.kind, binding.address);
        let current = self.by_user.get(&binding.socket);
        if current.is_some() && current != self.by_key.get(&key) {
            self.close(binding.socket);
        }
        if self.by_user.len() >= MAX_SOCKETS && !self.by_user.contains_key(&binding.socket) {
            return Err(Errno::NOBUFS);
        }
        let number = self.by_key.get(&key).copied().unwrap_or_else(|| session.number());
        let mirror = match self.by_number.entry(number) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let socket = bind(session, number, binding)?;
                entry.insert(Mirror { key, socket, users: BTreeMap::new() })
            }
        };
        self.by_key.insert(key, number);
        self.by_user.insert(binding.socket, number);
        let listens = mirror.users.entry(binding.socket).or_default();
        if let (Socket::Tcp(socket), true) = (&mirror.socket, listen) {
            net::listen(socket, libc::SOMAXCONN)?;
            *listens = true;
        }
        Ok(())
    }

    pub fn close(&mut self, user: u64) {
        let Some(number) = self.by_user.remove(&user) else { return };
        let Some(mirror) = self.by_number.get_mut(&number) else { return };
        mirror.users.remove(&user);
        if mirror.users.is_empty() {
            self.by_key.remove(&mirror.key);
            self.by_number.remove(&number);
        } else if let Socket::Tcp(socket) = &mirror.socket
            && !mirror.users.values().any(|listens| *listens)
        {
            let _ = net::shutdown(socket, Shutdown::Read);
        }
    }

    pub fn ports(&self) -> impl Iterator<Item = u16> {
        self.by_key.keys().map(|(_, address)| address.port())
    }

    /// The mirror of the socket that sends from `from`, if the guest bound that socket.
    pub fn udp_socket(&self, from: SocketAddr) -> Option<&UdpSocket> {
        let any = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
        let candidates = match from.ip() {
            IpAddr::V4(ip) => {
                vec![ip.into(), ip.to_ipv6_mapped().into(), Ipv4Addr::UNSPECIFIED.into(), any]
            }
            ip => vec![ip, any],
        };
        candidates.into_iter().find_map(|ip| {
            let number = self.by_key.get(&(Kind::Datagram, SocketAddr::new(ip, from.port())))?;
            match &self.by_number.get(number)?.socket {
                Socket::Udp(socket) if socket.speaks(from) => Some(socket),
                _ => None,
            }
        })
    }

    pub fn serve(&self, session: &mut Session, streams: &mut Streams, number: u64) {
        match self.by_number.get(&number).map(|mirror| &mirror.socket) {
            Some(Socket::Udp(socket)) => socket.receive(session),
            Some(Socket::Tcp(listener)) => {
                streams.accept(session, Source::Mirror(number), listener, |stream| {
                    let peer = canonical(net::getpeername(stream).ok()??.try_into().ok()?);
                    let local = canonical(net::getsockname(stream).ok()?.try_into().ok()?);
                    Some(Arrival::Tcp { peer, local })
                });
            }
            None => {}
        }
    }
}

fn bind(session: &Session, number: u64, binding: Binding) -> Result<Socket, Errno> {
    let Binding { kind, address, v6_only, reuse, .. } = binding;
    if address.port() == 0 || kind == Kind::Sequenced {
        return Err(Errno::INVAL);
    }
    let fd = socket::open(socket::family(address), kind, SocketFlags::NONBLOCK)?;
    sockopt::set_socket_reuseaddr(&fd, reuse)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&fd, v6_only)?;
        // The guest does not wait while the host checks a new address for duplicates.
        sockopt::set_ipv6_freebind(&fd, true)?;
    }
    net::bind(&fd, &address)?;
    if kind == Kind::Datagram {
        session.watch(&fd, Source::Mirror(number), EventFlags::IN)?;
        return Ok(Socket::Udp(UdpSocket::new(fd, address, v6_only)?));
    }
    crate::streams::tune(&fd)?;
    session.watch(&fd, Source::Mirror(number), EventFlags::IN | EventFlags::ET)?;
    Ok(Socket::Tcp(fd))
}
