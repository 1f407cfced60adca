//! The vCPU threads, and how they are called out of the guest.
//!
//! A request is a flag followed by a signal. The signal's handler sets `immediate_exit`, so one that
//! lands outside `KVM_RUN` ends the next run instead. The thread clears that before it looks at the
//! flags, so no request is stranded behind a wake-up that an earlier one consumed.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Instant;

use kvm_ioctls::{VcpuExit, VcpuFd};
use libc::{c_int, c_void, siginfo_t};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler, unblock_signal};

use super::bus::Bus;
use crate::error::Context;
use crate::gate::{Closed, Gate, Member};
use crate::vm::Machine;
use crate::{Error, Stop, lock};

thread_local! {
    /// The `immediate_exit` byte of this thread's vCPU, while it has one.
    static IMMEDIATE_EXIT: Cell<*mut u8> = const { Cell::new(ptr::null_mut()) };
}

fn set_immediate_exit(on: bool) {
    let flag = IMMEDIATE_EXIT.get();
    if !flag.is_null() {
        // SAFETY: `Vcpu` keeps the byte mapped while the pointer is set, and only this thread and
        // the kernel on its behalf use it.
        unsafe { AtomicU8::from_ptr(flag) }.store(on.into(), SeqCst);
    }
}

extern "C" fn on_kick(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
    set_immediate_exit(true);
}

/// Dropping it ends and joins the threads.
pub struct Vcpus {
    /// A thread keeps its own locked, except while it is paused.
    fds: Vec<Arc<Mutex<VcpuFd>>>,
    machine: Machine,
    threads: Vec<JoinHandle<()>>,
    gate: Arc<Gate>,
    quit: Arc<AtomicBool>,
}

impl Vcpus {
    pub fn spawn(fds: Vec<VcpuFd>, bus: &Arc<Bus>, machine: &Machine) -> Result<Self, Error> {
        register_signal_handler(SIGRTMIN(), on_kick).to("handle the vCPUs' signal")?;
        let fds: Vec<_> = fds.into_iter().map(|fd| Arc::new(Mutex::new(fd))).collect();
        let (threads, gate, quit) = Default::default();
        let mut vcpus = Self { fds: fds.clone(), machine: machine.clone(), threads, gate, quit };
        for (id, fd) in fds.into_iter().enumerate() {
            let vcpu = Vcpu {
                id,
                fd,
                bus: bus.clone(),
                machine: machine.clone(),
                gate: vcpus.gate.join(),
                quit: vcpus.quit.clone(),
            };
            vcpus.threads.push(machine.stop.spawn(format!("vcpu{id}"), move || {
                vcpu.machine.stop.confine(crate::Role::Vcpu);
                if let Err(stop) = vcpu.run() {
                    vcpu.machine.stop.set(stop);
                }
            })?);
        }
        Ok(vcpus)
    }

    pub fn pause(&self, deadline: Instant) -> Option<Closed<'_>> {
        let closed = self.gate.close(deadline)?;
        self.kick();
        closed.wait_for_all(deadline).then_some(closed)
    }

    /// The vCPUs must be paused.
    pub fn fds(&self) -> impl Iterator<Item = MutexGuard<'_, VcpuFd>> {
        self.fds.iter().map(|fd| lock(fd))
    }

    fn kick(&self) {
        for thread in &self.threads {
            // A thread that has ended needs no signal.
            let _ = thread.kill(SIGRTMIN());
        }
    }
}

impl Drop for Vcpus {
    fn drop(&mut self) {
        self.quit.store(true, SeqCst);
        self.machine.start();
        self.kick();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

struct Vcpu {
    id: usize,
    fd: Arc<Mutex<VcpuFd>>,
    bus: Arc<Bus>,
    machine: Machine,
    gate: Member,
    quit: Arc<AtomicBool>,
}

impl Vcpu {
    fn run(&self) -> Result<(), Stop> {
        IMMEDIATE_EXIT.set(&raw mut lock(&self.fd).get_kvm_run().immediate_exit);
        unblock_signal(SIGRTMIN()).map_err(|error| self.failure(error.to_string()))?;
        self.machine.await_start();
        loop {
            set_immediate_exit(false);
            if self.quit.load(SeqCst) {
                return Ok(());
            }
            if let Some(round) = self.gate.closed() {
                // Tells the guest's watchdogs that the gap is no stall. It fails early in boot.
                let _ = lock(&self.fd).kvmclock_ctrl();
                self.gate.wait(round);
            } else {
                self.run_until_kicked()?;
            }
        }
    }

    /// Returns only from an interrupted `KVM_RUN`, which has first completed any access that we
    /// answered. So a paused vCPU is never half-way through an instruction.
    fn run_until_kicked(&self) -> Result<(), Stop> {
        let mut fd = lock(&self.fd);
        let problem = loop {
            match fd.run() {
                Ok(VcpuExit::IoIn(port, data)) => self.bus.read_port(port, data),
                Ok(VcpuExit::IoOut(port, data)) => self.bus.write_port(port, data),
                Ok(VcpuExit::MmioRead(address, data)) => self.bus.read_memory(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => self.bus.write_memory(address, data)?,
                Ok(VcpuExit::Shutdown) => return Err(self.machine.console.reset_reason()),
                Ok(VcpuExit::FailEntry(reason, _)) => {
                    break format!("the processor refused to enter the guest, reason {reason:#x}");
                }
                Ok(VcpuExit::InternalError) => break "KVM cannot emulate what it did".to_owned(),
                Ok(exit) => break format!("unexpected exit {exit:?}"),
                // The second means that a vCPU that waited for its startup IPI has been sent it.
                Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => return Ok(()),
                Err(error) => break format!("KVM_RUN failed: {error}"),
            }
        };
        drop(fd);
        Err(self.failure(problem))
    }

    fn failure(&self, problem: String) -> Stop {
        let place = lock(&self.fd).get_regs().map(|regs| format!(" at {:#x}", regs.rip));
        Stop::Engine(format!("vCPU {}{}: {problem}", self.id, place.unwrap_or_default()))
    }
}

impl Drop for Vcpu {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.set(ptr::null_mut());
    }
}
