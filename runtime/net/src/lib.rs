//! Joins a network namespace of the host to its twin in a guest.
//!
//! Each Ethernet interface is wired to a tap, and the guest gets a copy of its addresses and routes.
//! What has no wire is relayed socket by socket: loopback, the host's own network, and unix sockets
//! on volumes. One thread does all this from inside the namespace, and sleeps until an event.
//!
//! [`egress`] limits what leaves, from such a guest or through a [`Gateway`].
//! `docs/networking.md` describes the result.

pub mod egress;
mod filter;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod layout;
mod links;
mod mirrors;
mod reactor;
mod session;
mod streams;
mod tap;
mod udp;
mod unix;
mod warden;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use pvisor_protocol::{describe, lock};
use rustix::event::{EventfdFlags, eventfd};

pub use crate::gateway::{Gateway, NAME_SERVER};

const STACK: usize = 256 << 10;

/// The VM, and the few files of the host that networking needs.
pub trait Machine: Send + Sync {
    /// Splices a stream socket to a vsock port of the guest.
    fn connect(&self, port: u32, stream: OwnedFd);
    fn attach_tap(&self, vlan: u16, tap: OwnedFd) -> io::Result<()>;
    fn detach_tap(&self, vlan: u16);
    /// Opens `/dev/net/tun` on the calling thread, whose namespace the tap then belongs to.
    fn open_tun(&self) -> io::Result<OwnedFd>;
    /// The root of a procfs with `self/fd` and a writable `sys/net`.
    fn proc(&self) -> BorrowedFd<'_>;
    /// An `O_PATH` descriptor of the socket file that the guest knows by `inode`.
    fn socket_file(&self, inode: u64) -> io::Result<OwnedFd>;
    /// Opens a directory that the guest sees at `path` below the root of the shared file system.
    fn shared_directory(&self, path: &Path) -> io::Result<OwnedFd>;
    fn warn(&self, message: &str);
    /// Whether the guest has had another host, whose mirrors it asks for again at its first layout.
    fn is_restored(&self) -> bool {
        false
    }
    /// Its egress policy, if it has one.
    fn guard(&self) -> Option<Arc<egress::Guard>> {
        None
    }
}

/// The host's side of a container's network.
pub enum Namespace {
    /// The caller's own, where nothing is changed.
    Host,
    /// The same for a caller that has left the host's.
    Lent(OwnedFd),
    Private(OwnedFd),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {operation}: {}", describe(source))]
    System { operation: &'static str, source: Arc<io::Error> },
    #[error("the guest cannot set up its network: {0}")]
    Guest(String),
    #[error("the guest did not set up its network within {0:?}; is the host overloaded?")]
    Timeout(Duration),
}

impl Error {
    fn during<E: Into<io::Error>>(operation: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { operation, source: Arc::new(source.into()) }
    }
}

type Waiter = mpsc::Sender<Result<(), Error>>;

/// An attached namespace. Dropping it lets the guest's last data out, and undoes every change.
pub struct Network {
    waiters: Option<mpsc::Sender<Waiter>>,
    bell: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Network {
    /// Starts to join `namespace` to that of the guest's `container`, and does not wait for it.
    pub fn attach(
        machine: Arc<dyn Machine>,
        namespace: Namespace,
        container: &str,
    ) -> Result<Self, Error> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = Arc::new(bell.map_err(Error::during("make an eventfd"))?);
        let (waiters, queue) = mpsc::channel::<Waiter>();
        let (container, ringing) = (container.to_owned(), bell.clone());
        let serve = move || {
            if let Err(error) = reactor::run(machine, namespace, container, &ringing, &queue) {
                queue.iter().for_each(|waiter| drop(waiter.send(Err(error.clone()))));
            }
        };
        let thread = std::thread::Builder::new().name("network".into()).spawn(serve);
        let thread = thread.map_err(Error::during("start the network's thread"))?;
        Ok(Self { waiters: Some(waiters), bell, thread: Some(thread) })
    }

    /// Waits until the guest has everything that the host's namespace had at the call.
    pub fn sync(&self, limit: Duration) -> Result<(), Error> {
        let (waiter, outcome) = mpsc::channel();
        if let Some(waiters) = &self.waiters {
            let _ = waiters.send(waiter);
        }
        self.ring();
        outcome.recv_timeout(limit).map_err(|_| Error::Timeout(limit))?
    }

    fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.waiters = None;
        self.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// The new thread is in the caller's network namespace.
fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().stack_size(STACK).spawn(work).map(drop)
}

fn udp_to(peer: SocketAddr) -> io::Result<UdpSocket> {
    let any =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
    socket.connect(peer).map(|()| socket)
}
