//! Decides which side gets a frame that arrives on a tapped interface.
//!
//! Host and guest share the interface's addresses. The guest gets everything but the replies to
//! the host's own connections, such as the queries that dockerd forwards. Those are known by port.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsRawFd;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP,
    BPF_JSET, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET, BPF_W,
};
use pvisor_protocol::net::HOST_PORTS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Guest,
    Host,
    Both,
}

/// A program is at most 4096 instructions, and a run of ports takes three.
const MAX_RUNS: usize = 1300;
const ETHERNET: u32 = 14;

/// Classic BPF, in the kernel's layout.
#[derive(Default)]
pub struct Program(pub Vec<[u8; 8]>);

impl Program {
    pub fn matching_everything() -> Self {
        let mut program = Self::default();
        program.op(BPF_RET, u32::MAX);
        program
    }

    /// For a raw IPv4 socket: matches the resets with which loopback refuses a connection.
    pub fn matching_closed_ports() -> Self {
        const RESET_AND_ACK: u32 = 0x14;
        let mut p = Self::default();
        // The first byte of the source, and in the TCP header the flags and the sequence number.
        for (size, at, wanted) in [(BPF_B, 12, 127), (BPF_B, 33, RESET_AND_ACK), (BPF_W, 24, 0)] {
            p.op(BPF_LD | size | BPF_ABS, at);
            p.return_unless(BPF_JEQ, wanted, 0);
        }
        p.op(BPF_RET, u32::MAX);
        p
    }

    pub fn attach(&self, socket: &impl AsRawFd) -> io::Result<()> {
        let filter = self.0.as_ptr().cast_mut().cast();
        let code = libc::sock_fprog { len: self.0.len() as u16, filter };
        let (fd, size) = (socket.as_raw_fd(), size_of_val(&code) as u32);
        // SAFETY: the kernel copies `len` instructions from `self`, which outlives the call.
        let attached = unsafe {
            libc::setsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_ATTACH_FILTER,
                (&raw const code).cast(),
                size,
            )
        };
        if attached == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Matches the frames that are for `wanted`. `guest_ports` are exceptions to [`HOST_PORTS`].
    pub fn matching(wanted: Side, guest_ports: &BTreeSet<u16>) -> Self {
        let [guest, host, both] = [Side::Guest, Side::Host, Side::Both]
            .map(|side| if side == wanted { u32::MAX } else { 0 });
        let mut p = Self::default();
        p.op(BPF_LD | BPF_H | BPF_ABS, 12);
        // One side answers questions about the addresses, and both hear the answers to their own.
        p.when(BPF_JEQ, libc::ETH_P_ARP as u32, |p| {
            p.op(BPF_LD | BPF_H | BPF_ABS, ETHERNET + 6);
            p.return_if(BPF_JEQ, libc::ARPOP_REPLY.into(), both);
            p.op(BPF_RET, guest);
        });
        // The two branches leave the protocol in A and the length of the IP header in X.
        p.either(
            libc::ETH_P_IP as u32,
            |p| {
                // Only a first fragment has ports. The side that lacks it discards the rest.
                p.op(BPF_LD | BPF_H | BPF_ABS, ETHERNET + 6);
                p.return_if(BPF_JSET, 0x1fff, both);
                p.op(BPF_LDX | BPF_B | BPF_MSH, ETHERNET);
                p.op(BPF_LD | BPF_B | BPF_ABS, ETHERNET + 9);
            },
            |p| {
                p.return_unless(BPF_JEQ, libc::ETH_P_IPV6 as u32, guest);
                p.op(BPF_LDX | BPF_IMM, 40);
                p.op(BPF_LD | BPF_B | BPF_ABS, ETHERNET + 6);
            },
        );
        p.when(BPF_JEQ, libc::IPPROTO_ICMP as u32, |p| {
            p.op(BPF_LD | BPF_B | BPF_IND, ETHERNET);
            p.return_if(BPF_JEQ, 8, guest); // echo request
            p.op(BPF_RET, both);
        });
        p.when(BPF_JEQ, libc::IPPROTO_ICMPV6 as u32, |p| {
            p.op(BPF_LD | BPF_B | BPF_IND, ETHERNET);
            p.return_if(BPF_JEQ, 128, guest); // echo request
            p.return_if(BPF_JEQ, 135, guest); // neighbour solicitation
            p.return_if(BPF_JEQ, 134, host); // router advertisement: the guest gets its results
            p.op(BPF_RET, both);
        });
        p.either(
            libc::IPPROTO_TCP as u32,
            |p| {
                p.op(BPF_LD | BPF_B | BPF_IND, ETHERNET + 13);
                p.op(BPF_ALU | BPF_AND, 0x12);
                p.return_if(BPF_JEQ, 0x02, guest); // SYN without ACK
            },
            |p| p.return_unless(BPF_JEQ, libc::IPPROTO_UDP as u32, guest),
        );
        p.op(BPF_LD | BPF_H | BPF_IND, ETHERNET + 2);
        p.return_unless(BPF_JGE, (*HOST_PORTS.start()).into(), guest);
        let ports: Vec<u32> = guest_ports.iter().map(|port| u32::from(*port)).collect();
        for run in ports.chunk_by(|a, b| a + 1 == *b).take(MAX_RUNS) {
            p.when(BPF_JGE, run[0], |p| p.return_unless(BPF_JGT, run[run.len() - 1], guest));
        }
        p.op(BPF_RET, host);
        p
    }

