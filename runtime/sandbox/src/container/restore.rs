//! What a checkpoint decides about the container that is made from it.

use std::path::{Path, PathBuf};

use pvisor_protocol::{Limits, Request};
use pvisor_workspace::copies::Files;

use super::Container;
use crate::monitor::{Blueprint, Shape};
use crate::plan::Plan;
use crate::plan::mounts::Origin;
use crate::settings::Settings;
use crate::snapshot::{Checkpoint, Trees};
use crate::state::{Record, Wiring};
use crate::{ContainerId, Error, Result, log};

/// The longest host name.
const HOST_NAME_MAX: usize = 64;

/// Where a container's processes come from.
pub enum Start<'a> {
    /// They are new, unless an annotation names a registered checkpoint.
    Fresh,
    Restore {
        image: &'a Path,
        with_files: bool,
    },
    Fork(Box<Heritage>),
}

/// What a child has from its parent.
pub struct Heritage {
    pub checkpoint: Checkpoint,
    pub parent: Record,
    /// The child's directory among the forks.
    pub branch: Option<PathBuf>,
}

pub struct Restoration {
    pub guest_name: String,
    pub wiring: Wiring,
    /// For each of the plan's mounts, the name that the guest knows its export by.
    pub export_names: Vec<Option<String>>,
    /// What the VM had grown to.
    pub ram: u64,
    /// What the rootfs is to hold, and where that is.
    trees: Option<(Trees, PathBuf)>,
    hostname: Option<String>,
    /// For a fork: the parent's record, and the child's branch.
    pub family: Option<(Record, Option<PathBuf>)>,
}

impl Restoration {
    /// Nothing for a container that starts afresh. `shape` is that of the VM that it would then get.
    pub fn open(
        start: Start<'_>,
        (id, plan, shape): (&ContainerId, &Plan, Shape),
        settings: &Settings,
        member: String,
    ) -> Result<Option<(Blueprint, Self)>> {
        let open = |image: &Path| {
            if plan.namespaces.companion.is_some() {
                let reason = "a checkpoint holds a whole VM, and cannot join another";
                let remedy = "restore it outside the pod";
                return Err(Error::unsupported("restoring into shared namespaces", reason, remedy));
            }
            if !matches!(settings.engine()?, pvisor_vmm::Engine::Kvm) {
                return Err(Error::Reported(pvisor_vmm::Error::SnapshotUnsupported.to_string()));
            }
            Checkpoint::open(image)
        };
        let (checkpoint, with_files, hostname, family) = match start {
            Start::Fresh => match settings.checkpoint(&plan.config.annotations)? {
                // A pod's sandbox only holds its namespaces.
                Some(image) if plan.pod_resources.is_none() => {
                    let checkpoint = open(&image)?;
                    checkpoint.require_shape(shape)?;
                    (checkpoint, true, hostname_of(plan), None)
                }
                _ => return Ok(None),
            },
            Start::Restore { image, with_files } => (open(image)?, with_files, None, None),
            Start::Fork(heritage) => {
                let Heritage { mut checkpoint, parent, branch } = *heritage;
                checkpoint.part_from_others()?;
                (checkpoint, false, Some(id.to_string()), Some((parent, branch)))
            }
        };
        let saved = checkpoint.inventory.container.clone();
        let trees = with_files.then(|| checkpoint.trees()).transpose()?;
        let restoration = Self {
            export_names: match_mounts(plan, &saved.wiring)?,
            guest_name: saved.guest_name,
            wiring: saved.wiring,
            ram: checkpoint.inventory.ram(),
            trees: trees.map(|trees| (trees, checkpoint.dir.clone())),
            hostname: hostname.map(|name| name[..name.floor_char_boundary(HOST_NAME_MAX)].into()),
            family,
        };
        Ok(Some((Blueprint::of_checkpoint(settings, checkpoint, member), restoration)))
    }

    /// Adds what a new record has from the checkpoint, or from the parent.
    pub fn fill_in(&self, record: &mut Record) {
        record.is_restored = true;
        record.hostname.clone_from(&self.hostname);
        record.last_checkpoint = self.trees.as_ref().map(|(_, dir)| dir.clone());
        if let Some((parent, branch)) = &self.family {
            record.last_checkpoint.clone_from(&parent.last_checkpoint);
            record.branch.clone_from(branch);
            record.later.clone_from(&parent.later);
        }
    }

    /// Gives a new copy of the checkpoint's image the changes that the checkpoint has.
    pub fn bring_files(&self, rootfs: &Path) -> Result<()> {
        let Some((trees, _)) = &self.trees else { return Ok(()) };
        let tree = ("/".into(), Files::at(rootfs)?);
        // In one that the checkpoint's processes have had before, anything may have changed.
        let is_known = trees.circumstances().rootfs == rootfs || tree.1.has_mark(&self.guest_name);
        let reversal = trees.reversal(&tree, !is_known)?;
        reversal.check()?;
        tree.1.mark(&self.guest_name);
        Ok(reversal.perform()?)
    }
}

/// Kubernetes gives a container its pod's name only as a variable.
fn hostname_of(plan: &Plan) -> Option<String> {
    let variable = plan.process.env.iter().rev().find_map(|line| line.strip_prefix("HOSTNAME="));
    Some(plan.config.hostname.as_str()).filter(|name| !name.is_empty()).or(variable).map(Into::into)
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
