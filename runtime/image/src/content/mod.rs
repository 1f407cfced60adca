//! Reading the layers' streams: from memory, from the cache, or else from the registry.
//!
//! A round trip costs as much as a few hundred kilobytes, and a file's neighbours are often wanted
//! next. So spans are fetched in *segments* of about that size, and a run of those in one request.

pub mod ahead;
mod fetch;
mod recent;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use self::recent::Recent;
use crate::cache::Cache;
use crate::layer::{Layer, Stored};
use crate::registry::Registry;
use crate::{Digest, Error, Result, lock};

const SEGMENT: u64 = 256 << 10;
/// How often a reader that waits is asked whether it still does.
const PATROL: Duration = Duration::from_millis(200);

type Bytes = Arc<Vec<u8>>;
/// A request for some segments, with how it has ended.
type Flight = Arc<OnceLock<Result<(), String>>>;

pub struct Content {
    registry: Arc<Registry>,
    cache: Cache,
    layers: Vec<Open>,
    state: Mutex<State>,
    changed: Condvar,
}

struct Open {
    layer: Layer,
    stored: Stored,
    /// Where each chunk ends in the stream.
    ends: Vec<u64>,
    /// The first chunk of each segment, and then the number of chunks.
    segments: Vec<usize>,
}

#[derive(Default)]
struct State {
    recent: Recent,
    /// Chunks reach their readers through here, so reading works when the cache is full.
    wanted: HashMap<Digest, (usize, Option<Bytes>)>,
    flights: HashMap<(usize, usize), Flight>,
    last_miss: Option<Instant>,
}

/// Segments of one layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub layer: usize,
    pub segments: Range<usize>,
}

impl Open {
    fn new(layer: Layer, stored: Stored) -> Self {
        let (mut ends, mut segments, mut total, mut first) = (Vec::new(), Vec::new(), 0, None);
        let index = &stored.index;
        for (number, chunk) in index.chunks.iter().enumerate() {
            total += u64::from(chunk.len);
            ends.push(total);
            let bytes = &index.span_of(number).bytes;
            let starts_span = number == 0 || index.chunks[number - 1].span != chunk.span;
            if starts_span && first.is_none_or(|first| bytes.end - first > SEGMENT) {
                first = Some(bytes.start);
                segments.push(number);
            }
        }
        segments.push(ends.len());
        Self { layer, stored, ends, segments }
    }

    fn chunks_in(&self, stream: Range<u64>) -> Range<usize> {
        let first = self.ends.partition_point(|&end| end <= stream.start);
        let last = self.ends.partition_point(|&end| end < stream.end);
        if stream.is_empty() { first..first } else { first..(last + 1).min(self.ends.len()) }
    }

    fn segment_of(&self, chunk: usize) -> usize {
        self.segments.partition_point(|&first| first <= chunk) - 1
    }

    fn chunks_of(&self, segments: &Range<usize>) -> Range<usize> {
        self.segments[segments.start]..self.segments[segments.end]
    }
}

impl Content {
    pub fn new(registry: Arc<Registry>, cache: Cache, layers: Vec<(Layer, Stored)>) -> Arc<Self> {
        let layers = layers.into_iter().map(|(layer, stored)| Open::new(layer, stored)).collect();
        Arc::new(Self { registry, cache, layers, state: Mutex::default(), changed: Condvar::new() })
    }

    /// The segments that hold part of a layer's stream.
    pub fn run_for(&self, layer: usize, stream: Range<u64>) -> Run {
        let open = &self.layers[layer];
        let chunks = open.chunks_in(stream);
        let segments = match chunks.is_empty() {
            true => 0..0,
            false => open.segment_of(chunks.start)..open.segment_of(chunks.end - 1) + 1,
        };
        Run { layer, segments }
    }

