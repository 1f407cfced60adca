//! Keeping a container still, for a checkpoint, a fork or a rollback.

use pvisor_protocol::Channel;

use super::{Container, PATIENCE, pod};
use crate::snapshot::SavedContainer;
use crate::stand_in::Command;
use crate::state::STAND_IN_SOCKET;
use crate::{Error, Result, Status};

/// If this command dies, the stand-in sees the connection close and resumes the container.
pub(crate) struct Suspension<'a> {
    container: &'a Container,
    stand_in: Option<Channel>,
}

impl Container {
    /// Refuses a container whose VM cannot be saved or replaced for it.
    pub(crate) fn require_own_vm(&self, action: &'static str) -> Result<Status> {
        let (status, record) = (self.require_alive()?, &self.record);
        if status == Status::Created {
            let (id, remedy) = (record.id.clone(), "start it first");
            return Err(Error::WrongStatus { action, id, status, remedy });
        }
        if record.vm.emulated {
            return Err(Error::Reported(pvisor_vmm::Error::SnapshotUnsupported.to_string()));
        }
        if !record.holds_vm || pod::members(self.dir.root(), record)?.len() > 1 {
            let reason = "a checkpoint holds a whole VM";
            let remedy = "use only containers that are alone in theirs";
            let field = format!("a {action} of a container that shares its VM");
            return Err(Error::unsupported(field, reason, remedy));
        }
        record.require_wiring(action).map(|_| status)
    }

    pub(crate) fn as_saved(&self, tag: &str) -> SavedContainer {
        let wiring = self.record.wiring.clone().unwrap_or_default();
        SavedContainer { guest_name: self.record.guest_name.clone(), wiring, tag: tag.into() }
    }

    pub(crate) fn suspend(&self, status: Status, may_discard: bool) -> Result<Suspension<'_>> {
        let (suspension, suspended) = self.try_suspend(status, may_discard)?;
        suspended.map(|()| suspension)
    }

    /// Also says whether the guest has gone along with it.
    pub(super) fn try_suspend(
        &self,
        status: Status,
        may_discard: bool,
    ) -> Result<(Suspension<'_>, Result<()>)> {
        let stand_in = self.dir.connect(STAND_IN_SOCKET).map_err(|_| self.not_running())?;
        let suspend = Command::Suspend { paused: status == Status::Paused, may_discard };
        // The stand-in may wait for its input first, and then for the guest.
        let answer = self.converse(&stand_in, 2 * PATIENCE, "suspend the container", &suspend);
        Ok((Suspension { container: self, stand_in: Some(stand_in) }, answer.map(drop)))
    }
}

impl Suspension<'_> {
    fn end(&mut self, discard: bool) -> Result<()> {
        let Some(stand_in) = self.stand_in.take() else { return Ok(()) };
        self.container.converse(&stand_in, PATIENCE, "resume the container", &discard).map(drop)
    }

    pub fn resume(mut self) -> Result<()> {
        self.end(false)
    }

    pub fn discard(mut self) {
        let _ = self.end(true);
        self.container.record.stand_in.iter().for_each(|it| _ = it.exits_within(PATIENCE));
    }
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        let _ = self.end(false);
    }
}
