//! IP packets as the gateway reads, readdresses and answers them, and the tags on a guest's frames.

use std::net::{IpAddr, SocketAddr};

use pvisor_net::fuzzing::Packet;
use pvisor_protocol::net::packet::{self, TCP, UDP};
use pvisor_vmm::fuzzing::frame::{self, PLAIN_LEN};

use crate::Target;
use crate::input::{Input, bytes};

pub const TARGET: Target = Target { run, seeds };

const IP: u8 = 0;
const FRAME: u8 = 1;

fn run(bytes: &[u8]) -> bool {
    let mut input = Input(bytes);
    if input.u8() % 2 == IP { route(input) } else { retag(input) }.is_some()
}

/// The sum that TCP's checksum is there to keep constant.
fn total(packet: &Packet<'_>) -> u32 {
    let of = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => packet::sum(&ip.octets()),
        IpAddr::V6(ip) => packet::sum(&ip.octets()),
    };
    (of(packet.from) + of(packet.to) + packet::sum(packet.segment())) % 0xffff
}

fn route(mut input: Input<'_>) -> Option<()> {
    let (errno, port, v4, v6) = (input.u8(), input.u16(), input.array::<4>(), input.array::<16>());
    let mut bytes = input.0.to_vec();
    let mut parsed = Packet::parse(&mut bytes)?;
    let (from, to, segment) = (parsed.from, parsed.to, parsed.segment().to_vec());
    let protocol = if parsed.is_tcp { TCP } else { UDP };
    let error = packet::unreachable(from.ip(), to.ip(), protocol, &segment[..8], errno.into());
    assert!(error.unwrap().ends_with(&segment[..8]));

    let mut answer = match parsed.is_tcp {
        true => packet::build(to.ip(), from.ip(), TCP, packet::reset(&segment).unwrap()),
        false => packet::datagram(to, from, &segment[8..]),
    }?;
    let answer = Packet::parse(&mut answer).unwrap();
    assert_eq!((answer.from, answer.to, answer.is_tcp), (to, from, parsed.is_tcp));

    if parsed.is_tcp {
        let other = SocketAddr::new(if from.is_ipv4() { v4.into() } else { v6.into() }, port);
        let before = (parsed.opening(), total(&parsed));
        parsed.redirect(other, from);
        let after = Packet::parse(&mut bytes).unwrap();
        assert_eq!((after.from, after.to), (other, from));
        assert_eq!((after.opening(), total(&after)), before);
    }
    Some(())
}

fn retag(mut input: Input<'_>) -> Option<()> {
    let start = input.array();
    let (vlan, plain) = frame::untag(&start)?;
    let again = frame::tag(plain, vlan, input.u16()).expect("it had room for a tag before");
    // The flags, the place of the checksum, and the addresses.
    for kept in [0..2, 4..10, frame::HEADER_LEN..PLAIN_LEN + 2] {
        assert_eq!(again[kept.clone()], start[kept]);
    }
    assert_eq!(frame::untag(&again).map(|(vlan, _)| vlan), Some(vlan));
    Some(())
}

fn seeds() -> Vec<Vec<u8>> {
    let header = [1u8, 1, 66, 0, 0, 5, 38, 0, 16, 0, 0, 0];
    let mut seeds = vec![bytes![FRAME, header, [2u8; 12], [0x81u8, 0, 0, 1]]];
    for ends in [["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]] {
        let [from, to] = ends.map(|ip| ip.parse().unwrap());
        let syn = bytes![[1u16, 2], [7u32, 0], [0x50u8, 2], [0u8; 10]];
        for protocol in [TCP, UDP] {
            let packet = packet::build(from, to, protocol, syn.clone()).unwrap();
            seeds.push(bytes![IP, [9u8; 23], packet]);
        }
    }
    seeds
}
