//! Offload: RAM goes to the page store, and comes back when it is wanted.
//!
//! With userfaultfd the guest runs on without its memory. While it *dozes* it gets single pages, so
//! a timer or a probe brings back only what it touches. Once it is *awake* it gets whole chunks,
//! and those that it used the last few times are fetched ahead. Without userfaultfd the caller
//! keeps the guest still until [`Pager::restore`] has returned.

mod evict;
mod faults;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};

pub use self::evict::Draft;
use crate::chunk::Chunk;
use crate::mapping::Mapping;
use crate::store::Store;
use crate::uffd::Uffd;
use crate::{Error, GuestRam, PAGE_SIZE, Pool, lock};

/// What offload has done for one guest. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Paging {
    /// From an offload until the next wake.
    pub asleep: bool,
    /// RAM that only the store has.
    pub offloaded: u64,
    /// RAM that the store has, whether or not it has come back.
    pub stored_plain: u64,
    /// What that takes on disk.
    pub stored: u64,
    /// Written to the store, ever.
    pub written: u64,
    pub offloads: u64,
    pub wakes: u64,
    pub faults: u64,
    /// From the start of the last wake until the pages that it fetched were back.
    pub wake_seconds: Option<f64>,
}

/// Drop it only once nothing uses the RAM any more: pages that are still out then read as zeros.
pub struct Pager {
    core: Arc<Core>,
    pool: Option<Pool>,
    thread: Option<JoinHandle<()>>,
}

struct Core {
    uffd: Option<Uffd>,
    ram: Arc<GuestRam>,
    /// The store's, to flush it without holding up a fault.
    file: File,
    /// The huge pages whose faults come to us. Locked after the RAM's `elsewhere`.
    watched: Mutex<BTreeSet<u64>>,
    tally: Mutex<Tally>,
    asleep: AtomicBool,
    quit: AtomicBool,
    bell: OwnedFd,
    on_loss: Box<dyn Fn(&Error) + Send + Sync>,
}

#[derive(Default)]
struct Tally {
    offloads: u64,
    wakes: u64,
    faults: u64,
    /// When a wake began whose working set has not been asked for yet.
    roused: Option<Instant>,
    last_wake: Option<Duration>,
}

impl Pager {
    /// `store` is an empty file. `on_loss` is told when a page cannot be brought back: whoever
    /// waits for that page waits for ever, and the guest must be ended.
    pub fn new(
        ram: Arc<GuestRam>,
        store: File,
        pool: Option<Pool>,
        may_be_lazy: bool,
        on_loss: impl Fn(&Error) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let failed = || Error::during::<std::io::Error>("start the pager");
        let uffd = (may_be_lazy && ram.file().is_none()).then(|| Uffd::open(&ram.mapping).ok());
        let file = store.try_clone().map_err(failed())?;
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = bell.map_err(|errno| failed()(errno.into()))?;
        let pages = pool.as_ref().map(|pool| pool.pages.try_clone());
        ram.elsewhere().store = Some(Store::new(store, pages.transpose().map_err(failed())?)?);
        let (watched, tally, asleep, quit) = Default::default();
        let (uffd, on_loss) = (uffd.flatten(), Box::new(on_loss));
        let core = Arc::new(Core { uffd, ram, file, watched, tally, asleep, quit, bell, on_loss });
        let serve = |core: Arc<Core>| {
            thread::Builder::new().name("pager".into()).spawn(move || core.serve())
        };
        let thread =
            core.uffd.is_some().then(|| serve(core.clone())).transpose().map_err(failed())?;
        Ok(Self { core, pool, thread })
    }

    /// Whether this process may use userfaultfd, without which no pager is lazy.
    pub fn check_lazy() -> std::io::Result<()> {
        Uffd::open(&Mapping::new(PAGE_SIZE, None)?).map(drop)
    }

    /// Whether the guest can run while its memory is out.
    pub fn is_lazy(&self) -> bool {
        self.core.uffd.is_some()
    }

    pub fn is_asleep(&self) -> bool {
        self.core.asleep.load(SeqCst)
    }

    /// Says that a dozing guest is about to have work. It does not wait.
    pub fn rouse(&self) {
        if self.is_lazy() {
            self.core.rouse();
        }
    }

    /// Brings every page back.
    pub fn restore(&self) -> Result<(), Error> {
        let (core, began) = (&self.core, Instant::now());
        let was_asleep = core.asleep.swap(false, SeqCst);
        core.bring_all().inspect_err(|error| (core.on_loss)(error))?;
        if was_asleep {
            let mut tally = lock(&core.tally);
            tally.wakes += 1;
            tally.last_wake = Some(began.elapsed());
        }
        Ok(())
    }

    pub fn paging(&self) -> Paging {
        let ((offloaded, stored_plain, stored), written) =
            self.core.with_store(|store| (store.sizes(), store.written));
        let Tally { offloads, wakes, faults, last_wake, .. } = *lock(&self.core.tally);
        let (asleep, wake_seconds) = (self.is_asleep(), last_wake.map(|time| time.as_secs_f64()));
        Paging {
            asleep,
            offloaded,
            stored_plain,
            stored,
            written,
            offloads,
            wakes,
            faults,
            wake_seconds,
        }
    }
}

impl Core {
    fn with_store<T>(&self, call: impl FnOnce(&mut Store) -> T) -> T {
        call(self.ram.elsewhere().store())
    }

    fn rouse(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            let mut tally = lock(&self.tally);
            tally.wakes += 1;
            tally.roused = Some(Instant::now());
            self.ring();
        }
    }

    fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn bring_all(&self) -> Result<(), Error> {
        let chunks: Vec<u64> =
            self.with_store(|store| store.absent_chunks(self.ram.mapping.all()).collect());
        let mut copy = Chunk::new();
        for batch in chunks.chunks(faults::READ_AHEAD) {
            self.with_store(|store| batch.iter().for_each(|&start| store.read_ahead(start)));
            batch.iter().try_for_each(|&start| self.bring(start, !0, &mut copy).map(drop))?;
        }
        Ok(())
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.core.quit.store(true, SeqCst);
        self.core.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
