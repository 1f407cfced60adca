//! `create`. The VM boots while the host builds the view, runs hooks and compiles seccomp.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use pvisor_protocol::{Channel, Namespace, Open, ProcessPlan, run_hooks};

use super::launch::{self, await_report};
use super::restore::{Restoration, Start};
use super::session::{attach_network, open_session};
use super::{Container, pod, rootless, write_pid_file};
use crate::cgroup::{HostCgroup, HostLimits};
use crate::error::Context;
use crate::id::random_name;
use crate::monitor::{self, Blueprint, Monitor};
use crate::plan::guest::{self, Groundwork};
use crate::plan::{self, Plan, egress, namespaces, seccomp};
use crate::process::ProcessId;
use crate::settings::{self, Settings};
use crate::staged::Recipe;
use crate::stand_in::{Equipment, HostStdio, OomReporter, Placement, stand_in_main};
use crate::state::{self, MONITOR_SOCKET, Record, STAND_IN_SOCKET, StateDir, Wiring};
use crate::{
    ContainerId, Error, Result, Runtime, Status, StdioOptions, jail, log, oci, reboot, sys,
};

#[derive(Clone, Debug)]
pub struct CreateOptions {
    pub bundle: PathBuf,
    pub pid_file: Option<PathBuf>,
    pub stdio: StdioOptions,
    /// The caller is pVisor's shim. It reports OOM kills itself, and the annotations about a
    /// Kubernetes pod are containerd's, not an image's.
    pub for_shim: bool,
}

/// What `pvisor sandbox` adds to its bundle.
pub struct Staging {
    pub recipe: Recipe,
    pub lifeline: OwnedFd,
}

/// A container on its way to existing.
struct Creation<'a> {
    plan: &'a Plan,
    container: Container,
    /// Absent when it joins a VM that runs already.
    blueprint: Option<Blueprint>,
    restoration: Option<Restoration>,
    /// Whether `poststop` hooks may have something to undo.
    ran_hooks: bool,
}

/// Our ends of the connections that the stand-in takes over.
struct Lines {
    stand_in: Channel,
    monitor: Monitor,
    session: Channel,
    /// The other end of `session`, for the monitor to join to the guest.
    far_end: Channel,
}

impl Runtime {
    /// Creates a container whose process waits for [`Container::start`]. A failure leaves nothing.
    pub fn create(&self, id: &ContainerId, options: &CreateOptions) -> Result<Container> {
        self.create_from(id, options, Start::Fresh, None)
    }

    /// The same from the checkpoint in `image`, whose processes then wait to go on.
    pub fn restore(
        &self,
        id: &ContainerId,
        options: &CreateOptions,
        image: &Path,
    ) -> Result<Container> {
        self.create_from(id, options, Start::Restore { image, with_files: false }, None)
    }

    /// The same, once the bundle's rootfs has been given the checkpoint's files.
    pub fn restore_with_files(
        &self,
        id: &ContainerId,
        options: &CreateOptions,
        image: &Path,
    ) -> Result<Container> {
        self.create_from(id, options, Start::Restore { image, with_files: true }, None)
    }

