//! virtio-net: one device, whose VLANs are the host's taps.
//!
//! An interface can thus join a running guest, which has no way to gain a device. Packets go
//! between a tap and the guest's buffers in one system call, with checksums and segmentation left
//! to whoever needs them done.

pub mod frame;
mod taps;

use std::collections::VecDeque;

use pvisor_memory::GuestRam;
use virtio_bindings::virtio_net::*;
use vm_memory::VolatileSlice;
use vmm_sys_util::epoll::EventSet;

use crate::virtio::buffers::{self, IoVec};
use crate::virtio::{BUDGET, Chain, Device, Fault, Kind, Memo, Poller, Ring, Span, Spec};
use frame::{PLAIN_LEN, TAG_LEN, TAGGED_LEN};
pub use taps::Taps;

const RX: usize = 0;
const TX: usize = 1;

/// What a driver must accept, because the taps hand over packets that need it.
const RECEIVE_FEATURES: u64 = 1 << VIRTIO_NET_F_MRG_RXBUF
    | 1 << VIRTIO_NET_F_GUEST_CSUM
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6
    | 1 << VIRTIO_NET_F_GUEST_ECN;
const SEND_FEATURES: u64 = 1 << VIRTIO_NET_F_CSUM
    | 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_HOST_ECN;

/// The longest packet, with our tag, one of its own and its type. A tap cuts short what does not
/// fit, so it is read only into this much room.
const MAX_PACKET: usize = TAGGED_LEN + TAG_LEN + 2 + (64 << 10);
/// Keeps the room for one packet within one system call. Linux posts 1,536 bytes or more.
const MIN_BUFFER: u32 = 128;

/// Receive buffers taken from the ring and not yet filled, so that each is parsed only once.
#[derive(Default)]
struct Room {
    buffers: VecDeque<(u16, Span)>,
    bytes: usize,
}

impl Room {
    /// Whether there is now room for any packet.
    fn fill(&mut self, ring: &mut Ring, ram: &GuestRam) -> Result<bool, Fault> {
        let mut chain = Chain::default();
        while self.bytes < MAX_PACKET {
            if !ring.pop(ram, &mut chain)? {
                return Ok(false);
            }
            if ring.features() & RECEIVE_FEATURES != RECEIVE_FEATURES {
                return Err(Fault::Guest("declined mergeable buffers or a receive offload"));
            }
            let &[span @ Span { len: MIN_BUFFER.., .. }] = chain.writable_spans() else {
                return Err(Fault::Guest("posted a receive buffer that is too small or in parts"));
            };
            self.buffers.push_back((chain.head, span));
            self.bytes += span.len as usize;
        }
        Ok(true)
    }

    /// How many buffers a packet of `len` bytes lies in.
    fn count(&self, mut len: usize) -> usize {
        let needed = |(_, span): &&(u16, Span)| {
            let needed = len > 0;
            len = len.saturating_sub(span.len as usize);
            needed
        };
        self.buffers.iter().take_while(needed).count()
    }

    fn give(&mut self, mut len: usize, ring: &mut Ring, ram: &GuestRam) -> Result<(), Fault> {
        while len > 0
            && let Some((head, span)) = self.buffers.pop_front()
        {
            let written = len.min(span.len as usize);
            ring.push(ram, head, written)?;
            self.bytes -= span.len as usize;
            len -= written;
        }
        Ok(())
    }
}

pub struct Net {
    taps: Taps,
    /// VLANs whose taps may hold packets, served in turn.
    readable: VecDeque<u16>,
    room: Room,
}

impl Net {
    pub fn new(poller: &Poller) -> (Self, Taps) {
        let taps = Taps::new(poller);
        (Self { taps: taps.clone(), readable: VecDeque::new(), room: Room::default() }, taps)
    }

    fn transmit(&mut self, ring: &mut Ring, ram: &GuestRam) -> Result<bool, Fault> {
        let (mut chain, mut start) = (Chain::default(), [0; TAGGED_LEN]);
        for _ in 0..BUDGET {
            if !ring.pop(ram, &mut chain)? {
                return Ok(false);
            }
            if buffers::gather(chain.readable(), 0, &mut start) == TAGGED_LEN
                && let Some((vlan, mut plain)) = frame::untag(&start)
            {
                let mut packet = IoVec::default();
                packet.extend([VolatileSlice::from(&mut plain[..])]);
                packet.extend(buffers::window(chain.readable(), TAGGED_LEN, MAX_PACKET));
                // A tap that is down, or dislikes the packet, drops it as a wire would.
                self.taps.with(vlan, |tap| packet.write(tap));
            }
            ring.push(ram, chain.head, 0)?;
        }
        Ok(true)
    }

    fn receive(&mut self, ring: &mut Ring, ram: &GuestRam) -> Result<bool, Fault> {
        let mut plain = [0; PLAIN_LEN];
        let (start, mut target) = (VolatileSlice::from(&mut plain[..]), IoVec::default());
        for _ in 0..BUDGET {
            let Some(&vlan) = self.readable.front() else { return Ok(false) };
            if !self.room.fill(ring, ram)? {
                return Ok(false);
            }
            let first = self.room.buffers[0].1.slice(ram)?;
            target.clear();
            target.extend([start, first.offset(TAGGED_LEN)?]);
            for (_, span) in self.room.buffers.iter().skip(1) {
                target.extend([span.slice(ram)?]);
            }
            let Some(Ok(len)) = self.taps.with(vlan, |tap| target.read(tap)) else {
                self.readable.pop_front();
                continue;
            };
            self.readable.rotate_left(1);

            let (len, mut plain) = (len + TAG_LEN, [0; PLAIN_LEN]);
            start.copy_to(&mut plain);
            if (TAGGED_LEN..=self.room.bytes).contains(&len)
                && let Some(tagged) = frame::tag(plain, vlan, self.room.count(len) as u16)
            {
                first.copy_from(&tagged);
                self.room.give(len, ring, ram)?;
                // The guest can work on this one while we read the next.
                ring.flush(ram)?;
            }
        }
        Ok(true)
    }
}

impl Device for Net {
    fn spec(&self) -> Spec {
        // Without a MAC, an MTU or a control ring, the guest picks its own and nothing is filtered.
        let features = RECEIVE_FEATURES | SEND_FEATURES;
        Spec { kind: Kind::Net, features, ring_sizes: &[256, 256], config: vec![0; 12] }
    }

    fn ready(&mut self, token: u64, _events: EventSet) {
        if !self.readable.contains(&(token as u16)) {
            self.readable.push_back(token as u16);
        }
    }

    fn process(&mut self, rings: &mut [Ring], ram: &GuestRam) -> Result<bool, Fault> {
        Ok(self.transmit(&mut rings[TX], ram)? | self.receive(&mut rings[RX], ram)?)
    }

    fn save(&self) -> Memo {
        Memo::Net(self.room.buffers.iter().copied().collect())
    }

    fn restore(&mut self, memo: &Memo) {
        let Memo::Net(buffers) = memo else { return };
        let bytes = buffers.iter().map(|(_, span)| span.len as usize).sum();
        self.room = Room { buffers: buffers.iter().copied().collect(), bytes };
    }

    fn reset(&mut self) {
        self.room = Room::default();
    }
}
