//! The vhost-user transport: QEMU hands us the rings of one device over a socket.
//!
//! A ring runs from the moment that it has a kick eventfd. The one protocol feature is reading the
//! device's configuration, which QEMU's vsock device cannot do without.

use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::Arc;

use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use vmm_sys_util::eventfd::EventFd;

use crate::virtio::{Kind, RingSetup, Worker};

pub struct Backend {
    worker: Arc<Worker>,
    features: u64,
    /// Only to translate QEMU's addresses. The memory itself is ours, and already mapped.
    regions: Vec<VhostUserMemoryRegion>,
    rings: Vec<(RingSetup, Option<EventFd>)>,
}

impl Backend {
    pub fn new(worker: Arc<Worker>) -> Self {
        let rings = worker.spec().ring_sizes.iter().map(|_| Default::default()).collect();
        Self { worker, features: 0, regions: Vec::new(), rings }
    }

    pub fn has_started(&self) -> bool {
        self.rings.iter().any(|(_, kick)| kick.is_some())
    }

    fn index(&self, index: impl Into<u32>) -> Result<usize> {
        Some(index.into() as usize).filter(|&i| i < self.rings.len()).ok_or(Error::InvalidParam)
    }

    fn setup(&mut self, index: u32) -> Result<&mut RingSetup> {
        let index = self.index(index)?;
        Ok(&mut self.rings[index].0)
    }

    fn guest_address(&self, qemu_address: u64) -> Result<u64> {
        let found = self.regions.iter().find_map(|region| {
            let offset = qemu_address.checked_sub(region.user_addr)?;
            region.guest_phys_addr.checked_add(offset).filter(|_| offset < region.memory_size)
        });
        found.ok_or(Error::InvalidParam)
    }

    fn replace_kick(&mut self, index: usize, kick: Option<EventFd>) {
        if let Some(old) = std::mem::replace(&mut self.rings[index].1, kick) {
            self.worker.ignore_kicks(&old);
        }
    }
}

fn eventfd(file: File) -> EventFd {
    // SAFETY: the descriptor is open, and `file` gives up its ownership.
    unsafe { EventFd::from_raw_fd(file.into_raw_fd()) }
}

/// Requests that need a protocol feature that we do not offer.
macro_rules! refuse {
    ($($name:ident($($argument:ty),*) -> $reply:ty;)*) => {$(
        fn $name(&mut self $(, _: $argument)*) -> Result<$reply> {
            Err(Error::InvalidOperation(stringify!($name)))
        }
    )*};
}

impl VhostUserBackendReqHandlerMut for Backend {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(self.worker.spec().offered_features()
            | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.features = features;
        Ok(())
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        _files: Vec<File>,
        _postcopy: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.regions = regions.to_vec();
        Ok(None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.setup(index)?.size = size.try_into().map_err(|_| Error::InvalidParam)?;
        Ok(())
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _flags: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _log: u64,
    ) -> Result<()> {
        let [descriptors, used, available] =
            [descriptors, used, available].map(|address| self.guest_address(address));
        let setup = self.setup(index)?;
        (setup.descriptors, setup.used, setup.available) = (descriptors?, used?, available?);
        Ok(())
    }

    fn set_vring_base(&mut self, index: u32, position: u32) -> Result<()> {
        self.setup(index)?.position = position as u16;
        Ok(())
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let ring = self.index(index)?;
        self.replace_kick(ring, None);
        Ok(VhostUserVringState::new(index, self.worker.stop_ring(ring).into()))
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        let (ring, kick) = (self.index(index)?, eventfd(kick.ok_or(Error::InvalidParam)?));
        self.worker.watch_kicks(&kick).map_err(Error::ReqHandlerError)?;
        if self.rings[ring].1.is_none() {
            self.worker.start_ring(ring, self.rings[ring].0, self.features);
        }
        self.replace_kick(ring, Some(kick));
        // The driver may have filled the ring before this eventfd existed.
        self.worker.wake();
        Ok(())
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        self.worker.set_interrupt(self.index(index)?, call.map(eventfd).map(Arc::new));
        Ok(())
    }

    fn set_vring_err(&mut self, _index: u8, _error: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, _index: u32, _enable: bool) -> Result<()> {
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(match self.worker.spec().kind {
            Kind::Vsock => VhostUserProtocolFeatures::CONFIG,
            _ => VhostUserProtocolFeatures::empty(),
        })
    }

    fn set_protocol_features(&mut self, _features: u64) -> Result<()> {
        Ok(())
    }

    fn get_config(&mut self, offset: u32, len: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let bytes = self.worker.spec().config.get(offset as usize..offset as usize + len as usize);
        bytes.map(<[u8]>::to_vec).ok_or(Error::InvalidParam)
    }

    refuse! {
        reset_device() -> ();
        get_queue_num() -> u64;
        set_config(u32, &[u8], VhostUserConfigFlags) -> ();
        set_gpu_socket(GpuBackend) -> ();
        get_shared_object(VhostUserSharedMsg) -> File;
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        set_inflight_fd(&VhostUserInflight, File) -> ();
        get_max_mem_slots() -> u64;
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>)
            -> Option<VhostUserMemoryRegionBase>;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File)
            -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
        set_log_base(&VhostUserLog, File) -> ();
    }
}
