//! The way back: the thread that serves faults and fetches the working set.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, poll};

use super::Core;
use crate::chunk::{self, Chunk, Mask};
use crate::extents::Source;
use crate::pool::{MIN_RUN, Match};
use crate::uffd::Uffd;
use crate::{Elsewhere, Error, HUGE_PAGE_SIZE, PAGE_SIZE, lock, push_run};

/// How many chunks the disk is asked for at once.
pub const READ_AHEAD: usize = 128;
/// Left for the cuts that the next offload makes in a template.
const SPARE_EXTENTS: usize = 1000;
/// A dozing guest that takes this many faults, beyond a steady trickle, has woken.
const BURST: f64 = 1024.0;
const TRICKLE_PER_SECOND: f64 = 64.0;

impl Core {
    pub(super) fn serve(&self) {
        let Some(uffd) = &self.uffd else { return };
        if let Err(error) = self.serve_until_quit(uffd) {
            (self.on_loss)(&error);
        }
    }

    fn serve_until_quit(&self, uffd: &Uffd) -> Result<(), Error> {
        let failed = || Error::during("wait for the guest's faults");
        let (mut copy, mut ahead) = (Chunk::new(), VecDeque::new());
        let (mut pressure, mut last_fault, mut offloads) = (0f64, Instant::now(), 0);
        let (mut began, mut asked) = (None, 0);
        while !self.quit.load(SeqCst) {
            let mut tally = lock(&self.tally);
            let roused = tally.roused.take();
            if std::mem::replace(&mut offloads, tally.offloads) != offloads {
                (pressure, began) = (0.0, None);
                ahead.clear();
            }
            drop(tally);
            if roused.is_some() {
                ahead = self.with_store(|store| store.working_set().collect());
                (began, asked) = (roused, 0);
            }

            if let Some(page) = uffd.next_fault().map_err(failed())? {
                self.answer(uffd, page, &mut copy)?;
                lock(&self.tally).faults += 1;
                let quiet = std::mem::replace(&mut last_fault, Instant::now()).elapsed();
                pressure = (pressure - quiet.as_secs_f64() * TRICKLE_PER_SECOND).max(0.0) + 1.0;
                if pressure > BURST {
                    self.rouse();
                }
            } else if let Some(&start) = ahead.front() {
                if asked == 0 {
                    asked = READ_AHEAD;
                    self.with_store(|store| {
                        ahead.iter().take(asked).for_each(|&at| store.read_ahead(at))
                    });
                }
                asked -= 1;
                ahead.pop_front();
                self.bring(start, !0, &mut copy)?;
            } else {
                if let Some(began) = began.take() {
                    lock(&self.tally).last_wake = Some(began.elapsed());
                }
                let mut fds =
                    [PollFd::new(uffd, PollFlags::IN), PollFd::new(&self.bell, PollFlags::IN)];
                rustix::io::retry_on_intr(|| poll(&mut fds, None)).map_err(failed())?;
                if !fds[1].revents().is_empty() {
                    let _ = rustix::io::read(&self.bell, &mut [0; 8]);
                }
            }
        }
        Ok(())
    }

    /// The fault may be an old one, for a page that has been filled or remapped since.
    fn answer(&self, uffd: &Uffd, page: u64, copy: &mut Chunk) -> Result<(), Error> {
        let (start, span) = (chunk::start_of(page), page..page + PAGE_SIZE);
        let (own, dozing) = (chunk::part_in(start, &span), self.asleep.load(SeqCst));
        let is_stored = self.with_store(|store| {
            let is_stored = store.absent(start) & own != 0;
            if is_stored {
                store.warm(start);
            }
            is_stored
        });
        if is_stored && self.bring(start, if dozing { own } else { !0 }, copy)? & own != 0 {
            return Ok(());
        }

        // A guest at work is about to use the free pages nearby too, and zeros cost nothing.
        let huge = page - page % HUGE_PAGE_SIZE;
        let near = if dozing { span.clone() } else { huge..huge + HUGE_PAGE_SIZE };
        let elsewhere = self.ram.elsewhere();
        let store = elsewhere.store.as_ref().expect("the pager has set it");
        for gap in elsewhere.extents.gaps(near) {
            let present = self.ram.mapping.present(gap.clone()).map_err(Error::Measure)?;
            let mut missing = Vec::new();
            for (page, is_present) in gap.step_by(PAGE_SIZE as usize).zip(present) {
                let (start, span) = (chunk::start_of(page), page..page + PAGE_SIZE);
                if !is_present && store.absent(start) & chunk::part_in(start, &span) == 0 {
                    push_run(&mut missing, span);
                }
            }
            missing.into_iter().for_each(|run| _ = uffd.zero(run));
        }
        // The run that it lies in may have ended early, at a page that is in swap.
        if store.absent(start) & own == 0 {
            let _ = uffd.zero(span.clone());
        }
        uffd.wake(span).map_err(Error::during("wake the guest"))
    }

    /// Brings back those pages in `mask` of the chunk at `start` that are out, and returns them.
    pub(super) fn bring(&self, start: u64, mask: Mask, copy: &mut Chunk) -> Result<Mask, Error> {
        let failed = || Error::during("give the guest a page back");
        let Elsewhere { extents, store, .. } = &mut *self.ram.elsewhere();
        let store = store.as_mut().expect("the pager has set it");
        let mask = mask & store.absent(start);
        store.read(start, mask, copy)?;

        // What the pool has is mapped, now that it has been checked. The rest is copied.
        let mut copied = mask;
        for (pool, Match { span, offset }) in store.pooled(start, mask) {
            if span.end - span.start >= MIN_RUN as u64 * PAGE_SIZE && extents.room() > SPARE_EXTENTS
            {
                let mapped = self.ram.mapping.replace(span.clone(), Some((pool, offset)));
                let concealed = mapped.and_then(|()| self.ram.mapping.conceal(span.clone()));
                concealed.map_err(Error::during("map the sharing group's pool"))?;
                extents.insert(span.clone(), Source::Pool);
                copied &= !chunk::part_in(start, &span);
                self.uffd.iter().try_for_each(|uffd| uffd.wake(span.clone())).map_err(failed())?;
            }
        }

        let mut watched = lock(&self.watched);
        let huge = start - start % HUGE_PAGE_SIZE;
        let Some(uffd) = self.uffd.as_ref().filter(|_| watched.contains(&huge)) else {
            copy.write(&self.ram.mapping, start, copied);
            store.set_present(start, mask);
            return Ok(mask);
        };
        for run in chunk::runs(start, copied) {
            // A copy cannot cross from one of the kernel's mappings into the next.
            match uffd.copy(run.start, copy.bytes(&run)) {
                Err(rustix::io::Errno::NOENT) => run
                    .step_by(PAGE_SIZE as usize)
                    .try_for_each(|page| uffd.copy(page, copy.bytes(&(page..page + PAGE_SIZE)))),
                copied => copied,
            }
            .map_err(failed())?;
        }
        store.set_present(start, mask);
        let whole = huge..huge + HUGE_PAGE_SIZE;
        if store.absent_chunks(whole.clone()).next().is_none() {
            watched.remove(&huge);
            // What stays watched is only slower.
            extents.gaps(whole).into_iter().for_each(|gap| _ = uffd.unregister(gap));
        }
        Ok(mask)
    }
}
