//! Images that are read from their registry as they are used. `docs/images.md` is the manual.
//!
//! Registries and images are hostile. None of this runs in a VM's monitor.

mod cache;
mod content;
mod digest;
mod error;
mod files;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod image;
mod layer;
mod limits;
mod reference;
mod registry;
mod server;
pub mod snapshotter;
mod store;
mod trace;
mod tree;

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use digest::Digest;
pub use error::{Error, Result};
pub use image::Image;
pub use reference::Reference;
pub use server::serve;
pub use store::{Collected, Listed, Mounted, Store};

/// The settings that `docs/configuration.md` describes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub dir: PathBuf,
    pub mount_dir: PathBuf,
    pub cache_size: u64,
    pub fill_after: Option<Duration>,
    pub registry_timeout: Duration,
    pub insecure_registries: Vec<String>,
    pub trust_indexes: bool,
    pub lazy_repositories: Option<Vec<String>>,
}

impl Config {
    fn cache(&self) -> Result<cache::Cache> {
        cache::Cache::new(&self.dir, self.cache_size)
    }

    fn trace_path(&self, reference: &Reference) -> PathBuf {
        self.dir.join("starts").join(Digest::of(reference.repository()).hex())
    }

    /// Has a copy of each image that the snapshotter needs, so that `gc` spares it.
    fn held_dir(&self) -> PathBuf {
        self.dir.join("held")
    }
}

pub trait Progress: Sync {
    /// A download of `total` bytes begins. The result is told of each step, and dropped at the end.
    fn begin(&self, what: &str, total: u64) -> Box<dyn Fn(u64) + Sync>;
}

pub struct Silent;

impl Progress for Silent {
    fn begin(&self, _: &str, _: u64) -> Box<dyn Fn(u64) + Sync> {
        Box::new(drop)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts the jobs in their order, and none after one has failed. The results are in no order.
fn in_parallel<T: Sync, U: Send>(
    jobs: &[T],
    threads: usize,
    run: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let work = || {
        while let Some(job) = jobs.get(next.fetch_add(1, Relaxed)) {
            let result = run(job).inspect_err(|_| next.store(jobs.len(), Relaxed));
            lock(&results).push(result);
        }
    };
    std::thread::scope(|scope| {
        (1..threads.min(jobs.len())).for_each(|_| _ = scope.spawn(work));
        work();
    });
    results.into_inner().unwrap_or_else(PoisonError::into_inner).into_iter().collect()
}
