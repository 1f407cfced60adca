//! Pods on a containerd shim, which is driven as containerd drives it.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use containerd_shim::protos::api::{self, ForwardRequest};
use containerd_shim::protos::ttrpc::{self, Server, context};
use containerd_shim::protos::{Client, Events, TaskClient, create_events};
use rustix::fs::{CWD, Mode};
use serde_json::json;
use tempfile::TempDir;

use crate::host::Host;
use crate::oci::{Container, Runtime};
use crate::process::{Process, output_of};

pub const NAMESPACE: &str = "bench";
const CRI: &str = "io.kubernetes.cri";

/// The fields are dropped in this order, after the tasks have been deleted.
pub struct Pod<'a> {
    runtime: &'a Runtime,
    shim: Option<TaskClient>,
    /// The sandbox comes first.
    members: Vec<Member<'a>>,
    events: Option<Server>,
    directory: TempDir,
}

struct Member<'a> {
    bundle: Container<'a>,
    pid: u32,
    output: Process,
    /// The shim's log, which it could not open without a reader.
    _log: File,
}

struct Discard;

impl Events for Discard {
    fn forward(&self, _: &ttrpc::TtrpcContext, _: ForwardRequest) -> ttrpc::Result<api::Empty> {
        Ok(api::Empty::new())
    }
}

impl<'a> Pod<'a> {
    pub fn new(host: &Host, runtime: &'a Runtime) -> Result<Self> {
        let directory = host.scratch_directory()?;
        let address = format!("unix://{}", directory.path().join("events").display());
        let mut events =
            Server::new().bind(&address)?.register_service(create_events(Arc::new(Discard)));
        events.start()?;
        Ok(Self { runtime, shim: None, members: Vec::new(), events: Some(events), directory })
    }

    /// Prepares the sandbox or, after that, a container with a limit of 128 MiB in a pod for two such.
    pub fn prepare(&mut self, host: &Host, args: &[&str]) -> Result<()> {
        const LIMIT: u64 = 128 << 20;
        let bundle = Container::new(host, self.runtime, args, None)?;
        let sandbox = self.members.first().map(|sandbox| sandbox.bundle.id());
        bundle.configure(|config| {
            config["annotations"] = json!({
                format!("{CRI}.container-type"): if sandbox.is_some() { "container" } else { "sandbox" },
                format!("{CRI}.sandbox-id"): sandbox.unwrap_or(bundle.id()),
                format!("{CRI}.sandbox-memory"): (2 * LIMIT).to_string(),
            });
            if sandbox.is_some() {
                config["hostname"] = json!("");
                config["linux"]["resources"] = json!({"memory": {"limit": LIMIT}});
            }
        })?;
        let [log, stdout] = ["log", "stdout"].map(|name| bundle.path().join(name));
        for fifo in [&log, &stdout] {
            rustix::fs::mkfifoat(CWD, fifo, Mode::RUSR | Mode::WUSR)?;
        }
        let _log = File::options().read(true).write(true).open(log)?;
        let output = Process::spawn(Command::new("cat").arg(stdout))?;
        self.members.push(Member { bundle, pid: 0, output, _log });
        Ok(())
    }

    /// Starts the member that was prepared as number `index`, and returns its output.
    pub fn start(&mut self, index: usize) -> Result<&mut Process> {
        let sandbox = self.members[0].pid;
        let bundle = &self.members[index].bundle;
        if index > 0 {
            bundle.configure(|config| {
                let join = |kind, file| json!({"type": kind, "path": format!("/proc/{sandbox}/ns/{file}")});
                config["linux"]["namespaces"] = json!([
                    {"type": "pid"}, {"type": "mount"},
                    join("ipc", "ipc"), join("uts", "uts"), join("network", "net"),
                ]);
            })?;
        }
        let address = output_of(self.command(bundle).arg("start"))?;
        let shim = match &self.shim {
            Some(shim) => shim,
            None => self.shim.insert(TaskClient::new(Client::connect(address.trim())?)),
        };
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let (id, stdout) = (bundle.id().to_owned(), text(&bundle.path().join("stdout")));
        let create = api::CreateTaskRequest {
            id: id.clone(),
            bundle: text(bundle.path()),
            stderr: stdout.clone(),
            stdout,
            ..Default::default()
        };
        let member = &mut self.members[index];
        member.pid = shim.create(patience(), &create).context("the shim cannot create a task")?.pid;
        shim.start(patience(), &api::StartRequest { id, ..Default::default() })?;
        Ok(&mut member.output)
    }

    /// The pids of the shim and of each member's first process.
    pub fn pids(&self) -> Result<(u32, Vec<u32>)> {
        let shim = self.shim.as_ref().context("the pod has not started")?;
        let request = api::ConnectRequest { id: self.sandbox().id().into(), ..Default::default() };
        let own = shim.connect(patience(), &request)?.shim_pid;
        Ok((own, self.members.iter().map(|member| member.pid).collect()))
    }

    pub fn sandbox(&self) -> &Container<'a> {
        &self.members[0].bundle
    }

    fn command(&self, bundle: &Container) -> Command {
        let mut command = self.runtime.shim_command();
        let address = self.directory.path().join("events");
        command.current_dir(bundle.path()).env("TTRPC_ADDRESS", &address);
        command.args(["-namespace", NAMESPACE, "-id", bundle.id(), "-address"]).arg(address);
        command
    }
}

impl Drop for Pod<'_> {
    /// tests/engines removes whatever survives this.
    fn drop(&mut self) {
        if let Some(shim) = self.shim.take() {
            for member in self.members.iter().rev() {
                let id = || member.bundle.id().to_owned();
                let _ = shim.kill(
                    patience(),
                    &api::KillRequest { id: id(), signal: 9, ..Default::default() },
                );
                let _ = shim.wait(patience(), &api::WaitRequest { id: id(), ..Default::default() });
                let _ =
                    shim.delete(patience(), &api::DeleteRequest { id: id(), ..Default::default() });
            }
            let _ = shim.shutdown(patience(), &Default::default());
        }
        self.events.take().into_iter().for_each(Server::shutdown);
    }
}

fn patience() -> context::Context {
    context::with_duration(std::time::Duration::from_secs(240))
}
