//! The file that holds a snapshot's state: a magic, a format, a checksum, then CBOR under zstd.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

const MAGIC: [u8; 8] = *b"pVisorVM";
/// The version of all that a checkpoint holds. A field may be added with a default; any other
/// change needs a new version, a migration and a fixture.
const FORMAT: u32 = 1;
/// Room for the page index of 256 GiB of memory in use.
const MAX_LEN: u64 = 1 << 30;

pub fn seal(mut file: &File, state: &impl Serialize) -> io::Result<()> {
    let mut plain = BufWriter::new(zstd::Encoder::new(Vec::new(), 1)?);
    ciborium::into_writer(state, &mut plain).map_err(io::Error::other)?;
    let body = plain.into_inner().map_err(|error| error.into_error())?.finish()?;
    file.write_all(&[&MAGIC[..], &FORMAT.to_le_bytes(), &xxh3_64(&body).to_le_bytes()].concat())?;
    file.write_all(&body)
}

/// An error says what is wrong with the file, and what to do.
pub fn unseal<T: DeserializeOwned>(file: impl Read) -> Result<T, String> {
    let (mut file, mut header, mut body) = (file.take(MAX_LEN), Vec::new(), Vec::new());
    let unreadable = |error| format!("it cannot be read: {}", pvisor_protocol::describe(&error));
    file.by_ref().take(20).read_to_end(&mut header).map_err(unreadable)?;
    if !MAGIC.starts_with(&header[..header.len().min(8)]) {
        return Err(
            "it is damaged, or not pVisor's; restore it with the runtime that wrote it".into()
        );
    }
    let Some((format, checksum)) = header.get(8..20).and_then(<[u8]>::split_first_chunk) else {
        return Err(damaged("it is cut short"));
    };
    let format = u32::from_le_bytes(*format);
    if format != FORMAT {
        return Err(format!(
            "it has format {format}, but this pvisor reads format {FORMAT}; restore it with the release that wrote it"
        ));
    }
    file.read_to_end(&mut body).map_err(unreadable)?;
    if xxh3_64(&body).to_le_bytes() != checksum {
        return Err(damaged("it fails its checksum"));
    }
    let plain = zstd::Decoder::with_buffer(&body[..]).map_err(unreadable)?.take(MAX_LEN);
    ciborium::from_reader(BufReader::new(plain)).map_err(damaged)
}

pub fn damaged(problem: impl std::fmt::Display) -> String {
    format!("it is damaged: {problem}; use another copy, or take the checkpoint again")
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;

    #[test]
    fn no_cut_and_no_flipped_bit_goes_unnoticed() {
        let (mut file, mut bytes) = (tempfile::tempfile().unwrap(), Vec::new());
        seal(&file, &("some state", 7)).unwrap();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        let open = |bytes: &[u8]| unseal::<(String, u8)>(bytes);
        assert_eq!(open(&bytes), Ok(("some state".into(), 7)));
        for at in 0..bytes.len() {
            assert!(open(&bytes[..at]).unwrap_err().contains("is damaged"));
            let mut flipped = bytes.clone();
            flipped[at] ^= 2;
            let wanted = if (8..12).contains(&at) { "has format" } else { "is damaged" };
            assert!(open(&flipped).unwrap_err().contains(wanted));
        }
    }
}
