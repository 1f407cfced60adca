//! virtio-vsock: stream connections between guest ports and host unix sockets.

mod connection;
mod packet;

use std::collections::{HashMap, VecDeque};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use pvisor_memory::GuestRam;
use serde::{Deserialize, Serialize};
use vm_memory::VolatileSlice;
use vmm_sys_util::epoll::EventSet;
use zerocopy::IntoBytes;

use crate::offload::Offload;
use crate::virtio::buffers::{self, IoVec};
use crate::virtio::{BUDGET, Chain, Device, Fault, Kind, Memo, Poller, Ring, Spec};
use connection::{Connection, Phase, WIDE_WINDOW};
use packet::{GUEST_CID, HEADER_LEN, HOST_CID, Header, MAX_PAYLOAD, Ports, TYPE_STREAM, op};

const RX: usize = 0;
const TX: usize = 1;

/// With their windows, these bound what a guest can make us hold to 92 MiB.
const MAX_CONNECTIONS: usize = 2048;
const MAX_WIDE_CONNECTIONS: usize = 128;
/// Connections that only the host can make, so that a guest process cannot lock it out.
const HOST_RESERVE: usize = 256;
/// With this many resets owed, we stop reading the guest's packets until it takes some.
const MAX_RESETS: usize = 1024;
/// Linux posts buffers of under 4 KiB, so a busy connection reads into this many at once.
const BURST: usize = 32;
/// Host ports from here up are the near ends of the host's own connections.
const FIRST_HOST_PORT: u32 = 1 << 30;

pub type OnConnect = Box<dyn Fn(u32, UnixStream) -> bool + Send + Sync>;

/// Makes connections to the guest from any thread, without waiting for the device.
pub struct Connector {
    requests: Sender<(u32, UnixStream)>,
    poller: Poller,
}

impl Connector {
    pub fn connect(&self, port: u32, stream: UnixStream) {
        // Failing drops the stream, which is a refusal.
        let _ = self.requests.send((port, stream));
        self.poller.wake();
    }
}

/// The host's sockets cannot be saved, so a restore resets every connection.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    connections: Vec<Ports>,
    /// Keeps new connections off ports that the guest has not closed yet.
    next_token: u64,
}

pub struct Vsock {
    /// By poller token. A draining connection is here but has given up its ports.
    connections: HashMap<u64, Connection>,
    by_ports: HashMap<Ports, u64>,
    /// Connections with something for the guest, served in turn.
    turns: VecDeque<u64>,
    resets: VecDeque<Ports>,
    wide: usize,
    next_token: u64,
    halted: bool,
    requests: Receiver<(u32, UnixStream)>,
    on_connect: OnConnect,
    offload: Arc<Offload>,
    poller: Poller,
}

impl Vsock {
    pub fn new(poller: &Poller, on_connect: OnConnect, offload: Arc<Offload>) -> (Self, Connector) {
        let (sender, requests) = mpsc::channel();
        let device = Self {
            connections: HashMap::new(),
            by_ports: HashMap::new(),
            turns: VecDeque::new(),
            resets: VecDeque::new(),
            wide: 0,
            next_token: 0,
            halted: false,
            requests,
            on_connect,
            offload,
            poller: poller.clone(),
        };
        (device, Connector { requests: sender, poller: poller.clone() })
    }

    fn add(&mut self, stream: UnixStream, ports: Ports, phase: Phase) -> Option<u64> {
        let token = self.next_token;
        self.next_token += 1;
        let connection = Connection::new(stream, ports, phase, &self.poller, token).ok()?;
        self.connections.insert(token, connection);
        self.by_ports.insert(ports, token);
        self.review(token);
        Some(token)
    }

    fn connect(&mut self, port: u32, stream: UnixStream) {
        if self.halted || self.connections.len() >= MAX_CONNECTIONS {
            return connection::close(&stream);
        }
        let mut ports = Ports { host: 0, guest: port };
        loop {
            ports.host = FIRST_HOST_PORT + self.next_token as u32 % FIRST_HOST_PORT;
            if !self.by_ports.contains_key(&ports) {
                break;
            }
            self.next_token += 1;
        }
        self.add(stream, ports, Phase::Requesting);
    }

