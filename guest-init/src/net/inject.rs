//! Packets that the relay sends on the loopback device in others' names.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::OnceLock;

use pvisor_protocol::net::Datagram;
use pvisor_protocol::net::socket::family;
use rustix::net::{self, SendFlags, SocketFlags, SocketType, ipproto};

use super::device::Mark;

const TCP: u8 = libc::IPPROTO_TCP as u8;
const UDP: u8 = libc::IPPROTO_UDP as u8;
const ICMP: u8 = libc::IPPROTO_ICMP as u8;
const ICMPV6: u8 = libc::IPPROTO_ICMPV6 as u8;

/// A packet that cannot be sent is lost, as on any network.
#[derive(Default)]
pub struct Injector {
    /// Raw sockets by family and mark, opened on first use.
    sockets: [[OnceLock<Option<OwnedFd>>; 2]; 2],
}

impl Injector {
    pub fn datagram(&self, Datagram { from, to, data }: &Datagram) {
        let segment = [&udp_header(*from, *to, data.len())[..], data].concat();
        self.send(Mark::Local, from.ip(), to.ip(), UDP, segment);
    }

    /// Sends a program's SYN again, this time to the relay's listener.
    pub fn admit_syn(&self, from: SocketAddr, to: SocketAddr, syn: &[u8]) {
        self.send(Mark::Accept, from.ip(), to.ip(), TCP, syn.to_vec());
    }

    pub fn reject_syn(&self, from: SocketAddr, to: SocketAddr, syn: &[u8], errno: i32) {
        let Some(&[a, b, c, d, e, f, g, h]) = syn.first_chunk() else { return };
        if matches!(errno, libc::ECONNREFUSED | libc::ECONNRESET) {
            let acknowledged = u32::from_be_bytes([e, f, g, h]).wrapping_add(1).to_be_bytes();
            let reset_and_ack = [0x50, 0x14, 0, 0, 0, 0, 0, 0];
            let reset = [&[c, d, a, b, 0, 0, 0, 0][..], &acknowledged, &reset_and_ack].concat();
            self.send(Mark::Local, to.ip(), from.ip(), TCP, reset);
        } else if errno != libc::ETIMEDOUT {
            self.unreachable(from.ip(), to.ip(), TCP, &syn[..8], errno);
        }
    }

    pub fn reject_datagram(&self, from: SocketAddr, to: SocketAddr, errno: i32) {
        if errno != libc::EMSGSIZE {
            self.unreachable(from.ip(), to.ip(), UDP, &udp_header(from, to, 0), errno);
        }
    }

    /// Sends the ICMP error that a socket reports as `errno`, or the nearest one.
    fn unreachable(&self, from: IpAddr, to: IpAddr, protocol: u8, start: &[u8], errno: i32) {
        let (v4, v6) = match errno {
            libc::ECONNREFUSED => (3, 4),
            libc::ENETUNREACH | libc::EADDRNOTAVAIL => (0, 0),
            libc::EACCES | libc::EPERM => (13, 1),
            _ => (1, 3),
        };
        let (icmp, kind, code) = if from.is_ipv4() { (ICMP, 3, v4) } else { (ICMPV6, 1, v6) };
        let Some(quoted) = ip_header(from, to, protocol, start.len()) else { return };
        let message = [&[kind, code, 0, 0, 0, 0, 0, 0][..], &quoted, start].concat();
        self.send(Mark::Local, to, from, icmp, message);
    }

    fn send(&self, mark: Mark, from: IpAddr, to: IpAddr, protocol: u8, mut segment: Vec<u8>) {
        let Some(mut packet) = ip_header(from, to, protocol, segment.len()) else { return };
        let at = match protocol {
            TCP => 16,
            UDP => 6,
            _ => 2,
        };
        let Some(field) = segment.get_mut(at..at + 2) else { return };
        field.fill(0);
        let addresses = if from.is_ipv4() { &packet[12..] } else { &packet[8..] };
        let pseudo_header = sum(addresses) + u32::from(protocol) + segment.len() as u32;
        let total = sum(&segment) + if protocol == ICMP { 0 } else { pseudo_header };
        segment[at..at + 2].copy_from_slice(&checksum(total).to_be_bytes());
        packet.extend(segment);

        // An admitted SYN may be for another machine, so it is routed as its reply would be.
        let local = SocketAddr::new(if matches!(mark, Mark::Accept) { from } else { to }, 0);
        if let Some(socket) = self.socket(mark, local) {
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

fn udp_header(from: SocketAddr, to: SocketAddr, data: usize) -> Vec<u8> {
    [from.port(), to.port(), (8 + data) as u16, 0].map(u16::to_be_bytes).concat()
}

/// The kernel fills in IPv4's checksum.
fn ip_header(from: IpAddr, to: IpAddr, protocol: u8, payload: usize) -> Option<Vec<u8>> {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let [a, b] = u16::try_from(20 + payload).ok()?.to_be_bytes();
            let fixed = [0x45, 0, a, b, 0, 0, 0, 0, 64, protocol, 0, 0];
            Some([&fixed[..], &from.octets(), &to.octets()].concat())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let [a, b] = u16::try_from(payload).ok()?.to_be_bytes();
            Some([&[0x60, 0, 0, 0, a, b, protocol, 64][..], &from.octets(), &to.octets()].concat())
        }
        _ => None,
    }
}

fn sum(bytes: &[u8]) -> u32 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    bytes.chunks(2).map(word).sum()
}

/// Never zero, which to UDP means that there is none.
fn checksum(sum: u32) -> u16 {
    0xffff - (sum % 0xffff) as u16
}
