//! The entries of a tar, and where their contents lie in it.
//!
//! The `tar` crate reads the fields. Its own loop would hold an extension of any size in memory.

use std::io::{self, Read};

use tar::{EntryType, Header};

use super::index::{Entry, Kind, Xattrs};
use crate::limits;

const BLOCK: u64 = 512;

/// What extensions have said of the next entry.
#[derive(Default)]
struct Extended {
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
    size: Option<u64>,
    uid: Option<u64>,
    gid: Option<u64>,
    mtime: Option<(i64, u32)>,
    xattrs: Xattrs,
    is_sparse: bool,
    weight: u64,
}

pub struct Archive<R> {
    input: R,
    position: u64,
    /// Where the next header is.
    next: u64,
}

fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}

impl<R: Read> Archive<R> {
    pub fn new(input: R) -> Self {
        Self { input, position: 0, next: 0 }
    }

    /// Reads `len` bytes of the current entry.
    pub fn content(&mut self, len: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.position += self.input.by_ref().take(len).read_to_end(&mut bytes)? as u64;
        Some(bytes)
            .filter(|bytes| bytes.len() as u64 == len)
            .ok_or_else(|| invalid("it is cut short"))
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        let skip = self.next - self.position;
        self.position += io::copy(&mut self.input.by_ref().take(skip), &mut io::sink())?;
        let mut block = Vec::new();
        self.position += self.input.by_ref().take(BLOCK).read_to_end(&mut block)? as u64;
        // Some writers leave out the end mark, or the last padding.
        if block.iter().all(|&byte| byte == 0) && self.position + BLOCK > self.next {
            return Ok(None);
        }
        if block.len() as u64 != BLOCK {
            return Err(invalid("it is cut short"));
        }
        let header = Header::from_byte_slice(&block).clone();
        block[148..156].fill(b' ');
        if header.cksum().ok() != Some(block.iter().map(|&byte| u32::from(byte)).sum()) {
            return Err(invalid("it is not a tar, or is damaged"));
        }
        Ok(Some(header))
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut extended = Extended::default();
        while let Some(header) = self.header()? {
            let kind = header.entry_type();
            let is_extension = matches!(
                kind,
                EntryType::XHeader
                    | EntryType::XGlobalHeader
                    | EntryType::GNULongName
                    | EntryType::GNULongLink
            );
            let size = match extended.size {
                _ if !is_extension
                    && !matches!(kind, EntryType::Regular | EntryType::Continuous) =>
                {
                    0
                }
                Some(size) if !is_extension => size,
                _ => header.entry_size()?,
            };
            if size > limits::LAYER.saturating_sub(self.position) {
                return Err(invalid(format!("it unpacks to over {} GiB", limits::LAYER >> 30)));
            }
            self.next = self.position + size.next_multiple_of(BLOCK);
            if !is_extension {
                return extended.apply(&header, self.position, size).map(Some);
            }
            extended.weight += BLOCK + size;
            if extended.weight > limits::HEADER as u64 {
                return Err(invalid(format!(
                    "a file's headers are over {} MiB",
                    limits::HEADER >> 20
                )));
            }
            let bytes = self.content(size)?;
            let text = || bytes.split(|&byte| byte == 0).next().map(<[u8]>::to_vec);
            match kind {
                EntryType::XHeader => {
                    extended.read(&bytes).ok_or_else(|| invalid("a PAX header is malformed"))?
                }
                EntryType::GNULongName => extended.path = text(),
                EntryType::GNULongLink => extended.target = text(),
                _ => {}
            }
        }
        Ok(None)
    }
}

impl Extended {
    /// Records are `LENGTH KEY=VALUE\n`, and a value may hold any byte.
    fn read(&mut self, mut records: &[u8]) -> Option<()> {
        let number = |bytes| str::from_utf8(bytes).ok()?.parse::<u64>().ok();
        while !records.is_empty() {
            let space = records.iter().position(|&byte| byte == b' ')?;
            let (record, rest) = records.split_at_checked(number(&records[..space])? as usize)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let (key, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
            match (key, &value[1..]) {
                (key, value) if key.starts_with(b"SCHILY.xattr.") => {
                    self.xattrs.push(&key[13..], value)
                }
                (_, []) => {}
                (b"path", path) => self.path = Some(path.into()),
                (b"linkpath", path) => self.target = Some(path.into()),
                (b"size", size) => self.size = Some(number(size)?),
                (b"uid", id) => self.uid = Some(number(id)?),
                (b"gid", id) => self.gid = Some(number(id)?),
                (b"mtime", time) => self.mtime = Some(parse_time(str::from_utf8(time).ok()?)?),
                (key, _) => self.is_sparse |= key.starts_with(b"GNU.sparse."),
            }
            records = rest;
        }
        Some(())
    }

    fn apply(self, header: &Header, start: u64, len: u64) -> io::Result<Entry> {
        let path = self.path.unwrap_or_else(|| header.path_bytes().into());
        let odd = |what| invalid(format!("{} {what}", super::quote(&path)));
        let target =
            || self.target.or_else(|| header.link_name_bytes().map(Into::into)).unwrap_or_default();
        let device = || {
            io::Result::Ok((
                header.device_major()?.unwrap_or(0),
                header.device_minor()?.unwrap_or(0),
            ))
        };
        let kind = match header.entry_type() {
            kind if self.is_sparse || kind == EntryType::GNUSparse => {
                return Err(odd("is stored as a sparse file"));
            }
            EntryType::Regular if path.ends_with(b"/") => Kind::Directory,
            EntryType::Regular | EntryType::Continuous => Kind::File { start, len },
            EntryType::Directory => Kind::Directory,
            EntryType::Symlink => Kind::Symlink(target()),
            EntryType::Link => Kind::HardLink(target()),
            EntryType::Char => device().map(|(major, minor)| Kind::CharDevice(major, minor))?,
            EntryType::Block => device().map(|(major, minor)| Kind::BlockDevice(major, minor))?,
            EntryType::Fifo => Kind::Fifo,
            _ => return Err(odd("is of an unknown type")),
        };
        // Some writers leave fields empty that they have nothing to say in.
        let id = |own: Option<u64>, field: io::Result<u64>| {
            own.unwrap_or(field.unwrap_or(0)).try_into().map_err(|_| odd("has an impossible owner"))
        };
        let (uid, gid) = (id(self.uid, header.uid())?, id(self.gid, header.gid())?);
        let mtime = self.mtime.unwrap_or((header.mtime().unwrap_or(0) as i64, 0));
        Ok(Entry {
            kind,
            mode: header.mode().unwrap_or(0),
            uid,
            gid,
            mtime,
            xattrs: self.xattrs,
            path,
        })
    }
}

fn parse_time(text: &str) -> Option<(i64, u32)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let (seconds, nanoseconds): (i64, u32) =
        (whole.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?);
    if whole.starts_with('-') && nanoseconds > 0 {
        return Some((seconds.checked_sub(1)?, 1_000_000_000 - nanoseconds));
    }
    Some((seconds, nanoseconds))
}
