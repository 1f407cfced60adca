//! The virtio-mmio transport, version 2, laid out so that an interrupt costs the guest no exit.
//!
//! A driver reads and acknowledges the interrupt status on every interrupt. So the registers
//! straddle two pages. Those below the interrupt status trap, the kick among them. The rest are
//! plain memory: the status always says "used ring", the configuration never changes, and the ring
//! addresses are picked up when `QueueReady` is written. The device status is memory too, so a ring
//! stops when the driver clears `QueueReady`, as Linux does after a reset and before it frees one.

use std::io;
use std::sync::{Arc, Mutex};

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use pvisor_memory::PAGE_SIZE;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, MmapRegion, VolatileMemory};
use vmm_sys_util::eventfd::EventFd;

use super::Slot;
use crate::error::Context;
use crate::layout::{FIRST_IRQ, VIRTIO_BASE};
use crate::stop::{event, signal};
use crate::virtio::{RingSetup, Worker};
use crate::{Error, lock};

/// How many bytes of the registers trap.
const TRAPPED: u32 = VIRTIO_MMIO_INTERRUPT_STATUS;
const STRIDE: u64 = 2 * PAGE_SIZE;

/// The address of the first register of a transport.
pub fn base(index: usize) -> u64 {
    VIRTIO_BASE + index as u64 * STRIDE + PAGE_SIZE - u64::from(TRAPPED)
}

/// The transport and register that a trapped address is.
pub fn decode(address: u64) -> Option<(usize, u32)> {
    let offset = address.checked_sub(base(0))?;
    let register = (offset % STRIDE) as u32;
    (register < TRAPPED).then_some(((offset / STRIDE) as usize, register))
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Registers {
    offered_half: u32,
    accepted_half: u32,
    accepted: [u32; 2],
    selected_ring: usize,
    rings: Vec<RingRegisters>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct RingRegisters {
    size: u16,
    ready: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SavedTransport {
    registers: Registers,
    /// The registers that are plain memory, up to the configuration.
    #[serde(with = "serde_bytes")]
    page: Vec<u8>,
}

pub struct Transport {
    index: usize,
    worker: Arc<Worker>,
    registers: Mutex<Registers>,
    page: MmapRegion,
    kick: EventFd,
    interrupt: Arc<EventFd>,
}

impl Transport {
    pub fn new(index: usize, worker: &Arc<Worker>) -> Result<Self, Error> {
        let create = || {
            let page = MmapRegion::new(PAGE_SIZE as usize).map_err(io::Error::other)?;
            let set = |register: u32, bytes: &[u8]| {
                let at = (register - TRAPPED) as usize;
                page.as_volatile_slice().write_slice(bytes, at).map_err(io::Error::other)
            };
            set(VIRTIO_MMIO_INTERRUPT_STATUS, &VIRTIO_MMIO_INT_VRING.to_le_bytes())?;
            // A length of all ones says that there is no shared memory region.
            set(VIRTIO_MMIO_SHM_LEN_LOW, &[0xff; 8])?;
            set(VIRTIO_MMIO_CONFIG, &worker.spec().config)?;

            let (kick, interrupt) = (event()?, Arc::new(event()?));
            worker.watch_kicks(&kick)?;
            let rings = vec![RingRegisters::default(); worker.spec().ring_sizes.len()];
            (0..rings.len()).for_each(|ring| worker.set_interrupt(ring, Some(interrupt.clone())));
            let registers = Mutex::new(Registers { rings, ..Registers::default() });
            io::Result::Ok(Self { index, worker: worker.clone(), registers, page, kick, interrupt })
        };
        create().to("create a device's transport")
    }

    /// The registers that are plain memory.
    pub fn page(&self) -> Slot {
        let guest = base(self.index) + u64::from(TRAPPED);
        Slot { guest, host: self.page.as_ptr() as u64, len: PAGE_SIZE }
    }

    pub fn wire(&self, vm: &VmFd) -> Result<(), Error> {
        // One eventfd serves all rings, which spares KVM decoding the instruction for its value.
        let notify = IoEventAddress::Mmio(base(self.index) + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY));
        vm.register_ioevent(&self.kick, &notify, NoDatamatch).to("register an ioeventfd")?;
        vm.register_irqfd(&self.interrupt, FIRST_IRQ + self.index as u32).to("register an irqfd")
    }

    pub fn save(&self) -> SavedTransport {
        let mut page = vec![0; (VIRTIO_MMIO_CONFIG - TRAPPED) as usize];
        self.page.as_volatile_slice().copy_to(&mut page);
        SavedTransport { registers: lock(&self.registers).clone(), page }
    }

    /// The interrupt's route must be in place.
    pub fn restore(&self, saved: &SavedTransport) {
        lock(&self.registers).clone_from(&saved.registers);
        lock(&self.registers).rings.truncate(self.worker.spec().ring_sizes.len());
        self.page.as_volatile_slice().copy_from(&saved.page);
        // One may have been on its way to the local APIC, and one too many does no harm.
        signal(&self.interrupt);
    }

    pub fn read(&self, register: u32) -> u32 {
        let (spec, registers) = (self.worker.spec(), lock(&self.registers));
        let ring = registers.selected_ring;
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => spec.id(),
            VIRTIO_MMIO_DEVICE_FEATURES => match registers.offered_half {
                half @ (0 | 1) => (spec.offered_features() >> (32 * half)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => spec.ring_sizes.get(ring).map_or(0, |&size| size.into()),
            VIRTIO_MMIO_QUEUE_READY => registers.rings.get(ring).is_some_and(|r| r.ready).into(),
            _ => 0,
        }
    }

    pub fn write(&self, register: u32, value: u32) {
        let registers = &mut *lock(&self.registers);
        let index = registers.selected_ring;
        match (register, registers.rings.get_mut(index)) {
            (VIRTIO_MMIO_DEVICE_FEATURES_SEL, _) => registers.offered_half = value,
            (VIRTIO_MMIO_DRIVER_FEATURES_SEL, _) => registers.accepted_half = value,
            (VIRTIO_MMIO_DRIVER_FEATURES, _) if registers.accepted_half < 2 => {
                registers.accepted[registers.accepted_half as usize] = value;
            }
            (VIRTIO_MMIO_QUEUE_SEL, _) => registers.selected_ring = value as usize,
            (VIRTIO_MMIO_QUEUE_NUM, Some(ring)) => ring.size = value.try_into().unwrap_or(0),
            (VIRTIO_MMIO_QUEUE_READY, Some(ring)) if value == 0 => {
                ring.ready = false;
                self.worker.have_ring_stopped(index);
            }
            (VIRTIO_MMIO_QUEUE_READY, Some(ring)) => {
                ring.ready = true;
                let setup = RingSetup {
                    size: ring.size,
                    descriptors: self.address(VIRTIO_MMIO_QUEUE_DESC_LOW),
                    available: self.address(VIRTIO_MMIO_QUEUE_AVAIL_LOW),
                    used: self.address(VIRTIO_MMIO_QUEUE_USED_LOW),
                    position: 0,
                };
                let [low, high] = registers.accepted.map(u64::from);
                let features = (high << 32 | low) & self.worker.spec().offered_features();
                if self.worker.have_ring_stopped(index) {
                    self.worker.start_ring(index, setup, features);
                }
            }
            _ => {}
        }
    }

    fn address(&self, register: u32) -> u64 {
        let value = self.page.as_volatile_slice().read_obj((register - TRAPPED) as usize);
        value.expect("every register is inside the page")
    }
}
