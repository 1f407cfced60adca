use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::abi::op;

/// What a server has done since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Round trips, by the name of their opcode, such as `LOOKUP`.
    pub requests: BTreeMap<String, u64>,
    /// Requests for which the guest did not wait, likewise.
    pub posted: BTreeMap<String, u64>,
    /// Posted changes that failed.
    pub lost: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

impl Counters {
    pub(crate) fn count(&mut self, opcode: u32) {
        count(&mut self.requests, opcode);
    }

    pub(crate) fn count_posted(&mut self, opcode: u32) {
        count(&mut self.posted, opcode);
    }
}

fn count(counts: &mut BTreeMap<String, u64>, opcode: u32) {
    let name = op::name(opcode);
    match counts.get_mut(name) {
        Some(count) => *count += 1,
        None => drop(counts.insert(name.to_owned(), 1)),
    }
}
