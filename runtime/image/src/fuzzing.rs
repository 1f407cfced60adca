//! What `tests/fuzz` drives: from a layer's bytes to a tree, without a registry or a cache.

pub use crate::layer::index::{Codec, Entry, Index, WINDOW};
pub use crate::layer::scan::scan;
pub use crate::layer::toc::{estargz, zstd_chunked};
pub use crate::layer::{Layer, Source};
use crate::tree::{Merger, Tree};

pub fn merge(layers: &[&[Entry]]) -> Result<Tree, String> {
    let mut merger = Merger::new();
    layers.iter().try_for_each(|entries| merger.add_layer(entries))?;
    Ok(merger.finish())
}
