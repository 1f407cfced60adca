//! All of a VM but its memory, as plain data, and a VM made from that.
//!
//! These structs are part of the checkpoint format. A field may be added with a default; any other
//! change needs a new format and a migration.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use pvisor_memory::{Base, Footprint, GuestRam, Layout, PageIndex};
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::kvm::{self, Kvm};
use crate::virtio::SavedDevice;
use crate::vm::Cpus;
use crate::{Barrier, Config, Engine, Error, Vm, layout};

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    kvm: kvm::Saved,
    devices: Vec<SavedDevice>,
    files: Vec<pvisor_fs::Saved>,
}

impl Snapshot {
    /// For one that is only ever restored onto copies of its root file systems.
    pub fn suit_to_copies(&mut self) {
        self.files.iter_mut().for_each(pvisor_fs::Saved::suit_to_copies);
    }
}

/// Where the memory that goes with a [`Snapshot`] is.
#[derive(Clone, Copy)]
pub enum Contents<'a> {
    /// Mapped copy-on-write.
    Base(&'a File, &'a Base),
    Layers(&'a [File], &'a Layout),
    /// Read and checked at once.
    Pages(&'a File, &'a PageIndex),
    Parts(&'a [File], &'a PageIndex),
}

impl Barrier<'_> {
    /// `files` gets the bytes of the files that are open and have no name.
    pub fn save(&mut self, files: &mut dyn Write) -> Result<Snapshot, Error> {
        let Cpus::Kvm(kvm) = &self.vm.cpus else { return Err(Error::SnapshotUnsupported) };
        let kvm = kvm.save()?;
        let devices = self.vm.workers.all().iter().map(|worker| worker.save()).collect();
        let files: Result<_, _> = self.files.iter_mut().map(|server| server.save(files)).collect();
        Ok(Snapshot { kvm, devices, files: files.to("save the guest's open files")? })
    }
}

impl Vm {
    /// A VM of the shape that was saved, which waits for [`Vm::resume`]. Its monotonic clock goes
    /// on from the snapshot, so its wall clock is behind by the nanoseconds returned.
    pub fn restore(
        config: Config,
        snapshot: &Snapshot,
        contents: Contents<'_>,
        on_connect: impl Fn(u32, UnixStream) -> bool + Send + Sync + 'static,
    ) -> Result<(Vm, i64), Error> {
        config.check()?;
        if !matches!(config.engine, Engine::Kvm) {
            return Err(Error::SnapshotUnsupported);
        }
        let ranges = layout::ram_ranges(config.max_memory);
        let load = |parts, index| {
            GuestRam::anonymous(&ranges).and_then(|ram| ram.load_parts(parts, index).map(|()| ram))
        };
        let ram = match contents {
            Contents::Base(file, base) => GuestRam::over_base(&ranges, file, base)?,
            Contents::Layers(files, layout) => GuestRam::over_layers(&ranges, files, layout)?,
            Contents::Pages(file, index) => load(std::slice::from_ref(file), index)?,
            Contents::Parts(parts, index) => load(parts, index)?,
        };
        let mut behind = 0;
        let vm = Self::assemble(&config, ram, Box::new(on_connect), |machine, workers| {
            if (workers.len(), machine.files.len())
                != (snapshot.devices.len(), snapshot.files.len())
            {
                return Err(Error::Misfit("it has other devices".into()));
            }
            let kvm;
            (kvm, behind) = Kvm::restore(&config, machine, workers, &snapshot.kvm)?;
            let mut devices = workers.iter().zip(&snapshot.devices);
            devices.try_for_each(|(worker, saved)| worker.restore(saved))?;
            Ok(Cpus::Kvm(kvm))
        })?;
        Ok((vm, behind))
    }

    /// What a guest that started from a template has used of it so far.
    pub fn footprint(&self) -> Result<Footprint, Error> {
        Ok(self.machine.ram.footprint()?)
    }

    /// Maps those pages for a guest that has not been resumed yet.
    pub fn prefault(&self, footprint: &Footprint) {
        if let Cpus::Kvm(kvm) = &self.cpus {
            kvm.prefault(&self.machine.ram.populate(footprint));
        }
    }

    /// Lets a restored guest run. The file servers must have the exports that they had, by name,
    /// and `files` is what [`Barrier::save`] wrote.
    pub fn resume(&self, snapshot: &Snapshot, files: &mut dyn Read) -> Result<(), Error> {
        for (server, saved) in self.machine.files.iter().zip(&snapshot.files) {
            server.restore(saved, files).to("restore the guest's open files")?;
        }
        self.machine.start();
        Ok(())
    }
}
