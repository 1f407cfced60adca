//! Where `libcontainer` hands the first process back to us.
//!
//! It is given a process that stays root, and makes the namespaces and mounts. The user, the
//! terminal and seccomp then follow the same code as for an exec.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use libcontainer::workload::{
    Executor, ExecutorError, ExecutorSetEnvsError, ExecutorValidationError,
};
use oci_spec::runtime::Spec;
use pvisor_protocol::{Channel, ContainerPlan, Namespace};
use rustix::mount::{MountFlags, mount_remount};

use crate::report::{Report, explain};
use crate::stdio::{ProcessEnds, Terminal};
use crate::sys;
use crate::workload::{self, Prepared};

#[derive(Clone)]
pub struct FirstProcess {
    plan: Arc<ContainerPlan>,
    ends: Rc<ProcessEnds>,
    keeper: Arc<Channel>,
    prepared: Rc<OnceCell<Prepared>>,
}

impl FirstProcess {
    pub fn new(plan: Arc<ContainerPlan>, ends: ProcessEnds, keeper: Arc<Channel>) -> Self {
        Self { plan, ends: Rc::new(ends), keeper, prepared: Rc::default() }
    }

    fn prepare(&self) -> Result<Prepared> {
        let process = &self.plan.process;
        if !self.plan.joins.iter().any(|(namespace, _)| *namespace == Namespace::Net) {
            sys::raise_loopback().context("bring up lo")?;
        }
        // The host has made it already, unless it lies on a tmpfs. Entering it reports a failure.
        let _ = std::fs::create_dir_all(&process.cwd);
        let terminal = Terminal::open(process)?;
        if let Some(terminal) = &terminal {
            terminal.become_console().context("bind the terminal to /dev/console")?;
        }
        for path in &self.plan.sealed {
            let flags = MountFlags::from_bits_retain(rustix::fs::statvfs(path)?.f_flag.bits() as _);
            let kept = flags & (MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC);
            mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | kept, "")
                .with_context(|| format!("make {path:?} read-only"))?;
        }
        workload::prepare(process, terminal, &self.keeper)
    }
}

impl Executor for FirstProcess {
    /// Runs during `create`, after the root has changed.
    fn validate(&self, _: &Spec) -> Result<(), ExecutorValidationError> {
        let prepared = self.prepare().map_err(|error| {
            let reason = explain(&error);
            let _ = self.keeper.send(&Report::Failed(reason.clone()));
            ExecutorValidationError::ArgValidationError(reason)
        })?;
        self.prepared.get_or_init(|| prepared);
        Ok(())
    }

    fn setup_envs(&self, _: HashMap<String, String>) -> Result<(), ExecutorSetEnvsError> {
        Ok(())
    }

    /// Runs at `start`.
    fn exec(&self, _: &Spec) -> Result<(), ExecutorError> {
        let plan = &self.plan;
        let hooks = (plan.start_hooks.as_slice(), plan.hook_state.as_str());
        let prepared = self.prepared.get().ok_or(ExecutorError::InvalidArg)?;
        prepared.launch(&plan.process, &self.ends, plan.seccomp.as_ref(), hooks)
    }
}
