//! A tree in a checkpoint: its listing, and the data of its files in *packs*.
//!
//! In a pack, a file is a run of pieces: an offset of 64 bits and a length of 32, both little-endian,
//! and that many bytes. Blocks of zeros are left out. Data that an earlier checkpoint has stays in
//! that one's pack.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::Files;
use super::listing::{self, Kind, Listing};
use crate::{Context, Error, Name, Result, digest};

const HEADER: usize = 12;
const LARGEST_PIECE: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Archive {
    /// Secret, so that a guest cannot aim for a collision.
    pub(super) seed: u64,
    pub(super) listing: Listing,
    /// For each file.
    pub(super) contents: BTreeMap<Name, Content>,
    /// Whether it is of an overlay's upper directory, and so only of changes.
    pub(super) is_upper: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Content {
    pack: u16,
    offset: u64,
    len: u64,
    pub(super) hash: u64,
}

/// The pack that is being written, which is number 0, and the earlier ones that will follow it.
pub struct Packs<'a> {
    output: BufWriter<&'a File>,
    end: u64,
    kept: Vec<u16>,
}

impl<'a> Packs<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { output: BufWriter::with_capacity(1 << 20, file), end: 0, kept: Vec::new() }
    }

    /// Returns which of the earlier checkpoint's packs follow.
    pub fn finish(mut self) -> io::Result<Vec<u16>> {
        self.output.flush().map(|()| self.kept)
    }

    fn keep(&mut self, earlier: Content) -> Content {
        let place = self.kept.iter().position(|&it| it == earlier.pack).unwrap_or_else(|| {
            self.kept.push(earlier.pack);
            self.kept.len() - 1
        });
        Content { pack: place as u16 + 1, ..earlier }
    }

    fn add(&mut self, file: &File, size: u64, seed: u64) -> io::Result<Content> {
        let (len, hash) = encode(file, size, seed, &mut self.output)?;
        self.end += len;
        Ok(Content { pack: 0, offset: self.end - len, len, hash })
    }
}

/// Returns the length and the hash of what it has written.
pub fn encode(file: &File, size: u64, seed: u64, to: &mut impl Write) -> io::Result<(u64, u64)> {
    let (mut len, mut hash) = (0, Xxh3::with_seed(seed));
    digest::for_data(file, size, |at, block| {
        [&at.to_le_bytes()[..], &(block.len() as u32).to_le_bytes(), block].iter().try_for_each(
            |it| {
                hash.update(it);
                len += it.len() as u64;
                to.write_all(it)
            },
        )
    })?;
    Ok((len, hash.digest()))
}

impl Content {
    pub(super) fn len(&self) -> u64 {
        self.len
    }

    /// Gives `each` the pieces, and only then says whether they were right.
    pub(super) fn decode(
        &self,
        packs: &[File],
        seed: u64,
        mut each: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let damaged = || {
            let text = "the checkpoint's copy is damaged; use another copy, or another checkpoint";
            io::Error::other(text)
        };
        let pack = packs.get(usize::from(self.pack)).ok_or_else(damaged)?;
        let (mut done, mut hash, mut piece) = (0, Xxh3::with_seed(seed), Vec::new());
        let mut read = |bytes: &mut [u8], done: &mut u64| {
            pack.read_exact_at(bytes, self.offset.saturating_add(*done)).map_err(|error| {
                if error.kind() == io::ErrorKind::UnexpectedEof { damaged() } else { error }
            })?;
            hash.update(bytes);
            *done += bytes.len() as u64;
            io::Result::Ok(())
        };
        while done < self.len {
            let mut header = [0; HEADER];
            read(&mut header, &mut done)?;
            let [at @ .., a, b, c, d] = header;
            piece.resize((u32::from_le_bytes([a, b, c, d]) as usize).min(LARGEST_PIECE), 0);
            read(&mut piece, &mut done)?;
            each(u64::from_le_bytes(at), &piece)?;
        }
        if hash.digest() == self.hash { Ok(()) } else { Err(damaged()) }
    }
}

impl Archive {
    /// How many packs it needs.
    pub fn packs(&self) -> usize {
        1 + self.contents.values().map(|it| usize::from(it.pack)).max().unwrap_or(0)
    }

    /// Refuses a listing that no tree has.
    pub(super) fn check(&self) -> Result<()> {
        let nodes = &self.listing.nodes;
        let is_dir = |name: &Name| nodes.get(name).is_some_and(|it| it.kind == Kind::Directory);
        let is_plain = |name: &Name| name.parts().all(|it| !matches!(it, b"" | b"." | b".."));
        let is_right =
            |name: &Name| (name.0.is_empty() || is_plain(name)) && is_dir(&name.parent());
        if is_dir(&Name::default()) && nodes.keys().all(is_right) {
            return Ok(());
        }
        Err(Error::Refused("the checkpoint's list of files is damaged; use another copy".into()))
    }
}

impl Files {
    /// `listing` is ours as it is now. A first archive takes `seed`, which must be random.
    pub fn archive(
        &self,
        mut listing: Listing,
        (earlier, seed): (Option<&Archive>, u64),
        packs: &mut Packs<'_>,
    ) -> Result<Archive> {
        let (seed, mut contents) = (earlier.map_or(seed, |it| it.seed), BTreeMap::new());
        for (name, node) in &mut listing.nodes {
            let Kind::File(first) = node.kind.clone() else { continue };
            let old = earlier
                .and_then(|it| it.listing.nodes.get(name).zip(it.contents.get(name).copied()));
            let mut store = || {
                if let Some((old, content)) = old.filter(|(old, _)| old.is_still(node)) {
                    node.attributes.clone_from(&old.attributes);
                    return Ok(packs.keep(content));
                }
                let (file, size) = self.tree.file(name)?;
                (node.attributes, node.stamp.size) =
                    (listing::attributes(&file, self.is_upper)?, size);
                if let Some(content) = first.as_ref().and_then(|first| contents.get(first).copied())
                {
                    return Ok(content);
                }
                match old.filter(|(old, _)| old.stamp.size == size) {
                    Some((_, it)) if encode(&file, size, seed, &mut io::sink())?.1 == it.hash => {
                        Ok(packs.keep(it))
                    }
                    _ => packs.add(&file, size, seed),
                }
            };
            let content = store().cannot(format_args!("save {}", self.shown(name)))?;
            contents.insert(name.clone(), content);
        }
        Ok(Archive { seed, listing, contents, is_upper: self.is_upper })
    }
}
