//! Requests that the guest posts without waiting for a reply.
//!
//! They are carried out in order: before any later request, before anything else leaves the guest,
//! and otherwise at the next tick of a timer. The timer runs only while the guest is using files.
//! Only then may it post changes, because only then does the server know that the disk has room.

mod batch;
mod clock;
mod records;
mod ring;
mod traits;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use self::batch::Batch;
use self::clock::Clock;
pub use self::ring::{Memory, Ring};
use crate::abi::{JournalOffer, Post, board};
use crate::buffers::Buffers;
use crate::snapshot::{damaged, saved};
use crate::state::State;
use crate::{Caching, Result, timer};

const BUSY_TICK: Duration = Duration::from_millis(4);
const IDLE_TICK: Duration = Duration::from_millis(16);
/// The timer stops after so many ticks with nothing to do.
const IDLE_TICKS: u32 = 16;
/// The most records between two looks at the host's events.
const BATCH: usize = 128;

/// More than a full ring can use up, even if each record makes an overlay copy a file up.
const LEAST_FREE_BYTES: u64 = 512 << 20;
const LEAST_FREE_FILES: u64 = 16384;

pub struct Journal {
    pub memory: Option<Arc<dyn Memory>>,
    pub ring: Option<Arc<Ring>>,
    pub timer: OwnedFd,
    pub clock: Clock,
    /// Ticks since the last work, while the timer runs.
    idle: Option<u32>,
    room_checked: Instant,
    /// The records that are being carried out, if any.
    batch: Option<Batch>,
    /// Why a posted change failed, until the guest has been told. Later ones are dropped meanwhile,
    /// as in a crash: they might delete or replace what the failed one was to be a copy of.
    pub loss: Option<Errno>,
}

impl Journal {
    pub fn new() -> Result<Journal> {
        Ok(Journal {
            memory: None,
            ring: None,
            timer: timer::new()?,
            clock: Clock::default(),
            idle: None,
            room_checked: Instant::now(),
            batch: None,
            loss: None,
        })
    }

    /// Fails one request of the guest's after a posted change was lost.
    pub fn report_loss(&mut self) -> Result<()> {
        let loss = if self.batch.is_some() { self.loss } else { self.loss.take() };
        loss.map_or(Ok(()), Err)
    }
}

impl State {
    pub fn open_journal(&mut self, offer: JournalOffer) -> bool {
        let ring = self.journal.memory.clone().and_then(|memory| Ring::accept(memory, offer));
        let Some(ring) = ring else { return false };
        self.use_ring(ring);
        true
    }

    fn use_ring(&mut self, ring: Ring) {
        ring.store(board::IDS, self.host.id_limit());
        ring.store(board::PRIVATE, self.caching == Caching::Private);
        self.journal.ring = Some(Arc::new(ring));
    }

    pub fn saved_ring(&self, saved: &saved::Ring) -> io::Result<Ring> {
        let ring = self.journal.memory.clone().and_then(|memory| Ring::restore(memory, saved));
        ring.ok_or_else(|| damaged("the journal lies outside the guest's memory"))
    }

    /// Goes on with a saved ring, asleep. What the board says of the old host no longer holds.
    pub fn resume_journal(&mut self, ring: Ring) {
        ring.store(board::ROOMY, false);
        ring.store(board::AWAKE, false);
        ring.show_time(self.journal.clock.now());
        self.use_ring(ring);
        self.show_lag();
    }

    pub fn close_journal(&mut self) {
        self.drain_journal();
        (self.journal.ring, self.journal.idle) = (None, None);
    }

    /// Notes that the guest is using files.
    pub fn keep_journal_awake(&mut self) {
        let Some(ring) = self.journal.ring.clone() else { return };
        ring.show_time(self.journal.clock.now());
        if self.journal.idle.replace(0).is_none() {
            self.check_disks();
            ring.store(board::AWAKE, true);
            timer::start(&self.journal.timer, BUSY_TICK);
        }
    }

    pub fn tick_journal(&mut self) {
        let (Some(ring), Some(idle)) = (self.journal.ring.clone(), self.journal.idle) else {
            timer::has_rung(&self.journal.timer);
            return;
        };
        if !timer::has_rung(&self.journal.timer) {
            return;
        }
        if idle >= IDLE_TICKS {
            return self.rest_journal();
        }
        self.journal.idle = Some(idle + 1);
        ring.show_time(self.journal.clock.now());
        self.check_disks();
        timer::start(&self.journal.timer, if idle == 0 { BUSY_TICK } else { IDLE_TICK });
        self.drain_journal();
    }

    /// Stops the timer until the guest next uses files.
    pub fn rest_journal(&mut self) {
        let (Some(ring), Some(_)) = (&self.journal.ring, self.journal.idle.take()) else { return };
        timer::stop(&self.journal.timer);
        ring.store(board::ROOMY, false);
        ring.store(board::AWAKE, false);
        // A guest that still saw the server awake has not kicked.
        self.drain_journal();
    }

    /// Lets the guest post changes only while none can fail for want of room.
    pub fn check_disks(&mut self) {
        let Some(ring) = self.journal.ring.clone() else { return };
        self.journal.room_checked = Instant::now();
        let roots = self.exports.iter().filter(|(_, export)| export.pliant).map(|(root, _)| *root);
        let has_room = |state: &mut State, root| {
            state.object(root).and_then(|root| root.statfs()).is_ok_and(|disk| {
                disk.bavail.saturating_mul(disk.frsize.into()) >= LEAST_FREE_BYTES
                    && (disk.files == 0 || disk.ffree >= LEAST_FREE_FILES)
            })
        };
        let roomy = self.journal.idle.is_some()
            && self.journal.loss.is_none()
            && self.nodes.has_ample_room()
            && roots.collect::<Vec<_>>().into_iter().all(|root| has_room(self, root));
        ring.store(board::ROOMY, roomy);
    }

    /// Tells the guest whether it may trust its caches without asking.
    pub fn show_lag(&self) {
        if let Some(ring) = &self.journal.ring {
            ring.store(board::BEHIND, !self.coherence.channel.is_settled());
        }
    }

    /// Carries out all that was posted before this call.
    pub fn drain_journal(&mut self) {
        let Some(ring) = self.journal.ring.clone() else { return };
        let Some(parts) = ring.posted() else { return };
        let mut records = Buffers::new(&parts);
        while records.len() > 0 {
            self.keep_journal_awake();
            if self.journal.room_checked.elapsed() > IDLE_TICK {
                self.check_disks();
            }
            let before = records.len();
            self.journal.batch = Some(Batch::default());
            for _ in 0..BATCH {
                match next_record(&mut records) {
                    Ok((post, payload)) => self.carry_out(post, payload),
                    // Only a broken guest posts part of a record.
                    Err(_) => records = Buffers::new(&[]),
                }
                if records.len() == 0 {
                    break;
                }
            }
            self.conclude_batch();
            self.journal.batch = None;
            self.settle();
            ring.advance(before - records.len());
        }
    }
}

fn next_record<'a>(records: &mut Buffers<'a>) -> Result<(Post, Buffers<'a>)> {
    let post: Post = records.read()?;
    let len = post.len as usize;
    Ok((post, records.take(len.next_multiple_of(8))?.take(len)?))
}
