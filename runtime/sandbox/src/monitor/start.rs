//! From a blueprint to a guest that accepts sessions.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use pvisor_protocol::{CHORE_PORT, Channel, Chore, READY_PORT, Survey, describe};
use pvisor_vmm::{Contents, Vm};

use super::Origin;
use super::blueprint::{Blueprint, Source};
use super::exports::Exports;
use crate::log;
use crate::snapshot::{Checkpoint, Template};

/// What is left to do once the VM exists.
pub enum Arrival {
    Booting(mpsc::Receiver<()>),
    /// With the nanoseconds that the guest has missed.
    FromTemplate(i64, Box<Template>),
    FromCheckpoint(i64, Box<Checkpoint>),
}

/// Uses up the blueprint's source.
pub fn start(blueprint: &mut Blueprint) -> Result<(Vm, Exports, Arrival), String> {
    let new_exports =
        || Exports::new().map_err(|error| format!("cannot start the file server: {error}"));
    match std::mem::replace(&mut blueprint.source, Source::Kernel) {
        Source::Kernel => {
            let (exports, (ready, readiness)) = (new_exports()?, mpsc::sync_channel(1));
            let on_connect = move |port, _| port == READY_PORT && ready.try_send(()).is_ok();
            let vm = Vm::start(blueprint.config(&exports), on_connect);
            let vm = vm.map_err(|error| format!("cannot start the VM: {error}"))?;
            Ok((vm, exports, Arrival::Booting(readiness)))
        }
        Source::Template(template) => {
            let (exports, state) = (new_exports()?, &template.state);
            let contents = Contents::Base(&template.memory, &state.base);
            let restored =
                Vm::restore(blueprint.config(&exports), &state.vm, contents, |_, _| false);
            match restored.and_then(|(vm, missed)| {
                template.footprint.iter().for_each(|footprint| vm.prefault(footprint));
                vm.resume(&state.vm, &mut io::empty()).map(|()| (vm, missed))
            }) {
                Ok((vm, missed)) => Ok((vm, exports, Arrival::FromTemplate(missed, template))),
                Err(error) => {
                    log::warn(format_args!("booting without a template: {error}"));
                    template.discard();
                    start(blueprint)
                }
            }
        }
        Source::Checkpoint(mut saved) => {
            let (exports, inventory) = (new_exports()?, &saved.inventory);
            let contents = match &saved.layout {
                Some(layout) => Contents::Layers(&saved.memory, layout),
                None => Contents::Parts(&saved.memory, &inventory.pages),
            };
            let restored =
                Vm::restore(blueprint.config(&exports), &inventory.vm, contents, |_, _| false);
            let (vm, missed) = restored.map_err(|error| refusal(&saved, &error))?;
            // The memory has been read, and its page cache would count against the container.
            for part in saved.memory.drain(..).filter(|_| saved.layout.is_none()) {
                let _ = rustix::fs::fadvise(part, 0, None, rustix::fs::Advice::DontNeed);
            }
            Ok((vm, exports, Arrival::FromCheckpoint(missed, saved)))
        }
    }
}

fn refusal(checkpoint: &Checkpoint, error: &pvisor_vmm::Error) -> String {
    let remedy = match error {
        pvisor_vmm::Error::Memory(pvisor_memory::Error::Damaged { .. }) => {
            "; use another copy, or take the checkpoint again"
        }
        _ => "",
    };
    match checkpoint.layout {
        Some(_) => format!("cannot go on from the parent: {error}"),
        None => format!("cannot restore the checkpoint {:?}: {error}{remedy}", checkpoint.dir),
    }
}

impl Arrival {
    pub fn origin(&self) -> Origin {
        match self {
            Self::Booting(_) => Origin::Boot,
            Self::FromTemplate(..) => Origin::Template,
            Self::FromCheckpoint(_, saved) if saved.layout.is_some() => Origin::Fork,
            Self::FromCheckpoint(..) => Origin::Checkpoint,
        }
    }

    pub fn added_blocks(&self) -> u64 {
        match self {
            Self::FromCheckpoint(_, saved) => saved.inventory.added_blocks,
            _ => 0,
        }
    }

    /// Returns when the guest accepts sessions. `await_exports` returns once they have been lent.
    /// The result is the VM's template, if that has no footprint yet.
    pub fn finish(
        self,
        vm: &Vm,
        limit: Duration,
        await_exports: impl FnOnce(),
    ) -> Result<Option<Box<Template>>, String> {
        match self {
            Self::Booting(readiness) => await_boot(vm, &readiness, limit).map(|()| None),
            Self::FromTemplate(missed, template) => {
                refresh(vm, missed, limit).inspect_err(|_| template.discard())?;
                Ok(template.footprint.is_none().then_some(template))
            }
            Self::FromCheckpoint(missed, saved) => {
                await_exports();
                let mut files =
                    Checkpoint::unpack(&saved.files).map_err(|error| describe(&error))?;
                vm.resume(&saved.inventory.vm, &mut files)
                    .map_err(|error| refusal(&saved, &error))?;
                refresh(vm, missed, limit).map(|()| None)
            }
        }
    }
}

fn await_boot(vm: &Vm, readiness: &mpsc::Receiver<()>, limit: Duration) -> Result<(), String> {
    let began = Instant::now();
    while readiness.recv_timeout(limit.min(Duration::from_millis(100))).is_err() {
        if let Some(stop) = vm.stopped() {
            return Err(format!("the VM stopped: {stop}"));
        } else if began.elapsed() >= limit {
            return Err(format!(
                "the guest did not boot within {limit:?}; check `kernel` and `boot_timeout` in pVisor's config.toml"
            ));
        }
    }
    Ok(())
}

fn refresh(vm: &Vm, missed_nanoseconds: i64, limit: Duration) -> Result<(), String> {
    let mut seed = [0; 32];
    rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())
        .map_err(|errno| format!("cannot get random bytes: {errno}"))?;
    ask(vm, &Chore::Refresh { missed_nanoseconds, seed }, limit, "boot_timeout").map(drop)
}

/// Has guest-init do a chore within `limit`, which comes from `setting`.
pub fn ask(vm: &Vm, chore: &Chore, limit: Duration, setting: &str) -> Result<Survey, String> {
    let exchange = || {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let guest = Channel::new(ours);
        guest.set_timeout(Some(limit.max(Duration::from_micros(1))))?;
        guest.send(chore)?;
        vm.connect(CHORE_PORT, theirs);
        guest.recv::<Result<Survey, String>>()
    };
    match exchange() {
        Ok(answer) => answer.map_err(|reason| format!("the guest could not {reason}")),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(format!(
            "the guest did not answer in time; check `{setting}` in pVisor's config.toml"
        )),
        Err(error) => Err(match vm.stopped() {
            Some(stop) => format!("the VM stopped: {stop}"),
            None => format!("the guest did not answer: {}", describe(&error)),
        }),
    }
}
