//! The monitor process.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use pvisor_net::egress::{BadRule, Resolver};
use pvisor_net::{Namespace, Network};
use pvisor_protocol::{Channel, Chore, GUEST_PORT};
use pvisor_vmm::Vm;
use rustix::process::{Pid, Signal};

use super::exports::{Export, Exports};
use super::network::Networks;
use super::save::{self, Deadline};
use super::sleep::Sleeper;
use super::start::{self, Arrival};
use super::{Blueprint, Condition, Memory, Origin, Reply, Request, Shape, idle, lock};
use crate::plan::egress;
use crate::resources::MEMORY_BLOCK;
use crate::snapshot::{SavedContainer, Template};
use crate::{jail, log, process, sys};

const NO_DESCRIPTOR: &str = "the monitor has run out of descriptors; raise RLIMIT_NOFILE";
const RENAME_PATIENCE: Duration = Duration::from_secs(30);

struct Machine {
    vm: Vm,
    shape: Shape,
    exports: Exports,
    networks: Networks,
    origin: Origin,
    sleeper: Sleeper,
    /// Set by the first request for a session, which follows its container's exports.
    lent: OnceLock<()>,
    booted: OnceLock<()>,
    /// Its template, until that has been told what a start uses.
    untaught: Mutex<Option<Box<Template>>>,
    added_blocks: AtomicU64,
    /// By descriptor number.
    clients: Mutex<HashMap<i32, Arc<Channel>>>,
}

/// What one client has lent.
#[derive(Default)]
struct Lease {
    // The network goes first: what the guest still sends may lead to a socket on a volume.
    network: Option<Arc<Network>>,
    exports: Vec<Arc<Export>>,
    /// What goes back with the next answer.
    enclosed: Vec<File>,
}

/// Becomes the monitor, in a newly forked process. `creator` is its first client.
pub fn serve(
    mut blueprint: Blueprint,
    title: &str,
    listener: UnixListener,
    creator: Channel,
) -> u8 {
    let kept = [listener.as_raw_fd(), creator.as_fd().as_raw_fd()];
    let mut start = || {
        let detached = detach(title, kept.into_iter().chain(blueprint.descriptors()));
        detached.map_err(|error| format!("cannot start the monitor: {error}"))?;
        let sleeper = blueprint.enter_jail().map_err(|error| error.to_string())?;
        let started = Machine::new(&mut blueprint, title, sleeper)?;
        jail::seal().map(|()| started).map_err(|error| error.to_string())
    };
    let started = start();
    let (machine, arrival) = match started {
        Ok((machine, arrival)) => (&*Box::leak(Box::new(machine)), arrival),
        Err(reason) => {
            let _ = creator.send(&Err::<Reply, _>(reason));
            return 1;
        }
    };
    log::phase("vm-started");
    machine.admit(creator);
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| machine.admit(Channel::new(client)))
    });
    thread::spawn(move || {
        let Machine { vm, sleeper, exports, .. } = machine;
        match arrival.finish(vm, blueprint.boot_timeout, || *machine.lent.wait()) {
            Ok(template) => *lock(&machine.untaught) = template,
            Err(reason) => machine.fail(&reason),
        }
        machine.booted.get_or_init(|| ());
        if let Some(after) = sleeper.settings.after {
            idle::watch(vm, sleeper, exports, after);
        }
    });
    let stop = machine.vm.wait();
    machine.fail(&format!("the VM stopped: {stop}"))
}

fn detach(title: &str, kept: impl Iterator<Item = i32>) -> std::io::Result<()> {
    rustix::process::setsid()?;
    rustix::process::umask(rustix::fs::Mode::empty());
    std::env::set_current_dir("/")?;
    process::set_title("pvisor-monitor", &["pvisor-monitor".into(), title.into()]);
    process::detach_stdio(process::open_null()?, true)?;
    sys::close_all_but(kept.chain(log::descriptor()));
    sys::use_one_heap();
    // A thread that panics must not leave a VM that half works.
    std::panic::set_hook(Box::new(|panic| {
        log::error(format_args!("the monitor failed: {panic}"));
        sys::exit(1)
    }));
    Ok(())
}

impl Machine {
    fn new(
        blueprint: &mut Blueprint,
        id: &str,
        sleeper: Sleeper,
    ) -> Result<(Self, Arrival), String> {
        let (vm, exports, arrival) = start::start(blueprint)?;
        let guard = blueprint
            .egress
            .take()
            .map(|rules| egress::guard(&rules, id, |it| log::warn(it)))
            .transpose()?;
        let is_restored = matches!(arrival, Arrival::FromCheckpoint(..));
        let networks = Networks::new(exports.shared.clone(), is_restored, guard);
        let machine = Self {
            vm,
            shape: blueprint.shape,
            exports,
            networks: networks.map_err(|error| format!("cannot open /proc: {error}"))?,
            origin: arrival.origin(),
            sleeper,
            lent: OnceLock::new(),
            booted: OnceLock::new(),
            untaught: Mutex::default(),
            added_blocks: arrival.added_blocks().into(),
            clients: Mutex::default(),
        };
        Ok((machine, arrival))
    }

