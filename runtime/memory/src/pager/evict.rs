//! The way out. Nearly all is written while the guest runs, and only what it has changed since
//! while it is still.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use rustix::fs::{Advice, fadvise};

use super::{Core, Pager};
use crate::chunk::{self, CHUNK_SIZE, Chunk, Packer};
use crate::extents::Source;
use crate::pool::Match;
use crate::store::Store;
use crate::{Elsewhere, Error, GoOn, HUGE_PAGE_SIZE, lock, push_run};

/// What [`Pager::prepare`] has found that the guest could share.
pub struct Draft(Vec<Match>);

impl Pager {
    /// Does the bulk of an offload. The guest may run meanwhile, and a failure changes nothing.
    pub fn prepare(&self, go_on: GoOn<'_>) -> Result<Draft, Error> {
        let ram = &self.core.ram;
        let offered = self.pool.as_ref().map(|pool| pool.offer(ram, go_on));
        let matches = offered.transpose()?.unwrap_or_default();
        self.core.write_back(&matches, go_on)?;
        Ok(Draft(matches))
    }

    /// Finishes it. The guest must be still. After a failure it can run on, unless `on_loss` has
    /// been told otherwise.
    pub fn evict(&self, draft: Draft, go_on: GoOn<'_>) -> Result<(), Error> {
        let core = &self.core;
        for (pool, found) in self.pool.iter().cycle().zip(draft.0.iter().take_while(|_| go_on())) {
            let refer = |place, bytes: &[u8], offset| {
                core.with_store(|store| store.refer(place, bytes, offset))
            };
            pool.confirm(&core.ram, found, refer);
        }
        let copied = core.write_back(&[], go_on)?;
        if let Err(source) = core.release(copied) {
            core.bring_all().inspect_err(|error| (core.on_loss)(error))?;
            return Err(Error::Host { action: "release the guest's memory", source });
        }
        if let Some(pool) = &self.pool {
            // What another member has mapped stays.
            let _ = fadvise(&pool.pages, 0, None, Advice::DontNeed);
        }
        let mut tally = lock(&core.tally);
        tally.offloads += 1;
        tally.roused = None;
        core.asleep.store(true, SeqCst);
        Ok(())
    }
}

impl Core {
    /// Brings the store up to date with every private page outside `spared`.
    ///
    /// userfaultfd cannot watch a view of a file, so a page that was copied on write takes its
    /// neighbours along, and their place becomes anonymous. So does every view of the pool, whose
    /// pages are thereby checked when they come back. Returns those places.
    fn write_back(&self, spared: &[Match], go_on: GoOn<'_>) -> Result<Vec<Range<u64>>, Error> {
        let mut elsewhere = self.ram.elsewhere();
        let mut chunks = chunk::by_chunk(self.ram.private_runs()?);
        for (start, mask) in chunk::by_chunk(spared.iter().map(|found| found.span.clone())) {
            chunks.entry(start).and_modify(|pages| *pages &= !mask);
        }
        let pooled =
            elsewhere.extents.within(self.ram.mapping.all()).filter(|(_, of)| *of == Source::Pool);
        let mut copied: Vec<_> = pooled.map(|(span, _)| span).collect();
        let mut cuts = elsewhere.extents.room();
        for (&start, &mask) in &chunks {
            for (whole, _) in elsewhere.extents.touching(start..start + CHUNK_SIZE) {
                if chunk::part_in(start, &whole) & mask != 0 {
                    let part = whole.start.max(start)..whole.end.min(start + CHUNK_SIZE);
                    copied.push(if cuts > 0 { part } else { whole });
                    cuts = cuts.saturating_sub(1);
                }
            }
        }
        copied.sort_by_key(|span| span.start);
        let copied = copied.into_iter().fold(Vec::new(), |mut runs, span| {
            push_run(&mut runs, span);
            runs
        });
        for (start, mask) in chunk::by_chunk(copied.iter().cloned()) {
            *chunks.entry(start).or_default() |= mask;
        }
        // A page can stop being private unseen: the host may swap one of zeros for its zero page.
        elsewhere.store().keep_copies(|start| chunks.get(&start).copied().unwrap_or(0));
        drop(elsewhere);

        let (mut copy, mut packer) = (Chunk::new(), Packer::new()?);
        let written = chunks.into_iter().try_for_each(|(start, mask)| {
            if !go_on() {
                return Err(Error::Interrupted);
            }
            // Without the lock: a running guest may have freed the page, and reading it then faults.
            copy.read(&self.ram.mapping, start, mask);
            self.with_store(|store| store.write(start, mask, &copy, &mut packer))
        });
        let flushed = self.file.sync_data().map_err(Error::during("write to the page store"));
        let _ = fadvise(&self.file, 0, None, Advice::DontNeed);
        // After a failed flush nobody knows what the disk has, and a full disk needs the room.
        if flushed.is_err() || matches!(written, Err(Error::Host { .. })) {
            self.with_store(|store| store.keep_copies(|_| 0));
        }
        self.with_store(Store::trim);
        written.and(flushed).map(|()| copied)
    }

    /// Drops from RAM all that the store has. After a failure nothing is watched, so the absent
    /// pages can simply be written back.
    fn release(&self, copied: Vec<Range<u64>>) -> std::io::Result<()> {
        let (ram, all) = (&self.ram, self.ram.mapping.all());
        let Elsewhere { extents, store, .. } = &mut *ram.elsewhere();
        let store = store.as_mut().expect("the pager has set it");
        let watched = &mut *lock(&self.watched);
        let release = || {
            for span in copied {
                ram.mapping.replace(span.clone(), None)?;
                extents.remove(span.clone());
                store.set_absent(span);
            }
            ram.mapping.conceal(all.clone())?;
            // A layer's pages are the host's file cache, and would have to be mapped again.
            let leaving = extents.gaps(all.clone());
            leaving.iter().for_each(|span| store.set_absent(span.clone()));
            store.age();

            // Watched first: a kernel thread of KVM's may still be asking for a page.
            if let Some(uffd) = &self.uffd {
                let mut spans = Vec::new();
                for start in store.absent_chunks(all.clone()) {
                    let huge = start - start % HUGE_PAGE_SIZE;
                    watched.insert(huge);
                    push_run(&mut spans, huge..huge + HUGE_PAGE_SIZE);
                }
                let mut gaps = spans.into_iter().flat_map(|span| extents.gaps(span));
                gaps.try_for_each(|gap| uffd.register(gap))?;
            }
            leaving.into_iter().try_for_each(|span| ram.release(span))
        };
        release().inspect_err(|_| {
            watched.clear();
            if let Some(uffd) = &self.uffd {
                extents.gaps(all).into_iter().for_each(|gap| _ = uffd.unregister(gap));
            }
        })
    }
}
