//! Plays a guest's virtio driver, which keeps to the rules unless its memory is written directly.

use std::collections::HashMap;
use std::sync::Arc;

use pvisor_memory::GuestRam;
use pvisor_vmm::fuzzing::{Model, Rig, RingSetup, SavedDevice};
use vm_memory::Bytes;

use crate::forge::forge;
use crate::input::{Input, bytes};

pub const RAM: u64 = 2 << 20;
pub const RING_SIZE: u16 = 32;
/// The size of the buffer that goes with each descriptor.
pub const SLOT: usize = 16 << 10;
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

#[derive(Default)]
struct Ring {
    free: Vec<u16>,
    /// By its head, the descriptors of each chain that the device has, with their writable bytes.
    lent: HashMap<u32, Vec<(u16, usize)>>,
    available: u16,
    used: u16,
}

pub struct Driver {
    pub rig: Rig,
    ram: Arc<GuestRam>,
    rings: Vec<Ring>,
    /// Until this is cleared, the device is held to the rules too.
    pub is_honest: bool,
}

pub fn setup(ring: usize) -> RingSetup {
    let base = 0x1000 * ring as u64;
    let (descriptors, available, used) = (base, base + 0x400, base + 0x800);
    RingSetup { size: RING_SIZE, descriptors, available, used, position: 0 }
}

fn slot(ring: usize, descriptor: u16) -> u64 {
    (SLOT * (1 + ring * usize::from(RING_SIZE) + usize::from(descriptor))) as u64
}

impl Driver {
    pub fn new(model: Model, features: u64) -> Self {
        let ram = Arc::new(GuestRam::anonymous(std::slice::from_ref(&(0..RAM))).unwrap());
        let rig = Rig::new(&ram, model).unwrap();
        let rings = rig.worker().spec().ring_sizes.iter().map(|_| Ring::default()).collect();
        let mut driver = Self { rig, ram, rings, is_honest: true };
        driver.restart(features);
        driver
    }

    pub fn rings(&self) -> usize {
        self.rings.len()
    }

    pub fn restart(&mut self, features: u64) {
        (0..self.rings()).for_each(|ring| _ = self.rig.worker().stop_ring(ring));
        for ring in 0..self.rings() {
            self.write(setup(ring).descriptors, &[0; 0x1000]);
            self.rings[ring] = Ring { free: (0..RING_SIZE).rev().collect(), ..Ring::default() };
            self.rig.worker().start_ring(ring, setup(ring), features);
        }
    }

    /// Goes on with a new device, unless that refuses the state.
    pub fn move_to(&mut self, model: Model, edits: Input<'_>) -> Option<()> {
        let saved: SavedDevice = forge(&self.rig.worker().save(), edits)?;
        self.is_honest &= edits.0.is_empty();
        self.rig = Rig::new(&self.ram, model).unwrap();
        self.rig.worker().restore(&saved).ok()
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.ram.slice(address, RAM - address).unwrap().copy_from(bytes);
    }

    /// Offers `data` in parts of `piece` bytes, then buffers of the sizes in `room`, if the ring can
    /// take them.
    pub fn offer(
        &mut self,
        ring: usize,
        data: &[u8],
        piece: usize,
        room: &[usize],
        indirect: bool,
    ) {
        let mut parts: Vec<_> = data.chunks(piece).map(|part| (part, part.len(), 0)).collect();
        parts.extend(room.iter().map(|&len| (&[][..], len.min(SLOT), WRITE)));
        let free = &mut self.rings[ring].free;
        let kept = free.len().checked_sub(parts.len() + usize::from(indirect));
        let Some(kept) = kept.filter(|_| !parts.is_empty()) else { return };
        let own = free.split_off(kept);
        let (head, mut table) = (own[own.len() - 1], setup(ring).descriptors);
        let mut places = own.iter().rev().copied().collect::<Vec<_>>();
        let mut lent: Vec<_> = places.iter().map(|&descriptor| (descriptor, 0)).collect();
        if indirect {
            let descriptor = bytes![slot(ring, head), (16 * parts.len() as u32), INDIRECT, 0u16];
            self.write(table + 16 * u64::from(head), &descriptor);
            (table, places) = (slot(ring, head), (0..parts.len() as u16).collect());
        }
        for (at, (data, len, flags)) in parts.into_iter().enumerate() {
            let (descriptor, writable) = &mut lent[at + usize::from(indirect)];
            let (next, more) = places.get(at + 1).map_or((0, 0), |&next| (next, NEXT));
            let address = slot(ring, *descriptor);
            *writable = len - data.len();
            self.write(address, data);
            let descriptor = bytes![address, (len as u32), (flags | more), next];
            self.write(table + 16 * u64::from(places[at]), &descriptor);
        }
        self.rings[ring].lent.insert(head.into(), lent);
        self.publish(ring, head);
    }

    pub fn publish(&mut self, ring: usize, head: u16) {
        let (base, index) = (setup(ring).available, self.rings[ring].available);
        self.rings[ring].available = index.wrapping_add(1);
        self.write(base + 4 + 2 * u64::from(index % RING_SIZE), &bytes![head]);
        self.write(base + 2, &bytes![self.rings[ring].available]);
    }

    /// Runs the device until it rests. Returns what it wrote to each chain that it finished.
    pub fn settle(&mut self) -> Vec<Vec<u8>> {
        // Rings that overlap can feed the device for ever, as a busy guest does.
        let rests = (0..16).any(|_| !self.rig.worker().step().unwrap());
        if !self.is_honest {
            return Vec::new();
        }
        assert!(rests, "the device never comes to rest");
        (0..self.rings()).flat_map(|ring| self.collect(ring)).collect()
    }

    fn collect(&mut self, number: usize) -> Vec<Vec<u8>> {
        let used = self.ram.slice(setup(number).used, 0x800).unwrap();
        let (ring, mut finished) = (&mut self.rings[number], Vec::new());
        while ring.used != used.read_obj::<u16>(2).unwrap() {
            let entry = 4 + 8 * usize::from(ring.used % RING_SIZE);
            let [head, len]: [u32; 2] = used.read_obj(entry).unwrap();
            let mut written = Vec::new();
            for (descriptor, room) in ring.lent.remove(&head).expect("the device had this chain") {
                let mut part = vec![0; room.min(len as usize - written.len())];
                self.ram.slice(slot(number, descriptor), SLOT as u64).unwrap().copy_to(&mut part);
                written.extend(part);
                ring.free.push(descriptor);
            }
            assert_eq!(written.len(), len as usize, "more was written than the chain holds");
            finished.push(written);
            ring.used = ring.used.wrapping_add(1);
        }
        finished
    }
}
