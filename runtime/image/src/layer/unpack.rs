//! From a run of spans to their checked chunks.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use super::gzip::Gunzip;
use super::index::{Chunk, Codec, Index, Span};
use crate::Digest;

impl Index {
    /// The chunks that must be unpacked to get `chunks`, and the part of the blob that has them.
    pub fn cover(&self, chunks: Range<usize>) -> (Range<usize>, Range<u64>) {
        let (first, last) = (self.chunks[chunks.start].span, self.chunks[chunks.end - 1].span);
        let start = self.chunks.partition_point(|chunk| chunk.span < first);
        let span = |number: u32| &self.spans[number as usize].bytes;
        (start..chunks.end, span(first).start..span(last).end)
    }

    pub fn span_of(&self, chunk: usize) -> &Span {
        &self.spans[self.chunks[chunk].span as usize]
    }

    /// Takes what [`Self::cover`] has named, and the first span's window if it has one. Only chunks
    /// that match their digest reach `deliver`.
    pub fn unpack(
        &self,
        chunks: Range<usize>,
        mut blob: impl BufRead,
        window: &[u8],
        deliver: &mut dyn FnMut(&Chunk, Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut position = self.span_of(chunks.start).bytes.start;
        for run in self.chunks[chunks].chunk_by(|a, b| self.is_continuous || a.span == b.span) {
            let first = &self.spans[run[0].span as usize];
            let end = self.spans[run[run.len() - 1].span as usize].bytes.end;
            skip(&mut blob, first.bytes.start - position)?;
            let mut packed = blob.by_ref().take(end - first.bytes.start);
            let mut plain: Box<dyn Read> = match (self.codec, &first.resume) {
                (Codec::None, _) => Box::new(&mut packed),
                (Codec::Gzip, None) => Box::new(Gunzip::new(&mut packed)?),
                (Codec::Gzip, Some(resume)) => {
                    Box::new(Gunzip::resume(&mut packed, resume.bits, window)?)
                }
                (Codec::Zstd, _) => Box::new(zstd::Decoder::with_buffer(&mut packed)?),
            };
            for chunk in run {
                skip(&mut plain, chunk.gap.into())?;
                let mut bytes = vec![0; chunk.len as usize];
                plain.read_exact(&mut bytes)?;
                if Digest::of(&bytes) != chunk.digest {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                deliver(chunk, bytes)?;
            }
            drop(plain);
            position = end - packed.limit();
        }
        Ok(())
    }
}

fn skip(input: &mut impl Read, len: u64) -> io::Result<()> {
    io::copy(&mut input.take(len), &mut io::sink()).map(drop)
}
