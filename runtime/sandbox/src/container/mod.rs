//! What can be done to a container.

mod checkpoint;
mod create;
mod delete;
mod events;
mod exec;
mod files;
mod foreground;
pub(crate) mod launch;
mod offload;
mod pod;
mod ps;
mod restore;
mod rollback;
pub(crate) mod rootless;
mod session;
mod suspension;
mod top;

use std::path::Path;
use std::time::Duration;

use pvisor_protocol::{Channel, Reply, Request, run_hooks};
use pvisor_workspace::record::LaterRule;
use serde::Serialize;

pub use self::checkpoint::CheckpointOptions;
pub use self::create::CreateOptions;
pub(crate) use self::create::Staging;
pub(crate) use self::events::CGROUP_FILES;
pub use self::events::{Event, Figures};
pub use self::exec::ExecOptions;
pub use self::foreground::Running;
pub(crate) use self::restore::{Heritage, Start};
pub use self::top::Sandbox;
use crate::error::Context;
use crate::monitor::{Condition, Monitor};
use crate::oci::{self, Resources};
use crate::settings::{self, Settings};
use crate::stand_in::Command;
use crate::state::{self, Record, STAND_IN_SOCKET, StateDir};
use crate::{ContainerId, Error, Result, Runtime, State, Status, log};

/// Longer than a stand-in waits for the guest, so this only runs out if the stand-in is stopped.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long a stand-in gets to take a SIGKILL before it is killed itself.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

pub struct Container {
    pub(crate) dir: StateDir,
    pub(crate) record: Record,
}

/// What `pvisor inspect` reports.
#[derive(Debug, Serialize)]
pub struct Inspection {
    pub id: ContainerId,
    pub status: Status,
    pub pid: i32,
    pub monitor_pid: i32,
    pub engine: &'static str,
    pub vcpus: u32,
    /// The VM's RAM in bytes.
    pub memory: u64,
    /// Every container in the VM.
    pub containers: Vec<ContainerId>,
    /// Absent for a VM that an older release started.
    #[serde(flatten)]
    pub condition: Option<Condition>,
    pub counters: serde_json::Value,
}

impl Runtime {
    pub fn container(&self, id: &ContainerId) -> Result<Container> {
        let dir = StateDir::at(&self.root, id);
        Ok(Container { record: dir.load()?, dir })
    }

    /// Finds a container by its id, or by a prefix that only its id has. Unless a root was chosen,
    /// it also looks among those of Docker and containerd.
    pub fn find(&self, prefix: &ContainerId) -> Result<Container> {
        let mut matches = self.every_dir()?;
        matches.retain(|dir| dir.id.as_str().starts_with(prefix.as_str()));
        if matches.iter().any(|dir| dir.id == *prefix) {
            matches.retain(|dir| dir.id == *prefix);
        }
        match &matches[..] {
            [] => Err(Error::NotFound { id: prefix.clone() }),
            [only] => Ok(Container { record: only.load()?, dir: only.clone() }),
            [first, second, ..] => {
                let (first, second) = (&first.path, &second.path);
                let problem = format!(
                    "{prefix} could be {first:?} or {second:?}; type more of it, or give --root"
                );
                Err(Error::invalid("container id", problem))
            }
        }
    }

    fn every_dir(&self) -> Result<Vec<StateDir>> {
        let mut dirs = StateDir::all(&self.root)?;
        if self.root == state::default_root() {
            // runc's containers are there too.
            let others = state::engine_roots().flat_map(|root| StateDir::all(&root)).flatten();
            dirs.extend(others.filter(|dir| dir.path.join(STAND_IN_SOCKET).exists()));
        }
        Ok(dirs)
    }

    pub fn list(&self) -> Result<Vec<State>> {
        let describe = |dir: StateDir| match dir.load() {
            Ok(record) => Some(State { owner: dir.owner(), ..record.state() }),
            // It is being created or deleted.
            Err(Error::NotFound { .. }) => None,
            Err(error) => {
                log::warn(error);
                None
            }
        };
        Ok(StateDir::all(&self.root)?.into_iter().filter_map(describe).collect())
    }
}

