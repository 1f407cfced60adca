//! The host's loopback, as the namespace sees it: each port that is allowed has a twin there.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pvisor_protocol::net::socket::abort;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, ipproto};

use super::tcp::{arrivals, join};
use super::{Gateway, on_own_thread};
use crate::egress::Protocol;
use crate::filter::Program;
use crate::lock;

/// Listing the host's sockets is dear, and programs poll the ports of their own servers.
const RECHECK: Duration = Duration::from_secs(2);

pub struct Loopback {
    twins: Mutex<Twins>,
    /// Hears of each connection to a closed port of 127.0.0.1.
    resets: Option<OwnedFd>,
    /// When each such port was last looked for on the host.
    checked: Mutex<HashMap<u16, Instant>>,
}

#[derive(Default)]
struct Twins {
    addresses: HashSet<SocketAddr>,
    /// Those that wait for the gateway to start.
    unserved: Vec<(SocketAddr, TcpListener, UdpSocket)>,
    is_started: bool,
}

impl Loopback {
    /// In the namespace.
    pub fn new() -> Self {
        let listen = || {
            let (kind, flags) = (SocketType::RAW, SocketFlags::CLOEXEC);
            let socket =
                net::socket_with(AddressFamily::INET, kind, flags, Some(ipproto::TCP)).ok()?;
            Program::matching_closed_ports().attach(&socket).ok().map(|()| socket)
        };
        Self { twins: Mutex::default(), resets: listen(), checked: Mutex::default() }
    }
}

impl Gateway {
    pub(super) fn open_loopback(self: &Arc<Self>, ips: &[IpAddr], port: u16) -> io::Result<()> {
        let mut twins = lock(&self.loopback.twins);
        for at in ips.iter().map(|&ip| SocketAddr::new(ip, port)) {
            if twins.addresses.contains(&at) {
                continue;
            }
            let bind = || Ok((at, TcpListener::bind(at)?, UdpSocket::bind(at)?));
            match on_own_thread(|| self.enter().and_then(|()| bind())) {
                // The host may have no IPv6.
                Err(error) if error.kind() != ErrorKind::AddrInUse && at.ip() != ips[0] => continue,
                bound => twins.unserved.push(bound?),
            }
            twins.addresses.insert(at);
        }
        self.serve_twins(&mut twins)
    }

    fn serve_twins(self: &Arc<Self>, twins: &mut Twins) -> io::Result<()> {
        while twins.is_started
            && let Some((at, listener, socket)) = twins.unserved.pop()
        {
            self.with_thread(move |gateway| gateway.serve_twin_tcp(at, &listener))?;
            self.with_thread(move |gateway| gateway.serve_twin_udp(at, &Arc::new(socket)))?;
        }
        Ok(())
    }

    pub(super) fn serve_loopback(self: &Arc<Self>) {
        let mut twins = lock(&self.loopback.twins);
        twins.is_started = true;
        let _ = self.serve_twins(&mut twins);
        drop(twins);
        while let Some(resets) = &self.loopback.resets {
            let _ = poll(&mut [PollFd::new(resets, PollFlags::IN)], None);
            self.report_closed_ports();
        }
    }

    fn serve_twin_tcp(self: &Arc<Self>, at: SocketAddr, listener: &TcpListener) {
        for inner in arrivals(listener) {
            let ticket = self.connections.ticket().filter(|_| self.guard.permit(Protocol::Tcp, at));
            let Some(ticket) = ticket else {
                abort(inner);
                continue;
            };
            let sending = self.connections.sending.clone();
            let _ = self.with_thread(move |gateway| {
                // The program has been accepted, so it cannot try the other family itself.
                let other = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
                let other = SocketAddr::new(other[usize::from(at.is_ipv4())], at.port());
                let mut places =
                    [at, other].into_iter().filter(|to| gateway.guard.would_permit(*to));
                match places.find_map(|to| gateway.dial(to).ok()) {
                    Some(outer) => join(&inner, &outer, sending),
                    None => abort(inner),
                }
                drop(ticket);
            });
        }
    }

    fn serve_twin_udp(self: &Arc<Self>, at: SocketAddr, socket: &Arc<UdpSocket>) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((length, from)) = socket.recv_from(&mut buffer) {
            let socket = socket.clone();
            let reply =
                move |answer: Option<&[u8]>| drop(answer.map(|it| socket.send_to(it, from)));
            self.send(from, at, &buffer[..length], reply);
        }
    }

    /// The namespace's own kernel has refused these. Where the host has a server, that was likely meant.
    pub(super) fn report_closed_ports(&self) {
        let Some(resets) = &self.loopback.resets else { return };
        let (mut checked, mut start) = (lock(&self.loopback.checked), [0; 22]);
        while net::recv(resets, &mut start, RecvFlags::DONTWAIT).is_ok() {
            let port = u16::from_be_bytes([start[20], start[21]]);
            if checked.get(&port).is_none_or(|last| last.elapsed() >= RECHECK) {
                checked.insert(port, Instant::now());
                let to = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
                if !self.guard.would_permit(to) && host_listens_on(port) {
                    self.guard.permit(Protocol::Tcp, to);
                }
            }
        }
    }
}

fn host_listens_on(port: u16) -> bool {
    const LISTENING: &str = "0A";
    let suffix = format!(":{port:04X}");
    let is_it = |line: &str| match line.split_whitespace().take(4).collect::<Vec<_>>()[..] {
        [_, local, _, LISTENING] => local.ends_with(&suffix),
        _ => false,
    };
    let table = |name| std::fs::read_to_string(format!("/proc/thread-self/net/{name}"));
    ["tcp", "tcp6"].into_iter().flat_map(table).any(|table| table.lines().any(is_it))
}
