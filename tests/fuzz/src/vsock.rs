//! Packets from the guest and calls on the host's sockets, against the vsock device's connections.
//!
//! Each stream carries the same pattern, so a byte that is lost, repeated or misdelivered shows.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{LazyLock, mpsc};

use pvisor_vmm::fuzzing::Model;

use crate::Target;
use crate::driver::{Driver, SLOT};
use crate::input::{Input, bytes, join};

pub const TARGET: Target = Target { run, seeds };

const PACKET: u8 = 0;
const BUFFERS: u8 = 1;
const CONNECT: u8 = 2;
const WRITE: u8 = 3;
const READ: u8 = 4;
const CLOSE: u8 = 5;
const RESTART: u8 = 6;
const CHECKPOINT: u8 = 7;

// From Linux's `include/uapi/linux/virtio_vsock.h`.
pub(crate) const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const SHUTDOWN: u16 = 4;
pub(crate) const DATA: u16 = 5;
const CREDIT_REQUEST: u16 = 7;
const HEADER: usize = 44;

/// The host refuses connections to the first. The last two are the near ends of its own.
const HOST_PORTS: [u32; 5] = [0, 1, 2, 1 << 30, (1 << 30) + 1];
const PERIOD: usize = 251;

/// The guest's, then the host's.
type Ports = (u32, u32);
/// A window, and how many bytes have been taken out of it.
type Credit = (u32, u32);

/// The guest's idea of a connection.
#[derive(Default)]
struct Flow {
    sent: usize,
    received: usize,
    credit: Credit,
}

struct Socket {
    stream: UnixStream,
    sent: usize,
    received: usize,
}

impl Socket {
    fn new(stream: UnixStream) -> Self {
        stream.set_nonblocking(true).unwrap();
        Self { stream, sent: 0, received: 0 }
    }

    fn read(&mut self, most: usize) -> usize {
        let mut bytes = vec![0; most];
        let len = self.stream.read(&mut bytes).unwrap_or(0);
        assert!(bytes[..len] == *pattern(self.received, len), "the host got the wrong bytes");
        self.received += len;
        len
    }
}

fn pattern(offset: usize, len: usize) -> &'static [u8] {
    static PATTERN: LazyLock<Vec<u8>> =
        LazyLock::new(|| Vec::from_iter(0..PERIOD as u8).repeat(263));
    &PATTERN[offset % PERIOD..][..len]
}

pub(crate) fn header(op: u16, ports: Ports, len: u32, flags: u32, credit: Credit) -> Vec<u8> {
    bytes![[3u64, 2], [ports.0, ports.1, len], [1, op], [flags, credit.0, credit.1]]
}

/// Returns how much data the packet has for the guest.
fn receive(flows: &mut HashMap<Ports, Flow>, packet: &[u8]) -> usize {
    let (mut header, data) = (Input(&packet[..HEADER]), &packet[HEADER..]);
    assert_eq!([header.u64(), header.u64()], [2, 3]);
    let (host, guest) = (header.u32(), header.u32());
    assert_eq!((header.u32() as usize, header.u16()), (data.len(), 1));
    let flow = flows.entry((guest, host)).or_default();
    match header.u16() {
        REQUEST | RESPONSE => (flow.sent, flow.received) = (0, 0),
        DATA => {
            assert!(data == pattern(flow.received, data.len()), "the guest got the wrong bytes");
            flow.received += data.len();
            let (window, taken) = flow.credit;
            assert!((flow.received as u32).wrapping_sub(taken) <= window, "credit was overdrawn");
        }
        _ => assert!(data.is_empty()),
    }
    data.len()
}

fn run(bytes: &[u8]) -> bool {
    let (sender, accepted) = mpsc::channel();
    let model = || {
        let sender = sender.clone();
        Model::Vsock(Box::new(move |port, stream| port != 0 && sender.send(stream).is_ok()))
    };
    let mut driver = Driver::new(model(), u64::MAX);
    let (mut flows, mut sockets) = (HashMap::<Ports, Flow>::new(), Vec::<Socket>::new());
    let (mut to_guest, mut to_host) = (0, 0);
    for mut step in Input(bytes).steps().take(200) {
        let (what, which) = (step.u8() % 8, step.u8());
        let (len, socket) = (usize::from(step.u16()), usize::from(which) % sockets.len().max(1));
        match (what, sockets.get_mut(socket)) {
            (BUFFERS, _) => {
                let room = [HEADER / 2, HEADER / 2 + len];
                (0..=which % 16).for_each(|_| driver.offer(0, &[], SLOT, &room, false));
            }
            (CONNECT, _) => {
                let (ours, theirs) = UnixStream::pair().unwrap();
                driver.rig.connect((which % 4).into(), theirs);
                sockets.push(Socket::new(ours));
            }
            (WRITE, Some(socket)) => {
                socket.sent += socket.stream.write(pattern(socket.sent, len)).unwrap_or(0);
            }
            (READ, Some(socket)) => to_host += socket.read(len),
            (CLOSE, Some(open)) => match [Shutdown::Read, Shutdown::Write].get(len % 3) {
                Some(&how) => _ = open.stream.shutdown(how),
                None => _ = sockets.remove(socket),
            },
            (RESTART, _) => driver.restart(u64::MAX),
            (CHECKPOINT, _) => driver.move_to(model(), Input(&[])).expect("it is as it was saved"),
            _ => {
                let ports = ((which % 4).into(), step.choose(&HOST_PORTS));
                let (op, flags) = ((step.u8() % 9).into(), step.u8().into());
                let flow = flows.entry(ports).or_default();
                flow.credit = (step.u32(), (flow.received as u32).wrapping_sub(step.u32()));
                let header = header(op, ports, len as u32, flags, flow.credit);
                driver.offer(1, &[&header, pattern(flow.sent, len)].concat(), SLOT, &[], false);
                flow.sent += if op == DATA { len } else { 0 };
            }
        }
        for packet in driver.settle().iter().filter(|packet| !packet.is_empty()) {
            to_guest += receive(&mut flows, packet);
        }
        sockets.extend(accepted.try_iter().map(Socket::new));
    }
    to_host += sockets.iter_mut().map(|socket| socket.read(1 << 16)).sum::<usize>();
    to_guest > 0 && to_host > 0 && !driver.rig.has_stopped()
}

/// A connection from each side: a short one, and one that fills the host's socket.
fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (port, count, len) in [(1, 1, 100), (3, 1, 100), (1, 10, 30_000), (3, 10, 30_000)] {
        let step = |what: u8, which: u8, len: u16| bytes![[what, which], len];
        let packet = |op: u16, len, flags: u8| {
            bytes![step(PACKET, 1, len), [port, op as u8, flags], [40_000u32, 0]]
        };
        let mut steps = vec![step(BUFFERS, 15, 4000)];
        match port {
            1 => steps.push(packet(REQUEST, 0, 0)),
            _ => steps.extend([step(CONNECT, 1, 0), packet(RESPONSE, 0, 0)]),
        }
        steps.extend(vec![packet(DATA, len, 0); count]);
        steps.extend([step(WRITE, 0, len), step(BUFFERS, 15, 4000), packet(CREDIT_REQUEST, 0, 0)]);
        steps.extend([packet(SHUTDOWN, 0, 2), step(READ, 0, len), step(CLOSE, 0, 1)]);
        steps.extend([step(CHECKPOINT, 0, 0), step(RESTART, 0, 0)]);
        seeds.push(join(&steps));
    }
    seeds
}
