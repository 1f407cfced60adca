//! Where a layer's files are, whatever its format.
//!
//! The contents of all files lie in one *stream*, which is cut into *chunks* with a digest each. A
//! *span* is a range of the blob that can be unpacked without the rest, and holds whole chunks.
//!
//! Stored, an index is the spans' windows, its *table* as zstd-compressed postcard, and a footer.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::{Digest, limits};

/// It follows the table's length, and ends in the format's number.
const MAGIC: &[u8; 8] = b"pvindex1";
pub const FOOTER: u64 = 16;
/// What deflate can refer back to.
pub const WINDOW: usize = 32 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Codec {
    #[default]
    None,
    Gzip,
    Zstd,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Index {
    /// What the blob really is. Engines look for themselves, so a manifest may be wrong.
    pub codec: Codec,
    /// The stream is the whole tar, so unpacking runs on from one span into the next.
    pub is_continuous: bool,
    /// The image's maker expects a start to read this much of the stream.
    pub needed_first: u64,
    #[serde(deserialize_with = "limits::list")]
    pub entries: Vec<Entry>,
    #[serde(deserialize_with = "limits::list")]
    pub spans: Vec<Span>,
    #[serde(deserialize_with = "limits::list")]
    pub chunks: Vec<Chunk>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub bytes: Range<u64>,
    /// For one that starts in the middle of a deflate stream.
    pub resume: Option<Resume>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    /// How many bits of the first byte are this span's, or 0 for all.
    pub bits: u8,
    /// Where the stored index has the window, as one zstd frame. It needs no digest: a wrong one
    /// gives chunks that fail theirs.
    pub window: Range<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub digest: Digest,
    pub len: u32,
    pub span: u32,
    /// The bytes that the span gives between its last chunk, or its start, and this one.
    pub gap: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: (i64, u32),
    pub xattrs: Xattrs,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Directory,
    File { start: u64, len: u64 },
    Symlink(#[serde(with = "serde_bytes")] Vec<u8>),
    HardLink(#[serde(with = "serde_bytes")] Vec<u8>),
    CharDevice(u32, u32),
    BlockDevice(u32, u32),
    Fifo,
}

/// Names and values in turn, each after its length. In one piece, a table costs little more than its size.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Xattrs(#[serde(with = "serde_bytes")] Vec<u8>);

impl Xattrs {
    pub fn push(&mut self, name: &[u8], value: &[u8]) {
        for part in [name, value] {
            self.0.extend((part.len() as u32).to_le_bytes());
            self.0.extend(part);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &self.0[..];
        let mut part = move || {
            let (len, after) = rest.split_first_chunk()?;
            let (part, after) = after.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            rest = after;
            Some(part)
        };
        std::iter::from_fn(move || Some((part()?, part()?)))
    }
}

impl Entry {
    /// About what it takes in memory.
    pub fn weight(&self) -> u64 {
        let target = match &self.kind {
            Kind::Symlink(target) | Kind::HardLink(target) => target.len(),
            _ => 0,
        };
        (size_of::<Self>() + self.path.len() + target + self.xattrs.0.len()) as u64
    }
}

impl Index {
    /// Whether it can describe a blob of `size` bytes. Every other use relies on this.
    pub fn check(&self, size: u64) -> Result<(), &'static str> {
        let mut last = 0..0;
        for (number, Span { bytes, resume }) in self.spans.iter().enumerate() {
            // Deflate's blocks do not end at whole bytes, so neighbours may share one.
            let floor = if self.is_continuous { last.start } else { last.end };
            if bytes.is_empty() || bytes.start < floor || bytes.end < last.end || bytes.end > size {
                return Err("its index points outside the layer, or out of order");
            }
            let fits = |Resume { bits, window }: &Resume| {
                *bits < 8 && !window.is_empty() && window.end - window.start <= 2 * WINDOW as u64
            };
            let needs_one = self.is_continuous && self.codec == Codec::Gzip && number > 0;
            if resume.is_some() != needs_one || !resume.as_ref().is_none_or(fits) {
                return Err("its index has an impossible starting point");
            }
            last = bytes.clone();
        }
        let (mut total, mut span) = (0, 0);
        for chunk in &self.chunks {
            if chunk.span < span || chunk.span as usize >= self.spans.len() {
                return Err("its index has chunks out of order");
            }
            if chunk.len == 0 || u64::from(chunk.len.max(chunk.gap)) > limits::CHUNK {
                return Err("its index has a chunk that is empty or over 64 MiB");
            }
            (total, span) = (total + u64::from(chunk.len), chunk.span);
        }
        if total > limits::LAYER {
            return Err("it unpacks to over 256 GiB");
        }
        let is_outside = |entry: &Entry| match entry.kind {
            Kind::File { start, len } => start.checked_add(len).is_none_or(|end| end > total),
            _ => false,
        };
        if self.entries.iter().any(is_outside) {
            return Err("its index has a file outside the layer");
        }
        Ok(())
    }

    /// About what it takes in memory.
    pub fn weight(&self) -> u64 {
        let lists = size_of_val(&self.spans[..]) + size_of_val(&self.chunks[..]);
        self.entries.iter().map(Entry::weight).sum::<u64>() + lists as u64
    }

    pub fn to_table(&self) -> io::Result<Vec<u8>> {
        let mut compressor = zstd::bulk::Compressor::new(1)?;
        compressor.include_checksum(true)?;
        compressor.compress(&postcard::to_stdvec(self).map_err(io::Error::other)?)
    }

    pub fn from_table(table: &[u8]) -> Result<Self, String> {
        let _turn = limits::turn_to_parse();
        let unpacked = zstd::Decoder::with_buffer(table)
            .and_then(|plain| limits::read_at_most(plain, limits::TABLE));
        let plain = unpacked.map_err(|error| format!("its index is damaged: {error}"))?;
        let plain = plain.ok_or(format!("its index is over {} MiB", limits::TABLE >> 20))?;
        postcard::from_bytes(&plain)
            .map_err(|error| format!("its index is malformed or too long: {error}"))
    }
}

/// Ends a stored index, whose windows have been written.
pub fn write_table(file: &mut impl Write, table: &[u8]) -> io::Result<()> {
    file.write_all(table)?;
    file.write_all(&[&(table.len() as u64).to_le_bytes()[..], MAGIC].concat())
}

pub fn read_table(file: &File) -> Option<Vec<u8>> {
    let end = file.metadata().ok()?.len().checked_sub(FOOTER)?;
    let mut footer = [0; FOOTER as usize];
    file.read_exact_at(&mut footer, end).ok()?;
    let len = u64::from_le_bytes(footer.strip_suffix(MAGIC)?.try_into().ok()?);
    let start = end.checked_sub(len)?;
    let mut table = vec![0; len as usize];
    file.read_exact_at(&mut table, start).ok().map(|()| table)
}
