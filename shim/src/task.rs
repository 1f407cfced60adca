//! A container with its processes, and the events of their lives.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use containerd_shim::api::{CreateTaskRequest, DeleteResponse, Status};
use containerd_shim::monitor::wait_pid;
use containerd_shim::protos::events::task::{
    TaskCheckpointed, TaskCreate, TaskDelete, TaskExecAdded, TaskExecStarted, TaskExit, TaskIO,
    TaskOOM, TaskPaused, TaskResumed, TaskStart,
};
use containerd_shim::protos::protobuf::well_known_types::timestamp::Timestamp;
use containerd_shim::protos::shim::oci::CheckpointOptions;
use containerd_shim::{Error, Result};

use crate::events::Events;
use crate::process::{Process, finished};
use crate::pvisor::{Child, Pvisor};
use crate::stdio::{Names, Streams};
use crate::{Context, lock, rootfs};

/// How long a container's exit waits for those of its execs, which clients expect first.
const EXEC_PATIENCE: Duration = Duration::from_secs(5);
/// The guest says when there was an OOM kill, so how often containerd is told has a limit.
const OOM_INTERVAL: Duration = Duration::from_secs(1);
/// The exit status of a container that could not be restored, as of one whose VM has died.
const NOT_RESTORED: u32 = 255;

pub struct Task {
    id: String,
    namespace: String,
    pub pvisor: Pvisor,
    pub init: Arc<Process>,
    execs: Mutex<HashMap<String, Arc<Process>>>,
    /// The checkpoint that `start` will restore. Until then there is no container and no pid.
    to_restore: Mutex<Option<PathBuf>>,
    events: Events,
}

impl Task {
    /// A failure leaves nothing.
    pub fn create(
        request: &CreateTaskRequest,
        settings: Option<&Path>,
        namespace: &str,
        events: &Events,
    ) -> Result<Arc<Self>> {
        let CreateTaskRequest { id, bundle, rootfs, stdin, stdout, stderr, terminal, .. } =
            request.clone();
        let names = Names { stdin, stdout, stderr, terminal };
        let checkpoint = request.checkpoint.clone();
        let to_restore = (!checkpoint.is_empty()).then(|| directory(&checkpoint)).transpose()?;
        let task = Arc::new(Self {
            pvisor: Pvisor::new(namespace, &id, Path::new(&bundle))?.with_settings(settings),
            id,
            namespace: namespace.to_owned(),
            init: Arc::new(Process::new(String::new(), names.clone(), Vec::new())),
            execs: Mutex::default(),
            to_restore: Mutex::new(to_restore),
            events: events.clone(),
        });
        let turn = task.init.turn();
        let created = rootfs::mount(task.pvisor.bundle(), &rootfs).and_then(|()| {
            if !checkpoint.is_empty() {
                return Ok(());
            }
            let child = task.launch(&task.init, |wiring| task.pvisor.create(wiring))?;
            task.follow(&task.init, child).inspect_err(|_| drop(task.pvisor.delete()))
        });
        if let Err(error) = created {
            rootfs::unmount(task.pvisor.bundle()).unwrap_or_else(|also| log::error!("{also}"));
            return Err(error);
        }
        let Names { stdin, stdout, stderr, terminal } = names;
        events.publish(TaskCreate {
            container_id: task.id.clone(),
            bundle,
            rootfs,
            checkpoint,
            io: Some(TaskIO { stdin, stdout, stderr, terminal, ..Default::default() }).into(),
            pid: task.init.pid(),
            ..Default::default()
        });
        drop(turn);
        Ok(task)
    }

    /// The empty `exec_id` is the container's first process.
    pub fn process(&self, exec_id: &str) -> Result<Arc<Process>> {
        if exec_id.is_empty() {
            return Ok(self.init.clone());
        }
        let found = lock(&self.execs).get(exec_id).cloned();
        found.ok_or_else(|| {
            Error::NotFoundError(format!("container {} has no exec {exec_id:?}", self.id))
        })
    }

    /// Returns false if the id is taken.
    pub fn add_exec(&self, exec_id: &str, names: Names, specification: Vec<u8>) -> Result<bool> {
        self.init.require("exec beside", &[Status::CREATED, Status::RUNNING])?;
        let mut execs = lock(&self.execs);
        if exec_id.is_empty() || execs.contains_key(exec_id) {
            return Ok(false);
        }
        let (container_id, exec_id) = (self.id.clone(), exec_id.to_owned());
        let process = Process::new(exec_id.clone(), names, specification);
        execs.insert(exec_id.clone(), Arc::new(process));
        self.events.publish(TaskExecAdded { container_id, exec_id, ..Default::default() });
        Ok(true)
    }

