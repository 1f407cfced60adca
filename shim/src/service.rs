//! containerd's task API.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use containerd_shim::api::{self, Empty};
use containerd_shim::protos::api::ProcessInfo;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::protobuf::{Message, UnknownValueRef};
use containerd_shim::protos::shim::oci::CheckpointOptions;
use containerd_shim::protos::ttrpc::{self, Code};
use containerd_shim::{Error, ExitSignal, Result, TtrpcContext, TtrpcResult, util};
use crossbeam_channel::TryRecvError;

use crate::events::Events;
use crate::process::Process;
use crate::stdio::Names;
use crate::task::Task;
use crate::{lock, metrics};

pub struct Service {
    namespace: String,
    /// A container that is being created has its id here, and no task yet.
    tasks: Mutex<HashMap<String, Option<Arc<Task>>>>,
    events: Events,
    exit: Arc<ExitSignal>,
    /// containerd has asked the shim to go, and will not ask again for a `create` that it gave up on.
    dismissed: AtomicBool,
}

impl Service {
    pub fn new(namespace: String, events: Events, exit: Arc<ExitSignal>) -> Self {
        Self { namespace, tasks: Mutex::default(), events, exit, dismissed: false.into() }
    }

    fn exit_if_dismissed(&self) {
        let tasks = lock(&self.tasks);
        if tasks.is_empty() && self.dismissed.load(Ordering::SeqCst) {
            self.events.flush();
            self.exit.signal();
        }
    }

    fn with_task<T>(&self, id: &str, act: impl FnOnce(&Arc<Task>) -> Result<T>) -> TtrpcResult<T> {
        let task = lock(&self.tasks).get(id).cloned().flatten();
        let task =
            task.ok_or_else(|| Error::NotFoundError(format!("container {id:?} does not exist")));
        task.and_then(|task| act(&task)).map_err(to_status)
    }

    fn with_process<T>(
        &self,
        id: &str,
        exec_id: &str,
        act: impl FnOnce(&Arc<Task>, &Arc<Process>) -> Result<T>,
    ) -> TtrpcResult<T> {
        self.with_task(id, |task| act(task, &task.process(exec_id)?))
    }
}

impl containerd_shim::Task for Service {
    fn create(
        &self,
        context: &TtrpcContext,
        request: api::CreateTaskRequest,
    ) -> TtrpcResult<api::CreateTaskResponse> {
        let settings = settings_in(&request.options).map_err(to_status)?;
        match lock(&self.tasks).entry(request.id.clone()) {
            std::collections::hash_map::Entry::Vacant(place) => _ = place.insert(None),
            _ => return Err(taken("container", &request.id)),
        }
        let created = Task::create(&request, settings.as_deref(), &self.namespace, &self.events);
        let task = created.map_err(to_status).and_then(|task| match context.cancel_rx.try_recv() {
            Err(TryRecvError::Empty) => Ok(task),
            _ => {
                task.delete().map_err(to_status)?;
                Err(status(Code::CANCELLED, "containerd has gone"))
            }
        });
        let task = task.inspect_err(|_| {
            lock(&self.tasks).remove(&request.id);
            self.exit_if_dismissed();
        })?;
        let pid = task.init.pid();
        lock(&self.tasks).insert(request.id, Some(task));
        Ok(api::CreateTaskResponse { pid, ..Default::default() })
    }

    fn start(
        &self,
        _: &TtrpcContext,
        request: api::StartRequest,
    ) -> TtrpcResult<api::StartResponse> {
        self.with_process(&request.id, &request.exec_id, |task, process| {
            task.start(process)?;
            Ok(api::StartResponse { pid: process.pid(), ..Default::default() })
        })
    }

    fn exec(&self, _: &TtrpcContext, request: api::ExecProcessRequest) -> TtrpcResult<Empty> {
        let api::ExecProcessRequest { id, exec_id, stdin, stdout, stderr, terminal, spec, .. } =
            request;
        let names = Names { stdin, stdout, stderr, terminal };
        match self.with_task(&id, |task| task.add_exec(&exec_id, names, spec.value.clone()))? {
            true => Ok(Empty::new()),
            false => Err(taken("exec", &exec_id)),
        }
    }

    fn state(
        &self,
        _: &TtrpcContext,
        request: api::StateRequest,
    ) -> TtrpcResult<api::StateResponse> {
        self.with_process(&request.id, &request.exec_id, |task, process| {
            let id = if request.exec_id.is_empty() { &request.id } else { &request.exec_id };
            let bundle = task.pvisor.bundle().to_string_lossy().into_owned();
            Ok(api::StateResponse { id: id.clone(), bundle, ..process.state() })
        })
    }

    fn wait(
        &self,
        context: &TtrpcContext,
        request: api::WaitRequest,
    ) -> TtrpcResult<api::WaitResponse> {
        let process = self.with_task(&request.id, |task| task.process(&request.exec_id))?;
        crossbeam_channel::select! {
            recv(process.exited) -> _ => {}
            recv(context.cancel_rx) -> _ => return Err(status(Code::CANCELLED, "containerd has gone")),
        }
        let api::StateResponse { exit_status, exited_at, .. } = process.state();
        Ok(api::WaitResponse { exit_status, exited_at, ..Default::default() })
    }

    fn kill(&self, _: &TtrpcContext, request: api::KillRequest) -> TtrpcResult<Empty> {
        self.with_process(&request.id, &request.exec_id, |task, process| {
            task.kill(process, request.signal, request.all).map(|()| Empty::new())
        })
    }

