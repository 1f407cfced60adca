//! A running VM: an engine, and the devices that it drives.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pvisor_memory::GuestRam;

use crate::console::Console;
use crate::devices::{balloon, entropy, fs, net, vsock};
use crate::emulated::{Emulated, Stopped};
use crate::gate::Closed;
use crate::kvm::Kvm;
use crate::offload::Offload;
use crate::stop::StopLatch;
use crate::virtio::{Poller, Worker, Workers};
use crate::{Config, Counters, Engine, Error, Stop, kernel, layout};

/// What the engines and the devices share.
#[derive(Clone)]
pub(crate) struct Machine {
    pub ram: Arc<GuestRam>,
    pub stop: Arc<StopLatch>,
    pub console: Arc<Console>,
    pub files: Arc<[Arc<pvisor_fs::Server>]>,
    pub offload: Arc<Offload>,
    started: Arc<OnceLock<()>>,
}

impl Machine {
    pub fn new(ram: Arc<GuestRam>, files: Arc<[Arc<pvisor_fs::Server>]>) -> Result<Self, Error> {
        let (console, offload, started) = Default::default();
        Ok(Self { ram, stop: Arc::new(StopLatch::new()?), console, files, offload, started })
    }

    /// Lets the threads of the vCPUs and the devices go.
    pub fn start(&self) {
        let _ = self.started.set(());
    }

    pub fn await_start(&self) {
        self.started.wait();
    }
}

pub(crate) enum Cpus {
    Kvm(Kvm),
    Emulated(Emulated),
}

/// Dropping it stops the guest and joins every thread and process that served it.
pub struct Vm {
    // Dropped in this order: the guest stops before its devices do.
    pub(crate) cpus: Cpus,
    pub(crate) workers: Workers,
    vsock: vsock::Connector,
    taps: net::Taps,
    pub(crate) machine: Machine,
}

/// While this lives no vCPU runs, and no device or file server touches guest memory.
#[must_use = "the guest resumes when the barrier is dropped"]
pub struct Barrier<'a> {
    pub(crate) files: Vec<pvisor_fs::Held<'a>>,
    _devices: Closed<'a>,
    _vcpus: (Option<Closed<'a>>, Option<Stopped<'a>>),
    pub(crate) vm: &'a Vm,
}

impl Barrier<'_> {
    pub fn ram(&self) -> &GuestRam {
        &self.vm.machine.ram
    }
}

impl Vm {
    /// Boots a guest. `on_connect(port, stream)` is called for each connection that the guest makes
    /// to the host, on the device's thread, so it must not block. Returning false resets it.
    pub fn start(
        config: Config,
        on_connect: impl Fn(u32, UnixStream) -> bool + Send + Sync + 'static,
    ) -> Result<Vm, Error> {
        config.check()?;
        let kernel = kernel::Kernel::open(&config)?;
        let ranges = layout::ram_ranges(config.max_memory);
        let ram = match config.engine {
            Engine::Kvm => GuestRam::anonymous(&ranges)?,
            Engine::Emulated { .. } => GuestRam::shared(&ranges)?,
        };
        let start = |machine: &Machine, workers: &[Arc<Worker>]| {
            machine.start();
            Ok(match &config.engine {
                Engine::Kvm => Cpus::Kvm(Kvm::start(&config, kernel, machine, workers)?),
                Engine::Emulated { qemu } => {
                    Cpus::Emulated(Emulated::start(qemu, &config, kernel, machine, workers)?)
                }
            })
        };
        Self::assemble(&config, ram, Box::new(on_connect), start)
    }

