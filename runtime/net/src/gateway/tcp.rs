//! The gateway's TCP connections. A program's SYN waits while the host dials, so a refusal stays one.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use pvisor_protocol::net::packet;
use pvisor_protocol::net::socket::{abort, canonical};

use super::namespace::{Device, phantom};
use super::{Gateway, Packet};
use crate::egress::{DNS_PORT, Protocol};
use crate::lock;

/// Each takes two threads and two descriptors.
const MAX_CONNECTIONS: usize = 2048;
/// A handshake inside the namespace takes no time, unless the program has given up.
const HANDSHAKE: Duration = Duration::from_secs(5);
const BUFFER: usize = 64 << 10;

type Ends = (SocketAddr, SocketAddr);

#[derive(Default)]
pub struct Connections {
    table: Mutex<Table>,
    /// Each connection holds a clone.
    tickets: Arc<()>,
    /// So does each that may still have data from the namespace.
    pub sending: Arc<()>,
}

/// A connection is known by the port that it seems to come from. It stays here until that port is
/// needed again, because its last packets follow its close.
#[derive(Default)]
struct Table {
    by_port: HashMap<u16, Connection>,
    by_ends: HashMap<Ends, u16>,
    last_port: u16,
}

struct Connection {
    ends: Ends,
    opening: [u8; 4],
    phase: Phase,
}

enum Phase {
    Dialling,
    Open(mpsc::Sender<TcpStream>),
    Closed,
}

impl Table {
    fn add(&mut self, ends: Ends, opening: [u8; 4]) -> u16 {
        // Far fewer connections than ports are ever open.
        let port = loop {
            self.last_port = self.last_port.checked_add(1).unwrap_or(1);
            if self.by_port.get(&self.last_port).is_none_or(|it| matches!(it.phase, Phase::Closed))
            {
                break self.last_port;
            }
        };
        let old = self.by_port.insert(port, Connection { ends, opening, phase: Phase::Dialling });
        if let Some(old) = old.filter(|old| self.by_ends.get(&old.ends) == Some(&port)) {
            self.by_ends.remove(&old.ends);
        }
        self.by_ends.insert(ends, port);
        port
    }
}

impl Connections {
    pub fn is_sending(&self) -> bool {
        Arc::strong_count(&self.sending) > 1
    }

    pub fn ticket(&self) -> Option<Arc<()>> {
        (Arc::strong_count(&self.tickets) <= MAX_CONNECTIONS).then(|| self.tickets.clone())
    }

    fn set_phase(&self, port: u16, phase: Phase) {
        lock(&self.table).by_port.entry(port).and_modify(|connection| connection.phase = phase);
    }
}

/// Carries both directions until they have ended.
pub fn join(inner: &TcpStream, outer: &TcpStream, sending: Arc<()>) {
    let _ = (inner.set_nodelay(true), crate::streams::tune(outer));
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(crate::STACK);
        if thread.spawn_scoped(scope, || carry(outer, inner)).is_ok() {
            carry(inner, outer);
        }
        drop(sending);
    });
}

fn carry(mut from: &TcpStream, mut to: &TcpStream) {
    let mut buffer = vec![0; BUFFER];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return drop(to.shutdown(Shutdown::Write)),
            Ok(length) if to.write_all(&buffer[..length]).is_ok() => {}
            // What `to` has sent before it went may still be on its way to `from`.
            Ok(_) => return,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(_) => {
                // A broken stream must not look like a whole one.
                abort(to);
                return drop(to.shutdown(Shutdown::Read));
            }
        }
    }
}

/// Yields for ever: what fails here, such as a lack of descriptors, passes.
pub fn arrivals(listener: &TcpListener) -> impl Iterator<Item = TcpStream> {
    let pause = |_: &io::Error| std::thread::sleep(Duration::from_millis(10));
    listener.incoming().filter_map(move |stream| stream.inspect_err(pause).ok())
}

