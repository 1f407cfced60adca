//! `rollback`. The stand-in stays, with its pid, streams, view and namespaces, and gets a new VM.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use pvisor_protocol::{Channel, Namespace, Open};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use super::session::{attach_network, open_session};
use super::{Container, PATIENCE, delete, launch, pod, rootless};
use crate::cgroup::HostLimits;
use crate::error::Context;
use crate::id::random_name;
use crate::monitor::{self, Blueprint, Monitor};
use crate::plan::{egress, namespaces};
use crate::process::ProcessId;
use crate::settings::Settings;
use crate::snapshot::{Checkpoint, Tree, Trees};
use crate::stand_in::Command;
use crate::state::{MONITOR_SOCKET, STAND_IN_SOCKET};
use crate::{Error, Result, Runtime, jail, log, mounting};

const ACTION: &str = "roll the container back";

impl Container {
    /// Returns its memory and its files to the checkpoint in `image`. All that can be checked is, before
    /// anything is touched. It forks, so the caller must have one thread.
    pub fn rollback(&mut self, runtime: &Runtime, image: &Path) -> Result<()> {
        let _lock = self.lock()?;
        let status = self.require_own_vm("rollback")?;
        self.record.require_branching("roll back")?;
        let settings = self.settings(runtime)?;
        let checkpoint = Checkpoint::open(image)?;
        self.check_lineage(&checkpoint)?;
        let saved = checkpoint.trees()?;
        checkpoint.check_memory()?;
        rootless::join_root_of(&self.record)?;
        if self.record.recipe.is_some() {
            // Refreshing takes a mount namespace that we own. If it fails, it must fail now.
            mounting::go_private().and_then(|()| self.refresh_overlays())?;
        }
        log::phase("checked");

        // A guest that does not answer is one more reason to go back.
        let (suspension, _) = self.try_suspend(status, false)?;
        self.check_mounts(&saved)?;
        let mut trees = self.trees()?;
        // The container cannot have changed it.
        let is_read_only = self.dir.config()?.root.is_some_and(|root| root.readonly);
        trees.retain(|_| !is_read_only);
        trees
            .iter()
            .try_for_each(|tree| saved.reversal(tree, false)?.check().map_err(Error::from))?;

        let mut next = Self { dir: self.dir.clone(), record: self.record.clone() };
        next.record.last_checkpoint = Some(image.to_owned());
        let limits = next.replace_vm(&settings, checkpoint, (&saved, &trees)).map_err(|error| {
            let remedy = match self.record.recipe {
                Some(_) => "its stage has what was put back so far",
                None => "`pvisor restore --files` starts it again, from a bundle of its image",
            };
            Error::Reported(format!("{error}. The container has stopped; {remedy}"))
        })?;
        let limited = next.limit_restored(limits);
        suspension.resume()?;
        log::phase("resumed");
        *self = next;
        limited
    }

    fn check_lineage(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.require_shape(self.record.vm)?;
        if checkpoint.inventory.container.guest_name == self.record.guest_name {
            return Ok(());
        }
        let problem = format!(
            "it was taken of another container, whose image and mounts may differ; use one of {} or \
             of a container that it was forked or restored from",
            self.record.id
        );
        Err(Error::file(&checkpoint.dir, problem))
    }

    /// A mount moves with the directory that it is in, and cannot be put back.
    fn check_mounts(&self, saved: &Trees) -> Result<()> {
        let now = self.mount_points()?;
        match saved.circumstances().mount_points.iter().find(|point| !now.contains(point)) {
            None => Ok(()),
            Some(point) => Err(Error::Reported(format!(
                "the mount on {point:?} is no longer there; in the container, move its directory back first"
            ))),
        }
    }

    /// If this fails or we die, the stand-in exits. Returns the limits that the guest has yet to apply.
    fn replace_vm(
        &mut self,
        settings: &Settings,
        checkpoint: Checkpoint,
        (saved, trees): (&Trees, &[Tree]),
    ) -> Result<pvisor_protocol::Limits> {
        let stand_in = self.dir.connect(STAND_IN_SOCKET).map_err(|_| self.not_running())?;
        self.converse(&stand_in, PATIENCE, ACTION, &Command::Replace)?;
        self.record.monitor.iter().try_for_each(|old| delete::end(*old, Duration::ZERO))?;
        self.leave_pool()?;
        for tree in trees {
            saved.reversal(tree, false)?.perform()?;
        }
        self.refresh_overlays()?;
        log::phase("files-reverted");

        let hand = |this: &Self, channel: &Channel| {
            stand_in.send_with(&(), &[channel.as_fd()]).cannot("reach the stand-in")?;
            this.converse(&stand_in, PATIENCE, ACTION, &()).map(drop)
        };
        let monitor = self.launch_monitor(settings, checkpoint)?;
        hand(self, &monitor.channel)?;
        let (session, far_end) = Channel::pair().cannot("create a socket pair")?;
        monitor.connect_guest(far_end)?;
        let (record, name) = (&self.record, self.record.guest_name.clone());
        let limits = pod::fit(self.dir.root(), record, &monitor)?;
        open_session(&session, &monitor, &Open::Rejoin { container: name.clone() }, ACTION)?;
        egress::equip(record, &self.dir.config()?, &monitor)?;
        record.hostname.iter().try_for_each(|it| monitor.rename(name.clone(), it.clone()))?;
        let is_hosts = namespaces::of_process("self")?.get(&Namespace::Net)
            == record.namespaces.get(&Namespace::Net);
        attach_network(record, &monitor, is_hosts, None)?;
        monitor.sync_network(name)?;
        hand(self, &session).map(|()| limits)
    }

    fn launch_monitor(&mut self, settings: &Settings, checkpoint: Checkpoint) -> Result<Monitor> {
        let Self { dir, record } = self;
        let limits = HostLimits::new(record, checkpoint.inventory.ram(), false);
        record.cgroup.limit(&record.id, &limits)?;
        let blueprint = Blueprint::of_checkpoint(settings, checkpoint, random_name()?)
            .with_egress(egress::of_record(record)?);
        record.pool = blueprint.pool();
        let _ = fs::remove_file(dir.path.join(MONITOR_SOCKET));
        let listener = dir.listen(MONITOR_SOCKET)?;
        let (ours, theirs) = Channel::pair().cannot("create a socket pair")?;
        let process = dir.config()?.process.unwrap_or_default();
        let stand_in = record.stand_in.and_then(ProcessId::open);
        let pid = launch::launch(
            |pid| record.cgroup.attach(pid),
            || {
                launch::protect_from_oom(&process);
                if let Some(stand_in) = stand_in.filter(|_| jail::leaves_host_network()) {
                    move_into_thread_name_spaces(stand_in.as_fd(), ThreadNameSpaceType::NETWORK)
                        .cannot("join the container's network namespace")?;
                }
                jail::fork(|| monitor::serve(blueprint, record.id.as_str(), listener, theirs))
            },
        )?;
        record.monitor = Some(ProcessId::of(pid).cannot(format_args!("read /proc/{pid}/stat"))?);
        dir.save(record).map(|()| Monitor::over(ours, Some(dir)))
    }
}