    pub fn start(self: &Arc<Self>, process: &Arc<Process>) -> Result<()> {
        let _turn = process.turn();
        process.require("start", &[Status::CREATED])?;
        let (container_id, exec_id) = (self.id.clone(), process.exec_id.clone());
        if exec_id.is_empty() {
            let checkpoint = lock(&self.to_restore).take();
            checkpoint.map_or_else(|| self.pvisor.start(), |from| self.restore(&from))?;
            process.set_status(Status::RUNNING);
            self.events.publish(TaskStart {
                container_id,
                pid: process.pid(),
                ..Default::default()
            });
            return Ok(());
        }
        let started =
            self.launch(process, |wiring| self.pvisor.exec(&process.specification, wiring));
        let child = started.inspect_err(|_| drop(process.retire()))?;
        process.set_status(Status::RUNNING);
        self.follow(process, child).inspect_err(|_| drop(process.signal(libc::SIGKILL)))?;
        let pid = process.pid();
        self.events.publish(TaskExecStarted { container_id, exec_id, pid, ..Default::default() });
        Ok(())
    }

    /// A failure stops the task, because clients delete no other.
    fn restore(self: &Arc<Self>, checkpoint: &Path) -> Result<()> {
        let restored = self.launch(&self.init, |wiring| self.pvisor.restore(checkpoint, wiring));
        let followed = restored.and_then(|child| {
            self.init.set_status(Status::RUNNING);
            self.follow(&self.init, child).inspect_err(|_| drop(self.pvisor.delete()))
        });
        followed.inspect_err(|_| self.init.set_exited(NOT_RESTORED, Timestamp::now()))
    }

    /// Stops a task that has yet to be restored. Returns false for any other.
    fn abandon_restore(&self, exit_status: u32) -> bool {
        // No other task has to wait for the turn, which a checkpoint can hold for long.
        if self.init.pid() != 0 {
            return false;
        }
        let _turn = self.init.turn();
        let was_waiting = lock(&self.to_restore).take().is_some();
        if was_waiting {
            self.publish_exit(&self.init, self.id.clone(), exit_status, Timestamp::now());
        }
        was_waiting
    }

    pub fn checkpoint(&self, path: &str, options: &CheckpointOptions) -> Result<()> {
        let _turn = self.init.turn();
        self.init.require("checkpoint", &[Status::RUNNING, Status::PAUSED])?;
        self.pvisor.checkpoint(&directory(path)?, options)?;
        self.events.publish(TaskCheckpointed {
            container_id: self.id.clone(),
            checkpoint: path.to_owned(),
            ..Default::default()
        });
        Ok(())
    }

    pub fn kill(&self, process: &Process, signal: u32, all: bool) -> Result<()> {
        let valid = i32::try_from(signal).ok().filter(|n| (1..=libc::SIGRTMAX()).contains(n));
        let signal =
            valid.ok_or_else(|| Error::InvalidArgument(format!("{signal} is not a signal")))?;
        if !process.exec_id.is_empty() {
            return process.signal(signal);
        }
        if self.abandon_restore(128 + signal as u32) {
            return Ok(());
        }
        if process.status() == Status::STOPPED {
            return Err(finished());
        }
        self.pvisor.ask(|container| container.kill(signal, all)).map_err(|error| match error {
            Error::NotFoundError(_) => finished(),
            other => other,
        })
    }

    pub fn pause(&self) -> Result<()> {
        let _turn = self.init.turn();
        self.pvisor.ask(|container| container.pause())?;
        self.init.set_status(Status::PAUSED);
        self.events.publish(TaskPaused { container_id: self.id.clone(), ..Default::default() });
        Ok(())
    }

    pub fn resume(&self) -> Result<()> {
        let _turn = self.init.turn();
        self.pvisor.ask(|container| container.resume())?;
        self.init.set_status(Status::RUNNING);
        self.events.publish(TaskResumed { container_id: self.id.clone(), ..Default::default() });
        Ok(())
    }

    pub fn delete_exec(&self, process: &Process) -> Result<DeleteResponse> {
        let _turn = process.turn();
        process.require("delete", &[Status::CREATED, Status::STOPPED])?;
        lock(&self.execs).remove(&process.exec_id);
        Ok(process.retire())
    }

