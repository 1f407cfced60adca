use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::io::Errno;
use vm_memory::VolatileSlice;
use zerocopy::IntoBytes;

use crate::abi::{InHeader, MAX_MESSAGE, OutHeader, op};
use crate::backend::Host;
use crate::buffers::Buffers;
use crate::coherence::Listener;
use crate::journal::{Memory, Ring};
use crate::ops::{Answer, Request};
use crate::parked::{MAX_JOBS, reply_header};
use crate::state::State;
use crate::{Caching, Counters, Error, Held, Outcome, Saved, Ticket};

/// Descriptors outside the cache: six that last, those of slow jobs, and those of one request.
const RESERVED_DESCRIPTORS: usize = 6 + MAX_JOBS + 8;
const LEAST_DESCRIPTORS: usize = 32;

/// Serves one FUSE connection.
///
/// A thread that calls it may get a umask and a working directory of its own, and must not rely on
/// either. To own files for the guest's users, the process
/// needs `CAP_CHOWN`, `CAP_DAC_OVERRIDE`, `CAP_FOWNER`, `CAP_FSETID`, `CAP_SETUID` and
/// `CAP_SETGID`; `CAP_MKNOD` and `CAP_SETFCAP` allow device nodes and file capabilities.
pub struct Server {
    state: Mutex<State>,
    /// Signalled when the guest has applied changes.
    applied: Condvar,
    wakeup: OwnedFd,
    /// These tell whether there is work without waiting for the state.
    journal: Mutex<Option<Arc<Ring>>>,
    listener: Option<Arc<Listener>>,
}

