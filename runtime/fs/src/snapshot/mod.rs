//! Saving a server with its VM, and restoring it onto the same files or onto copies.
//!
//! Nothing of the host's survives, so a restore finds each file again by its name and gives it its
//! old node id and inode number. Only files that have no name are stored.

mod check;
mod contents;
mod orphans;
mod restore;
mod save;
pub mod saved;

use std::io::{self, Write};
use std::sync::{Arc, MutexGuard};

use self::saved::Saved;
use crate::journal::Ring;
use crate::nodes::{NodeId, ROOT};
use crate::state::State;

/// A server that leaves the guest's memory alone, and hands out no reply.
///
/// Every other call into the server waits until this is dropped, so the holder must make none.
pub struct Held<'a> {
    state: MutexGuard<'a, State>,
    /// Keeps out the calls that look at the ring without the state.
    _journal: MutexGuard<'a, Option<Arc<Ring>>>,
    /// The ring, once a save has put it out of the state's reach.
    ring: Option<Arc<Ring>>,
}

impl<'a> Held<'a> {
    pub(crate) fn new(
        state: MutexGuard<'a, State>,
        journal: MutexGuard<'a, Option<Arc<Ring>>>,
    ) -> Held<'a> {
        Held { state, _journal: journal, ring: None }
    }

    /// Describes the server, and writes the data of open files that have no name to `contents`.
    /// The server works on afterwards, whether or not this succeeds.
    pub fn save(&mut self, contents: &mut dyn Write) -> io::Result<Saved> {
        // Saving takes in the host's events, which would show on the board.
        self.ring = self.ring.take().or(self.state.journal.ring.take());
        self.state.save(self.ring.as_deref(), contents)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        if let Some(ring) = self.ring.take() {
            self.state.journal.ring = Some(ring);
            self.state.show_lag();
            self.state.settle();
        }
    }
}

/// The error for saved state that no server can have written.
pub fn damaged(what: &str) -> io::Error {
    let message = format!(
        "cannot restore the file server: its saved state is damaged ({what}); \
         restore another checkpoint"
    );
    io::Error::new(io::ErrorKind::InvalidData, message)
}

pub fn ensure(holds: bool, what: &str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(damaged(what)) }
}

/// Whether a saved counter can go on counting.
pub fn is_count(count: u64) -> bool {
    count < 1 << 62
}

impl State {
    /// Names a node in a message: by its export and path, if it has one.
    pub fn describe(&self, id: NodeId) -> String {
        let names = self.nodes.ancestry(id).take_while(|(at, _)| *at != ROOT);
        let names = names.map(|(_, node)| Some(node.names.last()?.1.as_c_str().to_string_lossy()));
        match names.collect::<Option<Vec<_>>>() {
            Some(mut names) => {
                names.reverse();
                format!("{:?}", names.join("/"))
            }
            None => {
                let export = self.nodes.get(id).map_or(ROOT, |node| node.export);
                let place = if export == id { "an export".into() } else { self.describe(export) };
                format!("a deleted file of {place}")
            }
        }
    }
}
