//! The VM's network namespaces. Each is attached for as long as a container in it holds a lease.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use pvisor_fs::Server;
use pvisor_net::egress::Guard;
use pvisor_net::{Namespace, Network};
use pvisor_vmm::Vm;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::index::Index;
use crate::log;

/// How long a guest gets to copy a namespace's layout.
const PATIENCE: Duration = Duration::from_secs(60);
const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

pub struct Networks {
    shared: Arc<Server>,
    proc: OwnedFd,
    is_restored: bool,
    /// For all of them: a guest kernel could use any.
    pub guard: Option<Arc<Guard>>,
    /// By the guest's name of each container.
    attached: Index<Network>,
    /// The roots of the shared server's exports.
    volumes: Index<OwnedFd>,
}

impl Networks {
    pub fn new(
        shared: Arc<Server>,
        is_restored: bool,
        guard: Option<Arc<Guard>>,
    ) -> io::Result<Self> {
        let proc = rustix::fs::open("/proc", DIRECTORY, Mode::empty())?;
        Ok(Self {
            shared,
            proc,
            is_restored,
            guard,
            attached: Index::default(),
            volumes: Index::default(),
        })
    }

    /// Lets the guest's sockets on a volume be bound on the host too, while the result lives.
    pub fn add_volume(&self, name: String, root: OwnedFd) -> Arc<OwnedFd> {
        self.volumes.add(name, Arc::new(root))
    }

    /// `companion` is a container whose namespace this one has joined in the guest.
    pub fn attach(
        &'static self,
        vm: &'static Vm,
        container: String,
        companion: Option<&str>,
        namespace: Namespace,
    ) -> Result<Arc<Network>, pvisor_net::Error> {
        let network = match companion.and_then(|companion| self.attached.get(companion)) {
            Some(network) => network,
            None => {
                let machine = Arc::new(Host { vm, networks: self });
                Arc::new(Network::attach(machine, namespace, &container)?)
            }
        };
        Ok(self.attached.add(container, network))
    }

    /// A container that has lost its network has exited, which its caller finds out next.
    pub fn sync(&self, container: &str) -> Result<(), pvisor_net::Error> {
        self.attached.get(container).map_or(Ok(()), |network| network.sync(PATIENCE))
    }

    /// An exec that follows `docker network connect` must find the interface. It can run without.
    pub fn catch_up(&self) {
        let mut networks: Vec<_> =
            self.attached.entries().values().filter_map(Weak::upgrade).collect();
        networks.sort_by_key(Arc::as_ptr);
        networks.dedup_by_key(|network| Arc::as_ptr(network));
        networks.iter().for_each(|network| drop(network.sync(PATIENCE)));
    }
}

struct Host {
    vm: &'static Vm,
    networks: &'static Networks,
}

impl pvisor_net::Machine for Host {
    fn connect(&self, port: u32, stream: OwnedFd) {
        // The vsock device makes only calls that every kind of stream socket has.
        self.vm.connect(port, stream.into());
    }

    fn attach_tap(&self, vlan: u16, tap: OwnedFd) -> io::Result<()> {
        self.vm.attach_tap(vlan, tap).map_err(io::Error::other)
    }

    fn detach_tap(&self, vlan: u16) {
        self.vm.detach_tap(vlan);
    }

    fn open_tun(&self) -> io::Result<OwnedFd> {
        Ok(rustix::fs::open("/dev/net/tun", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?)
    }

    fn proc(&self) -> BorrowedFd<'_> {
        self.networks.proc.as_fd()
    }

    fn socket_file(&self, inode: u64) -> io::Result<OwnedFd> {
        self.networks.shared.socket(inode)
    }

    fn shared_directory(&self, path: &Path) -> io::Result<OwnedFd> {
        let mut parts = path.strip_prefix("/").unwrap_or(path).iter();
        let root = parts.next().and_then(|name| self.networks.volumes.get(name.to_str()?));
        let root = root.ok_or(rustix::io::Errno::NOENT)?;
        let below = Path::new(".").join(parts.as_path());
        let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(rustix::fs::openat2(root, below, DIRECTORY, Mode::empty(), confined)?)
    }

    fn warn(&self, message: &str) {
        log::warn(message);
    }

    fn is_restored(&self) -> bool {
        self.networks.is_restored
    }

    fn guard(&self) -> Option<Arc<Guard>> {
        self.networks.guard.clone()
    }
}
