//! The monitor process.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use pvisor_net::{Namespace, Network};
use pvisor_protocol::{Channel, GUEST_PORT, PRIVATE_FS, READY_PORT, SHARED_FS};
use pvisor_vmm::Vm;
use rustix::process::{Pid, Resource, Rlimit, Signal};

use super::exports::{Export, Exports};
use super::network::Networks;
use super::{Blueprint, Memory, Reply, Request, Shape};
use crate::resources::MEMORY_BLOCK;
use crate::{log, process, sys};

struct Machine {
    vm: Vm,
    shape: Shape,
    exports: Exports,
    networks: Networks,
    booted: OnceLock<()>,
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
}

/// Becomes the monitor, in a newly forked process. `creator` is its first client.
pub fn serve(blueprint: &Blueprint, title: &str, listener: UnixListener, creator: Channel) -> u8 {
    let (ready, readiness) = mpsc::sync_channel(1);
    let started = detach(title, &listener, &creator)
        .map_err(|error| format!("cannot start the monitor: {error}"))
        .and_then(|()| Machine::boot(blueprint, ready));
    let machine = match started {
        Ok(machine) => &*Box::leak(Box::new(machine)),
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
    let limit = blueprint.boot_timeout;
    thread::spawn(move || {
        match readiness.recv_timeout(limit) {
        Ok(()) => *machine.booted.get_or_init(|| ()),
        Err(_) => machine.fail(&format!(
            "the guest did not boot within {limit:?}; check `kernel` and `boot_timeout` in pVisor's config.toml"
        )),
    }
    });
    let stop = machine.vm.wait();
    machine.fail(&format!("the VM stopped: {stop}"))
}

fn detach(title: &str, listener: &UnixListener, creator: &Channel) -> std::io::Result<()> {
    rustix::process::setsid()?;
    rustix::process::umask(rustix::fs::Mode::empty());
    std::env::set_current_dir("/")?;
    process::set_title("pvisor-monitor", &["pvisor-monitor".into(), title.into()]);
    process::detach_stdio(process::open_null()?, true)?;
    sys::close_all_but(
        [listener.as_raw_fd(), creator.as_fd().as_raw_fd()].into_iter().chain(log::descriptor()),
    );
    sys::use_one_heap();
    // A thread that panics must not leave a VM that half works.
    std::panic::set_hook(Box::new(|panic| {
        log::error(format_args!("the monitor failed: {panic}"));
        sys::exit(1)
    }));
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

impl Machine {
    fn boot(blueprint: &Blueprint, ready: mpsc::SyncSender<()>) -> Result<Self, String> {
        let exports =
            Exports::new().map_err(|error| format!("cannot start the file server: {error}"))?;
        let (private, shared) = (&exports.private, &exports.shared);
        let shape = blueprint.shape;
        let config = pvisor_vmm::Config {
            engine: blueprint.engine.clone(),
            kernel: blueprint.kernel.clone(),
            init: blueprint.guest_init,
            vcpus: shape.vcpus,
            memory: shape.boot_memory,
            max_memory: shape.max_memory,
            filesystems: vec![
                (PRIVATE_FS.0.into(), private.clone()),
                (SHARED_FS.0.into(), shared.clone()),
            ],
            kernel_args: String::new(),
        };
        let on_connect =
            move |port, _stream: UnixStream| port == READY_PORT && ready.try_send(()).is_ok();
        let vm = Vm::start(config, on_connect)
            .map_err(|error| format!("cannot start the VM: {error}"))?;
        let networks =
            Networks::new(shared.clone()).map_err(|error| format!("cannot open /proc: {error}"))?;
        let (booted, added_blocks, clients) = Default::default();
        Ok(Self { vm, shape, exports, networks, booted, added_blocks, clients })
    }

    fn admit(&'static self, client: Channel) {
        let (key, client) = (client.as_fd().as_raw_fd(), Arc::new(client));
        self.clients().insert(key, client.clone());
        let attend = move || {
            let mut lease = Lease::default();
            while let Ok((request, fds)) = client.recv_with() {
                let _ = client.send(&self.answer(request, fds, &mut lease));
            }
            drop(lease);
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
        mut fds: Vec<OwnedFd>,
        lease: &mut Lease,
    ) -> Result<Reply, String> {
        let mut descriptor =
            || fds.pop().ok_or("the monitor has run out of descriptors; raise RLIMIT_NOFILE");
        match request {
            Request::Export { name, kind } => {
                let export = self.exports.add(name, descriptor()?, kind, &self.networks)?;
                lease.exports.push(export.clone());
                return Ok(Reply::Exported(export.name.clone()));
            }
            Request::Connect => {
                let session = descriptor()?;
                self.booted.wait();
                self.exports.sync();
                self.networks.catch_up();
                self.vm.connect(GUEST_PORT, session.into());
            }
            Request::Sync => self.exports.sync(),
            Request::Grow(ram) => return Ok(Reply::Memory(self.grow(ram))),
            Request::Inspect => {
                let files = serde_json::json!({"rootfs": self.exports.private.counters(), "volumes": self.exports.shared.counters()});
                let counters = serde_json::json!({"vm": self.vm.counters(), "files": files});
                return Ok(Reply::Counters(counters.to_string()));
            }
            Request::Release => drop(std::mem::take(lease)),
            Request::AttachNetwork { container, companion, is_hosts } => {
                let namespace =
                    if is_hosts { Namespace::Host } else { Namespace::Private(descriptor()?) };
                let network =
                    self.networks.attach(&self.vm, container, companion.as_deref(), namespace);
                lease.network = Some(network.map_err(|error| error.to_string())?);
            }
            Request::SyncNetwork { container } => {
                self.networks.sync(&container).map_err(|error| error.to_string())?;
            }
        }
        Ok(Reply::Done)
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
        self.clients.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
