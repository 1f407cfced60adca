//! Requests for segments. No segment is in two at once.

use std::io::{BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError};
use std::thread;

use super::{Content, Flight, Open, Run};
use crate::error::{Context, despite_damage};
use crate::layer::index::{Chunk, WINDOW};
use crate::layer::{Source, gzip};
use crate::{Error, Result, lock};

/// Reading up to this much that nobody needs is cheaper than a new connection.
const WORTH_DRAINING: u64 = 64 << 10;

impl Content {
    /// Starts requests for those of the segments that are in none. Returns the flight of each segment.
    pub fn launch(self: &Arc<Self>, run: &Run) -> Vec<Flight> {
        let mut state = lock(&self.state);
        let (mut all, mut new) = (Vec::new(), Vec::<(Run, Flight)>::new());
        for segment in run.segments.clone() {
            let flight = state.flights.entry((run.layer, segment)).or_insert_with(|| {
                match new.last_mut() {
                    Some((last, _)) if last.segments.end == segment => last.segments.end += 1,
                    _ => new
                        .push((Run { segments: segment..segment + 1, ..*run }, Flight::default())),
                }
                new[new.len() - 1].1.clone()
            });
            all.push(flight.clone());
        }
        drop(state);
        for (run, flight) in new {
            let (this, own, its) = (self.clone(), run.clone(), flight.clone());
            let fly = move || this.land(&own, &its, despite_damage(|| this.fetch(&own)));
            if let Err(error) =
                thread::Builder::new().name("fetch".into()).spawn(fly).cannot("start a thread")
            {
                self.land(&run, &flight, Err(error));
            }
        }
        all
    }

    /// Returns when the segments are in the cache, as far as it takes them.
    pub fn bring(self: &Arc<Self>, run: &Run) -> Result<()> {
        let flights = self.launch(run);
        let is_flying = |_: &mut _| flights.iter().any(|flight| flight.get().is_none());
        drop(
            self.changed
                .wait_while(lock(&self.state), is_flying)
                .unwrap_or_else(PoisonError::into_inner),
        );
        flights
            .iter()
            .filter_map(|flight| flight.get().cloned())
            .collect::<Result<(), _>>()
            .map_err(Error::Reported)
    }

    fn land(&self, run: &Run, flight: &Flight, outcome: Result<()>) {
        let mut state = lock(&self.state);
        run.segments.clone().for_each(|segment| _ = state.flights.remove(&(run.layer, segment)));
        flight.get_or_init(|| outcome.map_err(|error| error.to_string()));
        self.changed.notify_all();
    }

    /// From the first to the last chunk of the run that the cache lacks.
    pub(super) fn missing(&self, run: &Run) -> Option<Range<usize>> {
        let open = &self.layers[run.layer];
        let lacks = |&chunk: &usize| !self.has_chunk(open, chunk);
        let chunks = open.chunks_of(&run.segments);
        let first = chunks.clone().find(lacks)?;
        Some(first..(first..chunks.end).rfind(lacks).unwrap_or(first) + 1)
    }

    fn has_chunk(&self, open: &Open, chunk: usize) -> bool {
        let Chunk { digest, len, .. } = &open.stored.index.chunks[chunk];
        self.cache.has(digest, *len)
    }

    fn fetch(&self, run: &Run) -> Result<()> {
        let (Some(missing), open) = (self.missing(run), &self.layers[run.layer]) else {
            return Ok(());
        };
        match self.fetch_chunks(open, missing.clone()) {
            // A published index has been deleted, and its windows with it. A cached chunk is one too.
            Err(Error::NotFound { .. }) if matches!(open.layer.source, Source::Published(_)) => {
                let chunks = &open.stored.index.chunks;
                let has_window = |&n: &usize| {
                    chunks[n - 1].span != chunks[n].span && self.has_chunk(open, n - 1)
                };
                self.fetch_chunks(
                    open,
                    (1..missing.start).rfind(has_window).unwrap_or(0)..missing.end,
                )
            }
            outcome => outcome,
        }
    }

    fn fetch_chunks(&self, open: &Open, missing: Range<usize>) -> Result<()> {
        let Open { layer, stored, .. } = open;
        let (chunks, bytes) = stored.index.cover(missing);
        let len = bytes.end - bytes.start;
        let (window, blob) = thread::scope(|scope| {
            let needs_one = stored.index.span_of(chunks.start).resume.is_some();
            let window = needs_one.then(|| scope.spawn(|| self.window(open, chunks.start)));
            let blob = self.registry.blob(layer.digest, bytes);
            (window.map_or(Ok(Vec::new()), |thread| thread.join().expect("a panic aborts")), blob)
        });
        let mut blob = BufReader::with_capacity(64 << 10, blob?.take(len));
        let mut unstored = Ok(());
        let deliver = &mut |chunk: &Chunk, bytes: Vec<u8>| {
            // Stored first: a reader that comes later than the delivery looks in the cache.
            if unstored.is_ok() {
                unstored = self.cache.put(&chunk.digest, &bytes);
            }
            if let Some((_, slot)) = lock(&self.state).wanted.get_mut(&chunk.digest) {
                *slot = Some(Arc::new(bytes));
                self.changed.notify_all();
            }
            Ok(())
        };
        let unpacked = stored.index.unpack(chunks, &mut blob, &window?, deliver);
        unpacked.map_err(|error| {
            Error::unwrap_or(error, |_| Error::Corrupt(format!("a chunk of {layer}")))
        })?;
        if blob.get_ref().limit() < WORTH_DRAINING {
            let _ = std::io::copy(&mut blob, &mut std::io::sink());
        }
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if let Err(error) = unstored
            && !HAS_WARNED.swap(true, Relaxed)
        {
            log::warn!("{error}; what is read is not kept");
        }
        Ok(())
    }

    fn window(&self, open: &Open, chunk: usize) -> Result<Vec<u8>> {
        let Open { layer, stored, .. } = open;
        let before =
            chunk.checked_sub(1).and_then(|before| self.local(&stored.index.chunks[before].digest));
        if let Some(window) = before.as_deref().and_then(|bytes| gzip::window_after(bytes)) {
            return Ok(window.into());
        }
        let range = stored
            .index
            .span_of(chunk)
            .resume
            .as_ref()
            .expect("the caller has checked")
            .window
            .clone();
        let frame = match &layer.source {
            Source::Published(published) if !stored.has_windows => {
                self.registry.blob(published.blob, range)?.bytes()?
            }
            _ => {
                let mut frame = vec![0; (range.end - range.start) as usize];
                stored
                    .file
                    .read_exact_at(&mut frame, range.start)
                    .cannot(format_args!("read the index of {layer}"))?;
                frame
            }
        };
        zstd::bulk::decompress(&frame, WINDOW)
            .map_err(|_| Error::Corrupt(format!("the index of {layer}")))
    }
}
