//! Stages: what a sandbox has done to a directory, kept apart from it until it is applied.
//!
//! A stage is the upper layer of an overlay, and a ledger of what each path was before. All that is
//! in the layer is hostile. `docs/sandbox.md` is the manual.

mod apply;
mod changes;
pub mod copies;
mod digest;
mod hazard;
mod ledger;
mod name;
pub mod record;
mod review;
mod stage;
mod stored;
mod tree;

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

pub use apply::{Applied, OnConflict};
pub use changes::{Change, Changes, Status};
pub use name::{Name, escape};
pub use review::Review;
pub use stage::{Access, Stage, Stages, Summary};
pub use tree::Version;

/// `PATH_MAX`, without the final NUL.
const LONGEST_PATH: usize = 4095;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no stage {name:?}; `pvisor review` lists those that exist")]
    Unknown { name: String },

    #[error(
        "the stage {name} is in use by a sandbox, or by another command; try again when that has ended"
    )]
    InUse { name: String },

    #[error("cannot {action}: {}", pvisor_protocol::describe(source))]
    Io { action: String, source: io::Error },

    #[error("cannot use {path:?}: {problem}")]
    File { path: PathBuf, problem: String },

    #[error("{0}")]
    Refused(String),
}

trait Context<T> {
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|source| Error::Io { action: action.to_string(), source: source.into() })
    }
}
