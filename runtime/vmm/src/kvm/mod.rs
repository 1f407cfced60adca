//! The kvm engine: vCPUs on our own threads, and devices on virtio-mmio.

mod boot;
mod bus;
mod cpuid;
mod ioapic;
mod mmio;
mod mptable;
mod prefault;
mod probe;
mod saved;
mod stats;
mod vcpu;

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use kvm_bindings::{
    CpuId, KVM_CAP_PMU_CAPABILITY, KVM_CAP_SPLIT_IRQCHIP, KVM_MAX_CPUID_ENTRIES,
    KVM_PMU_CAP_DISABLE, kvm_enable_cap, kvm_userspace_memory_region,
};
use kvm_ioctls::{VcpuFd, VmFd};
use pvisor_memory::Region;
use vm_memory::GuestMemoryRegion;

use crate::error::Context;
use crate::gate::Closed;
use crate::kernel::Kernel;
use crate::virtio::Worker;
use crate::vm::Machine;
use crate::{Config, Error, cmdline};
use bus::Bus;
use mmio::Transport;
pub use probe::{KvmProblem, probe_kvm};
pub use saved::Saved;
use stats::Stats;
use vcpu::Vcpus;

/// Three pages that older Intel processors need to run real mode, in the device hole.
const TSS_ADDRESS: usize = 0xfffb_d000;

const KERNEL_ARGS: &[&str] = &[
    // It survives a move to a host whose counter runs at another rate.
    "clocksource=kvm-clock",
    // A page that the host has promised for later would never come after a restore.
    "no-kvmapf",
];

/// Memory of this process that the guest sees.
struct Slot {
    guest: u64,
    host: u64,
    len: u64,
}

impl From<&Region> for Slot {
    fn from(region: &Region) -> Self {
        Self { guest: region.start_addr().0, host: region.host_address(), len: region.len() }
    }
}

pub struct Kvm {
    vcpus: Vcpus,
    stats: Stats,
    bus: Arc<Bus>,
    /// The CPU features that the guest booted with.
    features: CpuId,
}

/// A VM whose vCPUs have no threads yet.
struct Parts {
    bus: Bus,
    fds: Vec<VcpuFd>,
    features: CpuId,
}

impl Kvm {
    pub fn start(
        config: &Config,
        kernel: Kernel,
        machine: &Machine,
        workers: &[Arc<Worker>],
    ) -> Result<Self, Error> {
        let cmdline = cmdline::build(config, KERNEL_ARGS, (0..workers.len()).map(mmio::base))?;
        // Loading takes longer than all the rest, and needs nothing of it.
        let parts = thread::scope(|scope| {
            let loader = thread::Builder::new().spawn_scoped(scope, || kernel.load(&machine.ram));
            let loader = loader.to("start a thread of the VM")?;
            let created = create(config, machine, workers, Ok)?;
            boot::write_tables(config, &kernel, &cmdline, workers.len(), &machine.ram)?;
            loader.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            Ok::<_, Error>(created)
        })?;
        parts.fds.iter().try_for_each(boot::set_firmware_msrs)?;
        boot::enter_at(&parts.fds[0], kernel.entry)?;
        Self::assemble(parts, machine)
    }

    fn assemble(Parts { bus, fds, features }: Parts, machine: &Machine) -> Result<Self, Error> {
        let (stats, bus) = (Stats::open(&fds), Arc::new(bus));
        Ok(Self { vcpus: Vcpus::spawn(fds, &bus, machine)?, stats, bus, features })
    }

    /// Stops every vCPU between two instructions, until the result is dropped.
    pub fn pause(&self, deadline: Instant) -> Option<Closed<'_>> {
        self.vcpus.pause(deadline)
    }

    pub fn exits(&self) -> BTreeMap<String, u64> {
        let mut exits = self.stats.exits();
        exits.extend(self.bus.exits().map(|(kind, count)| (kind.to_owned(), count)));
        exits
    }
}

/// `choose` gets the host's CPU features, and returns the guest's.
fn create(
    config: &Config,
    machine: &Machine,
    workers: &[Arc<Worker>],
    choose: impl FnOnce(CpuId) -> Result<CpuId, Error>,
) -> Result<Parts, Error> {
    let kvm = probe::open()?;
    let vm = kvm.create_vm().to("create a KVM VM")?;

    // Memory comes first. Later, each slot would wait out the grace periods of what came before.
    let transports = workers.iter().enumerate().map(|(i, worker)| Transport::new(i, worker));
    let transports = transports.collect::<Result<Vec<_>, _>>()?;
    let pages = transports.iter().map(Transport::page);
    for (region, slot) in machine.ram.regions().iter().map(Slot::from).chain(pages).zip(0..) {
        add_memory(&vm, slot, region)?;
    }
    vm.set_tss_address(TSS_ADDRESS).to("give KVM its task segment")?;
    // No pin is level-triggered, so KVM need report no ends of interrupt.
    enable(&vm, KVM_CAP_SPLIT_IRQCHIP, 0).to("create the local APICs")?;
    // Performance counters are a side channel. A host may have none to turn off.
    let _ = enable(&vm, KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE.into());
    for transport in &transports {
        transport.wire(&vm)?;
    }

    let host = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).to("read KVM's CPU features")?;
    let (features, mut fds) = (choose(host)?, Vec::new());
    for id in 0..config.vcpus {
        let fd = vm.create_vcpu(id.into()).to("create a vCPU")?;
        fd.set_cpuid2(&cpuid::for_vcpu(&features, id, config.vcpus)?)
            .to("set a vCPU's features")?;
        fds.push(fd);
    }
    Ok(Parts { bus: Bus::new(vm, transports, machine), fds, features })
}

fn add_memory(vm: &VmFd, slot: u32, region: Slot) -> Result<(), Error> {
    let region = kvm_userspace_memory_region {
        slot,
        flags: 0,
        guest_phys_addr: region.guest,
        memory_size: region.len,
        userspace_addr: region.host,
    };
    // SAFETY: the regions are guest RAM and the transports' pages. Both are reached only by
    // volatile accesses, and every vCPU thread keeps both mapped for as long as it runs.
    unsafe { vm.set_user_memory_region(region) }.to("give KVM the guest's memory")
}

fn enable(vm: &VmFd, cap: u32, argument: u64) -> Result<(), kvm_ioctls::Error> {
    vm.enable_cap(&kvm_enable_cap { cap, args: [argument, 0, 0, 0], ..Default::default() })
}