    pub fn delete(&self) -> Result<DeleteResponse> {
        self.abandon_restore(0);
        self.init.require("delete", &[Status::CREATED, Status::STOPPED])?;
        self.pvisor.delete()?;
        let _ = self.init.exited.recv();
        self.pvisor.relay_log();
        rootfs::unmount(self.pvisor.bundle())?;
        let execs = std::mem::take(&mut *lock(&self.execs));
        execs.values().for_each(|process| drop(process.retire()));
        let _turn = self.init.turn();
        let ending = self.init.retire();
        self.events.publish(TaskDelete {
            container_id: self.id.clone(),
            pid: ending.pid,
            exit_status: ending.exit_status,
            exited_at: ending.exited_at.clone(),
            ..Default::default()
        });
        Ok(ending)
    }

    fn launch(
        &self,
        process: &Process,
        spawn: impl FnOnce(crate::stdio::Wiring) -> Result<Child>,
    ) -> Result<Child> {
        let (streams, wiring) =
            Streams::open(&process.names, self.pvisor.bundle(), &self.namespace, &self.id)?;
        let child = spawn(wiring)?;
        process.set_pid(child.pid);
        *lock(&process.streams) = streams;
        Ok(child)
    }

    /// Connects a new process's streams, and reports its exit when that comes.
    fn follow(self: &Arc<Self>, process: &Arc<Process>, child: Child) -> Result<()> {
        let is_init = process.exec_id.is_empty();
        let oom_kills = match is_init.then(|| self.pvisor.ask(|c| c.oom_kills())).transpose() {
            // A restored container may have exited already.
            Err(error) if process.status() == Status::RUNNING => {
                log::warn!("{}: cannot watch for OOM kills: {error}", self.id);
                None
            }
            asked => asked?,
        };
        let (task, followed) = (self.clone(), process.clone());
        let follow = move || {
            // Both end with the stand-in. Until then, the exits of all other children have to be read.
            let status = thread::scope(|scope| {
                let report = |kills| {
                    thread::Builder::new().spawn_scoped(scope, || task.report_oom_kills(kills))
                };
                if let Some(Err(error)) = oom_kills.map(report) {
                    log::warn!("{}: cannot watch for OOM kills: {error}", task.id);
                }
                wait_pid(child.pid as i32, child.exits) as u32
            });
            task.report_exit(&followed, status);
        };
        thread::Builder::new().spawn(follow).cannot("start a thread")?;
        lock(&process.streams).connect(&process.names)
    }

    fn report_oom_kills(&self, kills: impl Iterator<Item = ()>) {
        let mut last: Option<Instant> = None;
        for () in kills {
            if last.is_none_or(|last| last.elapsed() > OOM_INTERVAL) {
                self.events
                    .publish(TaskOOM { container_id: self.id.clone(), ..Default::default() });
                // Kubernetes reads the reason for an exit as soon as `Wait` returns.
                self.events.flush();
                last = Some(Instant::now());
            }
        }
    }

    fn report_exit(&self, process: &Process, exit_status: u32) {
        let at = Timestamp::now();
        let id = match process.exec_id.as_str() {
            "" => {
                self.await_execs();
                self.pvisor.relay_log();
                self.id.clone()
            }
            exec_id => exec_id.to_owned(),
        };
        let _turn = process.turn();
        self.publish_exit(process, id, exit_status, at);
    }

    fn publish_exit(&self, process: &Process, id: String, exit_status: u32, at: Timestamp) {
        self.events.publish(TaskExit {
            container_id: self.id.clone(),
            id,
            pid: process.pid(),
            exit_status,
            exited_at: Some(at.clone()).into(),
            ..Default::default()
        });
        process.set_exited(exit_status, at);
    }

    fn await_execs(&self) {
        let deadline = Instant::now() + EXEC_PATIENCE;
        let execs: Vec<_> = lock(&self.execs).values().cloned().collect();
        for exec in execs {
            // One that is being started has the turn.
            drop(exec.turn());
            if exec.status() == Status::RUNNING {
                let _ = exec.exited.recv_deadline(deadline);
            }
        }
    }
}

/// A checkpoint's directory. A relative one would be taken to be in the bundle.
fn directory(path: &str) -> Result<PathBuf> {
    let problem = || format!("the checkpoint directory {path:?} must be an absolute path");
    let absolute = Some(PathBuf::from(path)).filter(|path| path.is_absolute());
    absolute.ok_or_else(|| Error::InvalidArgument(problem()))
}
