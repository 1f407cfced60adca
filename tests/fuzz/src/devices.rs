//! Descriptor chains, whole and broken, through the rings into each device.

use std::io::Write;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::Arc;

use pvisor_fs::Caching;
use pvisor_vmm::fuzzing::{Model, RingSetup};
use zerocopy::FromBytes;

use crate::abi::{InHeader, op};
use crate::driver::{self, Driver, RAM, RING_SIZE, SLOT};
use crate::exports::{Exports, WRITABLE};
use crate::input::{Input, bytes, join};
use crate::{Target, fuse, vsock};

pub const TARGET: Target = Target { run: |bytes| play(Input(bytes), Input(&[])), seeds };

const BALLOON: u8 = 0;
const ENTROPY: u8 = 1;
const FS: u8 = 2;
const NET: u8 = 3;
const VSOCK: u8 = 4;

const OFFER: u8 = 0;
const HOST: u8 = 1;
const CHECKPOINT: u8 = 2;
const DESCRIPTOR: u8 = 3;
const PUBLISH: u8 = 4;
const POKE: u8 = 5;
const MOVE_RING: u8 = 6;
const STOP_RING: u8 = 7;
const RESTART: u8 = 8;

const VLAN: u16 = 1;

/// `edits` are made to the state at each checkpoint.
pub(crate) fn play(mut input: Input<'_>, edits: Input<'_>) -> bool {
    let mut setup = input.step();
    let (kind, features) = (setup.u8() % 5, !setup.u64());
    let exports = (kind == FS).then(Exports::new);
    // A device is saved without its file server, so the two devices share one.
    let server = exports.as_ref().map(|exports| exports.server(Caching::Shared, 32));
    let (wire, tap) = UnixDatagram::pair().unwrap();
    wire.set_nonblocking(true).and(tap.set_nonblocking(true)).unwrap();
    let greet = |_, stream: UnixStream| (&stream).write_all(b"hello").is_ok();
    let model = || match kind {
        BALLOON => Model::Balloon,
        ENTROPY => Model::Entropy,
        NET => Model::Net(VLAN, tap.try_clone().unwrap().into()),
        VSOCK => Model::Vsock(Box::new(greet)),
        _ => Model::Fs(Arc::clone(server.as_ref().unwrap())),
    };

    let (mut driver, mut finished) = (Driver::new(model(), features), 0);
    for mut step in input.steps() {
        let (what, ring) = (step.u8() % 10, usize::from(step.u8()) % driver.rings());
        driver.is_honest &= !(DESCRIPTOR..=MOVE_RING).contains(&what);
        match what {
            HOST => match &exports {
                Some(exports) => exports.change(&mut step),
                None => _ = wire.send(&step.0.repeat([1, 500][ring % 2])),
            },
            CHECKPOINT => {
                if driver.move_to(model(), edits).is_none() {
                    return false;
                }
            }
            DESCRIPTOR => {
                let at = driver::setup(ring).descriptors + 16 * u64::from(step.u8());
                driver.write(at, &step.array::<16>());
            }
            PUBLISH => driver.publish(ring, step.u16()),
            POKE => driver.write(u64::from(step.u32()) % RAM, step.0),
            MOVE_RING => {
                let (size, position) = (step.u16(), step.u16());
                let [descriptors, available, used] = [(); 3].map(|()| step.u64());
                let setup = RingSetup { size, descriptors, available, used, position };
                driver.rig.worker().start_ring(ring, setup, !step.u64());
            }
            STOP_RING => _ = driver.rig.worker().stop_ring(ring),
            RESTART => driver.restart(!step.u64()),
            _ => {
                let (indirect, copies) = (step.u8() % 2 == 1, step.u8() % RING_SIZE as u8);
                let piece = step.choose(&[SLOT, 40, 7]);
                let room = [(); 2].map(|()| usize::from(step.u16()));
                let room: Vec<_> = room.into_iter().filter(|&len| len > 0).collect();
                // The file server writes to a journal's board, which may then lie in a ring.
                let opcode = InHeader::read_from_prefix(step.0).map(|(header, _)| header.opcode);
                driver.is_honest &=
                    opcode.ok() != Some(op::INIT) || step.0[size_of::<InHeader>()..] == init();
                (0..=copies).for_each(|_| driver.offer(ring, step.0, piece, &room, indirect));
            }
        }
        finished += driver.settle().len();
    }
    finished >= 2 && !driver.rig.has_stopped()
}

