//! One more process in a container.
//!
//! `libcontainer` has a way to do this, but it enters no user namespace and reloads the whole
//! configuration each time.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use pvisor_protocol::{Channel, ExecPlan};
use rustix::process::{DumpableBehavior, Gid, Pid, PidfdFlags, Uid, getpid, pidfd_open};
use rustix::thread::{ThreadNameSpaceType as Spaces, move_into_thread_name_spaces as enter};

use crate::cgroup::Cgroup;
use crate::registry::Entry;
use crate::report::{self, Report, explain};
use crate::session::Process;
use crate::stdio::{self, Terminal};
use crate::workload::{self, Prepared};
use crate::{machine, sys};

pub fn spawn(plan: &ExecPlan) -> Result<Process> {
    machine::catch_up_with(plan.host_time)?;
    let entry = Entry::find(&plan.container)?;
    let first = entry.pid()?;
    let container =
        pidfd_open(first, PidfdFlags::empty()).ok().context(pvisor_protocol::NOT_RUNNING)?;
    let (process_ends, keeper_ends) = stdio::connect(&plan.process.stdio)?;
    let (reports, reporter) = Channel::pair()?;

    // Until it execs, the child holds our descriptors where the workload can see it.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    enter(container.as_fd(), Spaces::PROCESS_ID).ok().context(pvisor_protocol::NOT_RUNNING)?;
    let Some(pid) = sys::fork().context("fork")? else {
        match join(plan, first, &container, &reporter) {
            Ok(ready) => {
                ready.launch(&plan.process, &process_ends, entry.seccomp.as_ref(), (&[], ""))
            }
            Err(error) => drop(reporter.send(&Report::Failed(explain(&error)))),
        }
        std::process::exit(1);
    };
    // A process whose children go to another pid namespace cannot start threads.
    enter(pidfd_open(getpid(), PidfdFlags::empty())?.as_fd(), Spaces::PROCESS_ID)?;
    drop((process_ends, reporter));
    let terminal = Terminal::received(report::await_prepared(&reports)?);
    Ok(Process { pid, ends: keeper_ends, terminal })
}

/// Runs in the child, which is in the container's pid namespace and in none of its others.
fn join(plan: &ExecPlan, first: Pid, container: &OwnedFd, keeper: &Channel) -> Result<Prepared> {
    let process = &plan.process;
    rustix::process::setsid()?;
    workload::set_limits(None, process)?;
    join_cgroup(plan, first)?;
    let persona = fs::read_to_string(format!("/proc/{first}/personality"))?;
    // The low byte is the execution domain. The flags above it are the workload's own business.
    sys::set_personality(u64::from_str_radix(persona.trim(), 16)? & 0xff)?;

    let user_namespace = |of: &str| fs::metadata(format!("/proc/{of}/ns/user")).map(|ns| ns.ino());
    let has_own_users = user_namespace(&first.to_string())? != user_namespace("self")?;
    let mut spaces = Spaces::MOUNT
        | Spaces::NETWORK
        | Spaces::INTER_PROCESS_COMMUNICATION
        | Spaces::HOST_NAME_AND_NIS_DOMAIN_NAME
        | Spaces::CONTROL_GROUP
        | Spaces::TIME;
    spaces.set(Spaces::USER, has_own_users);
    enter(container.as_fd(), spaces).context("enter the container's namespaces")?;
    if has_own_users {
        rustix::thread::set_thread_gid(Gid::ROOT)?;
        rustix::thread::set_thread_uid(Uid::ROOT)?;
    }
    let terminal = Terminal::open(process)?;
    workload::prepare(process, terminal, keeper)
}

fn join_cgroup(plan: &ExecPlan, first: Pid) -> Result<()> {
    let below = plan.cgroup.as_deref().unwrap_or_default();
    let cgroup = Cgroup::at(&format!("{}/{below}", plan.container));
    let joined = match cgroup.write("cgroup.procs", "0") {
        // A workload that manages cgroups of its own leaves no room for processes at the top.
        Err(error) if error.kind() == ErrorKind::ResourceBusy && plan.cgroup.is_none() => {
            Cgroup::of(first)?.write("cgroup.procs", "0")
        }
        joined => joined,
    };
    let file = cgroup.path().join("cgroup.procs");
    joined.with_context(|| format!("error adding pid {} to cgroups: {}", getpid(), file.display()))
}
