//! The chunks that were read last. The kernel asks for one in many small reads, and each would
//! otherwise check all of it again.

use std::collections::VecDeque;

use super::Bytes;
use crate::Digest;

const MOST_BYTES: usize = 32 << 20;
const MOST_CHUNKS: usize = 256;

/// The newest comes first.
#[derive(Default)]
pub struct Recent {
    chunks: VecDeque<(Digest, Bytes)>,
    bytes: usize,
}

impl Recent {
    pub fn get(&mut self, digest: &Digest) -> Option<Bytes> {
        let found = self.chunks.remove(self.chunks.iter().position(|(own, _)| own == digest)?)?;
        self.chunks.push_front(found);
        Some(self.chunks[0].1.clone())
    }

    pub fn insert(&mut self, digest: Digest, bytes: Bytes) {
        if self.get(&digest).is_some() {
            return;
        }
        self.bytes += bytes.len();
        self.chunks.push_front((digest, bytes));
        while self.chunks.len() > MOST_CHUNKS || self.bytes > MOST_BYTES && self.chunks.len() > 1 {
            self.bytes -= self.chunks.pop_back().map_or(0, |(_, bytes)| bytes.len());
        }
    }
}
