//! The stand-in: the host process that an engine takes for the container, or for an exec.
//!
//! It holds the stdio, forwards signals and exits as the guest process did. Its session with the
//! guest is that process's lifeline, and its connection to the monitor the VM's.

mod container;
mod control;
mod oom;
mod replace;
mod stdio;
mod view;

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use pvisor_protocol::lock;
use pvisor_protocol::{Channel, Exit, Streams, ToGuest, ToHost, WindowSize};

pub use self::container::stand_in_main;
use self::control::Control;
pub use self::control::{Command, Notice};
pub use self::oom::OomReporter;
pub use self::stdio::{HostStdio, StdioOptions};
pub use self::view::{Loan, Placement, View};
use crate::error::Context;
use crate::monitor::Monitor;
use crate::{Result, log, process, sys};

/// The status of a stand-in whose VM was lost under it.
const VM_LOST: u8 = 255;
/// How long the stand-ins of execs get to deliver their output when their container has exited.
const EXEC_GRACE: Duration = Duration::from_secs(2);

/// What a stand-in is given before it is forked.
pub struct Equipment {
    session: Channel,
    monitor: Monitor,
    stdio: HostStdio,
}

impl Equipment {
    /// The command that forks it goes on using both connections, until it hands over.
    pub fn sharing(session: &Channel, monitor: &Monitor, stdio: HostStdio) -> Result<Self> {
        let copy = |channel: &Channel| {
            channel.as_fd().try_clone_to_owned().map(Channel::new).cannot("copy a socket")
        };
        Ok(Self {
            session: copy(session)?,
            monitor: Monitor::over(copy(&monitor.channel)?, None),
            stdio,
        })
    }
}

/// What only a container's stand-in has.
pub struct ContainerDuties {
    pub listener: UnixListener,
    pub oom: OomReporter,
    pub loans: Vec<Loan>,
}

/// The first steps of a newly forked stand-in, while it still sees the host's files.
pub struct Recruit {
    equipment: Equipment,
    signals: OwnedFd,
}

struct StandIn {
    session: Arc<Mutex<Arc<Channel>>>,
    monitor: Mutex<Monitor>,
    streams: Arc<Streams>,
    /// The terminal whose size the guest's follows.
    window: Option<OwnedFd>,
    /// The inputs, which are left unread until the process starts.
    held_inputs: Mutex<Vec<(u16, OwnedFd)>>,
    control: Control,
    /// Known before all of the output has been written.
    exit: OnceLock<Exit>,
    /// What it has lent the monitor, to lend it to the next.
    loans: Vec<Loan>,
    /// Held while it changes to another VM, and set once the old one no longer counts.
    replacing: Mutex<()>,
    is_between_vms: Arc<AtomicBool>,
    /// Held while the container is suspended. A signal sent then would be copied, or rolled back.
    suspension: Mutex<()>,
}

impl Recruit {
    /// Closes all that it inherited, but for `equipment` and `kept`. `args` are what `ps` shows.
    pub fn new(equipment: Equipment, args: &[String], kept: &[RawFd]) -> Result<Self> {
        let own =
            [equipment.session.as_fd(), equipment.monitor.channel.as_fd()].map(|fd| fd.as_raw_fd());
        sys::close_all_but(
            own.into_iter()
                .chain(equipment.stdio.raw_fds())
                .chain(log::descriptor())
                .chain(kept.iter().copied()),
        );
        sys::use_one_heap();
        rustix::process::setsid().cannot("start a session")?;
        equipment.stdio.take_terminal()?;
        // The streams have their own copies, and close them when the workload does.
        process::open_null()
            .and_then(|null| process::detach_stdio(null, false))
            .cannot("open /dev/null, which a parent cgroup may deny")?;
        let name = args.first().and_then(|command| command.rsplit('/').next());
        process::set_title(name.unwrap_or_default(), args);
        std::env::set_current_dir("/").cannot("leave the working directory")?;
        Ok(Self { equipment, signals: sys::divert_signals().cannot("take over signals")? })
    }

    pub fn monitor(&self) -> &Monitor {
        &self.equipment.monitor
    }