    fn admit(&'static self, client: Channel) {
        let (key, client) = (client.as_fd().as_raw_fd(), Arc::new(client));
        self.clients().insert(key, client.clone());
        let attend = move || {
            let mut lease = Lease::default();
            while let Ok((request, fds)) = client.recv_with() {
                let answer = self.answer(request, fds, &mut lease);
                let files = std::mem::take(&mut lease.enclosed);
                let _ = client.send_with(&answer, &Vec::from_iter(files.iter().map(File::as_fd)));
            }
            let visit = (!lease.exports.is_empty()).then(|| self.sleeper.visit(&self.vm));
            drop((lease, visit));
            self.dismiss(key);
        };
        if thread::Builder::new().spawn(attend).is_err() {
            self.dismiss(key);
        }
    }

    fn dismiss(&self, key: i32) {
        let mut clients = self.clients();
        clients.remove(&key);
        if clients.is_empty() {
            self.exit(0);
        }
    }

    fn answer(
        &'static self,
        request: Request,
        fds: Vec<OwnedFd>,
        lease: &mut Lease,
    ) -> Result<Reply, String> {
        match request {
            Request::Grow(ram) => Ok(Reply::Memory(self.grow(ram))),
            Request::Inspect => {
                let files = self.sleeper.file_counters(&self.exports);
                let mut counters = serde_json::json!({"vm": self.vm.counters(), "files": files});
                if let Some(guard) = &self.networks.guard {
                    counters["connections"] = serde_json::json!(guard.tallies());
                }
                Ok(Reply::Counters(counters.to_string()))
            }
            Request::Condition => {
                Ok(Reply::Condition(serde_json::json!(self.condition()?).to_string()))
            }
            Request::LastFigures { container } => {
                Ok(Reply::Figures(self.sleeper.last_figures(&self.vm, &container)))
            }
            Request::Offload => self.offload(),
            Request::Resolver([resolv_conf, hosts]) => {
                let resolver = || Resolver::parse(&resolv_conf, &hosts);
                self.networks.guard.iter().for_each(|guard| guard.use_resolver(resolver()));
                Ok(Reply::Done)
            }
            Request::Egress { allows, rule } => {
                let guard = self.networks.guard.as_ref().ok_or("the VM has no egress policy")?;
                let rule = rule.parse().map_err(|error: BadRule| error.to_string())?;
                guard.change(allows, rule).map(|()| Reply::Done)
            }
            request => self.visit(request, fds, lease),
        }
    }

    /// Answers a request that needs the guest awake.
    fn visit(
        &'static self,
        request: Request,
        mut fds: Vec<OwnedFd>,
        lease: &mut Lease,
    ) -> Result<Reply, String> {
        let visit = self.sleeper.visit(&self.vm);
        let mut descriptor = || fds.pop().ok_or(NO_DESCRIPTOR);
        match request {
            Request::Export { name, kind } => {
                let export = self.exports.add(name, descriptor()?, kind, &self.networks)?;
                lease.exports.push(export.clone());
                return Ok(Reply::Exported(export.name.clone()));
            }
            Request::Connect => {
                let session = descriptor()?;
                self.lent.get_or_init(|| ());
                self.booted.wait();
                self.exports.sync();
                self.networks.catch_up();
                self.vm.connect(GUEST_PORT, session.into());
            }
            Request::Sync => self.exports.sync(),
            Request::Release => drop(std::mem::take(lease)),
            Request::AttachNetwork { container, companion, is_hosts } => {
                self.note_footprint();
                let namespace = match is_hosts {
                    true => descriptor().map_or(Namespace::Host, Namespace::Lent),
                    false => Namespace::Private(descriptor()?),
                };
                let network =
                    self.networks.attach(&self.vm, container, companion.as_deref(), namespace);
                lease.network = Some(network.map_err(|error| error.to_string())?);
            }
            Request::SyncNetwork { container } => {
                self.networks.sync(&container).map_err(|error| error.to_string())?;
            }
            Request::Save { container, timeout } | Request::SaveSince { container, timeout } => {
                let (_turn, mut files) =
                    (self.sleeper.take_turn(&visit), fds.into_iter().map(File::from));
                let (memory, job) = self.job(container, timeout, &mut files)?;
                let kept = job.checkpoint(&self.vm, memory, files.next());
                sys::trim_heap();
                return kept
                    .map(|kept| if kept.is_empty() { Reply::Done } else { Reply::Kept(kept) });
            }
            Request::Branch { container, timeout } => {
                let (_turn, mut files) =
                    (self.sleeper.take_turn(&visit), fds.into_iter().map(File::from));
                let (layer, job) = self.job(container, timeout, &mut files)?;
                let branched = job.branch(&self.vm, layer);
                sys::trim_heap();
                let layout;
                (lease.enclosed, layout) = branched?;
                return Ok(Reply::Layout(layout));
            }
            Request::Rename { container, name } => {
                let chore = Chore::Rename { container, name };
                let failure = Deadline::after(RENAME_PATIENCE).ask(&self.vm, &chore).err();
                return Ok(Reply::Warning(failure));
            }
            Request::Wake => {
                let _turn = self.sleeper.take_turn(&visit);
                let restored = self.vm.pager().map_or(Ok(()), |pager| pager.restore());
                restored.map_err(|error| error.to_string())?;
            }
            Request::Grow(_)
            | Request::Inspect
            | Request::Condition
            | Request::LastFigures { .. }
            | Request::Egress { .. }
            | Request::Resolver(_)
            | Request::Offload => {
                unreachable!("`answer` takes these")
            }
        }
        Ok(Reply::Done)
    }