    pub(crate) fn create_from(
        &self,
        id: &ContainerId,
        options: &CreateOptions,
        start: Start<'_>,
        staging: Option<Staging>,
    ) -> Result<Container> {
        let mut plan = Plan::new(&options.bundle, &self.root, options.for_shim)?;
        let mut settings = Settings::load(self.profile.as_deref())?;
        settings.shrink_by(&plan.config.annotations)?;
        let cgroup = match plan.namespaces.companion.as_ref().filter(|_| plan.joins_sandbox) {
            // The kubelet would take a cgroup's figures, which are a stand-in's, over the guest's.
            Some(sandbox) => sandbox.cgroup.borrow(),
            None => HostCgroup::locate(self.cgroup_driver, &plan.config.linux.cgroups_path, id)?,
        };
        let mut resources = plan.config.linux.resources.clone();
        if let Some(pod) = &plan.pod_resources {
            resources.cpu.shares = pod.cpu.shares;
        }
        let dir = StateDir::at(&self.root, id);
        if dir.path.exists() {
            return Err(Error::Exists { id: id.clone() });
        }
        let (mut stdio, mut guest_stdio) = HostStdio::open(&plan.process, &options.stdio)?;
        let (recipe, lifeline) = staging.map(|it| (it.recipe, it.lifeline)).unzip();
        if let Some((Recipe { trees, .. }, lifeline)) = recipe.as_ref().zip(lifeline) {
            plan.is_staged = true;
            for mount in &mut plan.mounts {
                mount.is_private = trees.iter().any(|tree| tree.path == mount.destination);
            }
            stdio.add_lifeline(&mut guest_stdio, lifeline)?;
        }
        let mut egress = egress::plan(&mut plan, &settings)?;
        let mut process = plan::process::first(&plan.process, guest_stdio)?;
        let (companion, mut guest_name) = (plan.namespaces.companion.as_ref(), random_name()?);
        let (mut restoration, member) = (None, guest_name.clone());
        let wanted = plan.pod_resources.as_ref().unwrap_or(&plan.config.linux.resources);
        let ceiling = cgroup.inherited_memory_limit(id);
        let bundle = (id, &plan, wanted.shape(&settings, false, ceiling));
        let saved = Restoration::open(start, bundle, &settings, member.clone())?;
        let (blueprint, vm) = match (saved, companion) {
            (Some((blueprint, saved)), _) => {
                stdio.refit(&process.stdio.descriptors, &saved.wiring.descriptors)?;
                process.stdio.descriptors.clone_from(&saved.wiring.descriptors);
                guest_name.clone_from(&saved.guest_name);
                if let Some((parent, _)) = &saved.family {
                    egress = egress::of_record(parent)?.or(egress);
                }
                restoration = Some(saved);
                let shape = blueprint.shape;
                (Some(blueprint), shape)
            }
            (None, Some(companion)) => (None, companion.require_protocol().map(|()| companion.vm)?),
            (None, None) => {
                let blueprint =
                    Blueprint::new(&settings, self.guest_init, wanted, ceiling, member)?;
                let shape = blueprint.shape;
                (Some(blueprint.with_template(&settings)), shape)
            }
        };
        let allow = egress::written(&plan, egress.as_deref())?;
        let blueprint = blueprint.map(|blueprint| blueprint.with_egress(egress));
        let can_branch = companion.is_none_or(|companion| companion.can_branch);
        let is_recent = companion.is_none_or(|companion| companion.wiring.is_some());
        let wiring = Wiring { descriptors: process.stdio.descriptors.clone(), exports: Vec::new() };
        let pool = match &blueprint {
            Some(blueprint) => blueprint.pool(),
            None => companion.and_then(|companion| companion.pool.clone()),
        };
        rootless::become_root(&mut plan)?;
        let mut record = Record {
            format: state::FORMAT,
            protocol: pvisor_protocol::VERSION,
            id: id.clone(),
            bundle: plan.bundle.clone(),
            rootfs: plan.rootfs.clone(),
            created: humantime::format_rfc3339_nanos(SystemTime::now()).to_string(),
            annotations: plan.config.annotations.clone(),
            phase: Status::Creating,
            creator: ProcessId::of(std::process::id() as i32).cannot("read /proc/self/stat")?,
            stand_in: None,
            monitor: plan.namespaces.companion.as_ref().and_then(|companion| companion.monitor),
            holds_vm: blueprint.is_some(),
            vm,
            default_memory: settings.memory,
            guest_name,
            namespaces: Default::default(),
            cgroup,
            resources,
            is_sandbox: plan.pod_resources.is_some(),
            wiring: is_recent.then_some(wiring),
            is_restored: false,
            pool,
            allow,
            later: Vec::new(),
            can_branch,
            is_shims: options.for_shim,
            profile: self.profile.clone(),
            hostname: None,
            last_checkpoint: None,
            branch: None,
            recipe,
            boot: Some(reboot::boot_id()?.into()),
            settings_file: settings::chosen_file().filter(|_| options.for_shim),
        };
        restoration.iter().for_each(|saved| saved.fill_in(&mut record));
        reboot::sweep(&settings.offload.store_dir);
        dir.claim()?;
        log::phase("planned");

        let mut creation = Creation {
            plan: &plan,
            container: Container { dir, record },
            blueprint,
            restoration,
            ran_hooks: false,
        };
        match creation.run(stdio, process, options) {
            Ok(()) => Ok(creation.container),
            Err(error) => Err(match creation.container.destroy(creation.ran_hooks) {
                Ok(()) => error,
                Err(also) => {
                    Error::Reported(format!("{error}; then cleaning up failed too: {also}"))
                }
            }),
        }
    }
}

