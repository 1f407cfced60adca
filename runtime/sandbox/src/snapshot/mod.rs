//! Snapshots on disk: checkpoints, which users keep, and templates, which are a cache.

mod checkpoint;
mod envelope;
mod template;

pub use self::checkpoint::{Checkpoint, Draft, Inventory, SavedContainer};
pub use self::envelope::seal;
pub use self::template::Template;
