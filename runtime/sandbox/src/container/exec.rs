//! `exec`.

use std::os::fd::{AsFd, AsRawFd};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use pvisor_protocol::{Channel, ExecPlan, Open};
use rustix::thread::{ThreadNameSpaceType as Spaces, move_into_thread_name_spaces};

use super::launch::{self, report};
use super::session::open_session;
use super::{Container, Running, rootless, write_pid_file};
use crate::error::Context;
use crate::monitor::Monitor;
use crate::process::ProcessId;
use crate::stand_in::{Equipment, HostStdio, Recruit};
use crate::{Error, Result, Status, StdioOptions, log, oci, plan, sys};

#[derive(Clone, Debug)]
pub struct ExecOptions {
    pub process: oci::Process,
    pub pid_file: Option<PathBuf>,
    pub stdio: StdioOptions,
    /// A cgroup below the container's, in the guest.
    pub cgroup: Option<String>,
    /// Whether to wait for a paused container to resume, instead of failing.
    pub ignore_paused: bool,
}

impl Container {
    /// The container's first process, which an exec without a description of its own starts from.
    pub fn first_process(&self) -> Result<oci::Process> {
        Ok(self.dir.config()?.process.unwrap_or_default())
    }

    pub fn exec(&self, options: &ExecOptions) -> Result<Running> {
        if self.require_alive()? == Status::Paused && !options.ignore_paused {
            let (id, status) = (self.dir.id.clone(), Status::Paused);
            let remedy = "cannot exec in a paused container; resume it, or use --ignore-paused";
            return Err(Error::WrongStatus { action: "enter", id, status, remedy });
        }
        if let Some(path) = &options.cgroup
            && Path::new(path).components().any(|part| part == Component::ParentDir)
        {
            return Err(Error::invalid("--cgroup", format!("{path} is not a sub cgroup path")));
        }
        let (stdio, guest_stdio) = HostStdio::open(&options.process, &options.stdio)?;
        let process = plan::process::exec(&options.process, &self.first_process()?, guest_stdio)?;
        rootless::join_root_of(&self.record)?;

        let monitor = Monitor::connect(&self.dir)?;
        let (session, far_end) = Channel::pair().cannot("create a socket pair")?;
        monitor.connect_guest(far_end)?;
        let (stand_in, handover) =
            self.launch_exec(Equipment::sharing(&session, &monitor, stdio)?, &process.args)?;
        log::phase("launched");

        // The pid file comes first, so that a failure to write it has run nothing.
        let (container, cgroup) = (self.record.guest_name.clone(), options.cgroup.clone());
        let request = Open::Exec(Box::new(ExecPlan {
            container,
            cgroup,
            process,
            host_time: SystemTime::now(),
        }));
        let running = Running::new(stand_in, options.process.terminal);
        let started = write_pid_file(options.pid_file.as_deref(), stand_in.pid)
            .and_then(|()| open_session(&session, &monitor, &request, "start container process"))
            .and_then(|()| handover.send(&()).cannot("hand over to the stand-in"));
        if started.is_err() {
            stand_in.kill();
            stand_in.reap();
            options.pid_file.iter().for_each(|path| drop(std::fs::remove_file(path)));
        }
        log::phase("started");
        started.map(|()| running)
    }

    /// Forks a stand-in that waits for a message on the returned channel before it serves.
    fn launch_exec(&self, equipment: Equipment, args: &[String]) -> Result<(ProcessId, Channel)> {
        let container =
            self.record.stand_in.and_then(ProcessId::open).ok_or_else(|| self.not_running())?;
        let (handover, creator) = Channel::pair().cannot("create a socket pair")?;
        let enter = |spaces| {
            move_into_thread_name_spaces(container.as_fd(), spaces).map_err(|_| self.not_running())
        };
        let stand_in_main = || {
            let kept = [creator.as_fd().as_raw_fd(), container.as_raw_fd()];
            let recruit = Recruit::new(equipment, args, &kept)
                .and_then(|recruit| enter(Spaces::MOUNT).map(|()| recruit));
            match recruit {
                Ok(recruit) => {
                    report(&creator, Ok(()));
                    creator.recv::<()>().map_or(1, |()| recruit.serve(None))
                }
                Err(error) => {
                    report(&creator, Err::<(), _>(error));
                    1
                }
            }
        };
        let pid = launch::launch(
            |pid| self.record.cgroup.attach(pid),
            || {
                enter(Spaces::PROCESS_ID)?;
                Ok(sys::fork(stand_in_main).cannot("fork the stand-in")?.as_raw_pid())
            },
        )?;
        drop(creator);
        let stand_in = ProcessId::of(pid).cannot(format_args!("read /proc/{pid}/stat"))?;
        launch::await_report::<()>(&handover, "stand-in").inspect_err(|_| stand_in.reap())?;
        Ok((stand_in, handover))
    }
}
