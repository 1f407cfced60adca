//! A keeper's life: start the process that the host asks for, carry its streams, report its end.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use pvisor_protocol::{Channel, Open, Reply, Request, Streams, ToGuest, ToHost};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, pidfd_send_signal};

use crate::container::Container;
use crate::rejoin::{self, Line, Role};
use crate::report::explain;
use crate::stdio::{KeeperEnds, Terminal};
use crate::{exec, sys};

/// How long output may follow an exit, from a filter or a background job that shares the pipe.
const LATE_OUTPUT: Duration = Duration::from_millis(500);
/// How long the host gets to take output that has been read, when the container is suspended.
const LAST_OUTPUT: Duration = Duration::from_secs(10);

/// A child of the keeper.
pub struct Process {
    pub pid: Pid,
    pub ends: KeeperEnds,
    pub terminal: Option<Terminal>,
}

struct Session {
    host: Arc<Line>,
    streams: Arc<Streams>,
    /// Present when the process is the container's first.
    container: Option<Container>,
    pid: Pid,
    pidfd: OwnedFd,
    master: Option<OwnedFd>,
}

pub fn serve(host: Channel) -> Result<()> {
    let opened = match host.recv().context("read what a session is for")? {
        Open::Container(plan) => Container::create(*plan).map(|(c, process)| (Some(c), process)),
        Open::Exec(plan) => exec::spawn(&plan).map(|process| (None, process)),
        Open::Rejoin { container } => return rejoin::pass_on(&host, &container, Role::Process),
        Open::Network { container } if rejoin::is_suspended(&container) => {
            return rejoin::pass_on(&host, &container, Role::Network);
        }
        Open::Network { container } => return crate::net::serve(host, &container),
    };
    // A host that has gone shows again, and is dealt with, when the session first listens to it.
    let _ = host.send(&opened.as_ref().map(drop).map_err(explain));
    match opened {
        Ok((container, process)) => supervise(Arc::new(Line::new(host)), container, process),
        Err(_) => Ok(()),
    }
}

fn supervise(host: Arc<Line>, container: Option<Container>, process: Process) -> Result<()> {
    let Process { pid, ends, terminal } = process;
    let sender = host.clone();
    let streams = Streams::new(move |event| sender.send(&ToHost::Stream(event)));
    ends.attach(&streams)?;
    terminal.iter().try_for_each(|terminal| terminal.attach(&streams))?;
    let (master, slave) = terminal.map(|terminal| (terminal.master, terminal.slave)).unzip();
    let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
    let session = Session { host, streams, container, pid, pidfd, master };

    thread::scope(|scope| {
        let ending = scope.spawn(|| session.see_out(slave));
        if let Err(error) = session.follow() {
            sys::log(format_args!("session of process {pid}: {error}"));
        }
        // The process does not outlive its stand-in.
        let _ = pidfd_send_signal(&session.pidfd, Signal::KILL);
        session.streams.abandon();
        ending.join().map_err(|_| anyhow!("a keeper's thread panicked"))?
    })
}

impl Session {
    /// Returns when the host has gone for good.
    fn follow(&self) -> io::Result<()> {
        loop {
            match (self.host.recv(), &self.container) {
                (Ok(message), _) => self.obey(message)?,
                (Err(_), Some(container)) if self.host.renew(&container.name, Role::Process)? => {
                    self.streams.rejoin()?;
                }
                (Err(_), _) => return Ok(()),
            }
        }
    }

    fn obey(&self, message: ToGuest) -> io::Result<()> {
        match message {
            ToGuest::Stream(event) => self.streams.receive(event)?,
            ToGuest::Resize(size) => self.master.iter().for_each(|master| drop(size.apply(master))),
            // Once the process is reaped, its pid may be another's.
            ToGuest::Signal(_) if self.has_exited() => {}
            ToGuest::Signal(signal) => drop(match &self.container {
                Some(container) => container.signal(self.pid, signal),
                None => sys::kill(self.pid, signal),
            }),
            ToGuest::Request(number, request) => {
                let answer = self.answer(request).map_err(|error| explain(&error));
                self.host.send(&ToHost::Reply(number, answer))?;
            }
        }
        Ok(())
    }

    fn answer(&self, request: Request) -> Result<Reply> {
        match request {
            Request::Resume { .. } => self.streams.release(),
            Request::Discard => self.streams.abandon(),
            _ => {}
        }
        let suspends = matches!(request, Request::Suspend);
        let container = self.container.as_ref().filter(|_| !self.has_exited());
        let reply = container.context(pvisor_protocol::NOT_RUNNING)?.answer(self.pid, request)?;
        if suspends {
            // A cgroup that has emptied counts as frozen.
            ensure!(!self.has_exited(), pvisor_protocol::NOT_RUNNING);
            ensure!(self.streams.hold(LAST_OUTPUT), "its output did not leave; try again");
        }
        Ok(reply)
    }

    fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&Default::default())) != Ok(0)
    }

    fn see_out(&self, slave: Option<OwnedFd>) -> Result<()> {
        if let Some(container) = &self.container {
            self.report_oom_kills(container)?;
        }
        let (_, status) = rustix::process::waitpid(Some(self.pid), WaitOptions::empty())?
            .context("wait for the process")?;
        self.container.iter().for_each(Container::destroy);
        drop(slave);
        let lingering = self.streams.finish_sources(LATE_OUTPUT);
        let _ = self.host.send(&ToHost::Exited(status.into()));
        thread::scope(|scope| {
            for source in lingering {
                scope.spawn(|| discard(source));
            }
        });
        Ok(())
    }

    /// Returns when the process has exited.
    fn report_oom_kills(&self, container: &Container) -> Result<()> {
        let events = container.cgroup.events("memory.events")?;
        let mut reported = 0;
        loop {
            let mut fds =
                [PollFd::new(&self.pidfd, PollFlags::IN), PollFd::new(&events.0, PollFlags::PRI)];
            poll(&mut fds, None)?;
            let kills = events.value("oom_kill")?;
            if kills > std::mem::replace(&mut reported, kills) {
                let _ = self.host.send(&ToHost::OomKilled);
            }
            if !fds[0].revents().is_empty() {
                return Ok(());
            }
        }
    }
}

/// Reads what a background job goes on writing, which a closed pipe would kill.
fn discard(source: OwnedFd) {
    let _ = rustix::io::ioctl_fionbio(&source, false);
    let _ = io::copy(&mut File::from(source), &mut io::sink());
}
