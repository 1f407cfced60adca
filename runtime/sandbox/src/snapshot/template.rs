//! Templates: guests that have booted and run nothing, one for each shape of VM.
//!
//! A template is good only for the binary, the kernel and the host boot that made it. So it never
//! has to be flushed to disk or read by another release, and the CPU is the same.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use pvisor_memory::{Base, Footprint};
use pvisor_vmm::Snapshot;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::envelope::{seal, unseal};
use crate::container::launch::launch;
use crate::error::Context;
use crate::monitor::{self, Blueprint};
use crate::{Result, log};

const MAX_TEMPLATES: usize = 8;
const MEMORY: &str = "memory";
const STATE: &str = "state";
const FOOTPRINT: &str = "footprint";
const DRAFT: &str = ".draft";

pub struct Template {
    dir: PathBuf,
    pub memory: File,
    pub state: State,
    /// What an earlier start has used of the memory, once one has told.
    pub footprint: Option<Footprint>,
    /// The files of the state and the footprint. A monitor has them only until a workload runs.
    writable: [Option<File>; 2],
}

#[derive(Serialize, Deserialize)]
pub struct State {
    /// What it was made by, and the stamp of its memory file.
    maker: String,
    memory: String,
    pub base: Base,
    pub vm: Snapshot,
}

/// Changes whenever the file does.
fn stamp(file: &Metadata) -> String {
    format!(
        "{:?}",
        (file.ino(), file.len(), file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec())
    )
}

impl Template {
    /// The template under `root` for `blueprint`, which is made if there is no good one. It forks.
    pub fn obtain(root: &Path, blueprint: &Blueprint) -> Result<Self> {
        let boot = crate::reboot::boot_id()?.to_owned();
        let identify = || {
            // The map tells users apart who are each root in a namespace of their own.
            let users = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
            let owner = (rustix::process::geteuid(), users);
            let slot = format!(
                "{:?}",
                (owner, std::env::current_exe()?, &blueprint.kernel, blueprint.shape)
            );
            let [program, kernel] =
                [Path::new("/proc/self/exe"), &blueprint.kernel].map(fs::metadata);
            let maker = [boot, stamp(&program?), stamp(&kernel?)].concat();
            io::Result::Ok((format!("{:032x}", xxh3_128(slot.as_bytes())), maker))
        };
        let (name, maker) = identify().cannot("identify the binary and the kernel")?;
        let dir = root.join(name);
        if let Ok(template) = Self::open(&dir, &maker) {
            return Ok(template);
        }

        let action = format!("write a template in {root:?}");
        DirBuilder::new().recursive(true).mode(0o700).create(root).cannot(&action)?;
        let turn = File::open(root).cannot(&action)?;
        turn.lock().cannot(&action)?;
        match Self::open(&dir, &maker) {
            Ok(template) => return Ok(template),
            Err(reason) => log::debug(format_args!("making the template {dir:?}: {reason}")),
        }
        let draft = root.join(DRAFT);
        for old in [&draft, &dir].into_iter().chain(&surplus(root, &dir)) {
            let _ = fs::remove_dir_all(old);
        }
        let made = launch(|_| Ok(()), || write(&draft, blueprint, maker.clone()));
        let made = made.and_then(|()| fs::rename(&draft, &dir).cannot(&action));
        made.inspect_err(|_| _ = fs::remove_dir_all(&draft))?;
        log::phase("template-made");
        Self::open(&dir, &maker).map_err(|reason| crate::Error::file(&dir, reason))
    }

    fn open(dir: &Path, maker: &str) -> Result<Self, String> {
        let open = |name| {
            let file =
                File::options().read(true).custom_flags(libc::O_NONBLOCK).open(dir.join(name));
            let (status, file) =
                file.and_then(|f| Ok((f.metadata()?, f))).map_err(|e| e.to_string())?;
            // Whoever can write it chooses what the guest runs.
            let is_ours =
                status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o022 == 0;
            if is_ours {
                Ok((status, file))
            } else {
                Err(format!("another user can write its {name}"))
            }
        };
        let state: State = unseal(open(STATE)?.1)?;
        let (status, memory) = open(MEMORY)?;
        if state.maker != maker {
            return Err("the binary or the kernel has changed, or the host has restarted".into());
        }
        if state.memory != stamp(&status) {
            return Err("its memory has changed".into());
        }
        let _ = File::open(dir).and_then(|dir| dir.set_modified(SystemTime::now()));
        let noted = open(FOOTPRINT).and_then(|(_, file)| unseal::<(String, Footprint)>(file));
        let footprint = noted.ok().filter(|(of, _)| *of == state.memory).map(|(_, pages)| pages);
        Ok(Self { dir: dir.to_owned(), memory, state, footprint, writable: [None, None] })
    }

    /// Opens what a monitor may write, and returns the path of the memory, which it must go on seeing.
    pub fn before_jail(&mut self) -> PathBuf {
        let mut options = File::options();
        options.write(true).mode(0o600);
        let state = options.open(self.dir.join(STATE)).ok();
        let footprint =
            self.footprint.is_none().then(|| options.create(true).open(self.dir.join(FOOTPRINT)));
        self.writable = [state, footprint.and_then(io::Result::ok)];
        self.dir.join(MEMORY)
    }

    /// Takes the memory from a read-only mount, or its descriptor could be opened again for writing.
    pub fn in_jail(&mut self) {
        let stamp_of = |file: &File| file.metadata().ok().map(|status| stamp(&status));
        let same = File::open(self.dir.join(MEMORY)).ok();
        same.filter(|it| stamp_of(it) == stamp_of(&self.memory))
            .into_iter()
            .for_each(|it| self.memory = it);
    }

    /// If two starts write at once, the checksum fails and the next start writes it again.
    pub fn note_footprint(&self, footprint: &Footprint) -> io::Result<()> {
        let file = self.writable[1].as_ref().ok_or(io::ErrorKind::NotFound)?;
        file.set_len(0).and_then(|()| seal(file, &(&self.state.memory, footprint)))
    }

    /// Has the next start make it again.
    pub fn discard(&self) {
        self.writable[0].iter().for_each(|state| _ = state.set_len(0));
    }
}

fn write(dir: &Path, blueprint: &Blueprint, maker: String) -> Result<()> {
    let action = format!("write a template in {dir:?}");
    DirBuilder::new().mode(0o700).create(dir).cannot(&action)?;
    let create =
        |name| File::options().write(true).create_new(true).mode(0o600).open(dir.join(name));
    let file = create(MEMORY).cannot(&action)?;
    let (vm, base) = monitor::boot_and_save(blueprint, &file).map_err(crate::Error::Reported)?;
    let memory = stamp(&file.metadata().cannot(&action)?);
    seal(&create(STATE).cannot(&action)?, &State { maker, memory, base, vm }).cannot(&action)
}

/// The templates that have gone unused longest, and must make room for `new`. VMs that run from
/// them are not affected.
fn surplus(root: &Path, new: &Path) -> Vec<PathBuf> {
    let is_template = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        name.len() == 32
            && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit)
            && entry.path() != new
    };
    let entries = fs::read_dir(root).into_iter().flatten().flatten().filter(is_template);
    let mut all: Vec<_> =
        entries.filter_map(|e| Some((e.metadata().ok()?.modified().ok()?, e.path()))).collect();
    all.sort();
    all.into_iter().rev().skip(MAX_TEMPLATES - 1).map(|(_, dir)| dir).collect()
}