    /// Part of a layer's stream, if this machine has all of it.
    pub fn read_local(&self, layer: usize, stream: Range<u64>) -> Option<Vec<u8>> {
        let digest = |chunk: usize| &self.layers[layer].stored.index.chunks[chunk].digest;
        self.assemble(layer, stream, |chunk| Ok(self.local(digest(chunk)))).ok().flatten()
    }

    /// The same from anywhere. Returns nothing once `is_awaited` says no.
    pub fn read(
        self: &Arc<Self>,
        layer: usize,
        stream: Range<u64>,
        is_awaited: &dyn Fn() -> bool,
    ) -> Result<Option<Vec<u8>>> {
        lock(&self.state).last_miss = Some(Instant::now());
        let run = self.run_for(layer, stream.clone());
        self.assemble(layer, stream, |chunk| {
            let digest = self.layers[layer].stored.index.chunks[chunk].digest;
            lock(&self.state).wanted.entry(digest).or_default().0 += 1;
            let bytes = self.await_chunk(&run, chunk, &digest, is_awaited);
            let state = &mut *lock(&self.state);
            let readers = &mut state.wanted.get_mut(&digest).expect("we are among them").0;
            *readers -= 1;
            if *readers == 0 {
                state.wanted.remove(&digest);
            }
            bytes
        })
    }

    fn assemble(
        &self,
        layer: usize,
        stream: Range<u64>,
        get: impl Fn(usize) -> Result<Option<Bytes>>,
    ) -> Result<Option<Vec<u8>>> {
        let open = &self.layers[layer];
        let mut out = Vec::with_capacity((stream.end - stream.start) as usize);
        for chunk in open.chunks_in(stream.clone()) {
            let Some(bytes) = get(chunk)? else { return Ok(None) };
            let (end, len) = (open.ends[chunk], open.stored.index.chunks[chunk].len);
            // An index can give a cached chunk's digest with another length.
            if bytes.len() != len as usize {
                return Err(Error::Corrupt(format!("a chunk of {}", open.layer)));
            }
            let within = |position: u64| {
                (position.clamp(end - u64::from(len), end) + u64::from(len) - end) as usize
            };
            out.extend(&bytes[within(stream.start)..within(stream.end)]);
        }
        Ok(Some(out))
    }

    fn local(&self, digest: &Digest) -> Option<Bytes> {
        if let Some(bytes) = lock(&self.state).recent.get(digest) {
            return Some(bytes);
        }
        let bytes = Arc::new(self.cache.get(digest)?);
        lock(&self.state).recent.insert(*digest, bytes.clone());
        Some(bytes)
    }

    fn await_chunk(
        self: &Arc<Self>,
        run: &Run,
        chunk: usize,
        digest: &Digest,
        is_awaited: &dyn Fn() -> bool,
    ) -> Result<Option<Bytes>> {
        let open = &self.layers[run.layer];
        let segment = open.segment_of(chunk);
        // A flight may have passed the chunk before we came, and it may have been evicted since.
        for _ in 0..8 {
            if let Some(bytes) = self.local(digest) {
                return Ok(Some(bytes));
            }
            let Some(flight) = self
                .launch(&Run { segments: segment..run.segments.end, ..*run })
                .into_iter()
                .next()
            else {
                break;
            };
            loop {
                let is_pending =
                    |state: &mut State| state.wanted[digest].1.is_none() && flight.get().is_none();
                let waited = self.changed.wait_timeout_while(lock(&self.state), PATROL, is_pending);
                let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
                state.last_miss = Some(Instant::now());
                if let Some(bytes) = state.wanted[digest].1.clone() {
                    state.recent.insert(*digest, bytes.clone());
                    return Ok(Some(bytes));
                }
                let outcome = flight.get().cloned();
                drop(state);
                match outcome {
                    Some(outcome) => break outcome.map_err(Error::Reported)?,
                    None if !is_awaited() => return Ok(None),
                    None => {}
                }
            }
        }
        Err(Error::Reported(format!(
            "the cache keeps losing a chunk of {}; raise `image_cache_size`",
            open.layer
        )))
    }
}
