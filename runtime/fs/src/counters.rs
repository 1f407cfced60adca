use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::abi::op;

/// What a server has done since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// Requests by the name of their opcode, such as `LOOKUP`.
    pub requests: BTreeMap<String, u64>,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

impl Counters {
    pub(crate) fn count(&mut self, opcode: u32) {
        let name = op::name(opcode);
        match self.requests.get_mut(name) {
            Some(count) => *count += 1,
            None => drop(self.requests.insert(name.to_owned(), 1)),
        }
    }
}
