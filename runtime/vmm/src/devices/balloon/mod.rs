//! virtio-balloon, for free page reporting alone: memory that the guest frees goes back to the host.
//!
//! The balloon's target stays zero, so a driver never uses the inflate and deflate rings.

use pvisor_memory::GuestRam;

use crate::virtio::{BUDGET, Chain, Device, Fault, Kind, Ring, Spec};

/// From Linux's `include/uapi/linux/virtio_balloon.h`.
const VIRTIO_BALLOON_F_REPORTING: u32 = 5;
const REPORTS: usize = 2;

pub struct Balloon;

impl Device for Balloon {
    fn spec(&self) -> Spec {
        Spec {
            kind: Kind::Balloon,
            features: 1 << VIRTIO_BALLOON_F_REPORTING,
            // Linux reports 32 runs at a time, and wants a ring that holds them all.
            ring_sizes: &[2, 2, 32],
            config: vec![0; 16],
        }
    }

    fn process(&mut self, rings: &mut [Ring], ram: &GuestRam) -> Result<bool, Fault> {
        let (ring, mut chain) = (&mut rings[REPORTS], Chain::default());
        for _ in 0..BUDGET {
            if !ring.pop(ram, &mut chain)? {
                return Ok(false);
            }
            for span in chain.writable_spans() {
                match ram.discard(span.addr, span.len.into()) {
                    // A host may refuse, as it does for locked memory. The guest loses nothing.
                    Ok(()) | Err(pvisor_memory::Error::Discard { .. }) => {}
                    Err(error) => return Err(error.into()),
                }
            }
            ring.push(ram, chain.head, 0)?;
        }
        Ok(true)
    }
}
