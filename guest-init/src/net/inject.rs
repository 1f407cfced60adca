//! Packets that the relay sends on the loopback device in others' names.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use pvisor_protocol::net::Datagram;
use pvisor_protocol::net::packet::{self, TCP, UDP};
use pvisor_protocol::net::socket::family;
use rustix::net::{self, SendFlags, SocketFlags, SocketType, ipproto};

use super::device::Mark;

/// A packet that cannot be sent is lost, as on any network.
#[derive(Default)]
pub struct Injector {
    /// Raw sockets by family and mark, opened on first use.
    sockets: [[OnceLock<Option<OwnedFd>>; 2]; 2],
}

impl Injector {
    pub fn datagram(&self, Datagram { from, to, data }: &Datagram) {
        self.send(Mark::Local, to.ip(), packet::datagram(*from, *to, data));
    }

    /// Sends a program's SYN again, this time to the relay's listener.
    pub fn admit_syn(&self, from: SocketAddr, to: SocketAddr, syn: &[u8]) {
        // It may be for another machine, so it is routed as its reply would be.
        self.send(Mark::Accept, from.ip(), packet::build(from.ip(), to.ip(), TCP, syn.to_vec()));
    }

    pub fn reject_syn(&self, from: SocketAddr, to: SocketAddr, syn: &[u8], errno: i32) {
        let (from, to) = (from.ip(), to.ip());
        let answer = match errno {
            libc::ECONNREFUSED | libc::ECONNRESET => {
                packet::reset(syn).and_then(|reset| packet::build(to, from, TCP, reset))
            }
            libc::ETIMEDOUT => None,
            _ => syn.get(..8).and_then(|start| packet::unreachable(from, to, TCP, start, errno)),
        };
        self.send(Mark::Local, from, answer);
    }

    pub fn reject_datagram(&self, from: SocketAddr, to: SocketAddr, errno: i32) {
        if errno != libc::EMSGSIZE {
            let (start, from, to) = (packet::udp_header(from, to, 0), from.ip(), to.ip());
            self.send(Mark::Local, from, packet::unreachable(from, to, UDP, &start, errno));
        }
    }

    fn send(&self, mark: Mark, local: IpAddr, packet: Option<Vec<u8>>) {
        let local = SocketAddr::new(local, 0);
        if let Some((socket, packet)) = self.socket(mark, local).zip(packet) {
            let _ = net::sendto(socket, &packet, SendFlags::DONTWAIT, &local);
        }
    }

    fn socket(&self, mark: Mark, to: SocketAddr) -> Option<&OwnedFd> {
        let open = || {
            let (kind, flags) = (SocketType::RAW, SocketFlags::CLOEXEC);
            let socket = net::socket_with(family(to), kind, flags, Some(ipproto::RAW)).ok()?;
            mark.apply(socket.as_fd()).ok().map(|()| socket)
        };
        let slot =
            &self.sockets[usize::from(to.is_ipv6())][usize::from(matches!(mark, Mark::Accept))];
        slot.get_or_init(open).as_ref()
    }
}
