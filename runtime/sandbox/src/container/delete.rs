//! `delete`, which is also how a failed `create` cleans up.

use std::time::Duration;

use pvisor_memory::Pool;
use pvisor_protocol::run_hooks;

use super::{Container, pod};
use crate::error::Context;
use crate::fork::Branch;
use crate::process::ProcessId;
use crate::state::{STAND_IN_SOCKET, StateDir};
use crate::{ContainerId, Error, Result, Runtime, Status, log, oci};

/// How long a process gets to exit by itself, and again once it has been killed.
const PATIENCE: Duration = Duration::from_secs(10);

impl Runtime {
    /// Removes a container that is not running. With `force` it removes any, and none is no error.
    pub fn delete(&self, id: &ContainerId, force: bool) -> Result<()> {
        let dir = StateDir::at(&self.root, id);
        let found = dir.lock().and_then(|lock| Ok((lock, self.container(id)?)));
        let (lock, container) = match found {
            // Without a record that can be read, the directory is all that we know of.
            Err(error @ (Error::NotFound { .. } | Error::File { .. })) if force => {
                if dir.connect(STAND_IN_SOCKET).is_ok() {
                    let remedy =
                        "the container is still running, so stop it through its engine first";
                    return Err(Error::Reported(format!("{error}. But {remedy}")));
                }
                return dir.remove();
            }
            found => found?,
        };
        match container.record.status() {
            Status::Stopped => {}
            status if !force && status != Status::Created => {
                let remedy = "it is not stopped; stop it first, or use --force";
                return Err(Error::WrongStatus {
                    action: "delete",
                    id: id.clone(),
                    status,
                    remedy,
                });
            }
            Status::Creating => end(container.record.creator, Duration::ZERO)?,
            _ => {
                container.kill(libc::SIGKILL, true)?;
                container
                    .record
                    .stand_in
                    .iter()
                    .try_for_each(|stand_in| end(*stand_in, PATIENCE))?;
            }
        }
        // A `create` that was cut short may have recorded more since.
        self.container(id)?.destroy(true)?;
        drop(lock);
        // A sandbox's stage is in use until the process that keeps it has ended too.
        let keeper = container.record.recipe.as_ref().map(|_| container.record.creator);
        let keeper = keeper.filter(|keeper| keeper.pid != std::process::id() as i32);
        keeper.iter().for_each(|keeper| _ = keeper.exits_within(super::PATIENCE));
        Ok(())
    }
}

impl Container {
    /// Removes this container, unless that has happened and its id may be another's by now.
    pub fn delete(self, runtime: &Runtime) -> Result<()> {
        match self.dir.load() {
            Ok(now) if now.created == self.record.created => runtime.delete(&self.dir.id, true),
            _ => Ok(()),
        }
    }

    /// Unless its VM runs on.
    pub(super) fn leave_pool(&self) -> Result<()> {
        match &self.record.pool {
            Some((pool, member)) if !self.record.monitor.is_some_and(ProcessId::is_alive) => {
                Pool::leave(pool, member)
                    .cannot(format_args!("leave the sharing group in {pool:?}"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn destroy(&self, run_poststop: bool) -> Result<()> {
        let record = &self.record;
        record.stand_in.iter().try_for_each(|stand_in| end(*stand_in, Duration::ZERO))?;
        if !pod::hand_over(self.dir.root(), record)? && record.holds_vm {
            record.monitor.iter().try_for_each(|monitor| end(*monitor, Duration::ZERO))?;
        }
        self.leave_pool()?;
        record.cgroup.remove(&record.id)?;
        let hooks =
            self.dir.config().ok().filter(|_| run_poststop).map(|config| config.hooks.poststop);
        record.branch.iter().try_for_each(|dir| Branch::at(dir).remove())?;
        self.dir.remove()?;
        let state =
            serde_json::json!(crate::State { status: Status::Stopped, pid: 0, ..record.state() });
        for hook in oci::runnable(&hooks.unwrap_or_default()) {
            if let Err(error) = run_hooks("poststop", &[hook], &state.to_string()) {
                log::warn(error);
            }
        }
        Ok(())
    }
}

/// Kills `process` unless it exits within `grace`, and waits until it has gone.
pub(super) fn end(process: ProcessId, grace: Duration) -> Result<()> {
    if !process.exits_within(grace) {
        process.kill();
    }
    if !process.exits_within(PATIENCE) {
        let remedy = "it may be stuck on a file system; delete again once that answers";
        return Err(Error::Reported(format!(
            "process {} is still there {PATIENCE:?} after SIGKILL; {remedy}",
            process.pid
        )));
    }
    process.reap();
    Ok(())
}
