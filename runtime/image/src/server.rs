//! The process that serves one mounted image. It outlives whoever started it, and ends when the last
//! user of the mount has gone.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use pvisor_fs::constant::{self, Contents};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
use serde::{Deserialize, Serialize};

use crate::content::{Content, Run};
use crate::error::Context;
use crate::registry::{Login, Registry};
use crate::trace::{self, Trace};
use crate::tree::Tree;
use crate::{Config, Error, Image, Result, Silent, lock};

const READY: &str = "ready";
const FUSE_MAGIC: i64 = 0x6573_5546;
const MOST_READ_AHEAD: u64 = 8 << 20;
const MOST_PREFETCH: u64 = 256 << 20;
const CHORES: Duration = Duration::from_secs(2);
const FILL_RETRY: Duration = Duration::from_secs(60);

/// What a server reads from its stdin.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub config: Config,
    pub image: Image,
    pub login: Login,
    pub path: PathBuf,
    /// Whether the first reads are likely to need the registry.
    pub is_cold: bool,
}

/// Whether a server answers at `path`.
pub fn is_serving(path: &Path) -> bool {
    let device = |path: &Path| rustix::fs::stat(path).ok().map(|stat| stat.st_dev);
    rustix::fs::statfs(path).is_ok_and(|fs| fs.f_type == FUSE_MAGIC)
        && device(path) != path.parent().and_then(device)
}

/// Containers that use the mount keep it.
pub fn unmount(path: &Path) -> Result<()> {
    match rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        Err(Errno::PERM) if !is_serving(path) => Ok(()),
        Err(errno) => Err(errno).cannot(format_args!("unmount {path:?}")),
    }
}

impl Order {
    /// Has this program's `image serve` carry it out, and returns once the image is usable.
    pub fn place(&self, log: Stdio) -> Result<()> {
        // One that was killed has left its mount.
        unmount(&self.path)?;
        let run = || {
            let mut command = Command::new("/proc/self/exe");
            command.arg0("pvisor").args(["image", "serve"]).current_dir("/");
            for name in ["REGISTRY_AUTH_FILE", "DOCKER_CONFIG", "SSL_CERT_FILE"] {
                let path = std::env::var_os(name).and_then(|path| std::path::absolute(path).ok());
                command.envs(path.map(|path| (name, path)));
            }
            let mut child =
                command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn()?;
            let (mut input, output) =
                child.stdin.take().zip(child.stdout.take()).expect("they are pipes");
            thread::Builder::new().name("reaper".into()).spawn(move || child.wait())?;
            input.write_all(&serde_json::to_vec(self)?)?;
            drop(input);
            BufReader::new(output)
                .lines()
                .next()
                .unwrap_or_else(|| Err(io::Error::other("it has died")))
        };
        match run().cannot("start the image's server")? {
            answer if answer == READY => Ok(()),
            problem => Err(Error::Reported(problem)),
        }
    }
}

/// The whole of a server's process.
pub fn serve() -> Result<()> {
    let _ = rustix::process::setsid();
    // SAFETY: nothing in this process uses a descriptor yet. These are what the caller's caller has
    // leaked, and it may be waiting for them to close.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    let started = serde_json::from_reader(BufReader::new(io::stdin()))
        .cannot("read the order")
        .and_then(start);
    let answer = started
        .as_ref()
        .map_or_else(|error| error.to_string().replace('\n', " "), |_| READY.into());
    let _ = writeln!(io::stdout(), "{answer}");
    let (files, device) = started?;
    let served = constant::serve(&device, &files.tree.nodes, &*files).cannot("serve the image");
    files.save_trace();
    served
}

