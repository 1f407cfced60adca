//! What a device is, whichever engine carries it.
//!
//! A transport starts and stops a device's rings, and gives it eventfds for kicks and interrupts.
//! Everything else happens on the device's own thread.

pub mod buffers;
mod order;
mod poller;
mod ring;
#[cfg(test)]
mod tests;
mod worker;

use std::io;

use pvisor_memory::GuestRam;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ids as ids;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vmm_sys_util::epoll::EventSet;

pub use poller::Poller;
pub use ring::{Chain, MAX_RING_SIZE, Ring, RingSetup, Span};
pub use worker::{SavedDevice, Worker, Workers};

use crate::devices::{fs, vsock};

#[derive(Clone, Debug)]
pub enum Kind {
    Balloon,
    Entropy,
    Fs { tag: String },
    Net,
    Vsock,
}

/// What a device shows to the driver. None of it ever changes.
pub struct Spec {
    pub kind: Kind,
    /// Feature bits of this kind of device.
    pub features: u64,
    pub ring_sizes: &'static [u16],
    pub config: Vec<u8>,
}

impl Spec {
    pub fn id(&self) -> u32 {
        match self.kind {
            Kind::Balloon => ids::VIRTIO_ID_BALLOON,
            Kind::Entropy => ids::VIRTIO_ID_RNG,
            Kind::Fs { .. } => ids::VIRTIO_ID_FS,
            Kind::Net => ids::VIRTIO_ID_NET,
            Kind::Vsock => ids::VIRTIO_ID_VSOCK,
        }
    }

    pub fn name(&self) -> String {
        match &self.kind {
            Kind::Balloon => "balloon".into(),
            Kind::Entropy => "entropy".into(),
            Kind::Fs { tag } => format!("fs-{tag}"),
            Kind::Net => "net".into(),
            Kind::Vsock => "vsock".into(),
        }
    }

    pub fn offered_features(&self) -> u64 {
        self.features
            | 1 << VIRTIO_F_VERSION_1
            | 1 << VIRTIO_RING_F_EVENT_IDX
            | 1 << VIRTIO_RING_F_INDIRECT_DESC
    }
}

/// Why a device cannot go on. It stops the VM: a driver that breaks the protocol is not retried.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("the guest {0}")]
    Guest(&'static str),
    #[error("the guest broke a ring: {0}")]
    Queue(#[from] virtio_queue::Error),
    #[error("the guest broke a ring: {0}")]
    Access(#[from] vm_memory::VolatileMemoryError),
    #[error(transparent)]
    Memory(#[from] pvisor_memory::Error),
    #[error("cannot {0}: {1}")]
    Host(&'static str, #[source] io::Error),
}

/// The most chains that one pass takes from a ring, so that no ring starves another or a barrier.
pub const BUDGET: usize = 64;

/// What a device remembers beside its rings.
#[derive(Serialize, Deserialize)]
pub enum Memo {
    None,
    Fs(Vec<(pvisor_fs::Ticket, fs::Parked)>),
    /// Receive buffers by their heads.
    Net(Vec<(u16, Span)>),
    Vsock(vsock::Saved),
}

pub trait Device: Send {
    fn spec(&self) -> Spec;

    /// Notes that a descriptor which the device gave to its [`Poller`] is ready.
    fn ready(&mut self, _token: u64, _events: EventSet) {}

    /// Does a bounded amount of whatever work there is, and says whether some may be left. Rings
    /// are flushed afterwards. A ring that is not started is always empty.
    fn process(&mut self, rings: &mut [Ring], ram: &GuestRam) -> Result<bool, Fault>;

    /// The barrier holds the guest. Any event from here on counts as work for it, so a device
    /// stops the timers that only serve a running guest.
    fn rest(&mut self) {}

    fn save(&self) -> Memo {
        Memo::None
    }

    /// Takes over from a device of the same kind, before the first pass.
    fn restore(&mut self, _memo: &Memo) {}

    /// Forgets every buffer of the guest's, because a ring is about to stop.
    fn reset(&mut self) {}

    /// The guest is gone for good.
    fn halt(&mut self) {
        self.reset();
    }
}