    fn jump(&mut self, code: u32, k: u32, if_true: usize, if_false: usize) {
        let ([a, b], [c, d, e, f]) = ((code as u16).to_ne_bytes(), k.to_ne_bytes());
        self.0.push([a, b, if_true as u8, if_false as u8, c, d, e, f]);
    }

    fn op(&mut self, code: u32, k: u32) {
        self.jump(code, k, 0, 0);
    }

    fn block(build: impl FnOnce(&mut Self)) -> Vec<[u8; 8]> {
        let mut block = Self::default();
        build(&mut block);
        block.0
    }

    fn when(&mut self, test: u32, k: u32, then: impl FnOnce(&mut Self)) {
        let then = Self::block(then);
        self.jump(BPF_JMP | test, k, 0, then.len());
        self.0.extend(then);
    }

    fn either(&mut self, k: u32, equal: impl FnOnce(&mut Self), other: impl FnOnce(&mut Self)) {
        let other = Self::block(other);
        self.when(BPF_JEQ, k, |p| {
            equal(p);
            p.op(BPF_JMP | libc::BPF_JA, other.len() as u32);
        });
        self.0.extend(other);
    }

    fn return_if(&mut self, test: u32, k: u32, value: u32) {
        self.when(test, k, |p| p.op(BPF_RET, value));
    }

    fn return_unless(&mut self, test: u32, k: u32, value: u32) {
        self.jump(BPF_JMP | test, k, 1, 0);
        self.op(BPF_RET, value);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    /// Has the kernel run the program, as a socket's filter.
    fn matches(program: &Program, frame: &[u8]) -> bool {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        program.attach(&receiver).unwrap();
        sender.send(frame).unwrap();
        receiver.set_nonblocking(true).unwrap();
        receiver.recv(&mut [0; 1]).is_ok()
    }

    fn ethernet(kind: u16, parts: &[&[u8]]) -> Vec<u8> {
        [&[0; 12][..], &kind.to_be_bytes(), &parts.concat()].concat()
    }

    /// With one word of options.
    fn v4(protocol: u8, fragment: u8, body: &[u8]) -> Vec<u8> {
        ethernet(0x0800, &[&[0x46, 0, 0, 0, 0, 0, 0, fragment, 0, protocol], &[0; 14], body])
    }

    fn v6(protocol: u8, body: &[u8]) -> Vec<u8> {
        ethernet(0x86dd, &[&[0x60, 0, 0, 0, 0, 0, protocol], &[0; 33], body])
    }

    fn segment(port: u16, flags: u8) -> Vec<u8> {
        [&[0, 0][..], &port.to_be_bytes(), &[0; 9], &[flags]].concat()
    }

    #[test]
    fn each_frame_is_for_exactly_one_side() {
        let guest_ports = BTreeSet::from([62000, 62001, 65535]);
        let mut cases = vec![
            (ethernet(0x0806, &[&[0; 7], &[1]]), Side::Guest),
            (ethernet(0x0806, &[&[0; 7], &[2]]), Side::Both),
            (ethernet(0x88cc, &[&[0; 40]]), Side::Guest),
            (v4(1, 0, &[8]), Side::Guest),
            (v4(1, 0, &[3]), Side::Both),
            (v4(17, 1, &segment(53, 0)), Side::Both),
            (v4(132, 0, &segment(61000, 0)), Side::Guest),
            (v6(58, &[128]), Side::Guest),
            (v6(58, &[134]), Side::Host),
            (v6(58, &[135]), Side::Guest),
            (v6(58, &[136]), Side::Both),
        ];
        for port in [80, 60999, 61000, 61999, 62000, 62001, 62002, 65534, 65535] {
            let hosts = HOST_PORTS.contains(&port) && !guest_ports.contains(&port);
            let side = if hosts { Side::Host } else { Side::Guest };
            for (protocol, flags, side) in [(17, 2, side), (6, 0x12, side), (6, 2, Side::Guest)] {
                cases.push((v4(protocol, 0, &segment(port, flags)), side));
                cases.push((v6(protocol, &segment(port, flags)), side));
            }
        }
        for (frame, wanted) in cases {
            let mut sides = vec![Side::Guest, Side::Host, Side::Both];
            sides.retain(|side| matches(&Program::matching(*side, &guest_ports), &frame));
            assert_eq!(sides, [wanted], "{frame:02x?}");
        }
    }
}