fn start(
    Order { config, image, login, path, is_cold }: Order,
) -> Result<(Arc<Files>, std::os::fd::OwnedFd)> {
    let registry = Arc::new(Registry::new(&config, &image.reference, login).known());
    if is_cold && image.is_lazy() {
        let (registry, manifest) = (registry.clone(), image.manifest.clone());
        thread::spawn(move || registry.warm_up(&manifest));
    }
    let cache = config.cache()?;
    let (tree, layers) = image.open(&registry, &cache, &Silent)?;
    let device = constant::mount(&path).map_err(|error| {
        Error::Reported(format!("{error}; without root, run this under `podman unshare`"))
    })?;
    let files = Arc::new(Files {
        tree,
        content: Content::new(registry, cache, layers),
        trace: Trace::new(config.trace_path(&image.reference)),
        name: image.reference.to_string(),
        was_read: AtomicBool::new(false),
        last_complaint: Mutex::default(),
    });
    let (ahead, chores) = (files.clone(), files.clone());
    thread::spawn(move || ahead.work_ahead(config.fill_after));
    thread::spawn(move || chores.do_chores());
    Ok((files, device))
}

struct Files {
    tree: Tree,
    content: Arc<Content>,
    trace: Trace,
    name: String,
    was_read: AtomicBool,
    last_complaint: Mutex<Option<Instant>>,
}

impl Files {
    /// The layer, and the part of its stream, for as much of a range as the file has.
    fn locate(&self, node: usize, offset: u64, len: u64) -> (usize, std::ops::Range<u64>) {
        let (place, node) = (self.tree.places[node], &self.tree.nodes[node]);
        let size = if node.is_file() { node.size } else { 0 };
        (
            place.layer,
            place.start + offset.min(size)..place.start + offset.saturating_add(len).min(size),
        )
    }

    fn run_for(&self, node: usize, offset: u64, len: u64) -> Run {
        let (layer, stream) = self.locate(node, offset, len);
        self.content.run_for(layer, stream)
    }

    fn work_ahead(&self, fill_after: Option<Duration>) {
        let last = self
            .trace
            .load(&self.tree)
            .into_iter()
            .filter(|&(node, _)| self.tree.nodes[node].is_file());
        let last = last.map(|(node, offset)| self.run_for(node, offset, trace::BLOCK));
        // A reader reports a failure, if it comes to matter.
        let _ = self.content.prefetch(last.chain(self.content.needed_first()), MOST_PREFETCH);
        while let Some(Err(error)) = fill_after.map(|quiet| self.content.fill(quiet)) {
            log::warn!("cannot fetch the rest of {} for now: {error}", self.name);
            thread::sleep(FILL_RETRY);
        }
    }

    fn do_chores(&self) {
        let mut is_rested = false;
        loop {
            thread::sleep(CHORES);
            if self.was_read.swap(false, Relaxed) {
                self.save_trace();
                is_rested = false;
            } else if !std::mem::replace(&mut is_rested, true) {
                self.content.rest();
                // SAFETY: it takes no pointers, and glibc locks its own heaps.
                unsafe { libc::malloc_trim(0) };
            }
        }
    }

    fn save_trace(&self) {
        // Without it the next start is only slower.
        let _ = self.trace.save(&self.tree);
    }
}

impl Contents for Files {
    fn read_now(&self, node: usize, offset: u64, len: u64) -> Option<Vec<u8>> {
        self.was_read.store(true, Relaxed);
        let (layer, stream) = self.locate(node, offset, len);
        self.trace.note(node, offset, stream.end - stream.start);
        self.content.read_local(layer, stream)
    }

    fn read(
        &self,
        node: usize,
        offset: u64,
        len: u64,
        is_awaited: &dyn Fn() -> bool,
    ) -> Result<Vec<u8>, Errno> {
        let (layer, stream) = self.locate(node, offset, len);
        // A file that is here up to this point is likely being read through: fetch as much again.
        let behind = offset.min(MOST_READ_AHEAD);
        if behind > 0 && self.content.has(&self.run_for(node, offset - behind, behind / 2)) {
            self.content.read_ahead(self.run_for(node, offset, len + behind));
        }
        self.content
            .read(layer, stream, is_awaited)
            .map_err(|error| {
                let last = &mut *lock(&self.last_complaint);
                if last.is_none_or(|last| last.elapsed().as_secs() >= 1) {
                    *last = Some(Instant::now());
                    let path = crate::layer::quote(&self.tree.path(node));
                    log::error!("cannot read {path} of {}: {error}", self.name);
                }
                Errno::IO
            })?
            .ok_or(Errno::INTR)
    }
}
