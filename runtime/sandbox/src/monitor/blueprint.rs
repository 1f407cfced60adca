//! What a VM is made from.

use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::time::Duration;

use pvisor_net::egress::Rule;
use pvisor_protocol::{PRIVATE_FS, SHARED_FS};
use pvisor_vmm::Engine;

use super::Shape;
use super::exports::Exports;
use super::sleep::{Sleeper, store_warning};
use crate::jail::{self, Needs};
use crate::oci::Resources;
use crate::settings::{OffloadSettings, Settings};
use crate::snapshot::{Checkpoint, Template};
use crate::{Error, Result, log};

pub struct Blueprint {
    pub engine: Engine,
    pub kernel: PathBuf,
    pub guest_init: &'static [u8],
    pub shape: Shape,
    pub boot_timeout: Duration,
    pub offload: OffloadSettings,
    /// The VM's name in its sharing group.
    pub member: String,
    pub(super) egress: Option<Vec<Rule>>,
    pub(super) source: Source,
}

pub(super) enum Source {
    Kernel,
    Template(Box<Template>),
    Checkpoint(Box<Checkpoint>),
}

impl Blueprint {
    /// A VM that boots, for `resources` under a cgroup whose memory limit is `ceiling`.
    pub fn new(
        settings: &Settings,
        guest_init: &'static [u8],
        resources: &Resources,
        ceiling: Option<u64>,
        member: String,
    ) -> Result<Self> {
        let engine = settings.engine()?;
        let shape = resources.shape(settings, !matches!(engine, Engine::Kvm), ceiling);
        if shape.emulated && settings.offload.shared_backing {
            let reason = "the emulated engine's memory is QEMU's too, and cannot be remapped";
            return Err(Error::unsupported("shared_backing", reason, "turn it off, or use KVM"));
        }
        let kernel = settings.kernel()?;
        Ok(Self { engine, kernel, guest_init, ..Self::of(settings, shape, Source::Kernel, member) })
    }

    pub fn of_checkpoint(settings: &Settings, checkpoint: Checkpoint, member: String) -> Self {
        Self::of(
            settings,
            checkpoint.inventory.shape,
            Source::Checkpoint(checkpoint.into()),
            member,
        )
    }

    fn of(settings: &Settings, shape: Shape, source: Source, member: String) -> Self {
        let (boot_timeout, offload) = (settings.boot_timeout, settings.offload.clone());
        offload
            .after
            .and_then(|_| store_warning(&offload.store_dir))
            .into_iter()
            .for_each(log::warn);
        let (engine, kernel) = (Engine::Kvm, PathBuf::new());
        let (guest_init, egress) = (&[], None);
        Self { engine, kernel, guest_init, shape, boot_timeout, offload, member, egress, source }
    }

    /// The directory of its sharing group, and its name there.
    pub fn pool(&self) -> Option<(PathBuf, String)> {
        self.offload.pool().map(|dir| (dir, self.member.clone()))
    }

    pub fn with_egress(self, egress: Option<Vec<Rule>>) -> Self {
        Self { egress, ..self }
    }

    /// The same VM from a template, where there can be one. It forks if that has to be made.
    pub fn with_template(mut self, settings: &Settings) -> Self {
        if settings.templates && !self.shape.emulated {
            match Template::obtain(&settings.template_dir, &self) {
                Ok(template) => self.source = Source::Template(template.into()),
                Err(error) => log::warn(format_args!(
                    "booting without a template (see `template_dir` and `templates`): {error}"
                )),
            }
        }
        self
    }

    pub(super) fn descriptors(&self) -> Vec<RawFd> {
        match &self.source {
            Source::Kernel => Vec::new(),
            Source::Template(template) => vec![template.memory.as_raw_fd()],
            Source::Checkpoint(saved) => {
                saved.memory.iter().chain([&saved.files]).map(AsRawFd::as_raw_fd).collect()
            }
        }
    }

    /// For the monitor. Whatever it may need of the host's files is opened now, or stays in sight.
    pub(super) fn enter_jail(&mut self) -> Result<Sleeper> {
        let mut needs =
            Needs { writable: self.offload.pool().into_iter().collect(), ..Needs::default() };
        match &self.engine {
            Engine::Kvm => needs.userfaultfd = self.offload.lazy_wake,
            Engine::Emulated { qemu } => needs.qemu = Some(qemu.clone()),
        }
        match &mut self.source {
            Source::Kernel => needs.read_only.push(self.kernel.clone()),
            // If it turns out to be damaged, the guest boots.
            Source::Template(it) => needs.read_only.extend([self.kernel.clone(), it.before_jail()]),
            Source::Checkpoint(_) => {}
        }
        let sleeper = Sleeper::new(self.offload.clone(), &self.member, || jail::enter(&needs))?;
        if let Source::Template(template) = &mut self.source {
            template.in_jail();
        }
        log::phase("jailed");
        Ok(sleeper)
    }

    pub(super) fn config(&self, exports: &Exports) -> pvisor_vmm::Config {
        pvisor_vmm::Config {
            engine: self.engine.clone(),
            kernel: self.kernel.clone(),
            init: self.guest_init,
            vcpus: self.shape.vcpus,
            memory: self.shape.boot_memory,
            max_memory: self.shape.max_memory,
            filesystems: vec![
                (PRIVATE_FS.0.into(), exports.private.clone()),
                (SHARED_FS.0.into(), exports.shared.clone()),
            ],
            kernel_args: String::new(),
        }
    }
}
