//! Memory that guests have in common because one was made from the other: sparse files that never
//! change, which each maps copy-on-write. A page lies in its file where it lies in the mapping.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::chunk::{self, CHUNK_SIZE, Chunk};
use crate::extents::{MAX_EXTENTS, Source};
use crate::{Elsewhere, Error, GoOn, GuestRam, HUGE_PAGE_SIZE, PAGE_SIZE, push_run};

/// With this many, the next one replaces them all.
const MAX_LAYERS: usize = 16;
/// Left for the cuts that an offload makes.
const SPARE_EXTENTS: usize = 2000;
/// How much is written before its private copy is given up, so that the two are never both held.
const STEP: u64 = 8 << 20;

/// Which of several files each part of RAM is mapped from. The rest is zeros.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout(pub(crate) Vec<(Range<u64>, u8)>);

impl GuestRam {
    /// RAM that starts as [`GuestRam::branch`] left another. The files must never change.
    pub fn over_layers(
        ranges: &[Range<u64>],
        files: &[File],
        layout: &Layout,
    ) -> Result<Self, Error> {
        let ram = Self::anonymous(ranges)?;
        let failed = || Error::during("map the memory that the guest starts from");
        let lengths = files.iter().map(|file| Ok(file.metadata()?.len()));
        let lengths: Vec<u64> = lengths.collect::<io::Result<_>>().map_err(failed())?;
        for (span, number) in &layout.0 {
            let len = lengths.get(usize::from(*number)).copied().unwrap_or(0);
            let is_whole = (span.start | span.end).is_multiple_of(PAGE_SIZE);
            if span.is_empty() || span.end > len.min(ram.mapping.all().end) || !is_whole {
                return Err(Error::Damaged { offset: span.start, problem: "it is cut short" });
            }
            let file = &files[usize::from(*number)];
            ram.mapping.replace(span.clone(), Some((file, span.start))).map_err(failed())?;
            ram.elsewhere().extents.insert(span.clone(), Source::Layer(*number));
        }
        let kept = files.iter().map(File::try_clone).collect::<io::Result<_>>();
        ram.elsewhere().layers = kept.map_err(failed())?;
        ram.mapping.conceal(ram.mapping.all()).map_err(failed())?;
        Ok(ram)
    }

    /// Moves all that this guest holds alone, offloaded pages included, to the empty `file`, and maps
    /// it from there. Returns what [`GuestRam::over_layers`] takes. The guest must be still, and can
    /// run on after a failure.
    pub fn branch(&self, file: File, go_on: GoOn<'_>) -> Result<(Vec<File>, Layout), Error> {
        let failed = || Error::during("write the guest's memory");
        // Held throughout, so that no page comes back from the store unseen.
        let elsewhere = &mut *self.elsewhere();
        let private = self.private_runs()?;
        let spans = self.spans_to_write(elsewhere, &private);
        file.set_len(self.mapping.all().end).map_err(failed())?;
        elsewhere.layers.push(file);
        let moved = self.move_to_last_layer(elsewhere, spans, private, go_on);
        elsewhere.drop_unused_layers();
        self.mapping.conceal(self.mapping.all()).map_err(failed())?;
        moved?;

        let part = |(span, source)| match source {
            Source::Layer(number) => Some((span, number)),
            Source::Pool => None,
        };
        let layout =
            Layout(elsewhere.extents.within(self.mapping.all()).filter_map(part).collect());
        let files = elsewhere.layers.iter().map(File::try_clone).collect::<io::Result<_>>();
        Ok((files.map_err(failed())?, layout))
    }

    /// The smallest units that do not take too many mappings.
    fn spans_to_write(&self, elsewhere: &Elsewhere, private: &[Range<u64>]) -> Vec<Range<u64>> {
        let (all, extents) = (self.mapping.all(), &elsewhere.extents);
        let stored = elsewhere.store.iter().flat_map(|store| store.absent_chunks(all.clone()));
        let pooled = extents.within(all.clone()).filter(|(_, source)| *source == Source::Pool);
        let mut spans = private.to_vec();
        spans.extend(stored.map(|start| start..start + CHUNK_SIZE));
        spans.extend(pooled.map(|(span, _)| span));
        // Each can also cut an extent in two.
        let fits = |spans: &Vec<_>| 2 * spans.len() + SPARE_EXTENTS <= extents.room();
        let mut changed = [CHUNK_SIZE, HUGE_PAGE_SIZE].into_iter().map(|unit| widen(&spans, unit));
        if let Some(changed) = changed.find(fits).filter(|_| elsewhere.layers.len() < MAX_LAYERS) {
            return changed;
        }
        spans.extend(extents.within(all.clone()).map(|(span, _)| span));
        let unit = (all.end / MAX_EXTENTS as u64).max(HUGE_PAGE_SIZE).next_power_of_two();
        widen(&spans, unit).into_iter().map(|span| span.start..span.end.min(all.end)).collect()
    }

    fn move_to_last_layer(
        &self,
        elsewhere: &mut Elsewhere,
        spans: Vec<Range<u64>>,
        private: Vec<Range<u64>>,
        go_on: GoOn<'_>,
    ) -> Result<(), Error> {
        let failed = || Error::during("write the guest's memory");
        let Elsewhere { extents, store, layers } = elsewhere;
        let (file, source) = (&layers[layers.len() - 1], Source::Layer(layers.len() as u8 - 1));
        let (private, mut copy) = (chunk::by_chunk(private), Chunk::new());
        for span in spans {
            for start in span.clone().step_by(STEP as usize) {
                if !go_on() {
                    return Err(Error::Interrupted);
                }
                let step = start..span.end.min(start + STEP);
                // Any other page may be missing, and touching it would wait for the lock that we hold.
                let mut present = chunk::by_chunk(extents.within(step.clone()).map(|it| it.0));
                for (&at, mask) in private.range(step.clone()) {
                    *present.entry(at).or_default() |= mask;
                }
                let mut runs = Vec::new();
                for run in present.into_iter().flat_map(|(at, mask)| chunk::runs(at, mask)) {
                    push_run(&mut runs, run);
                }
                runs.into_iter()
                    .try_for_each(|run| self.mapping.write_to(run, file))
                    .map_err(failed())?;
                if let Some(store) = store {
                    let absent: Vec<_> = store.absent_chunks(step.clone()).collect();
                    absent.iter().for_each(|&at| store.read_ahead(at));
                    for at in absent {
                        store.read(at, store.absent(at), &mut copy)?;
                        for run in chunk::runs(at, store.absent(at)) {
                            file.write_all_at(copy.bytes(&run), run.start).map_err(failed())?;
                        }
                    }
                }
                self.mapping.replace(step.clone(), Some((file, start))).map_err(failed())?;
                extents.insert(span.start..step.end, source);
                store.iter_mut().for_each(|store| store.forget(step.clone()));
            }
        }
        Ok(())
    }
}

impl Elsewhere {
    fn drop_unused_layers(&mut self) {
        let mut used = self.extents.renumber_layers(self.layers.len()).into_iter();
        self.layers.retain(|_| used.next() == Some(true));
    }
}

/// The whole units that `spans` touch.
fn widen(spans: &[Range<u64>], unit: u64) -> Vec<Range<u64>> {
    let whole = |span: &Range<u64>| span.start / unit * unit..span.end.next_multiple_of(unit);
    let (mut spans, mut runs) = (Vec::from_iter(spans.iter().map(whole)), Vec::new());
    spans.sort_by_key(|span| span.start);
    spans.into_iter().for_each(|span| push_run(&mut runs, span));
    runs
}