impl Creation<'_> {
    fn run(
        &mut self,
        stdio: HostStdio,
        process: ProcessPlan,
        options: &CreateOptions,
    ) -> Result<()> {
        let plan = self.plan;
        self.container.dir.keep_config(&plan.text)?;
        self.container.dir.save(&self.container.record)?;
        self.restoration.iter().try_for_each(|saved| saved.bring_files(&plan.rootfs))?;
        let Lines { stand_in, monitor, session, far_end } = self.launch(stdio, options.for_shim)?;
        log::phase("launched");

        let profile = plan.config.linux.seccomp.as_ref().filter(|_| self.restoration.is_none());
        let seccomp = profile.map(seccomp::compile).transpose()?.flatten();
        await_report::<()>(&stand_in, "stand-in")?;
        let Container { dir, record } = &mut self.container;
        let (hooks, state) = (&plan.config.hooks, record.hook_state());
        self.ran_hooks = true;
        for (stage, hooks) in
            [("prestart", &hooks.prestart), ("createRuntime", &hooks.create_runtime)]
        {
            run_hooks(stage, &oci::runnable(hooks), &state).map_err(Error::Reported)?;
        }
        let _ = stand_in.send(&state);
        let placements: Vec<Placement> = await_report(&stand_in, "stand-in")?;
        log::phase("view-exported");

        monitor.connect_guest(far_end)?;
        log::phase("guest-booted");
        let limits = pod::fit(dir.root(), record, &monitor)?;
        if let Some(wiring) = &mut record.wiring {
            let mounts = plan.mounts.iter().zip(&placements);
            wiring.exports = mounts
                .filter_map(|(mount, placed)| {
                    Some((mount.destination.clone(), placed.export.clone()?))
                })
                .collect();
        }
        let new_limits = record.is_restored.then(|| limits.clone());
        let request = if record.is_restored {
            Open::Rejoin { container: record.guest_name.clone() }
        } else {
            let groundwork =
                Groundwork { record, placements: &placements, process, seccomp, limits };
            Open::Container(Box::new(guest::container_plan(plan, groundwork)))
        };
        open_session(&session, &monitor, &request, "start container process")?;
        egress::equip(record, &plan.config, &monitor)?;
        if let Some(name) = &record.hostname {
            monitor.rename(record.guest_name.clone(), name.clone())?;
        }
        if !record.is_sandbox || !plan.config.annotations.contains_key(plan::CHECKPOINT) {
            let namespaces = &plan.namespaces;
            let is_hosts = matches!(namespaces.sources[&Namespace::Net], namespaces::Source::Host);
            let joined = namespaces.joins.iter().find(|(kind, _)| *kind == Namespace::Net);
            attach_network(record, &monitor, is_hosts, joined.map(|(_, name)| name.clone()))?;
        }
        if plan.joins_sandbox {
            pod::share_oom_score(dir.root(), record)?;
        }
        log::phase("container-created");

        write_pid_file(options.pid_file.as_deref(), record.state().pid)?;
        let _lock = dir.lock()?;
        // A companion that was deleted meanwhile may have left us the VM.
        record.holds_vm = dir.load()?.holds_vm;
        record.phase = Status::Created;
        dir.save(record)?;
        stand_in.send(&()).cannot("hand over to the stand-in")?;
        new_limits.map_or(Ok(()), |limits| self.container.limit_restored(limits))
    }

    fn launch(&mut self, stdio: HostStdio, for_shim: bool) -> Result<Lines> {
        let (plan, Container { dir, record }) = (self.plan, &mut self.container);
        let pair = || Channel::pair().cannot("create a socket pair");
        let (monitor, new_vm) = match (self.blueprint.take(), &plan.namespaces.companion) {
            (Some(blueprint), _) => {
                let (ours, theirs) = pair()?;
                (
                    Monitor::over(ours, Some(dir)),
                    Some((blueprint, dir.listen(MONITOR_SOCKET)?, theirs)),
                )
            }
            (None, companion) => {
                companion
                    .iter()
                    .try_for_each(|c| dir.share_monitor_of(&StateDir::at(dir.root(), &c.id)))?;
                (Monitor::connect(dir)?, None)
            }
        };
        let ((session, far_end), (stand_in, creator)) = (pair()?, pair()?);
        let equipment = Equipment::sharing(&session, &monitor, stdio)?;
        let listener = dir.listen(STAND_IN_SOCKET)?;

        // The limits on CPU time wait until the guest has booted.
        let ram = self.restoration.as_ref().map_or(record.vm.boot_memory, |saved| saved.ram);
        let limits = HostLimits::new(record, ram, false);
        let names = self.restoration.as_ref().map(|saved| saved.export_names.clone());
        let (id, name) = (record.id.clone(), record.guest_name.clone());
        let place = |pid| {
            // Saved even after a failure: the record must name all that may have been made.
            let made = record.cgroup.create(pid, &id, &limits);
            dir.save(record).and(made)
        };
        let (monitor_pid, stand_in_pid): (Option<i32>, i32) = launch::launch(place, || {
            launch::protect_from_oom(&plan.process);
            let is_first = |kind| kind == Namespace::Net && jail::leaves_host_network();
            launch::enter(&plan.namespaces, is_first)?;
            let monitor = new_vm.map(|(blueprint, listener, first_client)| {
                jail::fork(|| monitor::serve(blueprint, id.as_str(), listener, first_client))
            });
            let monitor = monitor.transpose()?;
            let oom = if for_shim { Default::default() } else { OomReporter::new(&dir.load()?) };
            launch::enter(&plan.namespaces, |kind| !is_first(kind))?;
            let stand_in =
                sys::fork(|| stand_in_main(plan, &name, names, equipment, &creator, listener, oom));
            Ok((monitor, stand_in.cannot("fork the stand-in")?.as_raw_pid()))
        })?;

        // They are our children by now, so their pids are theirs until we reap them.
        let identify = |pid| ProcessId::of(pid).cannot(format_args!("read /proc/{pid}/stat"));
        record.monitor = monitor_pid.map(identify).transpose()?.or(record.monitor);
        record.stand_in = Some(identify(stand_in_pid)?);
        drop(creator);
        record.namespaces = match namespaces::of_process(stand_in_pid) {
            Ok(namespaces) => namespaces,
            Err(error) => {
                return Err(await_report::<()>(&stand_in, "stand-in").err().unwrap_or(error));
            }
        };
        dir.save(record)?;
        Ok(Lines { stand_in, monitor, session, far_end })
    }
}
