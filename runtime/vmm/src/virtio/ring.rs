//! A split virtqueue, seen from the device.
//!
//! `virtio-queue` walks the available ring. The used ring is written here, because a packet that
//! spans several buffers must appear to the driver all at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use pvisor_memory::GuestRam;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VRING_AVAIL_F_NO_INTERRUPT};
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, VolatileSlice};
use vmm_sys_util::eventfd::EventFd;

use super::Fault;
use super::order::Order;
use crate::stop::signal;

/// QEMU's virtio-mmio offers this size for every ring, whatever the device asks for.
pub const MAX_RING_SIZE: u16 = 1024;
/// `IOV_MAX`, less room for a header of ours.
const MAX_SEGMENTS: usize = 1020;
/// Both rings start with 16 bits of flags and a 16-bit index.
const RING_HEADER: u64 = 4;

/// Where a driver put a ring.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RingSetup {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    /// The index of the next chain to take.
    pub position: u16,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedRing {
    /// Its position is that of the next chain to finish.
    setup: RingSetup,
    /// That of the next chain to take, which is ahead by those that the device has kept.
    taken: u16,
    features: u64,
}

/// A buffer by guest address, for keeping beyond one pass.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Span {
    pub addr: u64,
    pub len: u32,
}

impl Span {
    pub fn slice(self, ram: &GuestRam) -> Result<VolatileSlice<'_>, Fault> {
        Ok(ram.slice(self.addr, self.len.into())?)
    }
}

/// A descriptor chain, all of it checked. One value is reused for a whole pass.
#[derive(Default)]
pub struct Chain<'m> {
    pub head: u16,
    spans: Vec<Span>,
    slices: Vec<VolatileSlice<'m>>,
    readable: usize,
}

impl<'m> Chain<'m> {
    pub fn readable(&self) -> &[VolatileSlice<'m>] {
        &self.slices[..self.readable]
    }

    pub fn writable(&self) -> &[VolatileSlice<'m>] {
        &self.slices[self.readable..]
    }

    pub fn writable_spans(&self) -> &[Span] {
        &self.spans[self.readable..]
    }
}

#[derive(Default)]
pub struct Ring {
    queue: Queue,
    features: u64,
    /// The used index that the driver has been shown.
    published: u16,
    interrupt: Option<Arc<EventFd>>,
    interrupts: Arc<AtomicU64>,
    order: Order,
}

impl Ring {
    pub(super) fn new(interrupts: Arc<AtomicU64>, order: Order) -> Self {
        Self { interrupts, order, ..Self::default() }
    }

    pub(super) fn start(
        &mut self,
        setup: RingSetup,
        features: u64,
        ram: &GuestRam,
    ) -> Result<(), Fault> {
        let queue = Queue::try_from(QueueState {
            max_size: MAX_RING_SIZE,
            next_avail: setup.position,
            next_used: setup.position,
            event_idx_enabled: features & 1 << VIRTIO_RING_F_EVENT_IDX != 0,
            size: setup.size,
            ready: true,
            desc_table: setup.descriptors,
            avail_ring: setup.available,
            used_ring: setup.used,
        })?;
        if !queue.is_valid(ram) {
            return Err(Fault::Guest("put a ring outside RAM"));
        }
        (self.queue, self.features, self.published) = (queue, features, setup.position);
        Ok(())
    }

    /// Nothing unless it is started. It must have been flushed.
    pub(super) fn save(&self) -> Option<SavedRing> {
        let queue = self.queue.state();
        let setup = RingSetup {
            size: queue.size,
            descriptors: queue.desc_table,
            available: queue.avail_ring,
            used: queue.used_ring,
            position: queue.next_used,
        };
        queue.ready.then_some(SavedRing { setup, taken: queue.next_avail, features: self.features })
    }

    pub(super) fn restore(&mut self, saved: &SavedRing, ram: &GuestRam) -> Result<(), Fault> {
        self.start(saved.setup, saved.features, ram)?;
        self.queue.set_next_avail(saved.taken);
        Ok(())
    }

    /// Returns the position at which the ring would go on.
    pub(super) fn stop(&mut self) -> u16 {
        self.queue.set_ready(false);
        self.queue.next_used()
    }

