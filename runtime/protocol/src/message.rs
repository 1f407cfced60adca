//! What is said during a session.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ContainerPlan, ExecPlan, Limits, StreamEvent};

/// The host's first message. The guest answers `Result<(), String>`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Open {
    /// Creates a container, which lives until it exits or the connection closes.
    Container(Box<ContainerPlan>),
    /// Runs one more process in a container, on the same terms.
    Exec(Box<ExecPlan>),
    /// Joins a container's network namespace to the host's, in the messages of [`crate::net`].
    Network { container: String },
    /// After a restore: takes the place of a suspended container's session.
    Rejoin { container: String },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    Stream(StreamEvent),
    Resize(WindowSize),
    /// A signal for the session's process, which needs no answer.
    Signal(i32),
    /// Answered by a [`ToHost::Reply`] with the same number.
    Request(u64, Request),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    Stream(StreamEvent),
    Reply(u64, Result<Reply, String>),
    /// The kernel killed a process of the container for lack of memory.
    OomKilled,
    /// The session's last message: the process is gone and all of its output has been sent.
    Exited(Exit),
}

/// An operation on a whole container.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Start,
    Kill {
        signal: i32,
        all: bool,
    },
    Freeze(bool),
    Limit(Limits),
    Processes,
    /// Reads these files of the container's cgroup.
    ReadCgroup(Vec<String>),
    /// For a checkpoint: freezes the container and holds its output back. Until it is resumed, it
    /// outlives its session.
    Suspend,
    Resume {
        frozen: bool,
    },
    /// Kills a suspended container. The output that was held back is the checkpoint's.
    Discard,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// The container's first process comes first.
    Processes(Vec<GuestProcess>),
    Files(BTreeMap<String, String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GuestProcess {
    pub uid: u32,
    pub name: String,
    pub args: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
}

impl Exit {
    /// The status as shells and engines report it.
    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal | 128,
        }
    }
}

impl From<rustix::process::WaitStatus> for Exit {
    fn from(status: rustix::process::WaitStatus) -> Self {
        match status.terminating_signal() {
            Some(signal) => Self::Signal(signal as u8),
            None => Self::Code(status.exit_status().unwrap_or(255) as u8),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

impl WindowSize {
    pub fn of(terminal: impl std::os::fd::AsFd) -> Option<Self> {
        let size = rustix::termios::tcgetwinsize(terminal).ok()?;
        Some(Self { rows: size.ws_row, columns: size.ws_col })
    }

    pub fn apply(self, terminal: impl std::os::fd::AsFd) -> std::io::Result<()> {
        let (ws_row, ws_col) = (self.rows, self.columns);
        let size = rustix::termios::Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(rustix::termios::tcsetwinsize(terminal, size)?)
    }
}
