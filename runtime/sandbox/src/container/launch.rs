//! Forking a stand-in, and a monitor beside it, into their cgroup and namespaces.
//!
//! A short-lived launcher does that, so the command itself stays where its caller put it. Its
//! children fall to the command while that runs, and then to the engine.

use std::os::fd::AsFd;

use pvisor_protocol::{Channel, Namespace};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Context;
use crate::plan::namespaces::{Namespaces, Source};
use crate::{Error, Result, oci, process, sys};

/// Forks the launcher, lets `place` put it into its cgroup, and then runs `launch` in it.
pub fn launch<T: Serialize + DeserializeOwned>(
    place: impl FnOnce(i32) -> Result<()>,
    launch: impl FnOnce() -> Result<T>,
) -> Result<T> {
    sys::expect_children();
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))
        .cannot("become a subreaper")?;
    let (ours, theirs) = Channel::pair().cannot("create a socket pair")?;
    let launcher = sys::fork(|| {
        // If the command dies, no copy of its end may keep us waiting.
        sys::close_inherited(ours.as_fd());
        if theirs.recv::<()>().is_ok() {
            report(&theirs, launch());
        }
        0
    });
    let launcher = launcher.cannot("fork")?;
    drop(theirs);
    let launched = place(launcher.as_raw_pid()).and_then(|()| {
        let _ = ours.send(&());
        await_report(&ours, "launcher")
    });
    drop(ours);
    process::reap(launcher);
    launched
}

/// Tells the process at the other end how a step went.
pub fn report<T: Serialize>(channel: &Channel, result: Result<T>) {
    let _ = channel.send(&result.map_err(|error| error.to_string()));
}

pub fn await_report<T: DeserializeOwned>(channel: &Channel, process: &str) -> Result<T> {
    let died = |_| {
        format!(
            "the {process} was killed while it started; is the container's memory or pids limit too low?"
        )
    };
    channel.recv().map_err(died).and_then(|report| report).map_err(Error::Reported)
}

/// Enters those of the stand-in's namespaces that are `chosen`. The pid namespace takes effect for the next child.
pub fn enter(namespaces: &Namespaces, chosen: impl Fn(Namespace) -> bool) -> Result<()> {
    for (kind, source) in namespaces.sources.iter().filter(|(kind, _)| chosen(**kind)) {
        let (new, existing) = match kind {
            Namespace::Pid => (UnshareFlags::NEWPID, LinkNameSpaceType::ProcessID),
            Namespace::Net => (UnshareFlags::NEWNET, LinkNameSpaceType::Network),
            Namespace::Ipc => (UnshareFlags::NEWIPC, LinkNameSpaceType::InterProcessCommunication),
            Namespace::Uts => (UnshareFlags::NEWUTS, LinkNameSpaceType::HostNameAndNISDomainName),
            Namespace::User => continue,
        };
        match source {
            Source::Host => {}
            Source::New => {
                sys::unshare(new).cannot(format_args!("create a {} namespace", kind.file()))?
            }
            Source::Existing(file) => {
                rustix::thread::move_into_link_name_space(file.as_fd(), Some(existing)).cannot(
                    format_args!("join the {} namespace in linux.namespaces", kind.file()),
                )?
            }
        }
    }
    Ok(())
}

/// Only protection is passed on. A raised score would offer the whole VM as a victim.
pub fn protect_from_oom(process: &oci::Process) {
    if let Some(score) = process.oom_score_adj.filter(|&score| score < 0) {
        // That needs a privilege that the guest does not need for its own.
        let _ = std::fs::write("/proc/self/oom_score_adj", score.to_string());
    }
}
