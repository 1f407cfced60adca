//! Snapshots on disk: checkpoints, which users keep, and templates, which are a cache.

mod checkpoint;
mod envelope;
mod parts;
mod template;
mod trees;

pub use self::checkpoint::{Checkpoint, Earlier, Inventory, SavedContainer};
pub use self::envelope::{seal, unseal};
pub use self::parts::Draft;
pub use self::template::Template;
pub use self::trees::{Circumstances, Tree, Trees};
