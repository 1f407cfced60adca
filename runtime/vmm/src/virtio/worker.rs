//! One thread for each device, and the calls by which a transport steers it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use pvisor_memory::GuestRam;
use serde::{Deserialize, Serialize};
use vmm_sys_util::epoll::EpollEvent;
use vmm_sys_util::eventfd::EventFd;

use super::order::Order;
use super::poller::{KICK, WAKE};
use super::ring::SavedRing;
use super::{Device, Fault, Memo, Poller, Ring, RingSetup, Spec};
use crate::error::Context;
use crate::gate::{Closed, Gate, Member};
use crate::vm::Machine;
use crate::{DeviceCounters, Error, Stop, lock};

pub struct Worker {
    spec: Spec,
    state: Mutex<State>,
    poller: Poller,
    machine: Machine,
    quit: AtomicBool,
    /// Rings to stop, each for a thread that waits until the sender is dropped.
    to_stop: Mutex<Vec<(usize, mpsc::Sender<()>)>>,
    kicks: AtomicU64,
    interrupts: Arc<AtomicU64>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedDevice {
    name: String,
    rings: Vec<Option<SavedRing>>,
    memo: Memo,
}

struct State {
    device: Box<dyn Device>,
    rings: Vec<Ring>,
    halted: bool,
}

impl State {
    fn pass(&mut self, ram: &GuestRam) -> Result<bool, Fault> {
        let more = self.device.process(&mut self.rings, ram)?;
        self.rings.iter_mut().try_for_each(|ring| ring.flush(ram))?;
        Ok(more)
    }

    /// Takes what a guest left in the rings as it went: its last output may be there.
    fn last_passes(&mut self, ram: &GuestRam) {
        for _ in 0..=usize::from(super::MAX_RING_SIZE) / super::BUDGET {
            if !matches!(self.pass(ram), Ok(true)) {
                break;
            }
        }
    }

    fn halt(&mut self) {
        self.halted = true;
        self.device.halt();
        self.rings.iter_mut().for_each(|ring| _ = ring.stop());
    }
}

/// For transports. `ring` must be below the number of rings in the device's [`Spec`].
impl Worker {
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// A signal on `kick` has the device look at all its rings.
    pub fn watch_kicks(&self, kick: &EventFd) -> std::io::Result<()> {
        self.poller.add_event(kick, KICK)
    }

    pub fn ignore_kicks(&self, kick: &EventFd) {
        self.poller.remove(kick);
    }

    pub fn set_interrupt(&self, ring: usize, interrupt: Option<Arc<EventFd>>) {
        lock(&self.state).rings[ring].set_interrupt(interrupt);
    }

    /// The device first looks at the ring when it is next kicked or woken.
    pub fn start_ring(&self, ring: usize, setup: RingSetup, features: u64) {
        let mut state = lock(&self.state);
        if state.halted {
            return;
        }
        if state.rings[ring].is_started() {
            state.device.reset();
        }
        if let Err(fault) = state.rings[ring].start(setup, features, &self.machine.ram) {
            self.fail(&mut state, fault);
        }
    }

    /// Returns the position at which the ring would go on.
    pub fn stop_ring(&self, ring: usize) -> u16 {
        let mut state = lock(&self.state);
        if state.rings[ring].is_started() {
            state.last_passes(&self.machine.ram);
            state.device.reset();
            self.wake();
        }
        state.rings[ring].stop()
    }

    /// The same for a vCPU, which may not make a device's system calls: the device's thread does it.
    /// Returns whether it has, which it may not once the VM has stopped.
    pub fn have_ring_stopped(&self, ring: usize) -> bool {
        const LOOK_AGAIN: Duration = Duration::from_millis(100);
        let is_stopped = || !lock(&self.state).rings[ring].is_started();
        if is_stopped() {
            return true;
        }
        let (sender, done) = mpsc::channel();
        lock(&self.to_stop).push((ring, sender));
        self.wake();
        while done.recv_timeout(LOOK_AGAIN) == Err(mpsc::RecvTimeoutError::Timeout)
            && self.machine.stop.get().is_none()
            && !self.quit.load(Ordering::SeqCst)
        {}
        is_stopped()
    }

    pub fn wake(&self) {
        self.poller.wake();
    }

    pub fn counters(&self) -> DeviceCounters {
        DeviceCounters {
            kicks: self.kicks.load(Ordering::Relaxed),
            interrupts: self.interrupts.load(Ordering::Relaxed),
        }
    }

    /// The devices must be drained.
    pub fn save(&self) -> SavedDevice {
        let state = lock(&self.state);
        let rings = state.rings.iter().map(Ring::save).collect();
        SavedDevice { name: self.spec.name(), rings, memo: state.device.save() }
    }

    pub fn restore(&self, saved: &SavedDevice) -> Result<(), Error> {
        let (name, state) = (self.spec.name(), &mut *lock(&self.state));
        if (&saved.name, saved.rings.len()) != (&name, state.rings.len()) {
            return Err(Error::Misfit(format!("it has {:?} in place of {name:?}", saved.name)));
        }
        for (ring, saved) in state.rings.iter_mut().zip(&saved.rings) {
            let restored =
                saved.iter().try_for_each(|saved| ring.restore(saved, &self.machine.ram));
            restored.map_err(|fault| Error::Misfit(format!("in {name}, {fault}")))?;
        }
        state.device.restore(&saved.memo);
        self.wake();
        Ok(())
    }

