//! The last steps of a process that is already inside its container, for first processes and
//! execs alike.

use std::convert::Infallible;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};
use pvisor_protocol::{Channel, Descriptor, Hook, ProcessPlan, Seccomp, run_hooks};
use rustix::fs::Mode;
use rustix::process::Pid;

use crate::report::{Report, explain};
use crate::stdio::{ProcessEnds, Terminal};
use crate::{credentials, lookup, sys};

/// A process that only has to be let go.
pub struct Prepared {
    program: PathBuf,
    home: Option<String>,
    terminal: Option<OwnedFd>,
}

/// Applies what needs privilege outside a user namespace, so it is done from there.
/// Without a `pid`, to the caller.
pub fn set_limits(pid: Option<Pid>, process: &ProcessPlan) -> Result<()> {
    for limit in &process.rlimits {
        sys::set_rlimit(pid, limit).with_context(|| format!("set the rlimit {limit:?}"))?;
    }
    let who = pid.map_or("self".to_owned(), |pid| pid.to_string());
    fs::write(format!("/proc/{who}/oom_score_adj"), process.oom_score_adj.to_string())
        .with_context(|| format!("set oomScoreAdj to {}", process.oom_score_adj))
}

/// Does all that can fail because of the configuration, and tells the keeper when that went well.
pub fn prepare(
    process: &ProcessPlan,
    terminal: Option<Terminal>,
    keeper: &Channel,
) -> Result<Prepared> {
    rustix::process::umask(Mode::from_raw_mode(process.umask));
    let home = match lookup::variable(&process.env, "HOME") {
        None | Some("") => Some(lookup::home(process.uid).unwrap_or_else(|| "/".to_owned())),
        Some(_) => None,
    };
    // Root may enter a directory that the user may not, and in a user namespace the reverse.
    let entered = std::env::set_current_dir(&process.cwd).is_ok();
    credentials::assume(process)?;
    if !entered {
        std::env::set_current_dir(&process.cwd)
            .with_context(|| format!("chdir to cwd ({:?}) failed", process.cwd))?;
    }
    // A path through /proc/self/fd could lead out of the container.
    std::env::current_dir()
        .ok()
        .with_context(|| format!("cwd {:?} lies outside the container", process.cwd))?;
    let program = lookup::command(process.args.first().context("no command")?, &process.env)?;

    let ends: Vec<_> = terminal.iter().flat_map(|t| [t.master.as_fd(), t.slave.as_fd()]).collect();
    keeper.send_with(&Report::Prepared, &ends)?;
    let floor = process.stdio.descriptors.len() as i32;
    let terminal = terminal.map(|t| rustix::io::fcntl_dupfd_cloexec(t.slave, floor)).transpose()?;
    Ok(Prepared { program, home, terminal })
}

impl Prepared {
    /// Becomes the workload. A failure from here on goes to its stderr, as under runc.
    pub fn launch(
        &self,
        process: &ProcessPlan,
        ends: &ProcessEnds,
        seccomp: Option<&Seccomp>,
        hooks: (&[Hook], &str),
    ) -> ! {
        let Err(error) = self.try_launch(process, ends, seccomp, hooks);
        eprintln!("{}", explain(&error));
        std::process::exit(1)
    }

    fn try_launch(
        &self,
        process: &ProcessPlan,
        ends: &ProcessEnds,
        seccomp: Option<&Seccomp>,
        (hooks, state): (&[Hook], &str),
    ) -> Result<Infallible> {
        let mut lifeline = None;
        for (number, (kind, end)) in (0..).zip(process.stdio.descriptors.iter().zip(&ends.0)) {
            let end = if *kind == Descriptor::Terminal { &self.terminal } else { end };
            let end = end.as_ref().map(AsFd::as_fd);
            match kind {
                Descriptor::Lifeline => lifeline = end,
                _ => sys::install_before_exec(end, number)?,
            }
        }
        let home = self.home.as_deref().map(|home| ("HOME", home));
        sys::replace_environment(process.env.iter().filter_map(|e| e.split_once('=')).chain(home));
        let image = sys::Image::new(&self.program, &process.args)?;

        credentials::finish(process, || {
            seccomp.map_or(Ok(()), sys::load_seccomp).context("load the seccomp filter")
        })?;
        run_hooks("startContainer", hooks, state).map_err(anyhow::Error::msg)?;
        lifeline.map_or(Ok(()), pvisor_protocol::fork_below_init).context("start an init")?;
        Err(image.exec()).with_context(|| format!("exec {}", self.program.display()))
    }
}
