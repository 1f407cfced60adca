//! The journal's memory, which the guest can change at any moment.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use vm_memory::{Bytes, VolatileSlice};

use crate::abi::{JournalOffer, board};
use crate::snapshot::saved;

/// The largest ring that is accepted. It bounds the work that a guest can post at once.
const MAX_SIZE: u32 = 1 << 20;

/// The guest's RAM, in which it keeps its journal.
pub trait Memory: Send + Sync {
    fn slice(&self, address: u64, len: u64) -> Option<VolatileSlice<'_>>;
}

pub struct Ring {
    memory: Arc<dyn Memory>,
    board: u64,
    start: u64,
    size: u32,
    /// How far the records are carried out. The copy on the board is only for the guest.
    tail: AtomicU32,
}

impl Ring {
    pub fn accept(memory: Arc<dyn Memory>, offer: JournalOffer) -> Option<Ring> {
        let JournalOffer { board, ring: start, size } = offer;
        let fits = size.is_power_of_two()
            && size <= MAX_SIZE
            && board.is_multiple_of(8)
            && memory.slice(board, board::SIZE).is_some()
            && memory.slice(start, size.into()).is_some();
        fits.then(|| Ring { memory, board, start, size, tail: AtomicU32::new(0) })
    }

    pub fn save(&self) -> saved::Ring {
        saved::Ring { board: self.board, start: self.start, size: self.size, tail: self.tail() }
    }

    pub fn restore(memory: Arc<dyn Memory>, saved: &saved::Ring) -> Option<Ring> {
        let offer = JournalOffer { board: saved.board, ring: saved.start, size: saved.size };
        Some(Ring { tail: AtomicU32::new(saved.tail), ..Ring::accept(memory, offer)? })
    }

    fn board(&self) -> Option<VolatileSlice<'_>> {
        self.memory.slice(self.board, board::SIZE)
    }

    fn load(&self, field: usize) -> u32 {
        self.board().and_then(|board| board.load(field, Ordering::SeqCst).ok()).unwrap_or(0)
    }

    pub fn store(&self, field: usize, value: impl Into<u32>) {
        if let Some(board) = self.board() {
            // The board was checked, and every field lies in it.
            let _ = board.store(value.into(), field, Ordering::SeqCst);
        }
    }

    /// Shows the guest the clock by which the host stamps files.
    pub fn show_time(&self, now: i64) {
        if let Some(board) = self.board() {
            let _ = board.store(now, board::NOW, Ordering::Release);
        }
    }

    fn tail(&self) -> u32 {
        self.tail.load(Ordering::Acquire)
    }

    /// Whether a change waits that must reach the host before anything else does.
    pub fn is_due(&self) -> bool {
        (1..=self.size).contains(&self.load(board::DUE).wrapping_sub(self.tail()))
    }

    /// The bytes that wait, in two parts if they wrap around.
    pub fn posted(&self) -> Option<[VolatileSlice<'_>; 2]> {
        let len = self.load(board::HEAD).wrapping_sub(self.tail()).min(self.size);
        if len == 0 {
            return None;
        }
        let offset = self.tail() % self.size;
        let first = len.min(self.size - offset);
        let part = |offset, len| self.memory.slice(self.start + u64::from(offset), u64::from(len));
        Some([part(offset, first)?, part(0, len - first)?])
    }

    /// Gives the room of records that are carried out back to the guest.
    pub fn advance(&self, len: usize) {
        let tail = self.tail().wrapping_add(len as u32);
        self.tail.store(tail, Ordering::Release);
        self.store(board::TAIL, tail);
    }
}