    pub(crate) fn assemble(
        config: &Config,
        ram: GuestRam,
        on_connect: vsock::OnConnect,
        cpus: impl FnOnce(&Machine, &[Arc<Worker>]) -> Result<Cpus, Error>,
    ) -> Result<Vm, Error> {
        let files = config.filesystems.iter().map(|(_, server)| server.clone()).collect();
        let machine = Machine::new(Arc::new(ram), files)?;

        let mut workers = Workers::new(&machine);
        workers.add(Poller::new()?, entropy::Entropy)?;
        let poller = Poller::new()?;
        let (device, vsock) = vsock::Vsock::new(&poller, on_connect, machine.offload.clone());
        workers.add(poller, device)?;
        for (tag, server) in &config.filesystems {
            let poller = Poller::new()?;
            let device = fs::Fs::new(&poller, tag, server.clone(), &machine.ram, &config.engine)?;
            workers.add(poller, device)?;
        }
        let poller = Poller::new()?;
        let (device, taps) = net::Net::new(&poller);
        workers.add(poller, device)?;
        if matches!(config.engine, Engine::Kvm) {
            workers.add(Poller::new()?, balloon::Balloon)?;
        }

        let cpus = cpus(&machine, workers.all())?;
        // Last, because the guest is booting meanwhile and needs no device for a while.
        workers.spawn()?;
        Ok(Vm { cpus, workers, vsock, taps, machine })
    }

    /// Splices `stream` to a vsock port of the guest, without waiting. A refusal closes `stream`.
    pub fn connect(&self, port: u32, stream: UnixStream) {
        self.vsock.connect(port, stream);
    }

    /// Joins `tap` to a VLAN of the guest's network device. The tap must be non-blocking and opened
    /// with `IFF_TAP | IFF_NO_PI | IFF_VNET_HDR`.
    pub fn attach_tap(&self, vlan: u16, tap: OwnedFd) -> Result<(), Error> {
        self.taps.attach(vlan, tap).map_err(|source| Error::Tap { vlan, source })
    }

    /// Closes the tap of `vlan`, if it has one.
    pub fn detach_tap(&self, vlan: u16) {
        self.taps.detach(vlan);
    }

    /// Blocks until the guest resets or panics, or an engine or device fails.
    pub fn wait(&self) -> Stop {
        self.machine.stop.wait().clone()
    }

    /// What [`Vm::wait`] would return at once, if the guest has stopped.
    pub fn stopped(&self) -> Option<Stop> {
        self.machine.stop.get().cloned()
    }

    /// The last few KiB of the kernel's messages, with control characters escaped.
    pub fn console_tail(&self) -> String {
        self.machine.console.tail()
    }

    /// Stops the vCPUs and drains the devices. If that misses the deadline, the guest runs on.
    pub fn barrier(&self, deadline: Duration) -> Result<Barrier<'_>, Error> {
        let end = Instant::now() + deadline.min(Duration::from_secs(u32::MAX.into()));
        let missed = |waiting_for| Error::BarrierDeadline { waiting_for, deadline };
        let vcpus = match &self.cpus {
            Cpus::Kvm(kvm) => kvm.pause(end).map(|closed| (Some(closed), None)),
            Cpus::Emulated(qemu) => qemu.pause(end).map(|stopped| (None, Some(stopped))),
        };
        let vcpus = vcpus.ok_or_else(|| missed("the vCPUs"))?;
        let devices = self.workers.drain(end).ok_or_else(|| missed("the devices"))?;
        let files: Option<_> = self.machine.files.iter().map(|server| server.hold(end)).collect();
        let files = files.ok_or_else(|| missed("the file servers"))?;
        match self.stopped() {
            Some(stop) => Err(Error::Stopped(stop)),
            None => Ok(Barrier { files, _devices: devices, _vcpus: vcpus, vm: self }),
        }
    }

    /// QEMU's pid, on the emulated engine.
    pub fn helper_pid(&self) -> Option<u32> {
        match &self.cpus {
            Cpus::Kvm(_) => None,
            Cpus::Emulated(emulated) => Some(emulated.pid()),
        }
    }

    /// Bytes of guest RAM that the host has in memory now for this guest alone.
    pub fn resident_memory(&self) -> Result<u64, Error> {
        Ok(self.machine.ram.resident()?)
    }

    pub fn memory_usage(&self) -> Result<pvisor_memory::Usage, Error> {
        Ok(self.machine.ram.usage()?)
    }

    pub fn counters(&self) -> Counters {
        let exits = match &self.cpus {
            Cpus::Kvm(kvm) => kvm.exits(),
            Cpus::Emulated(_) => Default::default(),
        };
        let devices = self.workers.all().iter().map(|w| (w.spec().name(), w.counters())).collect();
        Counters { exits, devices }
    }
}
