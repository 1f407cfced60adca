//! The FUSE server that exports host files to a guest.
//!
//! A [`Server`] answers one FUSE connection. It knows nothing of the transport: a virtio-fs device
//! feeds it buffers in guest memory, and [`Mount`] feeds it from `/dev/fuse`. The peer is hostile.
//! `docs/files.md` states what the server promises and how.

mod abi;
mod backend;
mod buffers;
mod coherence;
pub mod constant;
mod counters;
mod descriptors;
mod journal;
mod locks;
mod mount;
mod nodes;
mod numbering;
mod ops;
mod parked;
mod server;
mod snapshot;
mod state;
mod timer;
mod tree;

use std::io;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use counters::Counters;
pub use journal::Memory;
pub use mount::Mount;
pub use server::Server;
pub use snapshot::Held;
pub use snapshot::saved::Saved;

/// The result of a request: a failure reaches the guest as a bare errno.
type Result<T, E = rustix::io::Errno> = std::result::Result<T, E>;

/// Who else uses the files that a server exports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caching {
    /// The guest is the only regular user, as with a root file system. Locks stay in the guest.
    Private,
    /// The host and other VMs use the files too, as with a volume. Locks hold against them.
    Shared,
}

/// What became of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// This many bytes of reply were written; none if the request takes no reply.
    Done(usize),
    /// The reply comes later, from [`Server::finished`]. It fits the request's reply buffers.
    Parked(Ticket),
}

/// Names a parked request. A server never uses a ticket twice, and a restore keeps them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Ticket(pub u64);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot export {name:?}: use one path component of at most 255 bytes as the name")]
    Name { name: String },
    #[error("cannot export {name:?}: an export has that name already; choose another")]
    Duplicate { name: String },
    #[error("cannot export {name:?}: its root is a symbolic link; export the link's target")]
    Symlink { name: String },
    #[error(
        "cannot export {name:?}: the file server has no descriptor to spare; \
         raise the runtime's limit on open files"
    )]
    Descriptors { name: String },
    #[error("cannot export {name:?}: cannot examine its root: {source}")]
    Root { name: String, source: io::Error },
    #[error("cannot mount at {path:?}: {source}; that takes /dev/fuse and CAP_SYS_ADMIN")]
    Mount { path: PathBuf, source: io::Error },
}
