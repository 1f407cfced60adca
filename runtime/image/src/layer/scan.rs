//! Indexing a layer as it streams by.

use std::io::{self, BufRead, Read, Write};

use super::archive::Archive;
use super::gzip::{self, Gunzip};
use super::index::{Chunk, Codec, Index, Resume, Span};
use crate::{Digest, limits};

/// A span ends at the first chance after this much. That is about what a link of 100 Mbit/s brings
/// in one round trip of 20 ms, and its window adds about 5% to the layer.
const SPAN: usize = 512 << 10;
const LONGEST_CHUNK: usize = 2 * SPAN;

enum Input<R: BufRead> {
    Plain(R),
    Gzip(Gunzip<R>),
    /// It can only be entered at its start, so it is one span.
    Zstd(zstd::Decoder<'static, R>),
}

/// Passes the tar on, and cuts it into chunks and spans on the way.
struct Cutter<'a, R: BufRead> {
    input: Input<R>,
    index: Index,
    chunk: Vec<u8>,
    total: u64,
    keep: &'a mut dyn FnMut(&Digest, &[u8]) -> io::Result<()>,
    windows: &'a mut dyn Write,
    written: u64,
}

/// Gives each chunk to `keep`, and writes the windows to `windows`. Bad content is an error of the
/// decoders' own, while those of the three arguments pass unchanged.
pub fn scan(
    mut blob: impl BufRead,
    size: u64,
    keep: &mut dyn FnMut(&Digest, &[u8]) -> io::Result<()>,
    windows: &mut dyn Write,
) -> io::Result<Index> {
    let mut magic = Vec::new();
    blob.by_ref().take(4).read_to_end(&mut magic)?;
    let codec = match magic[..] {
        [0x1f, 0x8b, 8, _] => Codec::Gzip,
        // A frame, or one that is to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Codec::Zstd,
        _ => Codec::None,
    };
    let blob = magic.chain(blob);
    let input = match codec {
        Codec::None => Input::Plain(blob),
        Codec::Gzip => Input::Gzip(Gunzip::new(blob)?),
        Codec::Zstd => Input::Zstd(zstd::Decoder::with_buffer(blob)?),
    };
    let spans = vec![Span { bytes: 0..size, resume: None }];
    let index = Index { codec, is_continuous: true, spans, ..Index::default() };
    let mut cutter =
        Cutter { input, index, chunk: Vec::new(), total: 0, keep, windows, written: 0 };

    let mut archive = Archive::new(io::BufReader::with_capacity(128 << 10, &mut cutter));
    let (mut entries, mut weight) = (Vec::new(), 0);
    while let Some(entry) = archive.next_entry()? {
        weight += entry.weight();
        if entries.len() == limits::FILES || weight > limits::TABLE {
            let (files, table) = (limits::FILES, limits::TABLE >> 20);
            return Err(io::Error::other(format!(
                "it has over {files} files, or {table} MiB of names"
            )));
        }
        entries.push(entry);
    }
    cutter.end_chunk()?;
    let mut index = Index { entries, ..cutter.index };
    index.spans.truncate(index.chunks.last().map_or(0, |last| last.span as usize + 1));
    Ok(index)
}

impl<R: BufRead> Cutter<'_, R> {
    fn end_chunk(&mut self) -> io::Result<()> {
        if !self.chunk.is_empty() {
            let (digest, span) = (Digest::of(&self.chunk), self.index.spans.len() as u32 - 1);
            (self.keep)(&digest, &self.chunk)?;
            self.index.chunks.push(Chunk { digest, len: self.chunk.len() as u32, span, gap: 0 });
            self.chunk.clear();
        }
        Ok(())
    }

    fn cut(&mut self) -> io::Result<()> {
        let (end, resume) = match &self.input {
            _ if self.chunk.len() < SPAN => return Ok(()),
            Input::Plain(_) => (self.total, None),
            Input::Gzip(gunzip) if let Some((consumed, bits)) = gunzip.boundary() => {
                let window = gzip::window_after(&self.chunk).expect("a span is longer");
                let frame = zstd::bulk::compress(window, 3)?;
                self.windows.write_all(&frame)?;
                let window = self.written..self.written + frame.len() as u64;
                self.written = window.end;
                (consumed, Some(Resume { bits, window }))
            }
            _ if self.chunk.len() < LONGEST_CHUNK => return Ok(()),
            _ => return self.end_chunk(),
        };
        self.end_chunk()?;
        let last = self.index.spans.last_mut().expect("there is a first one");
        let start = end - u64::from(resume.as_ref().is_some_and(|resume| resume.bits > 0));
        let bytes = start..std::mem::replace(&mut last.bytes.end, end);
        self.index.spans.push(Span { bytes, resume });
        Ok(())
    }
}

impl<R: BufRead> Read for Cutter<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        // Chunks must not depend on how the bytes arrive, or two scans of a layer would share none.
        loop {
            let longest = if matches!(self.input, Input::Plain(_)) { SPAN } else { LONGEST_CHUNK };
            let room = out.len().min(longest - self.chunk.len());
            let out = &mut out[..room];
            let len = match &mut self.input {
                Input::Plain(input) => Some(input.read(out)?).filter(|&len| len > 0),
                Input::Zstd(input) => Some(input.read(out)?).filter(|&len| len > 0),
                Input::Gzip(input) => input.step(out)?,
            };
            let Some(len) = len else { return Ok(0) };
            self.chunk.extend(&out[..len]);
            self.total += len as u64;
            self.cut()?;
            if len > 0 {
                return Ok(len);
            }
        }
    }
}
