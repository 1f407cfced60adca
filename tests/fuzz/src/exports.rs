//! The files that a server exports, and those beside them that must never change.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, LazyLock, Mutex};

use pvisor_fs::{Caching, Server};
use rustix::fs::{CWD, FileType, Mode, OFlags, RenameFlags};

use crate::confine::{self, SCRATCH};
use crate::input::Input;

/// The nodes of the two exports' roots.
pub const WRITABLE: u8 = 2;
pub const READ_ONLY: u8 = 3;
/// Only a file outside both exports has it.
pub const SECRET: &[u8] = b"the canary's own words";

/// Dropping it checks that nothing has changed but the writable export.
pub struct Exports(Cell<Option<Arc<Server>>>);

thread_local!(static BEFORE: String = {
    confine::enter();
    fs::create_dir(path("out")).unwrap();
    fs::write(path("out/f"), SECRET).unwrap();
    populate(&path("ro"));
    fs::create_dir(path("rw")).unwrap();
    fingerprint(SCRATCH.as_ref())
});

fn path(name: &str) -> PathBuf {
    Path::new(SCRATCH).join(name)
}

impl Exports {
    pub fn new() -> Self {
        BEFORE.with(|_| fs::remove_dir_all(path("rw")).unwrap());
        populate(&path("rw"));
        Self(Cell::default())
    }

    /// The one before it loses its exports, and so its locks.
    pub fn server(&self, caching: Caching, descriptors: usize) -> Arc<Server> {
        let server = Arc::new(Server::new(caching, descriptors).unwrap());
        for name in ["rw", "ro"] {
            let root = rustix::fs::open(path(name), OFlags::PATH, Mode::empty()).unwrap();
            server.export(name, root, name == "ro").unwrap();
        }
        self.0.replace(Some(server.clone())).into_iter().for_each(retire);
        server
    }

    /// Has the host change a name at the top of the writable export. It follows no link.
    pub fn change(&self, input: &mut Input<'_>) {
        let how = input.u8();
        let [a, b] = [(); 2].map(|()| path("rw").join(input.choose(&["f", "d", "l", "n", "m"])));
        let rename = |flags| Ok(rustix::fs::renameat_with(CWD, &a, CWD, &b, flags)?);
        let _ = match how % 6 {
            0 => rename(RenameFlags::empty()),
            1 => rename(RenameFlags::EXCHANGE),
            2 => fs::remove_file(&a).or_else(|_| fs::remove_dir_all(&a)),
            3 => symlink(input.choose(&["../out", "../out/f", "../ro", "../ro/f"]), &a),
            4 => fs::create_dir(&a),
            _ => File::options()
                .create(true)
                .append(true)
                .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                .open(&a)
                .and_then(|mut file| file.write_all(b"host")),
        };
    }
}

impl Drop for Exports {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.take().into_iter().for_each(retire);
            BEFORE.with(|before| assert_eq!(&fingerprint(SCRATCH.as_ref()), before));
        }
    }
}

/// Closing its inotify instance sleeps for longer than an input runs, so other threads do that.
fn retire(server: Arc<Server>) {
    static RETIRED: LazyLock<SyncSender<Arc<Server>>> = LazyLock::new(|| {
        let (sender, servers) = sync_channel(0);
        let servers = Arc::new(Mutex::new(servers));
        for servers in std::iter::repeat_n(servers, 8) {
            let next = move || servers.lock().unwrap().recv().ok();
            std::thread::spawn(|| std::iter::from_fn(next).for_each(drop));
        }
        sender
    });
    ["rw", "ro"].into_iter().for_each(|name| server.unexport(name));
    RETIRED.send(server).unwrap();
}

fn populate(root: &Path) {
    fs::create_dir_all(root.join("d")).unwrap();
    fs::write(root.join("f"), "file").unwrap();
    fs::hard_link(root.join("f"), root.join("d/f")).unwrap();
    symlink("../out", root.join("l")).unwrap();
    rustix::fs::mknodat(CWD, root.join("p"), FileType::Fifo, Mode::RWXU, 0).unwrap();
}

/// Times are too coarse to show every change, so this has all that a request can set.
fn fingerprint(at: &Path) -> String {
    if at == path("rw") {
        return String::new();
    }
    let (file, mut xattrs) = (at.symlink_metadata().unwrap(), [0u8; 256]);
    let xattrs = rustix::fs::llistxattr(at, &mut xattrs);
    let numbers = (file.mode(), file.uid(), file.gid(), file.nlink(), file.len(), xattrs);
    let times = (file.modified().unwrap(), file.ctime(), file.ctime_nsec());
    // Making the writable export anew changes the times of the directory above it.
    let times = (at != Path::new(SCRATCH)).then_some(times);
    let contents = if file.is_dir() {
        fs::read_dir(at).unwrap().map(|entry| fingerprint(&entry.unwrap().path())).collect()
    } else if file.is_file() {
        fs::read(at).unwrap().escape_ascii().to_string()
    } else {
        String::new()
    };
    format!("{at:?} {numbers:?} {times:?} {contents}\n")
}
