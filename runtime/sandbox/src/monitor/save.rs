//! Taking snapshots: a template's, a checkpoint, and a fork's.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use pvisor_memory::{Base, GoOn, GuestRam, Layout, PageIndex};
use pvisor_protocol::{Chore, Survey, describe};
use pvisor_vmm::{Barrier, Snapshot, Vm};

use super::blueprint::{Blueprint, Source};
use super::{Shape, start};
use crate::log;
use crate::snapshot::{Inventory, SavedContainer, seal, unseal};

/// The end of the `snapshot_timeout`.
#[derive(Clone, Copy)]
pub struct Deadline(Instant);

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now() + timeout)
    }

    pub fn left(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    pub fn is_ahead(self) -> bool {
        !self.left().is_zero()
    }

    pub fn ask(self, vm: &Vm, chore: &Chore) -> Result<Survey, String> {
        start::ask(vm, chore, self.left(), "snapshot_timeout")
    }

    pub fn barrier(self, vm: &Vm) -> Result<Barrier<'_>, String> {
        vm.barrier(self.left()).map_err(|error| self.explain(error))
    }

    pub fn explain(self, error: impl std::fmt::Display) -> String {
        let hint =
            if self.is_ahead() { "" } else { "; raise `snapshot_timeout` in pVisor's config.toml" };
        format!("{error}{hint}")
    }
}

/// A writer that fails once the deadline has passed.
struct Timed<W>(W, Deadline);

impl<W: Write> Write for Timed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.1.is_ahead() { self.0.write(bytes) } else { Err(io::ErrorKind::TimedOut.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Boots a guest in this process, and writes its memory to `memory`. The process must then exit.
pub fn boot_and_save(blueprint: &Blueprint, memory: &File) -> Result<(Snapshot, Base), String> {
    let (engine, kernel) = (blueprint.engine.clone(), blueprint.kernel.clone());
    let (offload, member, source) = (blueprint.offload.clone(), String::new(), Source::Kernel);
    let mut plain =
        Blueprint { egress: None, engine, kernel, offload, member, source, ..*blueprint };
    let (vm, _exports, arrival) = start::start(&mut plain)?;
    arrival.finish(&vm, blueprint.boot_timeout, || ())?;
    start::ask(&vm, &Chore::Trim { drop_cache: false }, blueprint.boot_timeout, "boot_timeout")?;
    let save = || {
        let mut barrier = vm.barrier(blueprint.boot_timeout)?;
        Ok((barrier.save(&mut io::sink())?, barrier.ram().write_base(memory)?))
    };
    save().map_err(|error: pvisor_vmm::Error| error.to_string())
}

/// What a suspended container's snapshot is of, and where all but its memory goes.
pub struct Job {
    pub shape: Shape,
    pub added_blocks: u64,
    pub container: SavedContainer,
    /// For the bytes of open files that have no name.
    pub nameless: File,
    pub inventory: File,
    pub deadline: Deadline,
}

impl Job {
    /// Returns the parts that it needs of the checkpoint whose inventory is `earlier`.
    pub fn checkpoint(
        self,
        vm: &Vm,
        memory: File,
        earlier: Option<File>,
    ) -> Result<Vec<u16>, String> {
        let earlier = earlier.map(unseal::<Inventory>).transpose()?.map(|it| it.pages);
        self.run(vm, false, |ram, go_on| ram.save_since(earlier.as_ref(), &memory, go_on))
    }

    pub fn branch(self, vm: &Vm, layer: File) -> Result<(Vec<File>, Layout), String> {
        // A guest from an earlier release's checkpoint does not know it, and only forks more slowly.
        let _ = self.deadline.ask(vm, &Chore::ForgetFiles);
        log::phase("files-forgotten");
        self.run(vm, true, |ram, go_on| Ok((PageIndex::default(), ram.branch(layer, go_on)?)))
    }

    fn run<T>(
        self,
        vm: &Vm,
        is_fork: bool,
        save_memory: impl FnOnce(&GuestRam, GoOn<'_>) -> Result<(PageIndex, T), pvisor_memory::Error>,
    ) -> Result<T, String> {
        let Self { shape, added_blocks, container, deadline, .. } = self;
        let unwritten = |error| format!("cannot write the checkpoint: {}", describe(&error));
        deadline.ask(vm, &Chore::Trim { drop_cache: !is_fork })?;
        log::phase("trimmed");
        let mut packer = zstd::Encoder::new(&self.nameless, 1).map_err(unwritten)?;
        packer.include_checksum(true).map_err(unwritten)?;
        let mut nameless = BufWriter::new(packer);

        let mut barrier = deadline.barrier(vm)?;
        let mut state = barrier
            .save(&mut Timed(&mut nameless, deadline))
            .map_err(|error| deadline.explain(error))?;
        log::phase("state-saved");
        let saved = save_memory(barrier.ram(), &|| deadline.is_ahead());
        log::phase("memory-saved");
        drop(barrier);

        let ((pages, rest), protocol) =
            (saved.map_err(|error| deadline.explain(error))?, pvisor_protocol::VERSION);
        let packer = nameless.into_inner().map_err(|error| error.into_error());
        packer.and_then(zstd::Encoder::finish).map_err(unwritten)?;
        if is_fork {
            state.suit_to_copies();
        }
        let all = Inventory { protocol, container, shape, added_blocks, vm: state, pages };
        seal(&self.inventory, &all).map(|()| rest).map_err(unwritten)
    }
}
