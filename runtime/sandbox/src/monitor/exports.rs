//! What the file servers export, for as long as a lease holds it.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pvisor_fs::{Caching, Server};

use super::ExportKind;
use super::index::Index;
use super::network::Networks;
use crate::{log, sys};

/// How long a guest gets to take in changes to its files.
const SYNC_PATIENCE: Duration = Duration::from_secs(10);
/// The most descriptors that each file server keeps open.
const MAX_DESCRIPTORS: u64 = 4096;

pub struct Exports {
    pub private: Arc<Server>,
    pub shared: Arc<Server>,
    /// The volumes that a second mount may share, by what they show.
    by_identity: Index<Export>,
    adding: Mutex<()>,
}

pub struct Export {
    server: Arc<Server>,
    pub name: String,
    _for_sockets: Option<Arc<OwnedFd>>,
}

impl Drop for Export {
    fn drop(&mut self) {
        self.server.unexport(&self.name);
        if let lost @ 1.. = self.server.counters().lost {
            log::warn(format_args!(
                "{lost} of the guest's changes to its root file system failed on the host after \
                 they had returned; check the host's free space and quotas"
            ));
        }
    }
}

impl Exports {
    pub fn new() -> std::io::Result<Self> {
        // A third each for the file servers; the rest is for connections.
        let descriptors = (sys::rlimit(libc::RLIMIT_NOFILE).0 / 3).min(MAX_DESCRIPTORS) as usize;
        let server = |caching| Server::new(caching, descriptors).map(Arc::new);
        let (by_identity, adding) = Default::default();
        Ok(Self {
            private: server(Caching::Private)?,
            shared: server(Caching::Shared)?,
            by_identity,
            adding,
        })
    }

    /// Two mounts of one volume get one export, and so one set of inodes in the guest. Only then do
    /// they share mappings, FIFOs and sockets.
    pub fn add(
        &self,
        name: String,
        root: OwnedFd,
        kind: ExportKind,
        networks: &Networks,
    ) -> Result<Arc<Export>, String> {
        let (server, read_only, manner) = match kind {
            ExportKind::Rootfs => (&self.private, false, None),
            ExportKind::Volume { read_only, manner } => (&self.shared, read_only, manner),
        };
        let identity = manner.zip(rustix::fs::fstat(&root).ok());
        let identity =
            identity.map(|(manner, root)| format!("{} {} {manner}", root.st_dev, root.st_ino));
        let _turn = super::lock(&self.adding);
        if let Some(existing) =
            identity.as_ref().and_then(|identity| self.by_identity.get(identity))
        {
            return Ok(existing);
        }
        let copy = root.try_clone().ok().filter(|_| Arc::ptr_eq(server, &self.shared));
        let _for_sockets = copy.map(|copy| networks.add_volume(name.clone(), copy));
        server.export(&name, root, read_only).map_err(|error| error.to_string())?;
        let export = Arc::new(Export { server: server.clone(), name, _for_sockets });
        Ok(match identity {
            Some(identity) => self.by_identity.add(identity, export),
            None => export,
        })
    }

    pub fn counters(&self) -> serde_json::Value {
        serde_json::json!({"rootfs": self.private.counters(), "volumes": self.shared.counters()})
    }

    /// Makes every change on the host so far visible in the guest.
    pub fn sync(&self) {
        if !(self.private.sync(SYNC_PATIENCE) && self.shared.sync(SYNC_PATIENCE)) {
            log::warn(format_args!(
                "the guest took over {SYNC_PATIENCE:?} to see the host's changes to its files"
            ));
        }
    }
}
