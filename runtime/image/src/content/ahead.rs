//! Fetching what nobody waits for yet.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::{Content, Run};
use crate::layer::index::Chunk;
use crate::{Error, Progress, Result, in_parallel, lock};

/// A reader that needs a segment of a longer run waits for all that comes before it.
const SHORT_RUN: u64 = 1 << 20;
const LONG_RUN: u64 = 16 << 20;
const CONNECTIONS: usize = 4;

impl Content {
    fn packed_len(&self, run: &Run) -> u64 {
        let open = &self.layers[run.layer];
        let (_, bytes) = open.stored.index.cover(open.chunks_of(&run.segments));
        bytes.end - bytes.start
    }

    /// Those of the segments that the cache lacks, in their order, with neighbours merged.
    fn plan(&self, wanted: impl IntoIterator<Item = Run>, longest: u64) -> Vec<Run> {
        let single = |layer, segment| Run { layer, segments: segment..segment + 1 };
        let mut seen = HashSet::new();
        let segments = wanted
            .into_iter()
            .flat_map(|run| run.segments.map(move |segment| (run.layer, segment)));
        let order: Vec<_> = segments
            .filter(|&(l, s)| seen.insert((l, s)) && self.missing(&single(l, s)).is_some())
            .collect();
        let mut left: HashSet<_> = order.iter().copied().collect();
        let mut runs = Vec::new();
        for (layer, segment) in order {
            if left.remove(&(layer, segment)) {
                let mut run = single(layer, segment);
                while self.packed_len(&run) < longest && left.remove(&(layer, run.segments.end)) {
                    run.segments.end += 1;
                }
                runs.push(run);
            }
        }
        runs
    }

    fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.layers.iter().flat_map(|open| &open.stored.index.chunks)
    }

    fn everything(&self) -> impl Iterator<Item = Run> {
        (0..self.layers.len()).map(|layer| self.run_for(layer, 0..u64::MAX))
    }

    /// What the layers' makers have marked as needed for a start.
    pub fn needed_first(&self) -> impl Iterator<Item = Run> {
        self.layers
            .iter()
            .enumerate()
            .map(|(layer, open)| self.run_for(layer, 0..open.stored.index.needed_first))
    }

    /// Stops at `budget` packed bytes, or at the first failure.
    pub fn prefetch(
        self: &Arc<Self>,
        wanted: impl IntoIterator<Item = Run>,
        mut budget: u64,
    ) -> Result<()> {
        let mut runs = self.plan(wanted, SHORT_RUN);
        runs.retain(|run| {
            budget.checked_sub(self.packed_len(run)).map(|left| budget = left).is_some()
        });
        in_parallel(&runs, CONNECTIONS, |run| self.bring(run)).map(drop)
    }

    pub fn has(&self, run: &Run) -> bool {
        self.missing(run).is_none()
    }

    /// Starts on what the cache lacks of `run`, and does not wait.
    pub fn read_ahead(self: &Arc<Self>, run: Run) {
        self.plan([run], LONG_RUN).iter().for_each(|run| _ = self.launch(run));
    }

    pub fn pull(self: &Arc<Self>, progress: &dyn Progress) -> Result<()> {
        // It may be needed offline, when a damaged chunk cannot be fetched again.
        self.chunks()
            .filter(|chunk| self.cache.get(&chunk.digest).is_some())
            .for_each(|chunk| self.cache.touch(&chunk.digest));
        let runs = self.plan(self.everything(), LONG_RUN);
        if runs.is_empty() {
            return Ok(());
        }
        let advance = progress.begin("files", runs.iter().map(|run| self.packed_len(run)).sum());
        in_parallel(&runs, CONNECTIONS, |run| {
            self.bring(run).map(|()| advance(self.packed_len(run)))
        })?;
        match self.everything().find(|run| self.missing(run).is_some()) {
            None => Ok(()),
            Some(_) => Err(Error::Reported(
                "the cache cannot hold all of it; raise `image_cache_size`, or free disk space"
                    .into(),
            )),
        }
    }

    /// Fetches the rest, whenever no reader has had to wait for `quiet`. An image that would push
    /// most else out of the cache is left as it is.
    pub fn fill(self: &Arc<Self>, quiet: Duration) -> Result<()> {
        if self.chunks().map(|chunk| u64::from(chunk.len)).sum::<u64>() > self.cache.limit() / 2 {
            return Ok(());
        }
        std::thread::sleep(quiet);
        self.chunks().for_each(|chunk| self.cache.touch(&chunk.digest));
        for run in self.plan(self.everything(), SHORT_RUN) {
            let calm =
                || lock(&self.state).last_miss.and_then(|miss| quiet.checked_sub(miss.elapsed()));
            while let Some(left) = calm() {
                std::thread::sleep(left);
            }
            self.bring(&run)?;
            if self.missing(&run).is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Gives up the chunks in memory, which the kernel has cached by now.
    pub fn rest(&self) {
        lock(&self.state).recent = Default::default();
    }
}
