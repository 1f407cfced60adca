//! The host's inotify.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::backend::{Host, Object};
use crate::nodes::{Name, NodeId};

/// The most events taken in at once, so that a busy host cannot hold the server up for ever.
const MAX_EVENTS: usize = 1 << 16;
/// A header and the longest name.
const LARGEST_EVENT: usize = 16 + 256;

/// The watches of all servers in this process, which share one allowance.
static WATCHES: AtomicUsize = AtomicUsize::new(0);

pub enum Event {
    /// The node's own watch reports `what` of it, or of `name` in it.
    Changed {
        node: NodeId,
        name: Option<Name>,
        what: ReadFlags,
        cookie: u32,
    },
    /// The node was deleted or unmounted, and its watch is gone.
    Unwatched(NodeId),
    Lost,
}

/// The part of a [`Watcher`] that other threads may look at.
pub struct Listener {
    /// Absent if the user has no inotify instance left.
    inotify: Option<OwnedFd>,
    /// Events may have been read that the guest has not been warned of.
    reading: AtomicBool,
}

impl Listener {
    pub fn may_have_news(&self) -> bool {
        let queued = |inotify| rustix::io::ioctl_fionread(inotify) != Ok(0);
        self.inotify.as_ref().is_some_and(queued) || self.reading.load(SeqCst)
    }
}

pub struct Watcher {
    pub listener: Arc<Listener>,
    /// One file has one watch, but it can be a node in several exports.
    watches: HashMap<i32, Vec<NodeId>>,
    limit: usize,
}

impl Watcher {
    pub fn new() -> Watcher {
        // Watches are counted by user. Leave half for the user's editor and other programs.
        let allowed = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").ok();
        let allowed = allowed.and_then(|text| text.trim().parse::<usize>().ok());
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        Watcher {
            listener: Arc::new(Listener { inotify, reading: AtomicBool::new(false) }),
            watches: HashMap::new(),
            limit: allowed.unwrap_or(1 << 17).min(1 << 19) / 2,
        }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.listener.inotify.as_ref().map(AsFd::as_fd)
    }

    fn watch(&self, host: &Host, file: &dyn Object, directory: bool) -> Option<i32> {
        let mut events = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::CLOSE_WRITE;
        if directory {
            events |= WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
            // Else writes to a deleted file would be blamed on the next one with its name.
            events |= WatchFlags::EXCL_UNLINK;
        }
        inotify::add_watch(self.descriptor()?, host.path(file.descriptor()?).ok()?, events).ok()
    }

    pub fn add(&mut self, host: &Host, file: &dyn Object, id: NodeId, dir: bool) -> Option<i32> {
        if WATCHES.load(Relaxed) >= self.limit {
            return None;
        }
        let watch = self.watch(host, file, dir)?;
        let nodes = self.watches.entry(watch).or_insert_with(|| {
            WATCHES.fetch_add(1, Relaxed);
            Vec::new()
        });
        nodes.push(id);
        Some(watch)
    }

    pub fn remove(&mut self, watch: i32, id: NodeId) {
        if let Some(nodes) = self.watches.get_mut(&watch) {
            nodes.retain(|node| *node != id);
        }
        self.release_if_unused(watch);
    }

    fn release_if_unused(&mut self, watch: i32) {
        if self.watches.get(&watch).is_none_or(Vec::is_empty)
            && let Some(inotify) = &self.listener.inotify
        {
            forget(&mut self.watches, watch);
            // This fails if the file was deleted, which ends the watch too.
            let _ = inotify::remove_watch(inotify, watch);
        }
    }

    /// Whether the kernel says that `file`, not a directory, is not the one under `watch`.
    pub fn is_of_another_file(&mut self, watch: i32, host: &Host, file: &dyn Object) -> bool {
        let Some(other) = self.watch(host, file, false) else { return false };
        self.release_if_unused(other);
        other != watch
    }

    pub fn all_passed_on(&self) {
        self.listener.reading.store(false, SeqCst);
    }

    /// Takes every event that is queued. Call [`Self::all_passed_on`] after acting on them.
    pub fn events(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        let Some(inotify) = &self.listener.inotify else { return events };
        self.listener.reading.store(true, SeqCst);
        let mut buffer = [MaybeUninit::uninit(); 32 * LARGEST_EVENT];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut count = 0;
        while let Ok(event) = reader.next() {
            count += 1;
            let (what, cookie) = (event.events(), event.cookie());
            if what.contains(ReadFlags::QUEUE_OVERFLOW) {
                events.push(Event::Lost);
            } else if what.contains(ReadFlags::IGNORED) {
                let nodes = forget(&mut self.watches, event.wd());
                events.extend(nodes.into_iter().map(Event::Unwatched));
            } else if let Some(nodes) = self.watches.get(&event.wd()) {
                let name = event.file_name().and_then(|name| Name::new(name).ok());
                let changed = |&node| Event::Changed { node, name: name.clone(), what, cookie };
                events.extend(nodes.iter().map(changed));
            }
            if !reader.is_buffer_empty() {
                continue;
            }
            // So few events cannot have filled the buffer, so they were all.
            if std::mem::take(&mut count) < 30 {
                break;
            }
            if events.len() >= MAX_EVENTS {
                events.push(Event::Lost);
                break;
            }
        }
        events
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        WATCHES.fetch_sub(self.watches.len(), Relaxed);
    }
}

/// Returns the nodes that were under `watch`.
fn forget(watches: &mut HashMap<i32, Vec<NodeId>>, watch: i32) -> Vec<NodeId> {
    watches.remove(&watch).inspect(|_| _ = WATCHES.fetch_sub(1, Relaxed)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::HostFile;

    #[test]
    fn the_servers_of_a_process_share_one_allowance() {
        let (host, dir) = (Arc::new(Host::new().unwrap()), tempfile::tempdir().unwrap());
        let file = HostFile::root(host.clone(), std::fs::File::open(&dir).unwrap().into()).unwrap();
        let add = |watcher: &mut Watcher| {
            watcher.limit = 1;
            watcher.add(&host, &*file, 2, true)
        };
        let (mut one, mut other) = (Watcher::new(), Watcher::new());

        let watch = add(&mut one).unwrap();
        assert_eq!(add(&mut other), None);
        one.remove(watch, 2);
        assert_eq!(add(&mut other), Some(1));
        drop(other);
        assert_eq!(add(&mut one), Some(2));
    }
}
