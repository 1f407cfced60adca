//! The gateway's UDP. Each pair of a program's socket and a destination gets a socket on the host.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pvisor_protocol::net::packet;

use super::{Gateway, Packet};
use crate::egress::{DNS_PORT, Protocol};
use crate::lock;

/// Each takes a thread. Datagrams of further ones are dropped.
const MAX_FLOWS: usize = 512;
const IDLE: Duration = Duration::from_secs(60);

/// With the time of its last datagram outward.
type Flow = (Arc<UdpSocket>, Instant);

#[derive(Default)]
pub struct Flows(Mutex<HashMap<(SocketAddr, SocketAddr), Flow>>);

impl Gateway {
    pub(super) fn route_udp(self: &Arc<Self>, datagram: &Packet<'_>) {
        let (from, to, data) = (datagram.from, datagram.to, &datagram.segment()[8..]);
        let gateway = self.clone();
        let reply = move |answer: Option<&[u8]>| {
            gateway.deliver(match answer {
                Some(data) => packet::datagram(to, from, data),
                None => {
                    let header = packet::udp_header(from, to, 0);
                    packet::unreachable(
                        from.ip(),
                        to.ip(),
                        packet::UDP,
                        &header,
                        libc::ECONNREFUSED,
                    )
                }
            });
        };
        if to.port() == DNS_PORT {
            self.guard.answer_datagram(data.to_vec(), move |answer| reply(Some(&answer)));
        } else {
            self.send(from, to, data, reply);
        }
    }

    /// `reply` gets each answer, or nothing for a refusal.
    pub(super) fn send(
        self: &Arc<Self>,
        from: SocketAddr,
        to: SocketAddr,
        data: &[u8],
        reply: impl Fn(Option<&[u8]>) + Send + 'static,
    ) {
        if !self.guard.permit(Protocol::Udp, to) {
            return reply(None);
        }
        let mut flows = lock(&self.flows.0);
        if !flows.contains_key(&(from, to)) && flows.len() < MAX_FLOWS {
            let Ok(socket) = crate::udp_to(to).map(Arc::new) else { return reply(None) };
            let reader = socket.clone();
            if self.with_thread(move |it| it.follow_flow(&reader, (from, to), reply)).is_ok() {
                flows.insert((from, to), (socket, Instant::now()));
            }
        }
        if let Some((socket, used)) = flows.get_mut(&(from, to)) {
            *used = Instant::now();
            let _ = rustix::net::send(socket, data, rustix::net::SendFlags::DONTWAIT);
        }
    }

    fn follow_flow(
        &self,
        socket: &UdpSocket,
        ends: (SocketAddr, SocketAddr),
        reply: impl Fn(Option<&[u8]>),
    ) {
        let (mut buffer, _) = (vec![0; 1 << 16], socket.set_read_timeout(Some(IDLE)));
        loop {
            match socket.recv(&mut buffer) {
                Ok(length) if self.guard.would_permit(ends.1) => reply(Some(&buffer[..length])),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let mut flows = lock(&self.flows.0);
                    if flows.get(&ends).is_none_or(|(_, used)| used.elapsed() >= IDLE) {
                        return drop(flows.remove(&ends));
                    }
                }
                Err(error) if error.kind() != ErrorKind::Interrupted => reply(None),
                _ => {}
            }
        }
    }
}
