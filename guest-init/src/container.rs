//! A container: made by `libcontainer`, then started, signalled and limited at the host's request.

mod executor;

use std::fs;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use libcontainer::container::builder::ContainerBuilder;
use libcontainer::notify_socket::{NOTIFY_FILE, NotifySocket};
use libcontainer::syscall::syscall::SyscallType;
use pvisor_protocol::{Channel, ContainerPlan, GuestProcess, Namespace, Reply, Request, Sysctl};
use rustix::process::Pid;

use self::executor::FirstProcess;
use crate::cgroup::Cgroup;
use crate::registry::{self, Entry};
use crate::report::{self, ErrorLog};
use crate::session::Process;
use crate::stdio::{self, Terminal};
use crate::{devices, machine, rejoin, scratch, sys, sysctl, users, workload};

pub struct Container {
    pub name: String,
    pub cgroup: Cgroup,
    sysctls: Vec<Sysctl>,
    started: AtomicBool,
}

impl Container {
    pub fn create(plan: ContainerPlan) -> Result<(Self, Process)> {
        let cgroup = Cgroup::at(&plan.name);
        let container = Self {
            name: plan.name.clone(),
            cgroup,
            sysctls: plan.sysctls.clone(),
            started: false.into(),
        };
        let process = container.build(plan).inspect_err(|_| container.destroy())?;
        Ok((container, process))
    }

    fn build(&self, plan: ContainerPlan) -> Result<Process> {
        sysctl::check(&plan.sysctls)?;
        machine::catch_up_with(plan.host_time)?;
        machine::add_memory(&plan.limits.memory_blocks)?;
        let bundle = registry::directory(&self.name);
        fs::create_dir_all(&bundle)?;
        fs::write(bundle.join("config.json"), &plan.config)?;
        for (namespace, owner) in &plan.joins {
            let file = namespace.file();
            let owner = Entry::find(owner).with_context(|| format!("join a {file} namespace"))?;
            // The configuration names these links.
            std::os::unix::fs::symlink(
                format!("/proc/{}/ns/{file}", owner.pid),
                bundle.join(file),
            )?;
        }
        let users = plan.id_maps.as_ref().map(users::create).transpose()?;
        if let Some(users) = &users {
            let held = format!("/proc/{}/fd/{}", std::process::id(), users.as_raw_fd());
            std::os::unix::fs::symlink(held, bundle.join(Namespace::User.file()))?;
        }
        self.cgroup.create()?;
        let _scratch = plan.scratch.iter().map(scratch::prepare).collect::<Result<Vec<_>>>()?;

        let (process_ends, keeper_ends) = stdio::connect(&plan.process.stdio)?;
        let (reports, reporter) = Channel::pair()?;
        let (plan, reporter) = (Arc::new(plan), Arc::new(reporter));
        let built = tracing::subscriber::with_default(ErrorLog(reporter.clone()), || {
            ContainerBuilder::new(self.name.clone(), SyscallType::Linux)
                .with_root_path(&bundle)?
                .with_executor(FirstProcess::new(plan.clone(), process_ends, reporter))
                .as_init(&bundle)
                .with_systemd(false)
                .build()
        });
        let built = built.map_err(|error| report::diagnose(&reports, error))?;
        let pid = built.pid().and_then(|pid| Pid::from_raw(pid.as_raw())).context("no process")?;
        let terminal = Terminal::received(report::await_prepared(&reports)?);

        // Only now, so that setting up is not what meets a limit of one process or of few devices.
        workload::set_limits(Some(pid), &plan.process)?;
        self.cgroup.limit(&plan.limits)?;
        devices::restrict(self.cgroup.path(), &plan.device_rules)
            .context("apply the device rules")?;
        if let Some(owner) = plan.cgroup_owner {
            self.cgroup.delegate_to(owner)?;
        }
        Entry { pid: pid.as_raw_pid(), seccomp: plan.seccomp.clone() }.publish(&self.name)?;
        Ok(Process { pid, ends: keeper_ends, terminal })
    }

    /// `pid` is the container's first process.
    pub fn answer(&self, pid: Pid, request: Request) -> Result<Reply> {
        match request {
            Request::Start => {
                sysctl::apply_late(&self.sysctls, pid)?;
                ensure!(!self.started.swap(true, Ordering::Relaxed), "it has been started before");
                let socket = registry::directory(&self.name).join(&self.name).join(NOTIFY_FILE);
                NotifySocket::new(socket).notify_container_start()?;
            }
            Request::Kill { signal, all: false } => self.signal(pid, signal)?,
            Request::Kill { signal: libc::SIGKILL, all: true } => self.cgroup.kill()?,
            Request::Kill { signal, all: true } => {
                // A process that has exited since it was listed is no failure.
                self.cgroup.processes().into_iter().for_each(|pid| drop(self.signal(pid, signal)));
            }
            Request::Freeze(frozen) => self.cgroup.freeze(frozen)?,
            Request::Limit(limits) => self.cgroup.limit(&limits)?,
            Request::Processes => {
                let others = self.cgroup.processes().into_iter().filter(|other| *other != pid);
                return Ok(Reply::Processes(
                    [pid].into_iter().chain(others).filter_map(inspect).collect(),
                ));
            }
            Request::ReadCgroup(files) => return Ok(Reply::Files(self.cgroup.read_all(&files))),
            Request::Suspend => {
                self.cgroup.freeze(true)?;
                rejoin::set_suspended(&self.name, true)?;
            }
            Request::Resume { frozen } => {
                rejoin::set_suspended(&self.name, false)?;
                self.cgroup.freeze(frozen)?;
            }
            Request::Discard => {
                rejoin::set_suspended(&self.name, false)?;
                self.cgroup.kill()?;
            }
        }
        Ok(Reply::Done)
    }

    pub fn signal(&self, pid: Pid, signal: i32) -> std::io::Result<()> {
        // Before its start the process has no handlers, and as a PID 1 would ignore a plea to stop.
        let stops = matches!(signal, libc::SIGHUP | libc::SIGINT | libc::SIGQUIT | libc::SIGTERM);
        let waiting = !self.started.load(Ordering::Relaxed);
        sys::kill(pid, if stops && waiting { libc::SIGKILL } else { signal })
    }

    pub fn destroy(&self) {
        let _ = fs::remove_dir_all(registry::directory(&self.name));
        let _ = self.cgroup.destroy();
    }
}

fn inspect(pid: Pid) -> Option<GuestProcess> {
    /// Keeps the list of a large container within one message.
    const MAX_COMMAND_LINE: usize = 2048;
    let read = |file| fs::read(format!("/proc/{pid}/{file}")).ok();
    let status = String::from_utf8_lossy(&read("status")?).into_owned();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let mut line = read("cmdline")?;
    line.truncate(MAX_COMMAND_LINE);
    let line = String::from_utf8_lossy(&line);
    Some(GuestProcess {
        uid: field("Uid:")?.split_whitespace().nth(1)?.parse().ok()?,
        name: field("Name:")?.to_owned(),
        args: line.trim_end_matches('\0').split('\0').map(str::to_owned).collect(),
    })
}
