//! A layer in its registry, and how its index is come by.

mod archive;
pub mod gzip;
pub mod index;
pub mod published;
pub mod scan;
#[cfg(test)]
mod tests;
pub mod toc;
mod unpack;

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};

use serde::{Deserialize, Serialize};

use self::index::{Codec, Index};
use self::published::Published;
use crate::cache::Cache;
use crate::digest::Digesting;
use crate::error::{Context, despite_damage};
use crate::registry::Registry;
use crate::registry::manifest::Descriptor;
use crate::{Digest, Error, Progress, Result, limits};

const ESTARGZ_TOC: &str = "containerd.io/snapshot/stargz/toc.digest";
/// Podman changed the prefix in 4.5.
const ZSTD_CHUNKED: [&str; 2] = ["io.github.containers.zstd-chunked", "io.containers.zstd-chunked"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub digest: Digest,
    pub size: u64,
    pub codec: Codec,
    pub source: Source,
}

/// Where the index comes from, with the digest that vouches for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Estargz {
        toc: Digest,
    },
    ZstdChunked {
        toc: Digest,
        start: u64,
        len: u64,
    },
    Published(Published),
    /// We make it, from the whole layer.
    Scan,
}

pub struct Stored {
    pub index: Index,
    pub file: File,
    /// Otherwise they are in the published index.
    pub has_windows: bool,
}

/// A name from an image, short and without control characters.
pub fn quote(name: &[u8]) -> String {
    let more = if name.len() > 200 { "..." } else { "" };
    format!("{:?}{more}", String::from_utf8_lossy(&name[..name.len().min(200)]))
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "layer {:.12}", self.digest.hex())
    }
}

impl Layer {
    pub fn new(descriptor: &Descriptor) -> Result<Self> {
        let &Descriptor { digest, size, ref media_type, .. } = descriptor;
        let mut layer = Self { digest, size, codec: Codec::None, source: Source::Scan };
        let ending = media_type.rsplit_once(".tar").filter(|(kind, _)| kind.contains(".image."));
        layer.codec = match ending.map(|(_, ending)| ending) {
            Some("") => Codec::None,
            Some("+gzip" | ".gzip") => Codec::Gzip,
            Some("+zstd" | ".zstd") => Codec::Zstd,
            _ => {
                return Err(Error::refused(
                    layer,
                    format_args!("its type {} is not a tar's", quote(media_type.as_bytes())),
                ));
            }
        };
        if size > limits::LAYER {
            return Err(Error::refused(
                layer,
                format_args!("it is over {} GiB", limits::LAYER >> 30),
            ));
        }
        let chunked = |prefix| {
            let annotation = |name| descriptor.annotation(&format!("{prefix}.manifest-{name}"));
            let mut position = annotation("position")?.split(':').map(|number| number.parse().ok());
            let (start, len) = (position.next()??, position.next()??);
            Some(Source::ZstdChunked { toc: annotation("checksum")?.parse().ok()?, start, len })
        };
        let source = match layer.codec {
            Codec::Gzip => descriptor
                .annotation(ESTARGZ_TOC)
                .and_then(|toc| toc.parse().ok())
                .map(|toc| Source::Estargz { toc }),
            Codec::Zstd => ZSTD_CHUNKED.into_iter().find_map(chunked),
            Codec::None => None,
        };
        Ok(Self { source: source.unwrap_or(Source::Scan), ..layer })
    }

    pub fn format(&self) -> &'static str {
        match (&self.source, self.codec) {
            (Source::Estargz { .. }, _) => "estargz",
            (Source::ZstdChunked { .. }, _) => "zstd:chunked",
            (Source::Published(_), _) => "indexed",
            (Source::Scan, Codec::None) => "tar",
            (Source::Scan, Codec::Gzip) => "gzip",
            (Source::Scan, Codec::Zstd) => "zstd",
        }
    }

    pub fn scanned(&self) -> Self {
        Self { source: Source::Scan, ..self.clone() }
    }

    /// What the index is cached under. Any manifest can claim a table for any layer, so the claim is
    /// part of it.
    pub fn key(&self) -> Digest {
        Digest::of(postcard::to_stdvec(self).expect("it has nothing that can fail"))
    }

    /// An index that we have made ourselves is the surest, so it comes first.
    pub fn cached(&self, cache: &Cache) -> Option<Stored> {
        [&self.scanned(), self].into_iter().find_map(|layer| {
            let file = Cache::open(&cache.index_path(&layer.key()))?;
            let index = Index::from_table(&index::read_table(&file)?).ok()?;
            index.check(self.size).ok()?;
            Some(Stored { index, file, has_windows: layer.source == Source::Scan })
        })
    }

    pub fn index(
        &self,
        registry: &Registry,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Stored> {
        if let Some(stored) = self.cached(cache) {
            return Ok(stored);
        }
        let part = &|range| registry.part(self.digest, range);
        let fetched = despite_damage(|| match &self.source {
            &Source::Estargz { toc } => toc::estargz(part, self, toc),
            &Source::ZstdChunked { toc, start, len } => {
                toc::zstd_chunked(part, self, toc, start, len)
            }
            Source::Published(published) => published.fetch(registry, self),
            Source::Scan => Ok(None),
        })?;
        if let Some(index) = fetched {
            return self.store(index, cache, cache.draft()?);
        }
        if self.source != Source::Scan {
            log::warn!(
                "{self} is downloaded whole: the registry ignores ranges, or the layer's index does not suffice"
            );
        }
        despite_damage(|| self.scanned().scan(registry, cache, progress))
    }

    fn scan(&self, registry: &Registry, cache: &Cache, progress: &dyn Progress) -> Result<Stored> {
        let advance = progress.begin(&self.to_string(), self.size);
        let blob = Counted(registry.blob(self.digest, 0..self.size)?, &*advance);
        let mut blob = BufReader::with_capacity(128 << 10, Digesting::new(blob));
        let mut draft = cache.draft()?;
        let keep = &mut |digest: &Digest, bytes: &[u8]| Ok(cache.put(digest, bytes)?);
        let index = scan::scan(&mut blob, self.size, keep, &mut Windows(&mut draft));
        let refused = |error| Error::unwrap_or(error, |own| Error::refused(self, own));
        let index = index.map_err(refused)?;
        if blob.into_inner().finish().map_err(refused)? != self.digest {
            return Err(Error::Corrupt(self.to_string()));
        }
        self.store(index, cache, draft)
    }

    fn store(
        &self,
        index: Index,
        cache: &Cache,
        mut draft: tempfile::NamedTempFile,
    ) -> Result<Stored> {
        index.check(self.size).map_err(|problem| Error::refused(self, problem))?;
        let written = index.to_table().and_then(|table| index::write_table(&mut draft, &table));
        written.cannot(format_args!("store the index of {self}"))?;
        let file = cache.keep(draft, &cache.index_path(&self.key()))?;
        Ok(Stored { index, file, has_windows: self.source == Source::Scan })
    }
}

struct Counted<'a, R>(R, &'a dyn Fn(u64));

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&len| self.1(len as u64))
    }
}

/// Keeps a full disk from passing for a fault of the layer.
struct Windows<'a>(&'a mut tempfile::NamedTempFile);

impl Write for Windows<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.0.write(bytes).cannot("write to the image cache")?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