    fn delete(
        &self,
        _: &TtrpcContext,
        request: api::DeleteRequest,
    ) -> TtrpcResult<api::DeleteResponse> {
        self.with_process(&request.id, &request.exec_id, |task, process| {
            if !request.exec_id.is_empty() {
                return task.delete_exec(process);
            }
            task.delete().inspect(|_| drop(lock(&self.tasks).remove(&request.id)))
        })
    }

    fn resize_pty(&self, _: &TtrpcContext, request: api::ResizePtyRequest) -> TtrpcResult<Empty> {
        self.with_process(&request.id, &request.exec_id, |_, process| {
            // One that is being started gets its terminal first.
            let _turn = process.turn();
            lock(&process.streams).resize(request.width, request.height).map(|()| Empty::new())
        })
    }

    fn close_io(&self, _: &TtrpcContext, request: api::CloseIORequest) -> TtrpcResult<Empty> {
        self.with_process(&request.id, &request.exec_id, |_, process| {
            let _turn = process.turn();
            if request.stdin {
                lock(&process.streams).close_input();
            }
            Ok(Empty::new())
        })
    }

    fn pause(&self, _: &TtrpcContext, request: api::PauseRequest) -> TtrpcResult<Empty> {
        self.with_task(&request.id, |task| task.pause().map(|()| Empty::new()))
    }

    fn resume(&self, _: &TtrpcContext, request: api::ResumeRequest) -> TtrpcResult<Empty> {
        self.with_task(&request.id, |task| task.resume().map(|()| Empty::new()))
    }

    fn update(&self, _: &TtrpcContext, request: api::UpdateTaskRequest) -> TtrpcResult<Empty> {
        self.with_task(&request.id, |task| {
            task.pvisor.update(&request.resources.value).map(|()| Empty::new())
        })
    }

    fn pids(&self, _: &TtrpcContext, request: api::PidsRequest) -> TtrpcResult<api::PidsResponse> {
        let pids = self.with_task(&request.id, |task| task.pvisor.pids())?;
        let processes =
            pids.into_iter().map(|pid| ProcessInfo { pid, ..Default::default() }).collect();
        Ok(api::PidsResponse { processes, ..Default::default() })
    }

    fn stats(
        &self,
        _: &TtrpcContext,
        request: api::StatsRequest,
    ) -> TtrpcResult<api::StatsResponse> {
        self.with_task(&request.id, |task| {
            task.pvisor.relay_log();
            let figures = task.pvisor.ask(|container| container.figures())?;
            let stats = Some(util::convert_to_any(Box::new(metrics::of(&figures)))?).into();
            Ok(api::StatsResponse { stats, ..Default::default() })
        })
    }

    fn checkpoint(
        &self,
        _: &TtrpcContext,
        request: api::CheckpointTaskRequest,
    ) -> TtrpcResult<Empty> {
        self.with_task(&request.id, |task| {
            task.checkpoint(&request.path, &checkpoint_options(&request.options)?)?;
            Ok(Empty::new())
        })
    }

    fn connect(
        &self,
        _: &TtrpcContext,
        request: api::ConnectRequest,
    ) -> TtrpcResult<api::ConnectResponse> {
        Ok(api::ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: self.with_task(&request.id, |task| Ok(task.init.pid())).unwrap_or(0),
            version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        })
    }

    /// containerd asks this after each container, and the shim goes with the last.
    fn shutdown(&self, _: &TtrpcContext, _: api::ShutdownRequest) -> TtrpcResult<Empty> {
        self.dismissed.store(true, Ordering::SeqCst);
        self.exit_if_dismissed();
        Ok(Empty::new())
    }
}

/// The `ConfigPath` among a runtime's options in containerd's configuration.
fn settings_in(options: &Any) -> Result<Option<PathBuf>> {
    /// Its number in `runtimeoptions.v1.Options`, for which the crate has no type.
    const CONFIG_PATH: u32 = 2;
    if !options.type_url.ends_with("runtimeoptions.v1.Options") {
        if !options.value.is_empty() {
            log::warn!("options of the type {:?} have no effect", options.type_url);
        }
        return Ok(None);
    }
    let fields = Empty::parse_from_bytes(&options.value)?;
    let path = match fields.unknown_fields().get(CONFIG_PATH) {
        Some(UnknownValueRef::LengthDelimited(path)) if !path.is_empty() => {
            String::from_utf8_lossy(path)
        }
        _ => return Ok(None),
    };
    let path = PathBuf::from(&*path);
    if !(path.is_absolute() && path.is_file()) {
        let problem = format!(
            "ConfigPath {path:?} is not the absolute path of a file; correct containerd's config.toml"
        );
        return Err(Error::InvalidArgument(problem));
    }
    Ok(Some(path))
}

/// Clients send runc's options, or none.
fn checkpoint_options(options: &Any) -> Result<CheckpointOptions> {
    if !options.value.is_empty() && !options.type_url.ends_with("runc.v1.CheckpointOptions") {
        let problem = format!(
            "cannot read checkpoint options of the type {:?}; send containerd.runc.v1.CheckpointOptions",
            options.type_url
        );
        return Err(Error::InvalidArgument(problem));
    }
    Ok(CheckpointOptions::parse_from_bytes(&options.value)?)
}

fn status(code: Code, message: impl ToString) -> ttrpc::Error {
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, message))
}

/// The crate's own conversion would wrap the message in the names of Rust's types.
fn to_status(error: Error) -> ttrpc::Error {
    match error {
        Error::Other(message) => status(Code::UNKNOWN, message),
        other => other.into(),
    }
}

fn taken(kind: &str, id: &str) -> ttrpc::Error {
    status(Code::ALREADY_EXISTS, format!("the {kind} id {id:?} is taken; choose another"))
}
