//! Rings as no real driver writes them.

use std::os::unix::net::UnixStream;

use pvisor_memory::GuestRam;
use vm_memory::Bytes;

use super::*;
use crate::devices::{balloon::Balloon, entropy::Entropy, net::Net, vsock::Vsock};

const RAM: u64 = 2 << 20;
const SIZE: u16 = 64;
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const BUFFERS: u64 = 0x10_0000;

/// Address, length, flags and next index.
type Descriptor = (u64, u32, u16, u16);

fn ram() -> GuestRam {
    GuestRam::anonymous(std::slice::from_ref(&(0..RAM))).unwrap()
}

/// Starts the ring number `index` with `descriptors`, and offers the chains at `heads`.
fn ring(ram: &GuestRam, index: usize, descriptors: &[Descriptor], heads: &[u16]) -> Ring {
    let base = 0x4000 * (index as u64 + 1);
    let page = ram.slice(base, 0x3000).unwrap();
    for (at, &(addr, len, flags, next)) in descriptors.iter().enumerate() {
        let rest = u64::from(len) | u64::from(flags) << 32 | u64::from(next) << 48;
        page.write_obj([addr, rest], 16 * at).unwrap();
    }
    for (at, &word) in [0, heads.len() as u16].iter().chain(heads).enumerate() {
        page.write_obj(word, 0x1000 + 2 * at).unwrap();
    }
    let (available, used) = (base + 0x1000, base + 0x2000);
    let mut ring = Ring::default();
    let setup = RingSetup { size: SIZE, descriptors: base, available, used, position: 0 };
    ring.start(setup, u64::MAX, ram).unwrap();
    ring
}

#[test]
fn a_bad_chain_is_a_fault_that_says_what_is_wrong() {
    let cases: [(&[Descriptor], &[u16], &str); 6] = [
        (&[(BUFFERS, 1, NEXT, 0)], &[0], "broken or endless chain"),
        (&[(BUFFERS, 1, NEXT, SIZE)], &[0], "broken or endless chain"),
        (&[], &[SIZE], "broken or endless chain"),
        (&[(RAM - 1, 2, 0, 0)], &[0], "not in RAM"),
        (&[(BUFFERS, 1, WRITE | NEXT, 1), (BUFFERS, 1, 0, 0)], &[0], "after a writable one"),
        (&[], &[0; SIZE as usize + 1], "broke a ring"),
    ];
    for (descriptors, heads, wanted) in cases {
        let ram = ram();
        let fault = ring(&ram, 0, descriptors, heads).pop(&ram, &mut Chain::default()).unwrap_err();
        assert!(fault.to_string().contains(wanted), "{descriptors:?}: {fault}");
    }
}

#[test]
fn a_ring_must_be_well_sized_and_in_ram() {
    let good = RingSetup { size: 8, descriptors: 0, available: 0x1000, used: 0x2000, position: 0 };
    let start = |setup| Ring::default().start(setup, 0, &ram()).is_ok();
    assert!(start(good));
    assert!(![0, 3, 2 * MAX_RING_SIZE].iter().any(|&size| start(RingSetup { size, ..good })));
    assert!(![1, RAM - 4, u64::MAX - 3].iter().any(|&used| start(RingSetup { used, ..good })));
}

#[test]
fn no_chain_is_finished_on_a_ring_that_is_not_started() {
    let ram = ram();
    let mut stopped = ring(&ram, 0, &[], &[]);
    stopped.stop();
    for mut ring in [Ring::default(), stopped] {
        let fault = ring.push(&ram, 0, 0).unwrap_err().to_string();
        assert_eq!(fault, "the guest has a buffer waiting on a ring that is not started");
    }
}

/// Bytes that are often a vsock header that gets past the first checks.
fn plausible(rng: &mut fastrand::Rng) -> Vec<u8> {
    let [length, credit, count] = [(); 3].map(|()| rng.u32(..) >> rng.u32(..32));
    let kind_and_op = 1 | rng.u32(..9) << 16;
    let (source, target, flags) = (rng.u32(..2), rng.u32(..2), rng.u32(..4));
    let words = [3, 0, 2, 0, source, target, length >> 24, kind_and_op, flags, credit, count];
    words.map(u32::to_le_bytes).concat()
}

#[test]
fn random_rings_end_in_a_fault_or_come_to_rest() {
    let (ram, mut faults, mut rests) = (ram(), 0, 0);
    for seed in 0..400 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let poller = Poller::new().unwrap();
        let greet = |_, stream: UnixStream| std::io::Write::write(&mut &stream, b"hello").is_ok();
        let mut device: Box<dyn Device> = match seed % 4 {
            0 => Box::new(Entropy),
            1 => Box::new(Balloon),
            2 => Box::new(Net::new(&poller).0),
            _ => Box::new(Vsock::new(&poller, Box::new(greet), Default::default()).0),
        };
        let mut random_ring = |index: usize| {
            let descriptor = |at: u16| {
                let addr = BUFFERS + 0x1000 * (u64::from(SIZE) * index as u64 + u64::from(at));
                ram.slice(addr, 0x1000).unwrap().copy_from(&plausible(rng));
                match rng.u8(..100) {
                    0 => (rng.u64(..) >> rng.u32(..64), rng.u32(..), rng.u16(..8), rng.u16(..70)),
                    1 => (addr, rng.u32(..50), rng.u16(..8), rng.u16(..70)),
                    _ => (addr, rng.u32(300..0x1000), if index == 1 { 0 } else { WRITE }, 0),
                }
            };
            let descriptors: Vec<_> = (0..SIZE).map(descriptor).collect();
            ring(&ram, index, &descriptors, &Vec::from_iter(0..rng.u16(..SIZE)))
        };
        let mut rings = [0, 1, 2].map(&mut random_ring);

        let outcome = (0..8).map(|token| {
            device.ready(token, EventSet::IN);
            device.process(&mut rings, &ram)
        });
        match outcome.collect::<Result<Vec<_>, _>>() {
            Ok(passes) => {
                assert_eq!(passes.last(), Some(&false), "seed {seed} never came to rest");
                rests += 1;
            }
            Err(_) => faults += 1,
        }
    }
    assert!(faults > 40 && rests > 40, "{faults} faults and {rests} rests: too one-sided");
}
