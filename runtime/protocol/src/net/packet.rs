//! Whole IP packets, for answering in another machine's name.

use std::net::{IpAddr, SocketAddr};

pub const TCP: u8 = libc::IPPROTO_TCP as u8;
pub const UDP: u8 = libc::IPPROTO_UDP as u8;
const ICMP: u8 = libc::IPPROTO_ICMP as u8;
const ICMPV6: u8 = libc::IPPROTO_ICMPV6 as u8;

pub fn datagram(from: SocketAddr, to: SocketAddr, data: &[u8]) -> Option<Vec<u8>> {
    build(from.ip(), to.ip(), UDP, [&udp_header(from, to, data.len())[..], data].concat())
}

/// The TCP segment that refuses `syn`.
pub fn reset(syn: &[u8]) -> Option<Vec<u8>> {
    let &[a, b, c, d, e, f, g, h] = syn.first_chunk()?;
    let acknowledged = u32::from_be_bytes([e, f, g, h]).wrapping_add(1).to_be_bytes();
    let reset_and_ack = [0x50, 0x14, 0, 0, 0, 0, 0, 0];
    Some([&[c, d, a, b, 0, 0, 0, 0][..], &acknowledged, &reset_and_ack].concat())
}

/// The ICMP error about a segment that began with `start`, which a socket reports as `errno` or the nearest.
pub fn unreachable(
    from: IpAddr,
    to: IpAddr,
    protocol: u8,
    start: &[u8],
    errno: i32,
) -> Option<Vec<u8>> {
    let (v4, v6) = match errno {
        libc::ECONNREFUSED => (3, 4),
        libc::ENETUNREACH | libc::EADDRNOTAVAIL => (0, 0),
        libc::EACCES | libc::EPERM => (13, 1),
        _ => (1, 3),
    };
    let (icmp, kind, code) = if from.is_ipv4() { (ICMP, 3, v4) } else { (ICMPV6, 1, v6) };
    let quoted = ip_header(from, to, protocol, start.len())?;
    build(to, from, icmp, [&[kind, code, 0, 0, 0, 0, 0, 0][..], &quoted, start].concat())
}

/// Fills in the checksum of `segment`, and puts an IP header before it.
pub fn build(from: IpAddr, to: IpAddr, protocol: u8, mut segment: Vec<u8>) -> Option<Vec<u8>> {
    let mut packet = ip_header(from, to, protocol, segment.len())?;
    let at = match protocol {
        TCP => 16,
        UDP => 6,
        _ => 2,
    };
    segment.get_mut(at..at + 2)?.fill(0);
    let addresses = if from.is_ipv4() { &packet[12..] } else { &packet[8..] };
    let pseudo_header = sum(addresses) + u32::from(protocol) + segment.len() as u32;
    let total = sum(&segment) + if protocol == ICMP { 0 } else { pseudo_header };
    segment[at..at + 2].copy_from_slice(&checksum(total).to_be_bytes());
    packet.extend(segment);
    Some(packet)
}

pub fn udp_header(from: SocketAddr, to: SocketAddr, data: usize) -> Vec<u8> {
    [from.port(), to.port(), (8 + data) as u16, 0].map(u16::to_be_bytes).concat()
}

fn ip_header(from: IpAddr, to: IpAddr, protocol: u8, payload: usize) -> Option<Vec<u8>> {
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let [a, b] = u16::try_from(20 + payload).ok()?.to_be_bytes();
            let fixed = [0x45, 0, a, b, 0, 0, 0, 0, 64, protocol, 0, 0];
            let mut header = [&fixed[..], &from.octets(), &to.octets()].concat();
            let own = checksum(sum(&header));
            header[10..12].copy_from_slice(&own.to_be_bytes());
            Some(header)
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let [a, b] = u16::try_from(payload).ok()?.to_be_bytes();
            Some([&[0x60, 0, 0, 0, a, b, protocol, 64][..], &from.octets(), &to.octets()].concat())
        }
        _ => None,
    }
}

pub fn sum(bytes: &[u8]) -> u32 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    bytes.chunks(2).map(word).sum()
}

/// Never zero, which to UDP means that there is none.
pub fn checksum(sum: u32) -> u16 {
    0xffff - (sum % 0xffff) as u16
}