    fn accept(&mut self, request: &Header) -> Option<()> {
        if self.connections.len() >= MAX_CONNECTIONS - HOST_RESERVE {
            return None;
        }
        let (ours, theirs) = UnixStream::pair().ok()?;
        (self.on_connect)(request.ports().host, theirs).then_some(())?;
        let token = self.add(ours, request.ports(), Phase::Accepting)?;
        self.connections.get_mut(&token)?.note_credit(request);
        Some(())
    }

    /// Acts on whatever has just changed in a connection.
    fn review(&mut self, token: u64) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        if connection.is_drained() {
            self.wide -= usize::from(connection.state.window == WIDE_WINDOW);
            if connection.listed {
                self.turns.retain(|&other| other != token);
            }
            self.connections.remove(&token);
            return;
        }
        if connection.wants_widening() && self.wide < MAX_WIDE_CONNECTIONS {
            connection.state.window = WIDE_WINDOW;
            self.wide += 1;
        }
        if !connection.listed && (connection.owed().is_some() || connection.sendable() > 0) {
            connection.listed = true;
            self.turns.push_back(token);
        }
    }

    /// Ends the guest's side of a connection, if there is one.
    fn release(&mut self, ports: Ports) {
        let Some(token) = self.by_ports.remove(&ports) else { return };
        if let Some(connection) = self.connections.get_mut(&token) {
            connection.start_draining();
        }
        self.review(token);
    }

    fn take_packets(&mut self, ring: &mut Ring, ram: &GuestRam) -> Result<bool, Fault> {
        let mut chain = Chain::default();
        for _ in 0..BUDGET {
            if self.resets.len() >= MAX_RESETS || !ring.pop(ram, &mut chain)? {
                return Ok(false);
            }
            self.take_packet(chain.readable())?;
            ring.push(ram, chain.head, 0)?;
        }
        Ok(true)
    }

    fn take_packet(&mut self, packet: &[VolatileSlice<'_>]) -> Result<(), Fault> {
        let mut header = Header::default();
        buffers::gather(packet, 0, header.as_mut_bytes());
        if buffers::len(packet) < HEADER_LEN + header.len.get() as usize {
            return Err(Fault::Guest("sent a packet shorter than its header says"));
        }
        // Any process in the guest can name another address. No one is there to answer.
        if header.src_cid != GUEST_CID || header.dst_cid != HOST_CID {
            return Ok(());
        }
        let ports = header.ports();
        let token = self.by_ports.get(&ports).copied();
        let goes_on = match token.and_then(|token| self.connections.get_mut(&token)) {
            _ if header.kind != TYPE_STREAM => false,
            Some(connection) => connection.receive(&header, packet)?,
            None => header.op == op::REQUEST && self.accept(&header).is_some(),
        };
        if !goes_on {
            self.release(ports);
            if header.op != op::RESET {
                self.resets.push_back(ports);
            }
        } else if let Some(token) = token {
            self.review(token);
        }
        Ok(())
    }

    fn give_packets(&mut self, ring: &mut Ring, ram: &GuestRam) -> Result<bool, Fault> {
        let mut chains = vec![Chain::default()];
        for _ in 0..BUDGET {
            let idle = self.resets.is_empty() && self.turns.is_empty();
            if idle || !pop_buffer(ring, ram, &mut chains[0])? {
                return Ok(false);
            }
            if let Some(ports) = self.resets.pop_front() {
                give(ring, ram, &chains[0], &Header::to_guest(ports, op::RESET))?;
            } else if let Some(token) = self.turns.pop_front()
                && let Some(connection) = self.connections.get_mut(&token)
            {
                connection.listed = false;
                // Credit is an answer to the guest's own output, and not worth a prefetch.
                let rouses = connection.owed() != Some(op::CREDIT_UPDATE);
                self.offload.note_input(connection.state.ports.guest, rouses);
                if let Some(operation) = connection.owed() {
                    give(ring, ram, &chains[0], &connection.send(operation, 0))?;
                } else {
                    give_data(connection, ring, ram, &mut chains)?;
                }
                if connection.is_closed_by_host() {
                    let ports = connection.state.ports;
                    self.release(ports);
                }
                self.review(token);
            }
        }
        Ok(true)
    }
}

