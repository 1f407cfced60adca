//! The rows of `top`.

use serde::Serialize;

use super::Container;
use crate::monitor::Condition;
use crate::{ContainerId, Result, Runtime, Status, log};

/// One VM.
#[derive(Debug, Serialize)]
pub struct Sandbox {
    /// The container whose cgroup holds it.
    pub id: ContainerId,
    /// That container's status, or `offloaded`.
    pub state: String,
    #[serde(flatten)]
    pub condition: Condition,
}

impl Runtime {
    /// The VMs that run now, in the places where [`Runtime::find`] looks. It wakes none of them.
    pub fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        let mut seen = Vec::new();
        let mut containers: Vec<_> = self
            .every_dir()?
            .into_iter()
            .filter_map(|dir| Some(Container { record: dir.load().ok()?, dir }))
            .collect();
        containers.sort_by_key(|container| !container.record.holds_vm);
        let describe = |container: Container| {
            let status = container.require_alive().ok()?;
            let monitor = container.record.monitor.filter(|monitor| !seen.contains(monitor))?;
            seen.push(monitor);
            let condition = container.monitor_for("list").and_then(|monitor| monitor.condition());
            let condition = condition.inspect_err(|error| log::debug(error)).ok()?;
            let is_offloaded = condition.is_offloaded && status != Status::Stopped;
            let state = if is_offloaded { "offloaded".into() } else { status.to_string() };
            Some(Sandbox { id: container.dir.id, state, condition })
        };
        Ok(containers.into_iter().filter_map(describe).collect())
    }
}
