//! The host's taps, by VLAN. They come and go from any thread while the device runs.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use vmm_sys_util::epoll::EventSet;

use super::frame::HEADER_LEN;
use crate::lock;
use crate::virtio::Poller;

const OFFLOADS: u32 = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
const READABLE: EventSet = EventSet::IN.union(EventSet::EDGE_TRIGGERED);

#[derive(Clone)]
pub struct Taps {
    by_vlan: Arc<Mutex<BTreeMap<u16, OwnedFd>>>,
    poller: Poller,
}

impl Taps {
    pub(super) fn new(poller: &Poller) -> Self {
        Self { by_vlan: Arc::default(), poller: poller.clone() }
    }

    pub fn attach(&self, vlan: u16, tap: OwnedFd) -> io::Result<()> {
        if !(1..=4094).contains(&vlan) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "use a VLAN from 1 to 4094"));
        }
        let mut taps = lock(&self.by_vlan);
        if taps.contains_key(&vlan) {
            return Err(io::Error::new(ErrorKind::AlreadyExists, "it has one; detach that first"));
        }
        let (fd, header_len) = (tap.as_raw_fd(), HEADER_LEN as libc::c_int);
        // SAFETY: the first request reads one int, which outlives it, and the second takes a value.
        let failed = unsafe {
            libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &header_len) < 0
                || libc::ioctl(fd, libc::TUNSETOFFLOAD, libc::c_ulong::from(OFFLOADS)) < 0
        };
        if failed {
            return Err(io::Error::last_os_error());
        }
        self.poller.add(&tap, READABLE, vlan.into())?;
        taps.insert(vlan, tap);
        Ok(())
    }

    /// Takes a datagram socket for a tap.
    #[cfg(feature = "fuzzing")]
    pub fn attach_socket(&self, vlan: u16, socket: OwnedFd) -> io::Result<()> {
        self.poller.add(&socket, READABLE, vlan.into())?;
        lock(&self.by_vlan).insert(vlan, socket);
        Ok(())
    }

    pub fn detach(&self, vlan: u16) {
        let mut taps = lock(&self.by_vlan);
        let Some(tap) = taps.remove(&vlan) else { return };
        self.poller.remove(&tap);
        // Closing a tap takes the kernel a while, which the other VLANs need not wait for.
        drop(taps);
    }

    pub(super) fn with<T>(&self, vlan: u16, call: impl FnOnce(&OwnedFd) -> T) -> Option<T> {
        lock(&self.by_vlan).get(&vlan).map(call)
    }
}
