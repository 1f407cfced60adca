//! Requests that are answered later.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use rustix::event::{EventfdFlags, eventfd};
use zerocopy::IntoBytes;

use crate::abi::OutHeader;
use crate::snapshot::{ensure, is_count, saved};
use crate::{Result, Ticket};

/// The most slow jobs at once. Each has a thread and keeps one descriptor open.
pub const MAX_JOBS: usize = 8;

/// How many interrupts are remembered for requests that have not been seen yet.
const EARLY_INTERRUPTS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Parked {
    pub ticket: Ticket,
    pub unique: u64,
}

/// The header of a reply with `body` bytes after it, or of a failure.
pub fn reply_header(unique: u64, body: Result<usize>) -> OutHeader {
    OutHeader {
        len: (size_of::<OutHeader>() + body.unwrap_or(0)) as u32,
        error: body.err().map_or(0, |errno| -errno.raw_os_error()),
        unique,
    }
}

/// Under one lock, so that a job's request is always in one of the two.
#[derive(Default)]
struct Mail {
    replies: Vec<(Ticket, Vec<u8>)>,
    jobs: Vec<Parked>,
}

struct Outbox {
    mail: Mutex<Mail>,
    signal: OwnedFd,
}

impl Outbox {
    fn mail(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, request: Parked, body: Result<&[u8]>) {
        let header = reply_header(request.unique, body.map(<[u8]>::len));
        let reply = [header.as_bytes(), body.unwrap_or_default()].concat();
        self.post_whole(request.ticket, reply);
    }

    fn post_whole(&self, ticket: Ticket, reply: Vec<u8>) {
        let mut mail = self.mail();
        mail.jobs.retain(|job| job.ticket != ticket);
        mail.replies.push((ticket, reply));
        drop(mail);
        // This fails only if the counter is full, and then it is readable already.
        let _ = rustix::io::write(&self.signal, &1u64.to_ne_bytes());
    }
}

pub struct Parking {
    outbox: Arc<Outbox>,
    last_ticket: u64,
    early_interrupts: VecDeque<u64>,
}

impl Parking {
    pub fn new() -> Result<Parking> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let outbox = Outbox { mail: Mutex::default(), signal };
        Ok(Parking { outbox: Arc::new(outbox), last_ticket: 0, early_interrupts: VecDeque::new() })
    }

    /// Readable while replies wait.
    pub fn signal(&self) -> BorrowedFd<'_> {
        self.outbox.signal.as_fd()
    }

    pub fn park(&mut self, unique: u64) -> Parked {
        self.last_ticket += 1;
        Parked { ticket: Ticket(self.last_ticket), unique }
    }

    pub fn answer(&self, request: Parked, body: Result<&[u8]>) {
        self.outbox.post(request, body);
    }

    pub fn take_replies(&self) -> Vec<(Ticket, Vec<u8>)> {
        // Cleared first, so that a reply posted meanwhile signals again. EAGAIN means clear.
        let _ = rustix::io::read(&self.outbox.signal, &mut [0; 8]);
        std::mem::take(&mut self.outbox.mail().replies)
    }

    /// Runs `job` on a thread of its own and answers with its result. If no thread can be had,
    /// runs it here and returns no ticket.
    pub fn run(
        &mut self,
        unique: u64,
        job: impl Fn() -> Result<()> + Clone + Send + 'static,
    ) -> Result<Option<Ticket>> {
        let request = self.park(unique);
        let (outbox, copy) = (self.outbox.clone(), job.clone());
        let work = move || {
            let result = copy();
            drop(copy);
            outbox.post(request, result.map(|()| &[][..]));
        };
        let builder = thread::Builder::new().name("fs-sync".into()).stack_size(128 << 10);
        let mut mail = self.outbox.mail();
        if mail.jobs.len() < MAX_JOBS && builder.spawn(work).is_ok() {
            mail.jobs.push(request);
            return Ok(Some(request.ticket));
        }
        drop(mail);
        job().map(|()| None)
    }

    pub fn save(&self) -> saved::Parking {
        let mail = self.outbox.mail();
        let replies = mail.replies.iter().map(|(ticket, reply)| (ticket.0, reply.clone().into()));
        saved::Parking {
            last_ticket: self.last_ticket,
            early_interrupts: self.early_interrupts.iter().copied().collect(),
            replies: replies.collect(),
            syncing: mail.jobs.iter().map(|request| (*request).into()).collect(),
        }
    }

    /// The caller must answer the requests that were syncing.
    pub fn restore(&mut self, saved: &saved::Parking) -> io::Result<()> {
        let fits = is_count(saved.last_ticket) && saved.early_interrupts.len() <= EARLY_INTERRUPTS;
        ensure(fits, "parked requests are out of range")?;
        self.last_ticket = saved.last_ticket;
        self.early_interrupts = saved.early_interrupts.iter().copied().collect();
        for (ticket, reply) in &saved.replies {
            self.outbox.post_whole(Ticket(*ticket), reply.to_vec());
        }
        Ok(())
    }

    /// Interrupts travel on a queue of their own, so one can overtake its request.
    pub fn remember_interrupt(&mut self, unique: u64) {
        if self.early_interrupts.len() == EARLY_INTERRUPTS {
            self.early_interrupts.pop_front();
        }
        self.early_interrupts.push_back(unique);
    }

    pub fn was_interrupted(&self, unique: u64) -> bool {
        self.early_interrupts.contains(&unique)
    }

    pub fn forget_interrupts(&mut self) {
        self.early_interrupts.clear();
    }
}
