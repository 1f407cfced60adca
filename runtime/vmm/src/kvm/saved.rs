//! What KVM holds of a VM: the vCPUs, their interrupt controllers and the clock.

use std::io;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use kvm_bindings::{
    CpuId, Msrs, kvm_clock_data, kvm_cpuid_entry2, kvm_debugregs, kvm_lapic_state, kvm_mp_state,
    kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::ioapic::IoApic;
use super::mmio::{SavedTransport, Transport};
use super::{Kvm, cpuid, create, probe};
use crate::error::Context;
use crate::virtio::Worker;
use crate::vm::Machine;
use crate::{Config, Error, lock};

const MSR_TSC: u32 = 0x10;
const MSR_TSC_DEADLINE: u32 = 0x6e0;
/// KVM leaves the MTRRs out of its list. Linux sets none but this.
const MSR_MTRR_DEF_TYPE: u32 = 0x2ff;
const HYPER_V_MSRS: std::ops::Range<u32> = 0x4000_0000..0x4000_0200;
/// KVM takes fewer than 256 in one request.
const MSRS_AT_ONCE: usize = 128;

#[derive(Serialize, Deserialize)]
pub struct Saved {
    features: Vec<Raw<kvm_cpuid_entry2>>,
    tsc_khz: u32,
    /// The guest's monotonic clock and the host's wall clock at one moment, in nanoseconds.
    clock: u64,
    host_time: i64,
    vcpus: Vec<SavedVcpu>,
    ioapic: IoApic,
    transports: Vec<SavedTransport>,
}

#[derive(Serialize, Deserialize)]
struct SavedVcpu {
    mp_state: Raw<kvm_mp_state>,
    regs: Raw<kvm_regs>,
    sregs: Raw<kvm_sregs>,
    xsave: Raw<kvm_xsave>,
    xcrs: Raw<kvm_xcrs>,
    debug_regs: Raw<kvm_debugregs>,
    lapic: Raw<kvm_lapic_state>,
    msrs: Vec<(u32, u64)>,
    events: Raw<kvm_vcpu_events>,
}

/// A struct of the kernel's ABI, stored as its bytes.
struct Raw<T>(T);

impl<T: IntoBytes + Immutable> Serialize for Raw<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0.as_bytes())
    }
}

impl<'de, T: FromBytes> Deserialize<'de> for Raw<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?;
        let wrong = |_| serde::de::Error::invalid_length(bytes.len(), &std::any::type_name::<T>());
        T::read_from_bytes(&bytes).map(Self).map_err(wrong)
    }
}

impl Kvm {
    /// The vCPUs must be paused, and the devices drained.
    pub fn save(&self) -> Result<Saved, Error> {
        let listed = probe::open()?.get_msr_index_list().to("list KVM's MSRs")?;
        let listed = listed.as_slice().iter().copied().filter(|msr| !HYPER_V_MSRS.contains(msr));
        let msrs: Vec<u32> = listed.chain([MSR_MTRR_DEF_TYPE]).collect();
        let vcpus: io::Result<_> = self.vcpus.fds().map(|fd| SavedVcpu::read(&fd, &msrs)).collect();
        Ok(Saved {
            features: self.features.as_slice().iter().copied().map(Raw).collect(),
            tsc_khz: self.vcpus.fds().find_map(|fd| fd.get_tsc_khz().ok()).unwrap_or(0),
            vcpus: vcpus.to("save a vCPU")?,
            clock: self.bus.vm.get_clock().to("read the guest's clock")?.clock,
            host_time: host_time(),
            ioapic: lock(&self.bus.ioapic).clone(),
            transports: self.bus.transports.iter().map(Transport::save).collect(),
        })
    }

    /// Also returns the nanoseconds that the guest has missed.
    pub fn restore(
        config: &Config,
        machine: &Machine,
        workers: &[Arc<Worker>],
        saved: &Saved,
    ) -> Result<(Self, i64), Error> {
        if (saved.vcpus.len(), saved.transports.len()) != (config.vcpus as usize, workers.len()) {
            return Err(Error::Misfit("it has another number of vCPUs or devices".into()));
        }
        let features: Vec<_> = saved.features.iter().map(|leaf| leaf.0).collect();
        let features = CpuId::from_entries(&features).map_err(|e| Error::Misfit(e.to_string()))?;
        let choose = |host| cpuid::check(&features, &host).map(|()| features.clone());
        let parts = create(config, machine, workers, choose)?;

        // KVM keeps the counters in step only if they are given one value.
        let tsc = saved.vcpus.iter().map(|vcpu| vcpu.msr(MSR_TSC)).max().unwrap_or(0);
        for (fd, vcpu) in parts.fds.iter().zip(&saved.vcpus) {
            set_tsc_rate(fd, saved.tsc_khz)?;
            vcpu.write(fd, tsc)?;
        }
        let clock = kvm_clock_data { clock: saved.clock, ..Default::default() };
        parts.bus.vm.set_clock(&clock).to("set the guest's clock")?;
        let missed = host_time().saturating_sub(saved.host_time);

        saved.ioapic.install_routes(&parts.bus.vm).to("route the guest's interrupts")?;
        lock(&parts.bus.ioapic).clone_from(&saved.ioapic);
        let transports = parts.bus.transports.iter().zip(&saved.transports);
        transports.for_each(|(transport, saved)| transport.restore(saved));
        Ok((Self::assemble(parts, machine)?, missed))
    }
}

