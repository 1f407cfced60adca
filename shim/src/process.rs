//! One process, a container's first or an exec, as containerd sees it.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard};

use containerd_shim::api::{DeleteResponse, StateResponse, Status};
use containerd_shim::protos::protobuf::well_known_types::timestamp::Timestamp;
use containerd_shim::{Error, Result};
use crossbeam_channel::{Receiver, Sender, bounded};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::lock;
use crate::stdio::{Names, Streams};

pub struct Process {
    /// Empty for a container's first process.
    pub exec_id: String,
    pub names: Names,
    /// An exec's, as JSON.
    pub specification: Vec<u8>,
    /// Held while its status changes and the event is published, which keeps events in order.
    turn: Mutex<()>,
    life: Mutex<Life>,
    pub streams: Mutex<Streams>,
    /// Disconnects at the exit.
    pub exited: Receiver<()>,
}

struct Life {
    status: Status,
    pid: u32,
    stand_in: Option<OwnedFd>,
    exit_status: u32,
    exited_at: Option<Timestamp>,
    alive: Option<Sender<()>>,
}

impl Process {
    pub fn new(exec_id: String, names: Names, specification: Vec<u8>) -> Self {
        let (alive, exited) = bounded(0);
        let life = Life {
            status: Status::CREATED,
            pid: 0,
            stand_in: None,
            exit_status: 0,
            exited_at: None,
            alive: Some(alive),
        };
        let (turn, streams) = Default::default();
        Self { exec_id, names, specification, turn, life: Mutex::new(life), streams, exited }
    }

    pub fn turn(&self) -> MutexGuard<'_, ()> {
        lock(&self.turn)
    }

    pub fn status(&self) -> Status {
        lock(&self.life).status
    }

    pub fn pid(&self) -> u32 {
        lock(&self.life).pid
    }

    /// Fails unless its status is one of `allowed`.
    pub fn require(&self, action: &str, allowed: &[Status]) -> Result<()> {
        match self.status() {
            status if allowed.contains(&status) => Ok(()),
            status => {
                let status = format!("{status:?}").to_lowercase();
                Err(Error::FailedPreconditionError(format!(
                    "cannot {action} a process that is {status}"
                )))
            }
        }
    }

    pub fn set_status(&self, status: Status) {
        lock(&self.life).status = status;
    }

    pub fn set_pid(&self, pid: u32) {
        let stand_in =
            Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let mut life = lock(&self.life);
        (life.pid, life.stand_in) = (pid, stand_in);
    }

    /// Wakes those who wait for it.
    pub fn set_exited(&self, exit_status: u32, at: Timestamp) {
        lock(&self.streams).close_input();
        let mut life = lock(&self.life);
        (life.status, life.exit_status, life.exited_at) = (Status::STOPPED, exit_status, Some(at));
        (life.stand_in, life.alive) = (None, None);
    }

    /// Signals the stand-in, which passes it on.
    pub fn signal(&self, number: i32) -> Result<()> {
        // SAFETY: `Task::kill` admits only Linux's signal numbers, and this one goes to another
        // process, so it cannot disturb the signals that this one's libc keeps for itself.
        let signal = unsafe { Signal::from_raw_unchecked(number) };
        match &*lock(&self.life) {
            Life { status: Status::CREATED, .. } => {
                Err(Error::FailedPreconditionError("process not created".into()))
            }
            Life { stand_in: Some(stand_in), .. }
                if pidfd_send_signal(stand_in, signal).is_ok() =>
            {
                Ok(())
            }
            _ => Err(finished()),
        }
    }

    pub fn state(&self) -> StateResponse {
        let (life, Names { stdin, stdout, stderr, terminal }) =
            (lock(&self.life), self.names.clone());
        StateResponse {
            exec_id: self.exec_id.clone(),
            pid: life.pid,
            status: life.status.into(),
            stdin,
            stdout,
            stderr,
            terminal,
            exit_status: life.exit_status,
            exited_at: life.exited_at.clone().into(),
            ..Default::default()
        }
    }

    /// Lets go of its streams, and says how it ended.
    pub fn retire(&self) -> DeleteResponse {
        if self.status() != Status::STOPPED {
            self.set_exited(0, Timestamp::now());
        }
        let streams = std::mem::take(&mut *lock(&self.streams));
        drop(streams);
        let StateResponse { pid, exit_status, exited_at, .. } = self.state();
        DeleteResponse { pid, exit_status, exited_at, ..Default::default() }
    }
}

/// The kind and the words that containerd's clients take for "it has exited already".
pub fn finished() -> Error {
    Error::NotFoundError("process already finished".into())
}
