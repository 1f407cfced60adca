//! virtio-rng: the host's random bytes.

use pvisor_memory::GuestRam;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::virtio::{BUDGET, Chain, Device, Fault, Kind, Ring, Spec, buffers};

/// The most that `getrandom` gives without being interruptible. A driver asks again for more.
const MAX_REPLY: usize = 256;

pub struct Entropy;

impl Device for Entropy {
    fn spec(&self) -> Spec {
        Spec { kind: Kind::Entropy, features: 0, ring_sizes: &[8], config: Vec::new() }
    }

    fn process(&mut self, rings: &mut [Ring], ram: &GuestRam) -> Result<bool, Fault> {
        let (ring, mut chain, mut bytes) = (&mut rings[0], Chain::default(), [0; MAX_REPLY]);
        for _ in 0..BUDGET {
            if !ring.pop(ram, &mut chain)? {
                return Ok(false);
            }
            let count = getrandom(&mut bytes, GetRandomFlags::empty())
                .map_err(|errno| Fault::Host("get random bytes", errno.into()))?;
            ring.push(ram, chain.head, buffers::scatter(chain.writable(), &bytes[..count]))?;
        }
        Ok(true)
    }
}