    fn fail(&self, state: &mut State, fault: Fault) {
        self.machine.stop.set(Stop::Device { device: self.spec.name(), reason: fault.to_string() });
        state.halt();
    }

    /// Goes on after the guest has stopped, because host sockets may still be owed its last bytes.
    fn run(&self, gate: &Member) {
        let mut events = [EpollEvent::default(); 32];
        let mut more = false;
        self.machine.await_start();
        while !self.quit.load(Ordering::SeqCst) {
            let count = match self.poller.wait(!more, &mut events) {
                Ok(count) => count,
                Err(error) => {
                    return self
                        .fail(&mut lock(&self.state), Fault::Host("wait for events", error));
                }
            };
            // Read before the pass: only one that began after the vCPUs stopped leaves no request.
            let barrier = gate.closed();
            more = self.handle(&events[..count]);
            let Some(round) = barrier.filter(|_| !more) else { continue };
            // The barrier's own wake-up may have come after the wait, and must not look like input.
            let late = self.poller.wait(false, &mut events).unwrap_or(0);
            more = late > 0 && self.handle(&events[..late]);
            if !more {
                lock(&self.state).device.rest();
                gate.wait(round);
                more = true;
            }
        }
    }

    /// One round of [`Self::run`] on the caller's thread. Says whether work may be left.
    #[cfg(feature = "fuzzing")]
    pub fn step(&self) -> std::io::Result<bool> {
        let mut events = [EpollEvent::default(); 32];
        let count = self.poller.wait(false, &mut events)?;
        Ok(self.handle(&events[..count]) || count == events.len())
    }

    fn handle(&self, events: &[EpollEvent]) -> bool {
        let to_stop = std::mem::take(&mut *lock(&self.to_stop));
        to_stop.into_iter().for_each(|(ring, _waiter)| _ = self.stop_ring(ring));
        let mut state = lock(&self.state);
        for event in events {
            match event.data() {
                WAKE => {}
                KICK => _ = self.kicks.fetch_add(1, Ordering::Relaxed),
                token => state.device.ready(token, event.event_set()),
            }
        }
        if !state.halted && self.machine.stop.get().is_some() {
            state.last_passes(&self.machine.ram);
            state.halt();
        }
        state.pass(&self.machine.ram).unwrap_or_else(|fault| {
            self.fail(&mut state, fault);
            false
        })
    }
}

/// All of a VM's devices, in the order of their transports. Dropping it joins their threads.
pub struct Workers {
    workers: Vec<Arc<Worker>>,
    threads: Vec<JoinHandle<()>>,
    gate: Arc<Gate>,
    machine: Machine,
}

impl Workers {
    pub fn new(machine: &Machine) -> Self {
        let machine = machine.clone();
        Self { workers: Vec::new(), threads: Vec::new(), gate: Arc::default(), machine }
    }

    pub fn add(&mut self, poller: Poller, device: impl Device + 'static) -> Result<(), Error> {
        poller.add_event(self.machine.stop.event(), WAKE).to("set up a device's event loop")?;
        let (spec, interrupts) = (device.spec(), Arc::<AtomicU64>::default());
        let ring = |i| Ring::new(interrupts.clone(), Order::of(&spec.kind, i, &self.machine.files));
        let rings = (0..spec.ring_sizes.len()).map(ring).collect();
        self.workers.push(Arc::new(Worker {
            spec,
            state: Mutex::new(State { device: Box::new(device), rings, halted: false }),
            poller,
            machine: self.machine.clone(),
            quit: AtomicBool::new(false),
            to_stop: Mutex::default(),
            kicks: AtomicU64::new(0),
            interrupts,
        }));
        Ok(())
    }

    pub fn all(&self) -> &[Arc<Worker>] {
        &self.workers
    }

    pub fn spawn(&mut self) -> Result<(), Error> {
        for worker in &self.workers {
            let (name, worker, gate) = (worker.spec.name(), worker.clone(), self.gate.join());
            let serve = move || {
                worker.machine.stop.confine(crate::Role::Device);
                worker.run(&gate)
            };
            self.threads.push(self.machine.stop.spawn(name, serve)?);
        }
        Ok(())
    }

    /// Has every device finish the work that it can, then wait. The vCPUs must be stopped.
    pub fn drain(&self, deadline: Instant) -> Option<Closed<'_>> {
        let wake = || self.workers.iter().for_each(|worker| worker.wake());
        let closed = self.gate.close_and(deadline, wake)?;
        closed.wait_for_all(deadline).then_some(closed)
    }

    /// While the devices are drained: waits until one of them has something to do, or for `limit`.
    pub fn await_work(&self, limit: Duration) -> std::io::Result<()> {
        Poller::await_any(self.workers.iter().map(|worker| &worker.poller), limit)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for worker in &self.workers {
            worker.quit.store(true, Ordering::SeqCst);
            worker.wake();
        }
        self.machine.start();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