    pub(super) fn set_interrupt(&mut self, interrupt: Option<Arc<EventFd>>) {
        self.interrupt = interrupt;
        // The last interrupt may have gone to an eventfd that no one reads any more.
        if self.is_started() {
            self.interrupt();
        }
    }

    pub fn is_started(&self) -> bool {
        self.queue.ready()
    }

    /// The features that the driver accepted.
    pub fn features(&self) -> u64 {
        self.features
    }

    /// Whether a chain waits. Unlike [`Self::pop`], this does not ask the driver for a kick.
    pub fn is_waiting(&self, ram: &GuestRam) -> bool {
        self.queue.avail_idx(ram, Ordering::Acquire).is_ok_and(|i| i.0 != self.queue.next_avail())
    }

    /// Takes the next chain. If there is none, the driver is asked to kick when it adds one.
    pub fn pop<'m>(&mut self, ram: &'m GuestRam, chain: &mut Chain<'m>) -> Result<bool, Fault> {
        if !self.is_started() {
            return Ok(false);
        }
        let mut next = self.queue.iter(ram)?.next();
        if next.is_none() && self.queue.enable_notification(ram)? {
            next = self.queue.iter(ram)?.next();
        }
        let Some(descriptors) = next else { return Ok(false) };

        chain.head = descriptors.head_index();
        chain.spans.clear();
        chain.slices.clear();
        chain.readable = 0;
        // The iterator ends without a word at a loop or a bad index.
        let mut complete = false;
        for descriptor in descriptors.take(MAX_SEGMENTS) {
            if !descriptor.is_write_only() {
                if chain.readable != chain.spans.len() {
                    return Err(Fault::Guest("put a readable buffer after a writable one"));
                }
                chain.readable += 1;
            }
            let span = Span { addr: descriptor.addr().0, len: descriptor.len() };
            chain.slices.push(span.slice(ram)?);
            chain.spans.push(span);
            complete = !descriptor.has_next();
        }
        self.order.taken();
        if complete { Ok(true) } else { Err(Fault::Guest("sent a broken or endless chain")) }
    }

    /// Puts back the last `count` chains, unused.
    pub fn unpop(&mut self, count: usize) {
        self.queue.set_next_avail(self.queue.next_avail().wrapping_sub(count as u16));
    }

    /// Finishes a chain with `written` bytes in it. The driver sees it at the next flush.
    pub fn push(&mut self, ram: &GuestRam, head: u16, written: usize) -> Result<(), Fault> {
        // Only a snapshot that no device has written can lead here.
        if !self.is_started() {
            return Err(Fault::Guest("has a buffer waiting on a ring that is not started"));
        }
        let index = self.queue.next_used();
        let at = self.queue.used_ring() + RING_HEADER + 8 * u64::from(index % self.queue.size());
        ram.slice(at, 8)?.write_obj([u32::from(head), written as u32], 0)?;
        self.queue.set_next_used(index.wrapping_add(1));
        Ok(())
    }

    /// Shows the driver the finished chains, and interrupts it if it wants that.
    pub fn flush(&mut self, ram: &GuestRam) -> Result<(), Fault> {
        let (old, new) = (self.published, self.queue.next_used());
        if old == new || !self.is_started() {
            return Ok(());
        }
        self.order.showing();
        self.published = new;
        ram.slice(self.queue.used_ring() + 2, 2)?.store(new, 0, Ordering::Release)?;
        // Either the driver sees the new index before it sleeps, or we see that it wants waking.
        fence(Ordering::SeqCst);

        let load = |offset| -> Result<u16, Fault> {
            Ok(ram.slice(self.queue.avail_ring() + offset, 2)?.load(0, Ordering::Relaxed)?)
        };
        let wanted = if self.queue.event_idx_enabled() {
            let event = load(RING_HEADER + 2 * u64::from(self.queue.size()))?;
            event.wrapping_sub(old) < new.wrapping_sub(old)
        } else {
            u32::from(load(0)?) & VRING_AVAIL_F_NO_INTERRUPT == 0
        };
        if wanted {
            self.interrupt();
        }
        Ok(())
    }

    fn interrupt(&self) {
        if let Some(interrupt) = &self.interrupt {
            self.interrupts.fetch_add(1, Ordering::Relaxed);
            signal(interrupt);
        }
    }
}