fn init() -> Vec<u8> {
    fuse::offer(RAM - 4096)
}

fn offer(ring: u8, indirect: u8, copies: u8, room: u16, data: &[u8]) -> Vec<u8> {
    bytes![[OFFER, ring, indirect, copies, indirect], [room, 0], data]
}

fn scenes(indirect: u8) -> [(u8, Vec<Vec<u8>>); 5] {
    let send = |data: &[u8]| offer(1, indirect, 0, 0, data);
    let ask = |opcode, node, body: &[u8]| {
        let len = (size_of::<InHeader>() + body.len()) as u32;
        let header = InHeader { len, opcode, node, unique: opcode.into(), ..Default::default() };
        offer(1, indirect, 0, 4096, &bytes![header, body])
    };
    let (header, macs) = ([1u8, 1, 66, 0, 0, 5, 38, 0, 16, 0, 0, 0], [2u8; 12]);
    let fs = vec![
        ask(op::INIT, 0, &init()),
        ask(op::LOOKUP, 1, b"rw\0"),
        ask(op::LOOKUP, WRITABLE.into(), b"f\0"),
        vec![HOST, 0, 5, 0, 0],
        ask(op::AWAIT_CHANGES, 1, &[]),
        ask(op::AWAIT_CHANGES, 1, &[]),
    ];
    let net = vec![
        offer(0, indirect, 9, SLOT as u16, &[]),
        bytes![[HOST, 0], header, macs, [8u8; 60]],
        send(&bytes![header, macs, [0x81u8, 0], VLAN.to_be_bytes(), [8u8; 60]]),
    ];
    let vsock = vec![
        offer(0, indirect, 3, 4096, &[]),
        send(&vsock::header(vsock::REQUEST, (1, 1), 0, 0, (4096, 0))),
        send(&bytes![vsock::header(vsock::DATA, (1, 1), 4, 0, (4096, 0)), b"data"]),
    ];
    let (balloon, entropy) = (offer(2, indirect, 1, 8192, &[]), offer(0, indirect, 1, 64, &[]));
    [(BALLOON, vec![balloon]), (ENTROPY, vec![entropy]), (FS, fs), (NET, net), (VSOCK, vsock)]
}

/// Each scene runs before and after a checkpoint, and then come chains that are written by hand.
pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let seed = |(kind, scene): (u8, Vec<Vec<u8>>)| {
        let ring = if kind == BALLOON { 2 } else { 1 };
        let RingSetup { size, descriptors, available, used, .. } = driver::setup(ring.into());
        let by_hand = [
            vec![RESTART],
            bytes![[MOVE_RING, ring], [size, 0], [descriptors, available, used]],
            bytes![[DESCRIPTOR, ring, 0], (RAM / 2), 64u32, [1u16, 1]],
            bytes![[DESCRIPTOR, ring, 1], (RAM / 2), 64u32, [2u16, 0]],
            bytes![[PUBLISH, ring], 0u16],
            vec![STOP_RING, ring],
        ];
        let (first, save) = ([bytes![kind, 0u64]], [vec![CHECKPOINT]]);
        let skipped = if kind == FS { 3 } else { 0 };
        join(&[&first[..], &scene, &save, &scene[skipped..], &by_hand].concat())
    };
    [0, 1].into_iter().flat_map(scenes).map(seed).collect()
}
