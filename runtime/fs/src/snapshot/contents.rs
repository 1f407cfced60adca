//! The data of stored files. Each file is a run of pieces: an offset and a length, both 64 bits and
//! little-endian, and that many bytes. A length of zero ends it. Holes are left out.

use std::io::{self, Read, Write};

use rustix::fs::SeekFrom;
use rustix::io::Errno;
use vm_memory::VolatileSlice;

use super::ensure;
use crate::backend::Object;
use crate::buffers::Buffers;

const LARGEST_PIECE: u64 = 256 << 10;

pub fn store(file: &dyn Object, size: u64, to: &mut dyn Write) -> io::Result<()> {
    let mut buffer = vec![0; size.min(LARGEST_PIECE) as usize];
    let (mut at, mut hole) = (0, 0);
    while at < size {
        if at >= hole {
            at = match file.seek(SeekFrom::Data(at)) {
                Err(Errno::NXIO) => break,
                // A file system that cannot tell has no holes.
                found => found.unwrap_or(at),
            };
            hole = file.seek(SeekFrom::Hole(at)).unwrap_or(size).min(size);
        }
        let piece = &mut buffer[..hole.saturating_sub(at).min(LARGEST_PIECE) as usize];
        let len = file.read(Buffers::new(&[VolatileSlice::from(&mut *piece)]), at)?;
        if len == 0 {
            break;
        }
        to.write_all([at, len as u64].map(u64::to_le_bytes).as_flattened())?;
        to.write_all(&piece[..len])?;
        at += len as u64;
    }
    to.write_all(&[0; 16])
}

pub fn load(file: &dyn Object, size: u64, from: &mut dyn Read) -> io::Result<()> {
    let mut buffer = Vec::new();
    loop {
        let mut header = [[0; 8]; 2];
        from.read_exact(header.as_flattened_mut())?;
        let [at, len] = header.map(u64::from_le_bytes);
        if len == 0 {
            return Ok(());
        }
        ensure(len <= LARGEST_PIECE.min(size.saturating_sub(at)), "data lies outside its file")?;
        buffer.resize(len as usize, 0);
        from.read_exact(&mut buffer)?;
        let mut done = 0;
        while done < buffer.len() {
            let rest = [VolatileSlice::from(&mut buffer[done..])];
            match file.write(Buffers::new(&rest), Some(at + done as u64))? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                written => done += written,
            }
        }
    }
}
