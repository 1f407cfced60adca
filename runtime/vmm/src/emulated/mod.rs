//! The emulated engine: QEMU runs the vCPUs, and our devices serve it by vhost-user.

mod command;
mod rendezvous;
mod vhost_user;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use vhost::vhost_user::{BackendReqHandler, Error as VhostError};

use crate::console::Console;
use crate::error::Context;
use crate::gate::{Closed, Gate};
use crate::initrd::Initrd;
use crate::kernel::Kernel;
use crate::virtio::{Kind, Worker};
use crate::vm::Machine;
use crate::{Config, Error, Stop, lock};
use command::{Descriptors, Socket};
use rendezvous::Rendezvous;
use vhost_user::Backend;

pub struct Emulated {
    pid: u32,
    pidfd: OwnedFd,
    thread: Option<JoinHandle<()>>,
    /// Nobody waits at it. It only keeps two pauses apart.
    gate: Gate,
}

/// Keeps QEMU stopped until dropped. The guest's clocks run on.
pub struct Stopped<'a> {
    pidfd: &'a OwnedFd,
    _turn: Closed<'a>,
}

impl Drop for Stopped<'_> {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(self.pidfd, Signal::CONT);
    }
}

impl Emulated {
    pub fn start(
        qemu: &Path,
        config: &Config,
        kernel: Kernel,
        machine: &Machine,
        workers: &[Arc<Worker>],
    ) -> Result<Self, Error> {
        let pair = || UnixStream::pair().to("create a socket for QEMU");
        let initrd = initrd_file(config).to("write the initrd")?;
        let (console, qemu_console) = pair()?;
        let (errors, qemu_errors) = pair()?;
        let (mut links, mut expected, mut devices) = (Vec::new(), Vec::new(), Vec::new());
        for worker in workers {
            if matches!(worker.spec().kind, Kind::Net) {
                let rendezvous = Rendezvous::new().to("create a socket for QEMU")?;
                devices.push((worker.spec(), Socket::Abstract(rendezvous.name.clone())));
                expected.push((worker.clone(), rendezvous));
            } else {
                let (ours, theirs) = pair()?;
                links.push(Link::new(worker, ours).to("create a socket for QEMU")?);
                devices.push((worker.spec(), Socket::Inherited(theirs)));
            }
        }
        let descriptors = Descriptors {
            kernel: kernel.file.as_fd(),
            initrd: initrd.as_fd(),
            ram: machine.ram.file().expect("the emulated engine's RAM is shared"),
            console: qemu_console.as_fd(),
            devices,
        };
        let mut command = command::build(qemu, config, &descriptors)?;
        command.stderr(OwnedFd::from(qemu_errors));

        let supervisor = Supervisor {
            machine: machine.clone(),
            links,
            expected,
            outputs: vec![(console, machine.console.clone()), (errors, Arc::default())],
            initrd: Some(initrd),
        };
        // The death signal follows the thread that forked, so that must be one that stays.
        let (report, spawned) = mpsc::channel();
        let thread = machine.stop.spawn("qemu".into(), move || match spawn(command) {
            Ok((child, pidfd)) => {
                let _ = report.send(Ok((child.id(), pidfd)));
                supervisor.machine.stop.confine(crate::Role::Device);
                supervisor.run(child);
            }
            Err(error) => _ = report.send(Err(error)),
        })?;
        match spawned.recv().unwrap_or_else(|error| Err(io::Error::other(error))) {
            Ok((pid, pidfd)) => {
                Ok(Self { pid, pidfd, thread: Some(thread), gate: Gate::default() })
            }
            Err(source) => {
                let _ = thread.join();
                Err(Error::Qemu { path: qemu.to_owned(), source })
            }
        }
    }

    pub fn pause(&self, deadline: Instant) -> Option<Stopped<'_>> {
        let stopped = Stopped { _turn: self.gate.close(deadline)?, pidfd: &self.pidfd };
        pidfd_send_signal(&self.pidfd, Signal::STOP).ok()?;
        // This is reported only once every thread has stopped.
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        while waitid(WaitId::PidFd(self.pidfd.as_fd()), options).ok()?.is_none() {
            (Instant::now() < deadline).then(|| std::thread::sleep(Duration::from_millis(1)))?;
        }
        Some(stopped)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }
}

impl Drop for Emulated {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn initrd_file(config: &Config) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("initrd", MemfdFlags::CLOEXEC)?);
    Initrd::new(config.init).pieces().iter().try_for_each(|piece| file.write_all(piece))?;
    Ok(file)
}

