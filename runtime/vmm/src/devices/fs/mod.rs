//! virtio-fs: carries FUSE requests to a [`Server`], and keeps the chains of those that it parks.

mod spin;

use std::collections::HashMap;
use std::sync::Arc;

use pvisor_fs::{Memory, Outcome, Server, Ticket};
use pvisor_memory::GuestRam;
use serde::{Deserialize, Serialize};
use vm_memory::VolatileSlice;
use vmm_sys_util::epoll::EventSet;

use self::spin::Spin;
use crate::error::Context;
use crate::virtio::{
    BUDGET, Chain, Device, Fault, Kind, MAX_RING_SIZE, Memo, Poller, Ring, Span, Spec, buffers,
};
use crate::{Engine, Error};

/// The size of `tag` in `struct virtio_fs_config`.
pub const MAX_TAG_LEN: usize = 36;
/// The high-priority ring, then the request ring. Linux keeps a request to fewer pages than the
/// ring has entries, and 1 MiB is 256 pages.
pub const RING_SIZES: [u16; 2] = [128, 512];
/// About how many times slower than the host an emulated guest computes.
const EMULATION_SLOWDOWN: u32 = 8;

/// A request that the server will answer later.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parked {
    ring: usize,
    head: u16,
    reply: Vec<Span>,
}

struct Ram(Arc<GuestRam>);

impl Memory for Ram {
    fn slice(&self, address: u64, len: u64) -> Option<VolatileSlice<'_>> {
        self.0.slice(address, len).ok()
    }
}

pub struct Fs {
    tag: String,
    server: Arc<Server>,
    parked: HashMap<Ticket, Parked>,
    replies_waiting: bool,
    spin: Spin,
}

impl Fs {
    pub fn new(
        poller: &Poller,
        tag: &str,
        server: Arc<Server>,
        ram: &Arc<GuestRam>,
        engine: &Engine,
    ) -> Result<Self, Error> {
        poller.add(&server.wakeup_fd(), EventSet::IN, 0).to("watch the file server")?;
        server.use_memory(Arc::new(Ram(ram.clone())));
        let spin = Spin::new(if matches!(engine, Engine::Kvm) { 1 } else { EMULATION_SLOWDOWN });
        Ok(Self {
            tag: tag.to_owned(),
            server,
            parked: HashMap::new(),
            replies_waiting: false,
            spin,
        })
    }

    fn serve(&mut self, index: usize, ring: &mut Ring, ram: &GuestRam) -> Result<bool, Fault> {
        let mut chain = Chain::default();
        for _ in 0..BUDGET {
            if !ring.pop(ram, &mut chain)? {
                return Ok(false);
            }
            match self.server.handle(chain.readable(), chain.writable()) {
                Outcome::Done(written) => {
                    ring.push(ram, chain.head, written)?;
                    // The next request may be slow, and must not hold this reply back.
                    ring.flush(ram)?;
                    if written > 0 {
                        self.spin.until(|| ring.is_waiting(ram));
                    }
                }
                Outcome::Parked(_) if self.parked.len() >= MAX_RING_SIZE.into() => {
                    return Err(Fault::Guest("has more requests waiting than a ring holds"));
                }
                Outcome::Parked(ticket) => {
                    let reply = chain.writable_spans().to_vec();
                    self.parked.insert(ticket, Parked { ring: index, head: chain.head, reply });
                }
            }
        }
        Ok(true)
    }

    fn deliver_replies(&mut self, rings: &mut [Ring], ram: &GuestRam) -> Result<(), Fault> {
        for (ticket, reply) in self.server.finished() {
            // A reset forgets tickets that the server still answers.
            let Some(parked) = self.parked.remove(&ticket) else { continue };
            let target: Vec<_> =
                parked.reply.iter().map(|span| span.slice(ram)).collect::<Result<_, _>>()?;
            rings[parked.ring].push(ram, parked.head, buffers::scatter(&target, &reply))?;
        }
        rings.iter_mut().try_for_each(|ring| ring.flush(ram))
    }
}

impl Device for Fs {
    fn spec(&self) -> Spec {
        let mut config = self.tag.clone().into_bytes();
        config.resize(MAX_TAG_LEN, 0);
        config.extend((RING_SIZES.len() as u32 - 1).to_le_bytes());
        let kind = Kind::Fs { tag: self.tag.clone() };
        Spec { kind, features: 0, ring_sizes: &RING_SIZES, config }
    }

    fn ready(&mut self, _token: u64, _events: EventSet) {
        self.replies_waiting = true;
    }

    fn process(&mut self, rings: &mut [Ring], ram: &GuestRam) -> Result<bool, Fault> {
        if std::mem::take(&mut self.replies_waiting) {
            self.deliver_replies(rings, ram)?;
        }
        self.server.drain();
        let mut more = false;
        for (index, ring) in rings.iter_mut().enumerate() {
            more |= self.serve(index, ring, ram)?;
        }
        Ok(more)
    }

    fn rest(&mut self) {
        self.server.rest();
    }

    fn save(&self) -> Memo {
        Memo::Fs(self.parked.iter().map(|(ticket, parked)| (*ticket, parked.clone())).collect())
    }

    fn restore(&mut self, memo: &Memo) {
        let Memo::Fs(parked) = memo else { return };
        self.parked.extend(parked.iter().filter(|(_, p)| p.ring < RING_SIZES.len()).cloned());
        self.replies_waiting = true;
    }

    fn reset(&mut self) {
        self.parked.clear();
        self.server.close_journal();
    }
}