impl Server {
    /// A server with no exports, which never has more than `max_descriptors` open. `/proc` must be
    /// mounted during this call, and the process must not fork between it and serving.
    pub fn new(caching: Caching, max_descriptors: usize) -> io::Result<Server> {
        if max_descriptors < LEAST_DESCRIPTORS {
            let message = format!(
                "cannot serve files with {max_descriptors} descriptors: it takes \
                 {LEAST_DESCRIPTORS}; raise the limit on open files"
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let host = Host::new().map_err(|errno| {
            let message = format!("cannot serve files: /proc/self/fd: {errno}; mount /proc");
            io::Error::new(errno.kind(), message)
        })?;
        let state = State::new(caching, host, max_descriptors - RESERVED_DESCRIPTORS)?;
        let wakeup = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let sources = [state.parking.signal(), state.timer.as_fd(), state.journal.timer.as_fd()];
        for source in sources.into_iter().chain(state.coherence.watcher.descriptor()) {
            epoll::add(&wakeup, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        let listener =
            (caching == Caching::Shared).then(|| state.coherence.watcher.listener.clone());
        let (applied, journal) = Default::default();
        Ok(Server { state: Mutex::new(state), applied, wakeup, journal, listener })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Shows `root` as `/NAME`, with the mounts below it. It may be a directory or any other file
    /// but a symbolic link, and an `O_PATH` descriptor will do.
    pub fn export(&self, name: &str, root: OwnedFd, read_only: bool) -> Result<(), Error> {
        self.state().export(name, root, read_only)
    }

    /// Drops an export's nodes, handles, locks and watches. Later requests for them get ESTALE.
    pub fn unexport(&self, name: &str) {
        let mut state = self.state();
        state.unexport(name);
        state.settle();
    }

    /// Waits until the guest has dropped whatever the host changed before this call. It takes no
    /// round trip if nothing did. Returns false if `timeout` passes first.
    pub fn sync(&self, timeout: Duration) -> bool {
        let mut state = self.state();
        state.drain_journal();
        state.check_disks();
        state.announce_everything();
        state.settle();
        if let Some(expiry) = state.coherence.unrevocable_lease() {
            drop(state);
            let wait = expiry.saturating_duration_since(Instant::now());
            std::thread::sleep(wait.min(timeout));
            return wait <= timeout;
        }
        let last = state.coherence.channel.last();
        let behind = |state: &mut State| !state.coherence.channel.has_applied(last);
        let waited = self.applied.wait_timeout_while(state, timeout, behind);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// An `O_PATH` descriptor of the socket whose inode number the guest sees as `ino`.
    pub fn socket(&self, ino: u64) -> io::Result<OwnedFd> {
        let mut state = self.state();
        state.drain_journal();
        state.hear();
        let found = state.nodes.sockets(ino).into_iter().find_map(|id| state.object(id).ok());
        state.settle();
        let socket = found.ok_or(Errno::NOENT)?;
        socket.descriptor().ok_or(Errno::NOENT)?.try_clone_to_owned()
    }

    pub fn counters(&self) -> Counters {
        let mut state = self.state();
        state.drain_journal();
        state.counters.clone()
    }

    /// Lets the guest keep a journal in `memory`: requests for which it does not wait. The transport
    /// must then call [`drain`](Self::drain) on each kick, and the two `before_` methods.
    pub fn use_memory(&self, memory: Arc<dyn Memory>) {
        self.state().journal.memory = Some(memory);
    }

    /// Carries out what is left in the journal, and never reads it again.
    pub fn close_journal(&self) {
        let mut state = self.state();
        state.close_journal();
        *self.journal() = None;
    }

    fn journal(&self) -> MutexGuard<'_, Option<Arc<Ring>>> {
        self.journal.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Carries out what the guest has posted.
    pub fn drain(&self) {
        if self.journal().as_ref().is_some_and(|ring| ring.posted().is_some()) {
            self.state().drain_journal();
        }
    }

    /// Call this once the guest is stopped and drained. The journal's timer then does not make
    /// [`wakeup_fd`](Self::wakeup_fd) readable.
    pub fn rest(&self) {
        self.state().rest_journal();
    }

    /// Call this before acting on anything else that the guest has sent. Whoever hears of the guest
    /// then finds the files as the guest had left them.
    pub fn before_output(&self) {
        if self.journal().as_ref().is_some_and(|ring| ring.is_due()) {
            self.state().drain_journal();
        }
    }

    /// Call this before showing the guest data that has come for it. It then finds shared files as
    /// the sender had left them.
    pub fn before_input(&self) {
        if self.listener.as_ref().is_some_and(|listener| listener.may_have_news()) {
            let mut state = self.state();
            state.hear();
            state.settle();
        }
    }

    /// Carries out what the guest has posted, and stops the server. The guest must be stopped, and
    /// no call to [`handle`](Self::handle) under way. Gives up if the server is busy until `deadline`.
    pub fn hold(&self, deadline: Instant) -> Option<Held<'_>> {
        let mut state = lock_by(&self.state, deadline)?;
        state.drain_journal();
        Some(Held::new(state, lock_by(&self.journal, deadline)?))
    }

    /// Makes a new server go on where a saved one stopped. It needs the exports that the other had,
    /// and the guest's memory with its saved bytes. After a failure it is of no more use.
    ///
    /// The guest drops what has changed meanwhile once it runs; [`sync`](Self::sync) waits for that.
    pub fn restore(&self, saved: &Saved, contents: &mut dyn Read) -> io::Result<()> {
        let mut state = self.state();
        state.restore(saved, contents)?;
        self.journal().clone_from(&state.journal.ring);
        Ok(())
    }

    /// Serves one request of either queue.
    pub fn handle(&self, request: &[VolatileSlice<'_>], reply: &[VolatileSlice<'_>]) -> Outcome {
        let (mut input, mut output) = (Buffers::new(request), Buffers::new(reply));
        let Ok(header) = input.read::<InHeader>() else { return Outcome::Done(0) };
        let reply_start = output.take(size_of::<OutHeader>());
        let takes_reply = !matches!(header.opcode, op::FORGET | op::BATCH_FORGET | op::INTERRUPT);
        if takes_reply && reply_start.is_err() {
            return Outcome::Done(0);
        }

        let mut state = self.state();
        state.counters.count(header.opcode);
        let answer = (header.len as usize)
            .checked_sub(size_of::<InHeader>())
            .filter(|_| header.len as usize <= MAX_MESSAGE)
            .ok_or(Errno::INVAL)
            .and_then(|len| input.take(len))
            .and_then(|input| state.serve(Request { header, input, output }));
        state.settle();
        if matches!(header.opcode, op::INIT | op::DESTROY) {
            self.journal().clone_from(&state.journal.ring);
        }
        drop(state);
        if matches!(header.opcode, op::AWAIT_CHANGES | op::INIT | op::DESTROY) {
            self.applied.notify_all();
        }

        let body = match answer {
            Ok(Answer::Parked(ticket)) => return Outcome::Parked(ticket),
            Ok(Answer::Filled(len)) => Ok(len),
            Ok(Answer::Bytes(bytes)) => output.write(&bytes).map(|()| bytes.len()),
            Err(errno) => Err(errno),
        };
        let header = reply_header(header.unique, body);
        match reply_start {
            Ok(mut start) if takes_reply => {
                Outcome::Done(start.write(header.as_bytes()).map_or(0, |()| header.len as usize))
            }
            _ => Outcome::Done(0),
        }
    }

    /// Readable for as long as [`finished`](Self::finished) has work to do.
    pub fn wakeup_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    /// Whole replies to parked requests. There may be none, even after a wake-up.
    pub fn finished(&self) -> Vec<(Ticket, Vec<u8>)> {
        let mut state = self.state();
        state.hear();
        state.tick();
        state.settle();
        state.parking.take_replies()
    }
}

fn lock_by<T>(mutex: &Mutex<T>, deadline: Instant) -> Option<MutexGuard<'_, T>> {
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) if Instant::now() >= deadline => return None,
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}