fn pop_buffer<'m>(
    ring: &mut Ring,
    ram: &'m GuestRam,
    chain: &mut Chain<'m>,
) -> Result<bool, Fault> {
    let found = ring.pop(ram, chain)?;
    let parts = chain.writable();
    // A burst of the longest chains must fit in one system call.
    if found && (buffers::len(parts) <= HEADER_LEN || parts.len() > 1024 / BURST) {
        return Err(Fault::Guest("posted a receive buffer that is too small or in too many parts"));
    }
    Ok(found)
}

fn give(ring: &mut Ring, ram: &GuestRam, chain: &Chain<'_>, header: &Header) -> Result<(), Fault> {
    buffers::scatter(chain.writable(), header.as_bytes());
    ring.push(ram, chain.head, HEADER_LEN + header.len.get() as usize)
}

/// Reads from the socket straight into `chains[0]`, and into more buffers if it is streaming.
fn give_data<'m>(
    connection: &mut Connection,
    ring: &mut Ring,
    ram: &'m GuestRam,
    chains: &mut Vec<Chain<'m>>,
) -> Result<(), Fault> {
    let credit = connection.sendable();
    let burst = if connection.streaming { BURST } else { 1 };
    let (mut target, mut sizes, mut room, mut taken) = (IoVec::default(), [0; BURST], 0, 0);
    loop {
        let buffer = chains[taken].writable();
        sizes[taken] = (buffers::len(buffer) - HEADER_LEN).min(MAX_PAYLOAD).min(credit - room);
        target.extend(buffers::window(buffer, HEADER_LEN, sizes[taken]));
        room += sizes[taken];
        taken += 1;
        if taken == burst || room == credit {
            break;
        }
        if chains.len() == taken {
            chains.push(Chain::default());
        }
        if !pop_buffer(ring, ram, &mut chains[taken])? {
            break;
        }
    }

    let mut left = if room == 0 { 0 } else { connection.read(&target) };
    connection.streaming = left >= sizes[0];
    for (chain, size) in chains.iter().zip(sizes) {
        if left == 0 {
            break;
        }
        let len = size.min(left);
        give(ring, ram, chain, &connection.send(op::DATA, len))?;
        left -= len;
        taken -= 1;
    }
    ring.unpop(taken);
    // The guest can work on these while we read the next.
    ring.flush(ram)
}

impl Device for Vsock {
    fn spec(&self) -> Spec {
        let config = GUEST_CID.to_le_bytes().to_vec();
        Spec { kind: Kind::Vsock, features: 0, ring_sizes: &[128, 128, 8], config }
    }

    fn ready(&mut self, token: u64, events: EventSet) {
        if let Some(connection) = self.connections.get_mut(&token) {
            connection.socket_ready(events);
            self.review(token);
        }
    }

    fn process(&mut self, rings: &mut [Ring], ram: &GuestRam) -> Result<bool, Fault> {
        while let Ok((port, stream)) = self.requests.try_recv() {
            self.connect(port, stream);
        }
        let mut more = self.take_packets(&mut rings[TX], ram)?;
        let held_back = self.resets.len() >= MAX_RESETS;
        more |= self.give_packets(&mut rings[RX], ram)?;
        Ok(more || (held_back && self.resets.len() < MAX_RESETS))
    }

    fn save(&self) -> Memo {
        let connections = self.by_ports.keys().chain(&self.resets).copied().collect();
        Memo::Vsock(Saved { connections, next_token: self.next_token })
    }

    fn restore(&mut self, memo: &Memo) {
        let Memo::Vsock(saved) = memo else { return };
        self.resets.extend(&saved.connections);
        self.next_token = saved.next_token % u64::from(FIRST_HOST_PORT);
    }

    fn reset(&mut self) {
        for ports in self.by_ports.keys().copied().collect::<Vec<_>>() {
            self.release(ports);
        }
        self.resets.clear();
    }

    fn halt(&mut self) {
        self.halted = true;
        self.reset();
    }
}
