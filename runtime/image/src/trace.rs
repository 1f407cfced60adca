//! What the last start of an image read, in its order.
//!
//! It is kept by path and for the whole repository, so it also serves the next version of the image.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::tree::Tree;
use crate::{Result, files, lock};

/// Reads are noted in blocks of this size.
pub const BLOCK: u64 = 128 << 10;
/// A start is what is read this long after the first read.
const START: Duration = Duration::from_secs(30);
const MOST_BLOCKS: usize = 8192;

pub struct Trace {
    path: PathBuf,
    reads: Mutex<Reads>,
}

#[derive(Default)]
struct Reads {
    began: Option<Instant>,
    order: Vec<(usize, u64)>,
    seen: HashSet<(usize, u64)>,
    saved: usize,
}

impl Trace {
    pub fn new(path: PathBuf) -> Self {
        Self { path, reads: Mutex::default() }
    }

    /// The nodes and offsets of the last start that this tree has too.
    pub fn load(&self, tree: &Tree) -> Vec<(usize, u64)> {
        let reads: Vec<(String, u64)> = files::read(&self.path).ok().flatten().unwrap_or_default();
        reads
            .into_iter()
            .filter_map(|(path, offset)| Some((tree.find(path.as_bytes())?, offset)))
            .collect()
    }

    pub fn note(&self, node: usize, offset: u64, len: u64) {
        let reads = &mut *lock(&self.reads);
        if reads.began.get_or_insert_with(Instant::now).elapsed() < START
            && reads.order.len() < MOST_BLOCKS
        {
            let blocks =
                (offset / BLOCK..(offset + len).div_ceil(BLOCK)).map(|block| (node, block * BLOCK));
            reads.order.extend(blocks.filter(|&block| reads.seen.insert(block)));
        }
    }

    pub fn save(&self, tree: &Tree) -> Result<()> {
        let mut reads = lock(&self.reads);
        let order = reads.order.clone();
        if std::mem::replace(&mut reads.saved, order.len()) == order.len() {
            return Ok(());
        }
        drop(reads);
        let named = order
            .into_iter()
            .filter_map(|(node, offset)| Some((String::from_utf8(tree.path(node)).ok()?, offset)));
        files::write(&self.path, &named.collect::<Vec<_>>())
    }
}
