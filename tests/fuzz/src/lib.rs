//! The fuzzers' harnesses. `scripts/fuzz` runs them under libFuzzer, and `tests/replay.rs` over
//! their seeds and over the inputs in `findings`, each of which once showed a fault.

#[allow(dead_code)]
#[path = "../../../runtime/fs/src/abi.rs"]
mod abi;
mod confine;
pub mod devices;
pub mod dns;
mod driver;
#[path = "../../../runtime/sandbox/src/snapshot/envelope.rs"]
mod envelope;
mod exports;
mod forge;
pub mod fuse;
mod input;
pub mod layers;
pub mod messages;
pub mod packets;
pub mod snapshots;
pub mod vsock;

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

pub struct Target {
    /// Panics at a fault. Otherwise it says whether the input was accepted, as every seed must be.
    pub run: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    /// Readies a fuzzer's process. It can then write only below its working directory, where the
    /// seeds are put in `seeds`.
    pub fn start(&self) {
        let home = std::env::current_dir().unwrap();
        confine::enter();
        confine::allow_writes(&home);
        std::fs::create_dir_all(home.join("seeds")).unwrap();
        for (number, seed) in (self.seeds)().iter().enumerate() {
            std::fs::write(home.join(format!("seeds/{number}")), seed).unwrap();
        }
    }
}

fn memory_file(bytes: &[u8]) -> File {
    let file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(bytes, 0).unwrap();
    file
}
