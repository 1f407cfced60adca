//! Taking snapshots: a template's, and a checkpoint.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::time::{Duration, Instant};

use pvisor_memory::Base;
use pvisor_protocol::{Chore, Survey, describe};
use pvisor_vmm::{Barrier, Snapshot, Vm};

use super::blueprint::{Blueprint, Source};
use super::{Shape, start};
use crate::snapshot::{Inventory, SavedContainer, seal};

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

/// The container must be suspended. The files are the pipes of a draft.
pub fn checkpoint(
    vm: &Vm,
    (shape, added_blocks): (Shape, u64),
    container: SavedContainer,
    [memory, files, inventory]: [File; 3],
    deadline: Deadline,
) -> Result<(), String> {
    let unwritten = |error| format!("cannot write the checkpoint: {}", describe(&error));
    deadline.ask(vm, &Chore::Trim { drop_cache: true })?;
    let mut packer = zstd::Encoder::new(&files, 1).map_err(unwritten)?;
    packer.include_checksum(true).map_err(unwritten)?;
    let mut nameless = BufWriter::new(packer);

    let mut barrier = deadline.barrier(vm)?;
    let state = barrier
        .save(&mut Timed(&mut nameless, deadline))
        .map_err(|error| deadline.explain(error))?;
    let pages = barrier.ram().save(&memory, &|| deadline.is_ahead());
    drop(barrier);

    let (pages, protocol) =
        (pages.map_err(|error| deadline.explain(error))?, pvisor_protocol::VERSION);
    let packer = nameless.into_inner().map_err(|error| error.into_error());
    packer.and_then(zstd::Encoder::finish).map_err(unwritten)?;
    let all = Inventory { protocol, container, shape, added_blocks, vm: state, pages };
    seal(&inventory, &all).map_err(unwritten)
}
