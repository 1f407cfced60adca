//! What tells the contents of two files apart.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ring::digest::{Context, SHA256};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::Name;

const BLOCK: u64 = 64 << 10;
const LARGEST_INDEX: u64 = 256 << 20;

/// Calls `each` with every block that is not all zeros. Holes cost nothing, however large.
pub fn for_data(
    file: &File,
    size: u64,
    mut each: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (mut buffer, mut at) = (vec![0; size.min(BLOCK) as usize], 0);
    while at < size {
        let block = &mut buffer[..(size - at).min(BLOCK) as usize];
        file.read_exact_at(block, at)?;
        if block.iter().any(|&byte| byte != 0) {
            each(at, block)?;
            at += BLOCK;
            continue;
        }
        at = match seek(file, SeekFrom::Data(at + BLOCK)) {
            Ok(data) => data - data % BLOCK,
            Err(Errno::NXIO) => break,
            Err(_) => at + BLOCK,
        };
    }
    Ok(())
}

/// SHA-256 of the size, and of each block of [`for_data`] after its offset.
pub fn of(name: &Name, file: &File, size: u64) -> io::Result<String> {
    if name.last() == b"index" && name.git_dir().is_some() && size <= LARGEST_INDEX {
        let mut bytes = vec![0; size as usize];
        file.read_exact_at(&mut bytes, 0)?;
        if let Some(hash) = of_git_index(&bytes) {
            return Ok(hex::encode(hash.finish()));
        }
    }
    let mut hash = Context::new(&SHA256);
    hash.update(&size.to_le_bytes());
    for_data(file, size, |at, block| {
        hash.update(&at.to_le_bytes());
        hash.update(block);
        Ok(())
    })?;
    Ok(hex::encode(hash.finish()))
}

/// Even `git status` rewrites the index, for the inode numbers and times that it caches there.
/// Those are left out, so that looking at a repository is neither a change nor a conflict.
/// The format is in gitformat-index(5).
fn of_git_index(bytes: &[u8]) -> Option<Context> {
    const FIXED: usize = 62;
    const CHECKSUM: usize = 20;
    let number = |at: &[u8]| Some(u32::from_be_bytes(*at.first_chunk()?) as usize);
    let header = bytes.strip_prefix(b"DIRC")?;
    let (version, count) = (number(header)?, number(header.get(4..)?)?);
    let (mut rest, mut hash) = (bytes.get(12..)?, Context::new(&SHA256));
    hash.update(&bytes[..12]);
    for _ in 0..count {
        let is_extended = rest.get(FIXED - 2)? & 0x40 != 0;
        let mut name = FIXED + if is_extended { 2 } else { 0 };
        if version == 4 {
            name += 1 + rest.get(name..)?.iter().position(|byte| byte & 0x80 == 0)?;
        }
        let end = name + 1 + rest.get(name..)?.iter().position(|&byte| byte == 0)?;
        // The mode, and then the object, the flags and the name.
        hash.update(&rest[24..28]);
        hash.update(&rest[40..end]);
        rest = rest.get(if version == 4 { end } else { end.next_multiple_of(8) }..)?;
    }
    while rest.len() > CHECKSUM {
        let (extension, after) = rest.split_at_checked(8 + number(&rest[4..])?)?;
        // The others are caches.
        if !extension[0].is_ascii_uppercase() {
            hash.update(extension);
        }
        rest = after;
    }
    (rest.len() == CHECKSUM).then_some(hash)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_counts_as_zeros_and_is_not_read() {
        let digest = |size, writes: &[(u64, &[u8])]| {
            let file = tempfile::tempfile().unwrap();
            file.set_len(size).unwrap();
            writes.iter().for_each(|(at, bytes)| file.write_all_at(bytes, *at).unwrap());
            of(&Name::default(), &file, size).unwrap()
        };
        let sparse = digest(1 << 40, &[(1 << 39, b"x")]);
        assert_eq!(sparse, digest(1 << 40, &[(0, &[0; 200_000]), (1 << 39, b"x")]));
        assert_ne!(sparse, digest(1 << 40, &[(1 << 38, b"x")]));
        assert_ne!(digest(1, &[]), digest(2, &[]));
    }

    #[test]
    fn a_damaged_git_index_is_no_index() {
        let entry = [&[1; 60][..], &[0, 1, b'a', 0]].concat();
        let index =
            [&b"DIRC\0\0\0\x02\0\0\0\x01"[..], &entry, b"TREE\0\0\0\x01x", &[9; 20]].concat();
        assert!(of_git_index(&index).is_some());
        let whole_without_extension = index.len() - 9;
        for length in (0..index.len()).filter(|&length| length != whole_without_extension) {
            assert!(of_git_index(&index[..length]).is_none(), "{length}");
        }
    }
}
