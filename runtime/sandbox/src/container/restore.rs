//! What a checkpoint decides about the container that is made from it.

use std::path::Path;

use pvisor_protocol::{Limits, Request};

use super::Container;
use crate::monitor::Blueprint;
use crate::plan::Plan;
use crate::plan::mounts::Origin;
use crate::settings::Settings;
use crate::snapshot::Checkpoint;
use crate::state::Wiring;
use crate::{Error, Result, log};

pub struct Restoration {
    pub guest_name: String,
    pub wiring: Wiring,
    /// For each of the plan's mounts, the name that the guest knows its export by.
    pub export_names: Vec<Option<String>>,
    /// What the VM had grown to.
    pub ram: u64,
}

impl Restoration {
    pub fn open(
        image: &Path,
        plan: &Plan,
        settings: &Settings,
        member: String,
    ) -> Result<(Blueprint, Self)> {
        if plan.namespaces.companion.is_some() {
            let reason = "a checkpoint holds a whole VM, and cannot join another";
            let remedy = "restore it outside the pod";
            return Err(Error::unsupported("restoring into shared namespaces", reason, remedy));
        }
        if !matches!(settings.engine()?, pvisor_vmm::Engine::Kvm) {
            return Err(Error::Reported(pvisor_vmm::Error::SnapshotUnsupported.to_string()));
        }
        let checkpoint = Checkpoint::open(image)?;
        let (container, ram) = (checkpoint.inventory.container.clone(), checkpoint.inventory.ram());
        let export_names = match_mounts(plan, &container.wiring)?;
        let restoration =
            Self { guest_name: container.guest_name, wiring: container.wiring, export_names, ram };
        Ok((Blueprint::of_checkpoint(settings, checkpoint, member), restoration))
    }
}

impl Container {
    /// The bundle's limits replace the checkpoint's, unless that would kill its processes.
    pub(super) fn limit_restored(&self, limits: Limits) -> Result<()> {
        if let Some(limit) = self.record.resources.memory_limit()
            && let Some(used) =
                self.figures()?.number("memory.current").filter(|&used| used > limit)
        {
            let problem =
                format!("the checkpoint's processes use {used} bytes, more than {limit}; raise it");
            return Err(Error::invalid("linux.resources.memory.limit", problem));
        }
        self.ask("apply the limits", Request::Limit(limits)).map(drop)
    }
}

/// By destination, because an engine may list the mounts in another order each time.
fn match_mounts(plan: &Plan, wiring: &Wiring) -> Result<Vec<Option<String>>> {
    let (mut left, mut names) = (wiring.exports.clone(), Vec::new());
    for mount in &plan.mounts {
        let found = left.iter().position(|(destination, _)| *destination == mount.destination);
        if found.is_none() && matches!(mount.origin, Origin::Volume { .. } | Origin::Overlay) {
            log::warn(format_args!(
                "the mount on {:?} has no effect: the checkpoint was taken without it",
                mount.destination
            ));
        }
        names.push(found.map(|index| left.remove(index).1));
    }
    match left.first() {
        None => Ok(names),
        Some((destination, _)) => Err(Error::invalid(
            "mounts",
            format!("the checkpoint has a mount on {destination:?}; add that one again"),
        )),
    }
}
