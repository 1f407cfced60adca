//! The table of contents that eStargz and zstd:chunked layers carry, which is the same JSON in both.

use std::collections::BTreeMap;
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::archive::Archive;
use super::gzip::Gunzip;
use super::index::{Chunk, Codec, Entry, Index, Kind, Span, Xattrs};
use super::{Layer, quote};
use crate::{Digest, Error, Result, limits};

/// Holds the footer, and a small table too.
const TAIL: u64 = 32 << 10;
const FOOTER: usize = 51;
const LANDMARK: &str = ".prefetch.landmark";
/// The table is a file of an eStargz layer too, which is served in pieces of this size.
const PIECE: usize = 4 << 20;

/// Fetches some bytes of the layer, or nothing if its registry ignores ranges.
type Part<'a> = &'a dyn Fn(Range<u64>) -> Result<Option<Vec<u8>>>;

#[derive(Deserialize)]
struct Toc {
    version: u32,
    #[serde(default, deserialize_with = "items")]
    entries: Vec<Item>,
}

fn items<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<Item>, D::Error> {
    #[derive(Deserialize)]
    struct Items(#[serde(deserialize_with = "limits::list")] Vec<Item>);
    // Go writes an empty list as null.
    Ok(Option::<Items>::deserialize(input)?.map_or(Vec::new(), |items| items.0))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Item {
    name: String,
    r#type: String,
    size: u64,
    modtime: String,
    link_name: String,
    mode: u64,
    uid: u32,
    gid: u32,
    dev_major: u32,
    dev_minor: u32,
    xattrs: Option<BTreeMap<String, Option<String>>>,
    digest: String,
    offset: u64,
    end_offset: u64,
    inner_offset: u64,
    chunk_offset: u64,
    chunk_digest: String,
}

/// Nothing, here and below, means that the layer is better downloaded whole.
pub fn estargz(part: Part<'_>, layer: &Layer, digest: Digest) -> Result<Option<Index>> {
    let corrupt = || Error::Corrupt(format!("the table of contents of {layer}"));
    let tail_start = layer.size.saturating_sub(TAIL);
    let Some(tail) = part(tail_start..layer.size)? else { return Ok(None) };
    // The footer is an empty gzip member, whose extra field holds the table's offset and "STARGZ".
    let footer = &tail[tail.len().saturating_sub(FOOTER)..];
    let field = footer.windows(22).find_map(|field| field.strip_suffix(b"STARGZ"));
    let start = field.and_then(|hex| u64::from_str_radix(str::from_utf8(hex).ok()?, 16).ok());
    // A tool that compresses a layer anew may keep its annotations.
    let Some(start) = start.filter(|&start| start < layer.size) else { return Ok(None) };
    check_size(layer, layer.size - start)?;
    let Some(mut packed) = part(start..tail_start.max(start))? else {
        return Ok(None);
    };
    packed.extend(&tail[start.saturating_sub(tail_start) as usize..]);

    let _turn = limits::turn_to_parse();
    let mut archive = Archive::new(Gunzip::new(&packed[..]).map_err(|_| corrupt())?);
    let Ok(Some(own @ Entry { kind: Kind::File { start: gap, len }, .. })) = archive.next_entry()
    else {
        return Err(corrupt());
    };
    check_size(layer, len)?;
    let json =
        archive.content(len).ok().filter(|json| Digest::of(json) == digest).ok_or_else(corrupt)?;
    let Some(mut index) =
        convert(&json, layer.codec, start).map_err(|e| Error::refused(layer, e))?
    else {
        return Ok(None);
    };

    // Unpacking the layer gives this file too. Its header is not under the digest, so none of it is used.
    let total = index.chunks.iter().map(|chunk| u64::from(chunk.len)).sum();
    let (kind, path) = (Kind::File { start: total, len }, b"stargz.index.json".to_vec());
    if own.path == path {
        let (uid, gid, mtime, xattrs) = Default::default();
        index.entries.push(Entry { path, kind, mode: 0, uid, gid, mtime, xattrs });
        let (span, mut gap) = (index.spans.len() as u32, gap.min(u32::MAX.into()) as u32);
        index.spans.push(Span { bytes: start..layer.size, resume: None });
        for piece in json.chunks(PIECE) {
            let (digest, len) = (Digest::of(piece), piece.len() as u32);
            index.chunks.push(Chunk { digest, len, span, gap: std::mem::take(&mut gap) });
        }
    }
    Ok(Some(index))
}

pub fn zstd_chunked(
    part: Part<'_>,
    layer: &Layer,
    digest: Digest,
    start: u64,
    len: u64,
) -> Result<Option<Index>> {
    check_size(layer, len)?;
    if start.saturating_add(len) > layer.size {
        return Err(Error::refused(layer, "its table of contents is said to lie outside it"));
    }
    let Some(packed) = part(start..start + len)? else { return Ok(None) };
    if Digest::of(&packed) != digest {
        return Err(Error::Corrupt(format!("the table of contents of {layer}")));
    }
    let _turn = limits::turn_to_parse();
    let json = zstd::Decoder::with_buffer(&packed[..])
        .and_then(|json| limits::read_at_most(json, limits::TABLE));
    let json =
        json.map_err(|error| Error::refused(layer, error))?.ok_or_else(|| too_large(layer))?;
    convert(&json, layer.codec, start).map_err(|problem| Error::refused(layer, problem))
}

fn too_large(layer: &Layer) -> Error {
    Error::refused(layer, format_args!("its table of contents is over {} MiB", limits::TABLE >> 20))
}

pub fn check_size(layer: &Layer, len: u64) -> Result<()> {
    if len > limits::TABLE { Err(too_large(layer)) } else { Ok(()) }
}

/// `end` is where the files end in the blob.
fn convert(json: &[u8], codec: Codec, end: u64) -> Result<Option<Index>, String> {
    let toc: Toc = serde_json::from_slice(json)
        .map_err(|error| format!("its table of contents is malformed: {error}"))?;
    if toc.version != 1 {
        return Ok(None);
    }
    let (mut index, mut total, mut inner) = (Index { codec, ..Index::default() }, 0u64, 0);
    for parts in toc.entries.chunk_by(|_, next| next.r#type == "chunk") {
        let file = &parts[0];
        // JSON cannot hold a name that is not UTF-8, so it has been replaced.
        if [&file.name, &file.link_name].iter().any(|name| name.contains('\u{fffd}')) {
            return Ok(None);
        }
        let odd =
            |what| format!("its table of contents gives {} {what}", quote(file.name.as_bytes()));
        index.entries.push(file.entry(total).map_err(odd)?);
        if file.r#type != "reg" || file.size == 0 {
            continue;
        }
        total = total.saturating_add(file.size);
        if total > limits::LAYER {
            return Err(format!("it unpacks to over {} GiB", limits::LAYER >> 30));
        }
        if file.name == LANDMARK {
            index.needed_first = total;
        }
        let ends = parts[1..].iter().map(|part| part.chunk_offset).chain([file.size]);
        for (part, part_end) in parts.iter().zip(ends) {
            let len = part_end.checked_sub(part.chunk_offset).filter(|_| file.chunk_offset == 0);
            let len = len.ok_or_else(|| odd("chunks out of order"))?;
            let digest = if part.chunk_digest.is_empty() && parts.len() == 1 {
                &file.digest
            } else {
                &part.chunk_digest
            };
            let (Ok(digest), 0..=limits::CHUNK) = (digest.parse(), len) else { return Ok(None) };
            if index.spans.last().is_none_or(|last| last.bytes.start != part.offset) {
                if let Some(last) = index.spans.last_mut() {
                    last.bytes.end = last.bytes.end.min(part.offset);
                }
                let end = if file.end_offset > 0 { file.end_offset } else { end };
                index.spans.push(Span { bytes: part.offset..end, resume: None });
                inner = 0;
            }
            let gap = part.inner_offset.checked_sub(inner).and_then(|gap| gap.try_into().ok());
            let gap = gap.ok_or_else(|| odd("the place of another file"))?;
            inner = part.inner_offset + len;
            index.chunks.push(Chunk {
                digest,
                len: len as u32,
                span: index.spans.len() as u32 - 1,
                gap,
            });
        }
    }
    Ok(Some(index))
}

impl Item {
    fn entry(&self, start: u64) -> Result<Entry, &'static str> {
        let kind = match self.r#type.as_str() {
            "dir" => Kind::Directory,
            "reg" => Kind::File { start, len: self.size },
            "symlink" => Kind::Symlink(self.link_name.clone().into()),
            "hardlink" => Kind::HardLink(self.link_name.clone().into()),
            "char" => Kind::CharDevice(self.dev_major, self.dev_minor),
            "block" => Kind::BlockDevice(self.dev_major, self.dev_minor),
            "fifo" => Kind::Fifo,
            _ => return Err("an unknown type"),
        };
        let mtime = match chrono::DateTime::parse_from_rfc3339(&self.modtime) {
            // Go's way to say that there is none is the year 1.
            Ok(time) if !self.modtime.starts_with("0001") => {
                (time.timestamp(), time.timestamp_subsec_nanos())
            }
            Err(_) if !self.modtime.is_empty() => return Err("a malformed time"),
            _ => (0, 0),
        };
        let mut xattrs = Xattrs::default();
        for (name, value) in self.xattrs.iter().flatten() {
            let value = BASE64_STANDARD.decode(value.as_deref().unwrap_or(""));
            xattrs.push(name.as_bytes(), &value.map_err(|_| "a malformed extended attribute")?);
        }
        let (path, mode) = (self.name.clone().into(), self.mode as u32);
        Ok(Entry { path, kind, mode, uid: self.uid, gid: self.gid, mtime, xattrs })
    }
}
