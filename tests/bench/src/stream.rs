//! An endless byte stream that is cheap to make and to check, even under emulation.
//!
//! Every page carries its own number, so a lost, repeated or misplaced one shows.

use std::io::{self, Read};

use anyhow::{Result, ensure};

pub const BLOCK: usize = 128 << 10;
const PAGE: usize = 4096;

pub struct Source {
    block: Vec<u8>,
    pages: u64,
}

impl Source {
    pub fn new() -> Self {
        let noise = |i: u32| (i.wrapping_mul(i).wrapping_mul(0x9e37_79b9) >> 24) as u8;
        Self { block: (0..BLOCK as u32).map(noise).collect(), pages: 0 }
    }

    pub fn next_block(&mut self) -> &[u8] {
        for page in self.block.chunks_exact_mut(PAGE) {
            page[..8].copy_from_slice(&self.pages.to_le_bytes());
            self.pages += 1;
        }
        &self.block
    }

    /// The bytes made so far.
    pub fn position(&self) -> u64 {
        self.pages * PAGE as u64
    }
}

/// Compares what it reads with a `Source`, byte for byte.
pub struct Checker {
    wanted: Source,
    buffer: Vec<u8>,
}

impl Checker {
    pub fn new() -> Self {
        Self { wanted: Source::new(), buffer: vec![0; BLOCK] }
    }

    /// Reads and checks one block. Returns false if the stream ended just before it.
    pub fn read_block(&mut self, reader: &mut impl Read) -> Result<bool> {
        let start = self.position();
        let mut filled = 0;
        while filled < BLOCK {
            match reader.read(&mut self.buffer[filled..]) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        if filled == 0 {
            return Ok(false);
        }
        ensure!(filled == BLOCK, "the stream broke off after {} bytes", start + filled as u64);
        ensure!(self.buffer == self.wanted.next_block(), "the block at byte {start} is wrong");
        Ok(true)
    }

    /// The bytes checked so far.
    pub fn position(&self) -> u64 {
        self.wanted.position()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(mut bytes: &[u8]) -> Result<u64, String> {
        let mut checker = Checker::new();
        while checker.read_block(&mut bytes).map_err(|error| error.to_string())? {}
        Ok(checker.position())
    }

    #[test]
    fn only_the_whole_stream_in_order_passes() {
        let mut source = Source::new();
        let mut bytes = source.next_block().to_vec();
        bytes.extend(source.next_block());
        assert_eq!(check(&bytes), Ok(262_144));
        assert_eq!(check(&bytes[BLOCK..]).unwrap_err(), "the block at byte 0 is wrong");
        assert_eq!(
            check(&bytes[..BLOCK + 1]).unwrap_err(),
            "the stream broke off after 131073 bytes"
        );
        bytes[BLOCK + 999] ^= 1;
        assert_eq!(check(&bytes).unwrap_err(), "the block at byte 131072 is wrong");
    }
}