impl Container {
    pub fn state(&self) -> State {
        self.record.state()
    }

    pub fn start(&mut self) -> Result<()> {
        let remedy = "only a container that was just created can start";
        if self.record.status() == Status::Created {
            Monitor::connect(&self.dir)?.sync_network(self.record.guest_name.clone())?;
            log::phase("network-ready");
        }
        let request = if self.record.is_restored {
            Request::Resume { frozen: false }
        } else {
            Request::Start
        };
        self.change_phase("start", Status::Created, Status::Running, remedy, request)?;
        log::phase("started");
        // It may have exited and been deleted already.
        let hooks = self.dir.config().map(|config| oci::runnable(&config.hooks.poststart));
        let state = State { status: Status::Running, ..self.state() };
        if let Err(error) = run_hooks(
            "poststart",
            &hooks.unwrap_or_default(),
            &serde_json::json!(state).to_string(),
        ) {
            log::warn(error);
        }
        Ok(())
    }

    pub fn pause(&mut self) -> Result<()> {
        let remedy = "only a running container can be paused";
        self.change_phase("pause", Status::Running, Status::Paused, remedy, Request::Freeze(true))
    }

    pub fn resume(&mut self) -> Result<()> {
        self.change_phase(
            "resume",
            Status::Paused,
            Status::Running,
            "container not paused",
            Request::Freeze(false),
        )
    }

    /// With `all`, every process of the container gets the signal, and having none is no error.
    pub fn kill(&self, signal: i32, all: bool) -> Result<()> {
        let stand_in = self.record.stand_in.filter(|stand_in| stand_in.is_alive());
        let Some(stand_in) = stand_in else {
            return if all { Ok(()) } else { Err(self.not_running()) };
        };
        let patience = if signal == libc::SIGKILL { KILL_PATIENCE } else { PATIENCE };
        match self.ask_within(patience, "signal the container", Request::Kill { signal, all }) {
            // It was running when we looked, and has gone since.
            Err(Error::NotRunning { .. }) => Ok(()),
            Err(_) if signal == libc::SIGKILL => {
                stand_in.kill();
                Ok(())
            }
            sent => sent.map(drop),
        }
    }

    /// Changes the limits that `change` sets, and keeps the others.
    pub fn update(&mut self, change: &Resources) -> Result<()> {
        let _lock = self.lock()?;
        self.require_alive()?;
        change.check()?;
        let before = self.record.clone();
        self.record.resources = before.resources.updated(change);
        let (vcpus, asked) = (before.vm.vcpus, change.cpus_asked());
        if asked > vcpus.into() {
            log::warn(format_args!(
                "the VM has {vcpus} vCPUs; restart the container to use {asked}"
            ));
        }
        let monitor = Monitor::connect(&self.dir)?;
        let apply = |record: &Record| {
            let limits = pod::fit(self.dir.root(), record, &monitor)?;
            self.ask("update the container", Request::Limit(limits))
        };
        apply(&self.record).inspect_err(|_| drop(apply(&before)))?;
        self.dir.save(&self.record)
    }

    pub(crate) fn change_egress(&mut self, allows: bool, rule: &crate::Rule) -> Result<()> {
        self.require_alive()?;
        if self.record.allow.is_none() {
            return Err(Error::Reported(format!(
                "container {} has no egress policy to change; start it with the annotation \
                 pvisor.allow, or a profile that sets `allow`",
                self.dir.id
            )));
        }
        let _lock = self.lock()?;
        Monitor::connect(&self.dir)?.change_egress(allows, rule.to_string())?;
        // For the VMs that a fork or a rollback makes.
        self.record.later.push(LaterRule { allows, rule: rule.to_string() });
        self.dir.save(&self.record)
    }