    /// Stands in for a process that the guest has accepted, until it ends. Returns its exit code.
    pub fn serve(self, mut duties: Option<ContainerDuties>) -> u8 {
        let Self { equipment: Equipment { session, monitor, stdio }, signals } = self;
        let (session, is_between_vms) = (Arc::new(Mutex::new(Arc::new(session))), Arc::default());
        let (sender, is_void): (_, Arc<AtomicBool>) =
            (session.clone(), Arc::clone(&is_between_vms));
        let streams = Streams::new(move |event| {
            let session = lock(&sender).clone();
            // An error would end the stream, which the next VM goes on with.
            session.send(&ToGuest::Stream(event)).or_else(|error| match is_void.load(SeqCst) {
                true => Ok(()),
                false => Err(error),
            })
        });
        let (inputs, window) = stdio.attach_outputs(&streams);
        let (monitor, held_inputs, control) =
            (Mutex::new(monitor), Mutex::new(inputs), Control::default());
        let stand_in = &*Box::leak(Box::new(StandIn {
            session,
            monitor,
            streams,
            window,
            held_inputs,
            control,
            exit: OnceLock::new(),
            loans: duties.as_mut().map_or(Vec::new(), |duties| std::mem::take(&mut duties.loans)),
            replacing: Mutex::default(),
            is_between_vms,
            suspension: Mutex::default(),
        }));

        let ending = stand_in.begin(signals, duties).and_then(|oom| stand_in.follow(oom));
        stand_in.control.close();
        stand_in.streams.finish_sinks();
        let code = ending.map(Exit::code).unwrap_or_else(|error| {
            log::error(stand_in.monitor().explain(&error));
            VM_LOST
        });
        await_execs();
        // Locks and open files on the host end before anyone learns of the exit.
        let _ = stand_in.monitor().release();
        code
    }
}

impl StandIn {
    fn begin(
        &'static self,
        signals: OwnedFd,
        duties: Option<ContainerDuties>,
    ) -> io::Result<Option<OomReporter>> {
        thread::Builder::new().spawn(move || self.forward_signals(&signals))?;
        let Some(ContainerDuties { listener, oom, .. }) = duties else {
            return self.open_inputs().map(|()| None);
        };
        thread::Builder::new().spawn(move || self.take_commands(&listener))?;
        Ok(Some(oom))
    }

    /// Reads the session up to the process's exit.
    fn follow(&self, oom: Option<OomReporter>) -> io::Result<Exit> {
        thread::scope(|scope| {
            let mut reporting: Option<thread::ScopedJoinHandle<'_, ()>> = None;
            loop {
                let session = self.session();
                let message = session.recv();
                let _turn = lock(&self.replacing);
                if !Arc::ptr_eq(&session, &self.session()) {
                    continue;
                }
                match message? {
                    ToHost::Stream(event) => self.streams.receive(event)?,
                    ToHost::Reply(number, answer) => self.control.deliver(number, answer),
                    ToHost::OomKilled => {
                        self.control.announce(&Notice::OomKilled);
                        // One report at a time, however many kills the guest claims.
                        if let Some(oom) = &oom
                            && reporting.as_ref().is_none_or(|r| r.is_finished())
                        {
                            reporting =
                                thread::Builder::new().spawn_scoped(scope, || oom.report()).ok();
                        }
                    }
                    ToHost::Exited(exit) => return Ok(*self.exit.get_or_init(|| exit)),
                }
            }
        })
    }

    fn open_inputs(&self) -> io::Result<()> {
        self.send_window_size();
        lock(&self.held_inputs).drain(..).try_for_each(|(id, fd)| self.streams.add_source(id, fd))
    }

    fn forward_signals(&self, signals: &OwnedFd) {
        while let Ok(signal) = sys::next_signal(signals) {
            drop(lock(&self.suspension));
            if signal.number == libc::SIGWINCH && self.window.is_some() {
                self.send_window_size();
            } else if !signal.is_own {
                let _ = self.session().send(&ToGuest::Signal(signal.number));
            }
        }
    }

    fn send_window_size(&self) {
        if let Some(size) = self.window.as_ref().and_then(WindowSize::of) {
            let _ = self.session().send(&ToGuest::Resize(size));
        }
    }

    fn session(&self) -> Arc<Channel> {
        lock(&self.session).clone()
    }

    fn monitor(&self) -> MutexGuard<'_, Monitor> {
        lock(&self.monitor)
    }
}

/// The exit of a PID 1 kills the other stand-ins in its namespace, so it lets them finish first.
fn await_execs() {
    let deadline = Instant::now() + EXEC_GRACE;
    while std::process::id() == 1 && sys::has_other_processes() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(2));
    }
}
