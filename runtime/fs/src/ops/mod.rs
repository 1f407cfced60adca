//! The requests. This file dispatches them and holds those that concern the connection.

mod attributes;
mod files;
mod listing;
mod names;
mod old_listing;
mod xattrs;

use rustix::io::Errno;
use zerocopy::{Immutable, IntoBytes};

pub use self::xattrs::shown_xattrs;
use crate::abi::{self, BatchForgetIn, ForgetOne, InHeader, InitIn, InitOut, feature, op};
use crate::buffers::Buffers;
use crate::state::State;
use crate::{Caching, Result, Ticket};

pub struct Request<'a> {
    pub header: InHeader,
    /// What follows the header.
    pub input: Buffers<'a>,
    /// The room after the reply's header.
    pub output: Buffers<'a>,
}

pub enum Answer {
    Bytes(Vec<u8>),
    /// This many bytes are in the request's output already.
    Filled(usize),
    Parked(Ticket),
}

impl Answer {
    pub const EMPTY: Answer = Answer::Filled(0);

    pub fn of(reply: &(impl IntoBytes + Immutable)) -> Answer {
        Answer::Bytes(reply.as_bytes().to_vec())
    }
}

impl State {
    pub fn serve(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let InHeader { opcode, node, .. } = request.header;
        self.drain_journal();
        match opcode {
            op::INIT => return self.init(request),
            _ if self.features.is_none() => return Err(Errno::PROTO),
            op::FORGET => self.nodes.forget(node, request.input.read()?),
            op::BATCH_FORGET => {
                for _ in 0..request.input.read::<BatchForgetIn>()?.count {
                    let ForgetOne { node, lookups } = request.input.read()?;
                    self.nodes.forget(node, lookups);
                    self.settle();
                }
            }
            op::INTERRUPT => self.interrupt(request.input.read()?),
            op::DESTROY => self.end_session(),
            op::AWAIT_CHANGES => return self.await_changes(request),
            _ => {
                // The host may have moved something out of an export since the last request.
                self.hear();
                let answer = self.serve_file(request);
                // What the guest learns of one file must not be newer than its cache of another.
                let learns =
                    matches!(opcode, op::LOOKUP | op::GETATTR | op::READ | op::READDIRPLUS);
                if learns && self.caching == Caching::Shared {
                    self.hear();
                }
                if !learns {
                    self.journal.clock.served();
                }
                self.keep_journal_awake();
                return answer;
            }
        }
        Ok(Answer::EMPTY)
    }

    fn serve_file(&mut self, request: Request<'_>) -> Result<Answer> {
        let shared = self.caching == Caching::Shared;
        match request.header.opcode {
            op::LOOKUP => self.lookup(request),
            op::MKNOD => self.mknod(request),
            op::MKDIR => self.mkdir(request),
            op::SYMLINK => self.symlink(request),
            op::LINK => self.link(request),
            op::UNLINK => self.remove(request, false),
            op::RMDIR => self.remove(request, true),
            op::RENAME | op::RENAME2 => self.rename(request),

            op::GETATTR => self.getattr(request),
            op::SETATTR => self.setattr(request),
            op::READLINK => self.readlink(request),
            op::STATFS => self.statfs(request),

            op::GETXATTR => self.getxattr(request),
            op::LISTXATTR => self.listxattr(request),
            op::SETXATTR => self.setxattr(request),
            op::REMOVEXATTR => self.removexattr(request),

            op::OPEN => self.open(request),
            op::CREATE => self.create(request, true),
            op::TMPFILE => self.create(request, false),
            op::READ => self.read(request),
            op::WRITE => self.write(request),
            op::FALLOCATE => self.fallocate(request),
            op::COPY_FILE_RANGE => self.copy(request),
            op::LSEEK => self.seek(request),
            op::FLUSH if shared => self.flush(request),
            op::FSYNC | op::FSYNCDIR => self.fsync(request),
            op::SYNCFS => self.syncfs(request),
            op::RELEASE | op::RELEASEDIR => self.release(request),

            op::OPENDIR => self.opendir(request),
            op::READDIR => self.readdir(request, false),
            op::READDIRPLUS => self.readdir(request, true),

            op::GETLK if shared => self.test_lock(request),
            op::SETLK if shared => self.set_lock(request, false),
            op::SETLKW if shared => self.set_lock(request, true),

            // The kernel stops sending most requests that get this answer.
            _ => Err(Errno::NOSYS),
        }
    }

    fn init(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let offer: InitIn = request.input.read()?;
        if offer.major != abi::MAJOR || offer.minor < abi::OLDEST_MINOR {
            return Err(Errno::PROTO);
        }
        let mut offered = u64::from(offer.flags);
        if offered & feature::INIT_EXT != 0 {
            offered |= u64::from(request.input.read::<u32>()?) << 32;
        }
        let mut wanted = feature::ASYNC_READ
            | feature::BIG_WRITES
            | feature::DONT_MASK
            | feature::DO_READDIRPLUS
            | feature::ASYNC_DIO
            | feature::PARALLEL_DIROPS
            | feature::POSIX_ACL
            | feature::MAX_PAGES
            | feature::HANDLE_KILLPRIV_V2
            | feature::SETXATTR_EXT
            | feature::INIT_EXT
            | feature::DIRECT_IO_ALLOW_MMAP
            | feature::ALLOW_IDMAP;
        if self.caching == Caching::Shared {
            wanted |= feature::POSIX_LOCKS | feature::FLOCK_LOCKS;
        }
        // A peer that cannot be told of changes must look for them itself.
        wanted |= match offered & feature::HOST_CHANGES {
            0 => feature::AUTO_INVAL_DATA,
            _ => feature::HOST_CHANGES | feature::CACHE_SYMLINKS,
        };
        self.end_session();
        let journal = feature::JOURNAL | feature::HOST_CHANGES;
        let mut max_readahead = offer.max_readahead;
        if offered & journal == journal && self.open_journal(request.input.read()?) {
            // Such a peer spins for a reply, which is quicker than being interrupted for it.
            wanted = wanted & !feature::ASYNC_READ | feature::JOURNAL;
            // It waits for each window, so it gets twice the usual one. More wastes its memory.
            max_readahead = 256 << 10;
        }
        let features = offered & wanted;
        self.features = Some(features);
        Ok(Answer::of(&InitOut {
            major: abi::MAJOR,
            minor: abi::MINOR.min(offer.minor),
            max_readahead,
            flags: features as u32,
            flags2: (features >> 32) as u32,
            max_background: 64,
            congestion_threshold: 48,
            max_write: abi::MAX_TRANSFER as u32,
            max_pages: (abi::MAX_TRANSFER / 4096) as u16,
            time_gran: 1,
            ..Default::default()
        }))
    }

    fn interrupt(&mut self, unique: u64) {
        if !self.interrupt_lock(unique) && !self.coherence.channel.interrupt(unique, &self.parking)
        {
            self.parking.remember_interrupt(unique);
        }
    }

    fn await_changes(&mut self, request: Request<'_>) -> Result<Answer> {
        if !self.has_feature(feature::HOST_CHANGES) {
            return Err(Errno::NOSYS);
        }
        if self.parking.was_interrupted(request.header.unique) {
            return Err(Errno::INTR);
        }
        let parked = self.parking.park(request.header.unique);
        self.coherence.channel.poll(parked, request.output.len(), &self.parking)?;
        self.show_lag();
        Ok(Answer::Parked(parked.ticket))
    }
}