    pub fn inspect(&self) -> Result<Inspection> {
        self.require_alive()?;
        let (monitor, state, vm) = (Monitor::connect(&self.dir)?, self.state(), self.record.vm);
        Ok(Inspection {
            id: state.id,
            status: state.status,
            pid: state.pid,
            monitor_pid: self.record.monitor.map_or(0, |monitor| monitor.pid),
            engine: if vm.emulated { "emulated" } else { "kvm" },
            vcpus: vm.vcpus,
            memory: monitor.grow(0)?.ram,
            containers: pod::members(self.dir.root(), &self.record)?
                .into_iter()
                .map(|m| m.id)
                .collect(),
            condition: self.record.wiring.as_ref().map(|_| monitor.condition()).transpose()?,
            counters: monitor.counters()?,
        })
    }

    fn change_phase(
        &mut self,
        action: &'static str,
        from: Status,
        to: Status,
        remedy: &'static str,
        request: Request,
    ) -> Result<()> {
        let _lock = self.lock()?;
        match self.record.status() {
            status if status == from => {}
            Status::Stopped if from != Status::Created => return Err(self.not_running()),
            status => {
                return Err(Error::WrongStatus { action, id: self.dir.id.clone(), status, remedy });
            }
        }
        self.ask(action, request)?;
        self.record.phase = to;
        self.dir.save(&self.record)
    }

    /// Those that it was created with, as far as they are known.
    pub(crate) fn settings(&self, runtime: &Runtime) -> Result<Settings> {
        let file = settings::chosen_file().or(self.record.settings_file.clone());
        let files = file.map_or_else(settings::files, |only| vec![only]);
        let mut settings = Settings::load_from(&files, self.record.profile_or(runtime).as_deref())?;
        settings.shrink_by(&self.record.annotations).map(|()| settings)
    }

    /// Takes the lock, and reads the record again under it.
    pub(crate) fn lock(&mut self) -> Result<std::fs::File> {
        let lock = self.dir.lock()?;
        self.record = self.dir.load()?;
        Ok(lock)
    }

    fn not_running(&self) -> Error {
        Error::NotRunning { id: self.dir.id.clone() }
    }

    pub(crate) fn require_alive(&self) -> Result<Status> {
        match self.record.status() {
            Status::Stopped => Err(self.not_running()),
            Status::Creating => {
                let (id, status) = (self.dir.id.clone(), Status::Creating);
                Err(Error::WrongStatus {
                    action: "use",
                    id,
                    status,
                    remedy: "wait for `create` to return",
                })
            }
            status => self.record.require_protocol().map(|()| status),
        }
    }

    fn ask(&self, action: &'static str, request: Request) -> Result<Reply> {
        self.ask_within(PATIENCE, action, request)
    }

    fn ask_within(&self, limit: Duration, action: &'static str, request: Request) -> Result<Reply> {
        self.record.require_protocol()?;
        let stand_in = self.dir.connect(STAND_IN_SOCKET).map_err(|_| self.not_running())?;
        self.converse(&stand_in, limit, action, &Command::Guest(request))
    }

    /// Sends a message that the stand-in answers with the guest's reply.
    fn converse(
        &self,
        stand_in: &Channel,
        limit: Duration,
        action: &'static str,
        message: &impl Serialize,
    ) -> Result<Reply> {
        let sent = stand_in.set_timeout(Some(limit)).and_then(|()| stand_in.send(message));
        let answer = sent.and_then(|()| stand_in.recv::<Result<Reply, String>>());
        match answer {
            Ok(Err(reason)) if reason == pvisor_protocol::NOT_RUNNING => Err(self.not_running()),
            Ok(answer) => answer.map_err(|reason| Error::Guest { action, reason }),
            Err(error) if error.kind() == std::io::ErrorKind::TimedOut => {
                Err(error).cannot(format_args!("reach the stand-in of container {}", self.dir.id))
            }
            Err(_) => Err(self.not_running()),
        }
    }
}

fn write_pid_file(path: Option<&Path>, pid: i32) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    crate::paths::write_atomically(path, pid.to_string().as_bytes())
        .cannot(format_args!("write the pid file {path:?}"))
}