impl SavedVcpu {
    fn read(fd: &VcpuFd, msrs: &[u32]) -> io::Result<Self> {
        // Reading the run state takes pending INIT and startup signals, so it comes first.
        Ok(Self {
            mp_state: Raw(fd.get_mp_state()?),
            regs: Raw(fd.get_regs()?),
            sregs: Raw(fd.get_sregs()?),
            xsave: Raw(fd.get_xsave()?),
            xcrs: Raw(fd.get_xcrs()?),
            debug_regs: Raw(fd.get_debug_regs()?),
            lapic: Raw(fd.get_lapic()?),
            msrs: read_msrs(fd, msrs)?,
            events: Raw(fd.get_vcpu_events()?),
        })
    }

    fn write(&self, fd: &VcpuFd, tsc: u64) -> Result<(), Error> {
        let registers = || {
            fd.set_mp_state(self.mp_state.0)?;
            fd.set_regs(&self.regs.0)?;
            // These hold the local APIC's mode, which decides how its state is read.
            fd.set_sregs(&self.sregs.0)?;
            // SAFETY: KVM reads more than this struct only for a process that has asked for larger
            // guest state with `arch_prctl`, which this one never does.
            unsafe { fd.set_xsave(&self.xsave.0) }?;
            fd.set_xcrs(&self.xcrs.0)?;
            fd.set_debug_regs(&self.debug_regs.0)?;
            fd.set_lapic(&self.lapic.0)
        };
        registers().to("restore a vCPU")?;

        // The deadline means something only after the counter and the local APIC. Without one, a
        // timer that had just expired could be lost.
        let deadline = Some(self.msr(MSR_TSC_DEADLINE)).filter(|&at| at != 0).unwrap_or(tsc);
        let others = self.msrs.iter().filter(|(msr, _)| ![MSR_TSC, MSR_TSC_DEADLINE].contains(msr));
        let msrs = [(MSR_TSC, tsc)].into_iter().chain(others.copied());
        write_msrs(fd, &msrs.chain([(MSR_TSC_DEADLINE, deadline)]).collect::<Vec<_>>())?;
        fd.set_vcpu_events(&self.events.0).to("restore a vCPU")
    }

    fn msr(&self, wanted: u32) -> u64 {
        self.msrs.iter().find(|(msr, _)| *msr == wanted).map_or(0, |&(_, value)| value)
    }
}

fn request(msrs: impl Iterator<Item = (u32, u64)>) -> io::Result<Msrs> {
    let entry = |(index, data)| kvm_msr_entry { index, data, ..Default::default() };
    let entries: Vec<_> = msrs.take(MSRS_AT_ONCE).map(entry).collect();
    Msrs::from_entries(&entries).map_err(io::Error::other)
}

/// KVM stops at an MSR that this guest does not have. That one is left out.
fn read_msrs(fd: &VcpuFd, mut msrs: &[u32]) -> io::Result<Vec<(u32, u64)>> {
    let mut values = Vec::new();
    while !msrs.is_empty() {
        let mut batch = request(msrs.iter().map(|&msr| (msr, 0)))?;
        let done = fd.get_msrs(&mut batch)?;
        values.extend(batch.as_slice()[..done].iter().map(|entry| (entry.index, entry.data)));
        msrs = &msrs[(done + 1).min(batch.as_slice().len())..];
    }
    Ok(values)
}

/// KVM may refuse an MSR that the guest never used, or one that has the value already.
fn write_msrs(fd: &VcpuFd, mut msrs: &[(u32, u64)]) -> Result<(), Error> {
    while !msrs.is_empty() {
        let batch = request(msrs.iter().copied()).to("restore a vCPU's MSRs")?;
        let done = fd.set_msrs(&batch).to("restore a vCPU's MSRs")?;
        if let Some(&kvm_msr_entry { index, data, .. }) = batch.as_slice().get(done)
            && data != 0
            && read_msrs(fd, &[index]).to("restore a vCPU's MSRs")? != [(index, data)]
        {
            return Err(Error::ForeignCpu(format!("MSR {index:#x} to hold {data:#x}")));
        }
        msrs = &msrs[(done + 1).min(batch.as_slice().len())..];
    }
    Ok(())
}

/// The guest keeps time by kvm-clock, so a small difference only makes its timers a little early
/// or late.
fn set_tsc_rate(fd: &VcpuFd, khz: u32) -> Result<(), Error> {
    let here = fd.get_tsc_khz().unwrap_or(0);
    if khz.abs_diff(here) > khz / 100 && khz != 0 && fd.set_tsc_khz(khz).is_err() {
        return Err(Error::ForeignCpu(format!("a time-stamp counter of {khz} kHz, not {here}")));
    }
    Ok(())
}

fn host_time() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as i64)
}