    /// Takes the first three of `files`, and returns the one for the memory.
    fn job(
        &self,
        container: SavedContainer,
        timeout: Duration,
        files: &mut impl Iterator<Item = File>,
    ) -> Result<(File, save::Job), String> {
        let mut next = || files.next().ok_or(NO_DESCRIPTOR);
        let (memory, nameless, inventory) = (next()?, next()?, next()?);
        let (shape, added_blocks) = (self.shape, self.grow(0).blocks.len() as u64);
        let deadline = Deadline::after(timeout);
        Ok((memory, save::Job { shape, added_blocks, container, nameless, inventory, deadline }))
    }

    /// For when the first container exists, and nothing of its workload has run.
    fn note_footprint(&self) {
        if let Some(template) = lock(&self.untaught).take()
            && let Ok(footprint) = self.vm.footprint()
        {
            // Without it, later starts are only slower.
            let _ = template.note_footprint(&footprint);
        }
    }

    fn offload(&'static self) -> Result<Reply, String> {
        self.booted.wait();
        let (done, outcome) = mpsc::channel();
        // On a thread of its own, which may have to stay with the guest while that sleeps.
        let offload = move || {
            self.sleeper.offload(&self.vm, &self.exports, &|| true, |result| _ = done.send(result))
        };
        thread::Builder::new()
            .spawn(offload)
            .map_err(|error| format!("cannot start a thread: {error}"))?;
        outcome.recv().map_err(|error| error.to_string())??;
        Ok(Reply::Warning(self.sleeper.warning.clone()))
    }

    fn condition(&self) -> Result<Condition, String> {
        self.sleeper.notice_work(&self.vm);
        let usage = self.vm.memory_usage().map_err(|error| error.to_string())?;
        let paging = self.vm.pager().map(|pager| pager.paging()).unwrap_or_default();
        Ok(Condition {
            origin: self.origin,
            is_offloaded: paging.asleep,
            resident: usage.private,
            shared: usage.shared,
            offloaded: paging.offloaded,
            stored: paging.stored,
            written: paging.written,
            compression_ratio: (paging.stored > 0)
                .then(|| paging.stored_plain as f64 / paging.stored as f64),
            offloads: paging.offloads,
            wakes: paging.wakes,
            page_faults: paging.faults,
            wake_latency_seconds: paging.wake_seconds,
        })
    }

    fn grow(&self, ram: u64) -> Memory {
        let mut blocks =
            pvisor_vmm::spare_memory_blocks(self.shape.boot_memory, self.shape.max_memory);
        let wanted = ram.saturating_sub(self.shape.boot_memory).div_ceil(MEMORY_BLOCK);
        blocks
            .truncate(self.added_blocks.fetch_max(wanted, Ordering::Relaxed).max(wanted) as usize);
        Memory { ram: self.shape.boot_memory + blocks.len() as u64 * MEMORY_BLOCK, blocks }
    }

    fn fail(&self, reason: &str) -> ! {
        let report = match self.vm.console_tail().trim_end() {
            "" => format!("{reason}. The guest kernel printed nothing"),
            tail => format!("{reason}. The guest kernel's last messages:\n{tail}"),
        };
        for client in self.clients().values() {
            let _ = client.set_timeout(Some(Duration::from_secs(1)));
            let _ = client.send(&Err::<Reply, _>(&report));
        }
        self.exit(1)
    }

    /// QEMU goes first, so that once the monitor is gone, all of the VM is.
    fn exit(&self, code: u8) -> ! {
        if let Some(qemu) = self.vm.helper_pid().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = rustix::process::kill_process(qemu, Signal::KILL);
            process::reap(qemu);
        }
        sys::exit(code)
    }

    fn clients(&self) -> std::sync::MutexGuard<'_, HashMap<i32, Arc<Channel>>> {
        lock(&self.clients)
    }
}