fn spawn(mut command: Command) -> io::Result<(Child, OwnedFd)> {
    let mut child = command.spawn()?;
    match pidfd_open(Pid::from_child(&child), PidfdFlags::empty()) {
        Ok(pidfd) => Ok((child, pidfd)),
        Err(errno) => {
            let _ = child.kill().and_then(|()| child.wait());
            Err(errno.into())
        }
    }
}

/// One device's vhost-user socket.
struct Link {
    name: String,
    socket: UnixStream,
    backend: Arc<Mutex<Backend>>,
    handler: BackendReqHandler<Mutex<Backend>>,
}

impl Link {
    fn new(worker: &Arc<Worker>, socket: UnixStream) -> io::Result<Self> {
        let backend = Arc::new(Mutex::new(Backend::new(worker.clone())));
        let handler = BackendReqHandler::from_stream(socket.try_clone()?, backend.clone());
        Ok(Self { name: worker.spec().name(), socket, backend, handler })
    }
}

/// Answers QEMU and collects its output for as long as it lives.
struct Supervisor {
    machine: Machine,
    links: Vec<Link>,
    expected: Vec<(Arc<Worker>, Rendezvous)>,
    /// The guest's console, then QEMU's own errors. They end when QEMU does.
    outputs: Vec<(UnixStream, Arc<Console>)>,
    initrd: Option<File>,
}

impl Supervisor {
    fn run(mut self, mut child: Child) {
        let errors = self.outputs[1].1.clone();
        let met = self.meet(Pid::from_child(&child));
        let met = met.map_err(|error| Stop::Engine(format!("cannot accept QEMU's call: {error}")));
        if let Err(stop) = met.and_then(|()| self.serve()) {
            self.machine.stop.set(stop);
            let _ = child.kill();
        }
        self.machine.stop.set(match child.wait() {
            Ok(status) if status.success() && !errors.tail().contains("terminating on signal") => {
                self.machine.console.reset_reason()
            }
            Ok(status) => {
                let said = errors.tail();
                Stop::Engine(format!("QEMU ended with {status}\n{said}").trim_end().to_owned())
            }
            Err(error) => Stop::Engine(format!("cannot learn how QEMU ended: {error}")),
        });
    }

    /// QEMU opens all its sockets before it speaks on any.
    fn meet(&mut self, qemu: Pid) -> io::Result<()> {
        for (worker, rendezvous) in self.expected.drain(..) {
            if let Some(socket) = rendezvous.accept(qemu, &self.outputs[1].0)? {
                self.links.push(Link::new(&worker, socket)?);
            }
        }
        Ok(())
    }

    fn serve(&mut self) -> Result<(), Stop> {
        while !self.outputs.is_empty() {
            let sockets = self.outputs.iter().map(|(socket, _)| socket);
            let sockets = sockets.chain(self.links.iter().map(|link| &link.socket));
            let mut fds: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            rustix::io::retry_on_intr(|| poll(&mut fds, None))
                .map_err(|errno| Stop::Engine(format!("cannot wait for QEMU: {errno}")))?;
            // From the back, so that removing one moves none that is still to come.
            let ready = (0..fds.len()).rev().filter(|&index| !fds[index].revents().is_empty());
            for index in ready.collect::<Vec<_>>() {
                match index.checked_sub(self.outputs.len()) {
                    Some(link) => self.answer(link)?,
                    None => self.collect(index),
                }
            }
        }
        Ok(())
    }

    fn collect(&mut self, index: usize) {
        let ((socket, text), mut bytes) = (&mut self.outputs[index], [0; 4096]);
        match socket.read(&mut bytes) {
            Ok(0) | Err(_) => _ = self.outputs.remove(index),
            Ok(count) => text.push(&bytes[..count]),
        }
    }

    fn answer(&mut self, index: usize) -> Result<(), Stop> {
        let link = &mut self.links[index];
        match link.handler.handle_request() {
            Ok(()) => {
                // QEMU keeps the initrd mapped, though a running driver shows that it was copied.
                if let Some(initrd) = self.initrd.take_if(|_| lock(&link.backend).has_started()) {
                    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                    let _ = rustix::fs::fallocate(initrd, punch, 0, u32::MAX.into());
                }
            }
            // QEMU enables the network's rings before it has acknowledged the feature for that.
            Err(VhostError::InactiveFeature(_)) => {}
            // QEMU is ending, and its exit status will say why.
            Err(
                VhostError::Disconnected | VhostError::PartialMessage | VhostError::SocketBroken(_),
            ) => _ = self.links.remove(index),
            Err(error) => {
                let reason = format!("cannot answer QEMU: {error}");
                return Err(Stop::Device { device: link.name.clone(), reason });
            }
        }
        Ok(())
    }
}
