//! A network namespace whose one way out is a [`Guard`].
//!
//! Its default route is a tun device. There is no second TCP stack: once the host's own connection
//! stands, the packets are readdressed to a listener in the namespace, and the two sockets are joined.

mod loopback;
mod namespace;
pub mod packet;
mod tcp;
mod udp;

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pvisor_protocol::describe;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub use self::namespace::NAME_SERVER;
use self::packet::Packet;
use crate::egress::{Guard, Rule};
use crate::spawn;

/// How long the last data of a program that has exited gets to leave.
const LINGER: Duration = Duration::from_secs(2);

pub struct Gateway {
    guard: Arc<Guard>,
    namespace: File,
    device: Result<namespace::Device, io::Error>,
    connections: tcp::Connections,
    flows: udp::Flows,
    loopback: loopback::Loopback,
}

impl Gateway {
    /// It leaves no thread running, so the caller can still fork. Nothing passes until [`Self::start`].
    pub fn new(guard: Arc<Guard>) -> io::Result<Arc<Self>> {
        let (namespace, device, loopback) = on_own_thread(|| {
            let namespace = namespace::create()?;
            Ok((namespace, namespace::Device::create(), loopback::Loopback::new()))
        })?;
        let (connections, flows) = Default::default();
        Ok(Arc::new(Self { guard, namespace, device, connections, flows, loopback }))
    }

    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.namespace.as_fd()
    }

    pub fn guard(&self) -> &Guard {
        &self.guard
    }

    /// Allows or denies from now on.
    pub fn change(self: &Arc<Self>, allows: bool, rule: Rule) -> Result<(), String> {
        match (rule.loopback_addresses(), rule.port, &self.device) {
            _ if !allows => {}
            (Some(addresses), Some(port), _) if !addresses.is_empty() => {
                self.open_loopback(&addresses, port).map_err(|error| {
                    format!("cannot take port {port} in the sandbox: {}", describe(&error))
                })?;
            }
            (Some(_), ..) => {
                return Err(format!(
                    "cannot allow {rule}: the sandbox has a loopback of its own; name one address \
                     and port, as in localhost:8080"
                ));
            }
            (None, _, Err(error)) => {
                let error = describe(error);
                return Err(format!("cannot allow {rule}: {error}; that takes /dev/net/tun"));
            }
            (None, ..) => {}
        }
        self.guard.change(allows, rule)
    }

    /// Its threads run until the process exits.
    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        self.with_thread(Self::serve_loopback)?;
        if self.device.is_ok() {
            self.with_thread(Self::serve_device)?;
            self.with_thread(Self::take_redirected)?;
        }
        Ok(())
    }

    /// Joins each TCP connection on `listener` to `port` of the namespace's loopback.
    pub fn publish(self: &Arc<Self>, listener: TcpListener, port: u16) -> io::Result<()> {
        self.with_thread(move |gateway| gateway.serve_published(&listener, port))
    }

    /// For when the namespace's programs have ended.
    pub fn finish(&self) {
        self.report_closed_ports();
        let deadline = Instant::now() + LINGER;
        while self.connections.is_sending() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn with_thread(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> io::Result<()> {
        let gateway = self.clone();
        spawn(move || work(&gateway))
    }

    /// Moves the calling thread into the namespace, for good.
    fn enter(&self) -> io::Result<()> {
        Ok(move_into_link_name_space(self.namespace(), Some(LinkNameSpaceType::Network))?)
    }

    fn serve_device(self: &Arc<Self>) {
        let Ok(device) = &self.device else { return };
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length) = (&device.tun).read(&mut buffer) {
            match Packet::parse(&mut buffer[..length]) {
                // Only a raw socket could send in another's name, or to a mapped address.
                Some(packet) if !namespace::is_own(packet.from) || is_mapped(packet.to) => {}
                Some(packet) if packet.is_tcp => self.route_tcp(device, packet),
                Some(packet) => self.route_udp(&packet),
                None => {}
            }
        }
    }

    /// A packet that cannot be delivered is lost, as on any network.
    fn deliver(&self, packet: Option<impl AsRef<[u8]>>) {
        if let (Ok(device), Some(packet)) = (&self.device, packet) {
            let _ = (&device.tun).write(packet.as_ref());
        }
    }
}

fn is_mapped(address: SocketAddr) -> bool {
    address.ip().to_canonical() != address.ip()
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
