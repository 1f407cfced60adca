//! The TCP and UDP packets on the gateway's device. Anything else is dropped, fragments included.

use std::net::{IpAddr, SocketAddr};

use pvisor_protocol::net::packet::{self, TCP, UDP};

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

pub struct Packet<'a> {
    bytes: &'a mut [u8],
    /// Where the addresses are, and where the IP header ends.
    addresses: std::ops::Range<usize>,
    start: usize,
    pub is_tcp: bool,
    pub from: SocketAddr,
    pub to: SocketAddr,
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a mut [u8]) -> Option<Self> {
        let (addresses, start, protocol) = match *bytes {
            [first @ 0x45..=0x4f, _, _, _, _, _, 0 | 0x40, 0, _, protocol, ..] => {
                (12..20, usize::from(first & 0xf) * 4, protocol)
            }
            [0x60..=0x6f, _, _, _, _, _, protocol, ..] => (8..40, 40, protocol),
            _ => return None,
        };
        let header = match protocol {
            TCP => bytes.get(start..start + 20)?,
            UDP => bytes.get(start..start + 8)?,
            _ => return None,
        };
        let (from, to) = bytes[addresses.clone()].split_at(addresses.len() / 2);
        let end = |ip, at: usize| {
            Some(SocketAddr::new(address(ip)?, u16::from_be_bytes([header[at], header[at + 1]])))
        };
        let (from, to) = (end(from, 0)?, end(to, 2)?);
        Some(Self { bytes, addresses, start, is_tcp: protocol == TCP, from, to })
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes
    }

    /// From the TCP or UDP header on.
    pub fn segment(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    /// The sequence number, if it opens a connection.
    pub fn opening(&self) -> Option<[u8; 4]> {
        let segment = self.segment();
        (segment[13] & (SYN | ACK) == SYN).then(|| [segment[4], segment[5], segment[6], segment[7]])
    }

    /// Gives a TCP packet other ends of its family. The checksums are adjusted as in RFC 1624.
    pub fn redirect(&mut self, from: SocketAddr, to: SocketAddr) {
        let addresses = [octets(from.ip()), octets(to.ip())].concat();
        let ports = [from.port(), to.port()].map(u16::to_be_bytes).concat();
        let in_addresses = self.replace(self.addresses.start, &addresses);
        let in_ports = self.replace(self.start, &ports);
        self.adjust(self.start + 16, in_addresses + in_ports);
        if from.is_ipv4() {
            self.adjust(10, in_addresses);
        }
    }

    /// Returns what that adds to a sum.
    fn replace(&mut self, at: usize, new: &[u8]) -> u32 {
        let old = &mut self.bytes[at..at + new.len()];
        let change = packet::sum(new) + 0xffff * (new.len() as u32 / 2) - packet::sum(old);
        old.copy_from_slice(new);
        change
    }

    fn adjust(&mut self, at: usize, change: u32) {
        let field = &mut self.bytes[at..at + 2];
        let new = packet::checksum(0xffff - packet::sum(field) + change);
        field.copy_from_slice(&new.to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirected_packet_is_the_one_that_would_have_been_built() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..2000 {
            let mut end = || {
                let ip: Vec<_> = (0..[4, 16][round % 2]).map(|_| random.u8(..)).collect();
                SocketAddr::new(address(&ip).unwrap(), random.u16(..))
            };
            let [a, b, c, d] = [end(), end(), end(), end()];
            let build = |from: SocketAddr, to: SocketAddr| {
                let ports = [from.port(), to.port()].map(u16::to_be_bytes).concat();
                packet::build(from.ip(), to.ip(), TCP, [ports, vec![round as u8; 21]].concat())
                    .unwrap()
            };
            let mut bytes = build(a, b);
            let mut parsed = Packet::parse(&mut bytes).unwrap();
            assert_eq!((parsed.from, parsed.to), (a, b));
            parsed.redirect(c, d);
            assert_eq!(bytes, build(c, d));
            let cut = random.usize(..bytes.len() - 5);
            assert!(Packet::parse(&mut bytes[..cut]).is_none());
        }
    }
}
