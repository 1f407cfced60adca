//! `fork`. `docs/fork.md` is the manual.
//!
//! The parent is still while its memory and its files are set aside. Each child is then made by a
//! process of its own, and none starts before all have been made.

mod branch;
mod brood;
mod bundle;

use std::collections::BTreeSet;
use std::path::PathBuf;

pub(crate) use self::branch::Branch;
pub(crate) use self::brood::{Brood, Gate};
use crate::container::{Heritage, rootless};
use crate::monitor::Monitor;
use crate::settings::Settings;
use crate::snapshot::Checkpoint;
use crate::state::StateDir;
use crate::{Container, ContainerId, Error, ImageMounter, Result, Runtime, Status, log};

const MAX_CHILDREN: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct ForkOptions {
    /// A directory in which each child has its streams: `ID.in` if that exists, `ID.out` and `ID.err`.
    pub stdio: Option<PathBuf>,
    /// Where to send each child's terminal.
    pub console_socket: Option<PathBuf>,
    /// Whether the children may write to the parent's volumes.
    pub share_volumes: bool,
}

impl Runtime {
    /// Starts copies of a running container. A failure leaves none of them. It changes this process's
    /// namespaces, and the caller must have one thread.
    pub fn fork(
        &self,
        mut parent: Container,
        children: &[ContainerId],
        options: &ForkOptions,
        mounter: ImageMounter<'_>,
    ) -> Result<()> {
        let lock = parent.lock()?;
        let status = parent.require_own_vm("fork")?;
        parent.require_forkable(children, options)?;
        let settings = parent.settings(self)?;
        let runtime = Self {
            root: parent.dir.root().to_owned(),
            cgroup_driver: parent.record.cgroup.driver(),
            profile: parent.record.profile_or(self),
            ..self.clone()
        };
        let brood = Brood::new(&runtime, children, options)?;
        let is_user = !rustix::process::geteuid().is_root();
        rootless::join_root_of(&parent.record)?;
        let held = (lock, status, &settings);
        match parent.record.recipe.is_some() {
            true => runtime.fork_sandbox(&parent, held, brood, mounter),
            false => runtime.fork_bundle(&mut parent, held, brood, is_user),
        }
    }
}

/// The parent's lock, its status, and its settings.
pub(crate) type Held<'a> = (std::fs::File, Status, &'a Settings);

impl Container {
    fn require_forkable(&self, children: &[ContainerId], options: &ForkOptions) -> Result<()> {
        let (id, mut seen) = (&self.record.id, BTreeSet::new());
        self.record.require_branching("fork")?;
        if self.is_managed() {
            let reason = "the engine would know nothing of the children";
            let remedy =
                "register a checkpoint of it, and have the engine start containers from that";
            return Err(Error::unsupported("a fork of an engine's container", reason, remedy));
        }
        if children.len() > MAX_CHILDREN {
            let problem = format!("one fork makes at most {MAX_CHILDREN} children; fork again");
            return Err(Error::invalid("NEW_ID", problem));
        }
        for child in children {
            if !seen.insert(child) {
                return Err(Error::invalid("NEW_ID", format!("{child} is given twice")));
            } else if StateDir::at(self.dir.root(), child).path.exists() {
                return Err(Error::Exists { id: child.clone() });
            }
        }
        match self.mounts()?.0.into_iter().find(|mount| mount.is_writable) {
            Some(mount) if !options.share_volumes => Err(Error::Reported(format!(
                "container {id} can write to the volume on {:?}, where its children would see each \
                 other's writes; make that read-only (`rro` covers mounts inside), or give --share-volumes",
                mount.point
            ))),
            _ => Ok(()),
        }
    }

    /// Sets its memory aside, and has `copy_files` do the same for its files before it goes on.
    pub(crate) fn set_aside(
        &self,
        (_lock, status, settings): Held<'_>,
        copy_files: impl FnOnce() -> Result<()>,
    ) -> Result<Heritage> {
        let monitor = Monitor::connect(&self.dir)?;
        log::phase("suspending");
        let suspension = self.suspend(status, false)?;
        log::phase("suspended");
        let saved = self.as_saved(&self.record.guest_name);
        let checkpoint = Checkpoint::of_fork(&settings.offload.store_dir, |files| {
            monitor.branch(saved, files, settings.offload.timeout)
        })?;
        log::phase("memory-set-aside");
        // Second, because the guest's kernel may still write out pages that its processes have mapped.
        copy_files()?;
        // One that was killed meanwhile may have been saved half dead.
        self.require_alive()?;
        suspension.resume()?;
        log::phase("resumed");
        Ok(Heritage { checkpoint, parent: self.record.clone(), branch: None })
    }
}
