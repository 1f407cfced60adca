//! What offload needs of a VM: its pager, and word of anything that arrives for the guest.

use std::fs::File;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use pvisor_memory::{Pager, Pool};

use crate::error::Context;
use crate::virtio::Kind;
use crate::{Barrier, Error, Stop, Vm};

#[derive(Default)]
pub struct Offload {
    /// With the vsock port that is spoken to without waking the guest.
    pager: OnceLock<(Pager, u32)>,
    inputs: AtomicU64,
}

impl Offload {
    /// A packet is about to go to a vsock port of the guest.
    pub fn note_input(&self, port: u32, rouses: bool) {
        if let Some((pager, _)) = self.pager.get().filter(|(_, quiet)| port != *quiet) {
            self.inputs.fetch_add(1, SeqCst);
            if rouses {
                pager.rouse();
            }
        }
    }
}

impl Vm {
    /// Gives the VM a pager, unless it has one. A page that cannot be brought back stops the VM.
    pub fn start_pager(
        &self,
        store: File,
        pool: Option<Pool>,
        may_be_lazy: bool,
        quiet_port: u32,
    ) -> Result<&Pager, Error> {
        if let Some(pager) = self.pager() {
            return Ok(pager);
        }
        let stop = self.machine.stop.clone();
        let on_loss =
            move |error: &pvisor_memory::Error| stop.set(Stop::MemoryLost(error.to_string()));
        let pager = Pager::new(self.machine.ram.clone(), store, pool, may_be_lazy, on_loss)?;
        Ok(&self.machine.offload.pager.get_or_init(|| (pager, quiet_port)).0)
    }

    pub fn pager(&self) -> Option<&Pager> {
        self.machine.offload.pager.get().map(|(pager, _)| pager)
    }

    /// Grows whenever a guest that has a pager is sent something that may set it to work.
    pub fn inputs(&self) -> u64 {
        let workers = self.workers.all().iter();
        let senders =
            workers.filter(|worker| matches!(worker.spec().kind, Kind::Net | Kind::Fs { .. }));
        let interrupts: u64 = senders.map(|worker| worker.counters().interrupts).sum();
        self.machine.offload.inputs.load(SeqCst) + interrupts
    }

    /// Ends a [`Barrier::await_input`].
    pub fn nudge(&self) {
        self.workers.all()[0].wake();
    }
}

impl Barrier<'_> {
    /// Waits until something has arrived for the guest, or for `limit`.
    pub fn await_input(&self, limit: Duration) -> Result<(), Error> {
        self.vm.workers.await_work(limit).to("wait for the guest's input")
    }
}