impl Gateway {
    pub(super) fn route_tcp(self: &Arc<Self>, device: &Device, mut packet: Packet<'_>) {
        let (from, to, opening) = (packet.from, packet.to, packet.opening());
        let listener = SocketAddr::new(from.ip(), device.port);
        let mut table = lock(&self.connections.table);
        if from == listener && to.ip() == phantom(to) {
            let known = table.by_port.get(&to.port()).map(|connection| connection.ends);
            if let Some((program, far)) = known.filter(|(it, _)| it.is_ipv4() == from.is_ipv4()) {
                drop(table);
                packet.redirect(far, program);
                self.deliver(Some(packet.bytes()));
            }
            return;
        }
        let known = table.by_ends.get(&(from, to)).map(|port| (*port, &table.by_port[port]));
        match (known.filter(|(_, it)| opening.is_none_or(|opening| opening == it.opening)), opening)
        {
            (Some((_, Connection { phase: Phase::Dialling, .. })), _) | (None, None) => {}
            (Some((port, _)), _) => {
                drop(table);
                packet.redirect(SocketAddr::new(phantom(to), port), listener);
                self.deliver(Some(packet.bytes()));
            }
            (None, Some(opening)) => {
                // Without room the SYN is dropped, and the program sends it again later.
                let Some(ticket) = self.connections.ticket() else { return };
                let refusal = packet::reset(packet.segment());
                let refusal =
                    refusal.and_then(|it| packet::build(to.ip(), from.ip(), packet::TCP, it));
                if to.port() != DNS_PORT && !self.guard.permit(Protocol::Tcp, to) {
                    return self.deliver(refusal);
                }
                let port = table.add((from, to), opening);
                drop(table);
                packet.redirect(SocketAddr::new(phantom(to), port), listener);
                let syn = packet.bytes().to_vec();
                let started = self.with_thread(move |gateway| {
                    if gateway.connect(to, port, syn).is_err() {
                        gateway.deliver(refusal);
                    }
                    gateway.connections.set_phase(port, Phase::Closed);
                    drop(ticket);
                });
                if started.is_err() {
                    self.connections.set_phase(port, Phase::Closed);
                }
            }
        }
    }

    /// Fails if the host cannot connect.
    fn connect(&self, to: SocketAddr, port: u16, syn: Vec<u8>) -> io::Result<()> {
        let outer = (to.port() != DNS_PORT).then(|| self.dial(to)).transpose()?;
        let ((sender, accepted), sending) = (mpsc::channel(), self.connections.sending.clone());
        self.connections.set_phase(port, Phase::Open(sender));
        self.deliver(Some(syn));
        match (accepted.recv_timeout(HANDSHAKE), outer) {
            (Ok(inner), Some(outer)) => join(&inner, &outer, sending),
            (Ok(inner), None) => {
                let _ = inner.set_read_timeout(Some(HANDSHAKE));
                self.guard.answer_stream(inner);
            }
            (Err(_), _) => {}
        }
        Ok(())
    }

    pub(super) fn dial(&self, to: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect(to).inspect(|stream| self.guard.follow(stream, to))
    }

    pub(super) fn take_redirected(self: &Arc<Self>) {
        let Ok(device) = &self.device else { return };
        for stream in arrivals(&device.listener) {
            let peer = stream.peer_addr().map(canonical).ok().filter(|it| it.ip() == phantom(*it));
            let table = lock(&self.connections.table);
            if let Some(Connection { phase: Phase::Open(waiter), .. }) =
                peer.and_then(|peer| table.by_port.get(&peer.port()))
            {
                let _ = waiter.send(stream);
            }
        }
    }

    pub(super) fn serve_published(self: &Arc<Self>, listener: &TcpListener, port: u16) {
        if self.enter().is_err() {
            return;
        }
        for outer in arrivals(listener) {
            let Some(ticket) = self.connections.ticket() else { continue };
            let _ = self.with_thread(move |gateway| {
                let places = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
                match TcpStream::connect(&places.map(|ip| SocketAddr::new(ip, port))[..]) {
                    Ok(inner) => join(&inner, &outer, gateway.connections.sending.clone()),
                    Err(_) => abort(outer),
                }
                drop(ticket);
            });
        }
    }
}
