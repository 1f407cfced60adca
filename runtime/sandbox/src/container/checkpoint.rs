//! `checkpoint`.

use std::path::Path;

use super::{Container, PATIENCE, pod};
use crate::monitor::Monitor;
use crate::settings::Settings;
use crate::snapshot::{Draft, SavedContainer};
use crate::stand_in::Command;
use crate::state::STAND_IN_SOCKET;
use crate::{ContainerId, Error, Result, Runtime, Status};

impl Runtime {
    /// Saves a container into the directory `image`, and then deletes it unless `leave_running`.
    /// After a failure it runs on, and an earlier checkpoint in `image` is as it was.
    pub fn checkpoint(&self, id: &ContainerId, image: &Path, leave_running: bool) -> Result<()> {
        let settings = Settings::load(self.profile.as_deref())?;
        let mut container = self.container(id)?;
        container.checkpoint(image, leave_running, &settings)?;
        if leave_running { Ok(()) } else { container.delete(self) }
    }
}

impl Container {
    fn checkpoint(&mut self, image: &Path, leave_running: bool, settings: &Settings) -> Result<()> {
        let _lock = self.lock()?;
        let (status, record) = (self.require_alive()?, &self.record);
        if status == Status::Created {
            let (id, remedy) = (record.id.clone(), "start it first");
            return Err(Error::WrongStatus { action: "checkpoint", id, status, remedy });
        }
        if record.vm.emulated {
            return Err(Error::Reported(pvisor_vmm::Error::SnapshotUnsupported.to_string()));
        }
        if !record.holds_vm || pod::members(self.dir.root(), record)?.len() > 1 {
            let reason = "a checkpoint holds a whole VM";
            let remedy = "checkpoint only containers that are alone in theirs";
            return Err(Error::unsupported(
                "a checkpoint of a container that shares its VM",
                reason,
                remedy,
            ));
        }
        let wiring = record.require_wiring("checkpoint")?.clone();
        let (draft, monitor) = (Draft::new(image)?, Monitor::connect(&self.dir)?);

        // If this command dies, the stand-in sees the connection close and resumes the container.
        let stand_in = self.dir.connect(STAND_IN_SOCKET).map_err(|_| self.not_running())?;
        let suspend =
            Command::Suspend { paused: status == Status::Paused, may_discard: !leave_running };
        let saved =
            self.converse(&stand_in, PATIENCE, "suspend the container", &suspend).and_then(|_| {
                let (guest_name, tag) = (record.guest_name.clone(), draft.tag.clone());
                let container = SavedContainer { guest_name, wiring, tag };
                draft.fill(|pipes| monitor.save(container, pipes, settings.offload.timeout))?;
                // One that was killed meanwhile may have been saved half dead.
                self.require_alive()?;
                draft.commit()
            });
        drop(monitor);
        let discard = saved.is_ok() && !leave_running;
        let ended = self.converse(&stand_in, PATIENCE, "resume the container", &discard);
        if discard {
            record.stand_in.iter().for_each(|stand_in| _ = stand_in.exits_within(PATIENCE));
            return Ok(());
        }
        saved.and(ended.map(drop))
    }
}
