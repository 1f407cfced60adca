//! Errors. Engines recognise some by their words, which the tests pin.

use std::io;
use std::path::PathBuf;

use pvisor_protocol::{describe, printable};

use crate::{ContainerId, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "invalid container id {id:?}: use up to 255 letters, digits and the characters _ + - . \
         (but not just . or ..)"
    )]
    BadId { id: String },

    #[error(
        "container {id} does not exist; `pvisor list` shows those that do, and `pvisor top` the engines' too"
    )]
    NotFound { id: ContainerId },

    #[error("a container with the id {id} already exists; delete it, or choose another id")]
    Exists { id: ContainerId },

    #[error("container not running: {id} has stopped")]
    NotRunning { id: ContainerId },

    #[error("cannot {action} container {id} in the {status} state; {remedy}")]
    WrongStatus { action: &'static str, id: ContainerId, status: Status, remedy: &'static str },

    /// A file that we were given, or that we stored, cannot be used.
    #[error("cannot use {path:?}: {problem}")]
    File { path: PathBuf, problem: String },

    #[error("invalid {field}: {problem}")]
    Invalid { field: String, problem: String },

    #[error("{field} is not supported: {reason}; {remedy}")]
    Unsupported { field: String, reason: &'static str, remedy: &'static str },

    #[error("cannot {action}: {}", describe(source))]
    Io { action: String, source: io::Error },

    #[error(
        "cannot start a VM: {problem}. To run without KVM, slowly and with weaker isolation, \
         use `pvisor setup --allow-emulation`"
    )]
    NoKvm { problem: pvisor_vmm::KvmProblem },

    #[error("cannot start a VM: {what} is missing; {remedy}")]
    Missing { what: String, remedy: &'static str },

    /// The guest refused `action`.
    #[error("unable to {action}: {}", printable(reason))]
    Guest { action: &'static str, reason: String },

    #[error(transparent)]
    Stage(#[from] pvisor_workspace::Error),

    /// The finished message of a hook, or of another of our processes.
    #[error("{}", printable(.0))]
    Reported(String),
}

impl Error {
    pub(crate) fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { field: abridged(field.into()), problem: abridged(problem.into()) }
    }

    pub(crate) fn unsupported(
        field: impl Into<String>,
        reason: &'static str,
        remedy: &'static str,
    ) -> Self {
        Self::Unsupported { field: abridged(field.into()), reason, remedy }
    }

    pub(crate) fn file(path: impl Into<PathBuf>, problem: impl ToString) -> Self {
        Self::File { path: path.into(), problem: abridged(problem.to_string()) }
    }
}

/// A value in the middle may be as long as its file. The subject comes first and the remedy last.
fn abridged(text: String) -> String {
    const KEPT: usize = 500;
    if text.len() <= 3 * KEPT {
        return text;
    }
    let (end, start) = (text.floor_char_boundary(KEPT), text.ceil_char_boundary(text.len() - KEPT));
    format!("{}[{} bytes left out]{}", &text[..end], start - end, &text[start..])
}

/// Names the operation and the object of a failed system call.
pub(crate) trait Context<T> {
    fn cannot(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|source| Error::Io {
            action: abridged(action.to_string()),
            source: source.into(),
        })
    }
}
