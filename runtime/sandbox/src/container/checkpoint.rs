//! `checkpoint`.

use std::os::fd::AsFd;
use std::path::Path;

use super::Container;
use crate::monitor::Monitor;
use crate::settings::Settings;
use crate::snapshot::{Draft, Earlier};
use crate::{ContainerId, Result, Runtime, log};

#[derive(Clone, Copy, Debug, Default)]
pub struct CheckpointOptions {
    pub leave_running: bool,
    /// Whether it holds the container's files too, as `rollback` needs. Without a choice it does for a
    /// container that is left running, unless that is an engine's.
    pub files: Option<bool>,
}

impl Runtime {
    /// Saves a container into the directory `image`, and then deletes it unless `leave_running`.
    /// After a failure it runs on, and an earlier checkpoint in `image` is as it was.
    pub fn checkpoint(&self, id: &ContainerId, image: &Path, leave_running: bool) -> Result<()> {
        self.checkpoint_with(id, image, CheckpointOptions { leave_running, files: Some(false) })
    }

    pub fn checkpoint_with(
        &self,
        id: &ContainerId,
        image: &Path,
        options: CheckpointOptions,
    ) -> Result<()> {
        let mut container = self.container(id)?;
        let settings = container.settings(self)?;
        container.checkpoint(image, options, &settings)?;
        if options.leave_running { Ok(()) } else { container.delete(self) }
    }
}

impl Container {
    fn checkpoint(
        &mut self,
        image: &Path,
        CheckpointOptions { leave_running, files }: CheckpointOptions,
        settings: &Settings,
    ) -> Result<()> {
        let _lock = self.lock()?;
        let status = self.require_own_vm("checkpoint")?;
        let mut has_files =
            files.unwrap_or(leave_running && self.record.can_branch && !self.is_managed());
        let mut draft = Draft::new(image)?;
        if has_files {
            super::rootless::join_root_of(&self.record)?;
        }
        let last = self.record.last_checkpoint.as_deref();
        let earlier = last.filter(|_| has_files && self.record.can_branch).and_then(Earlier::open);
        let (monitor, container) = (Monitor::connect(&self.dir)?, self.as_saved(&draft.tag));

        let suspension = self.suspend(status, !leave_running)?;
        log::phase("suspended");
        let save = || {
            let inventory = earlier.as_ref().map(|earlier| earlier.inventory.as_fd());
            let timeout = settings.offload.timeout;
            let kept = draft.fill(|pipes| monitor.save(container, pipes, inventory, timeout))?;
            earlier.iter().try_for_each(|earlier| earlier.lend_memory(&mut draft, &kept))?;
            log::phase("memory-saved");
            let listed = |tree| self.list(&tree).map(|listing| (tree, listing));
            let list = || self.trees()?.into_iter().map(listed).collect::<Result<_>>();
            match has_files.then(list) {
                Some(Err(error)) if files.is_none() => {
                    log::warn(format_args!(
                        "the checkpoint holds no files, as with --no-files: {error}"
                    ));
                    has_files = false;
                }
                Some(trees) => {
                    let earlier = earlier.as_ref().map(|earlier| &earlier.trees);
                    draft.add_trees(trees?, self.circumstances()?, earlier)?;
                }
                None => {}
            }
            // One that was killed meanwhile may have been saved half dead.
            self.require_alive().map(drop)
        };
        let saved = save();
        drop(monitor);
        log::phase("saved");
        if !leave_running && saved.is_ok() {
            return draft.commit().map(|()| suspension.discard());
        }
        // It need not wait for the disk.
        saved.and(suspension.resume()).and_then(|()| draft.commit())?;
        if has_files {
            self.record.last_checkpoint = Some(image.to_owned());
            self.dir.save(&self.record)?;
        }
        Ok(())
    }
}
