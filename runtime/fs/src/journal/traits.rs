//! Tells the guest, with a file's attributes, what it may do without asking.

use rustix::fs::FileType;

use crate::abi::traits;
use crate::backend::{Access, Medium, Shared, Stat};
use crate::nodes::NodeId;
use crate::state::State;
use crate::{Caching, Result};

/// The largest file that a posted change may make an overlay copy up.
const LIGHT_SIZE: u64 = 64 << 10;

impl State {
    /// `xattr_names` is called only if the answer is of use.
    pub fn traits(
        &self,
        id: NodeId,
        stat: &Stat,
        xattr_names: impl FnOnce() -> Result<Vec<u8>>,
    ) -> u32 {
        let Ok(node) = self.nodes.get(id) else { return 0 };
        if self.journal.ring.is_none() || !self.is_watched(id) {
            return 0;
        }
        let local = matches!(node.medium, Medium::Local | Medium::Overlay);
        let steady = (local || node.medium == Medium::Fuse) && self.host.can_read(stat);
        let pliant = local
            && node.damage.is_none()
            && self.exports.get(&node.export).is_some_and(|export| export.pliant)
            && self.nodes.get(node.export).is_ok_and(|r| r.identity.mount == stat.identity.mount)
            && !matches!(node.kind, FileType::BlockDevice | FileType::CharacterDevice)
            && self.host.can_change(stat);
        let light = node.medium != Medium::Overlay
            || node.copied_up
            || (!node.is_dir() && stat.links == 1 && stat.size <= LIGHT_SIZE);
        let bare = xattr_names().is_ok_and(|names| crate::ops::shown_xattrs(&names).is_empty());
        [
            (steady, traits::STEADY),
            (bare, traits::BARE),
            (pliant, traits::PLIANT),
            (light, traits::LIGHT),
        ]
        .into_iter()
        .filter_map(|(has, bit)| has.then_some(bit))
        .sum()
    }

    /// Whether changes may be posted to an export with this root.
    pub fn is_pliant(&self, root: &Shared, read_only: bool) -> bool {
        self.caching == Caching::Private && !read_only && root.is_on_writable_mount()
    }

    /// Whether a new directory is empty, and the guest will hear of each name that the host adds.
    pub fn is_known_empty(&self, id: NodeId, dir: &Shared) -> bool {
        let entries = || dir.open(Access::READ)?.list(0, 3);
        self.is_watched(id)
            && entries().is_ok_and(|entries| {
                entries.iter().all(|entry| matches!(entry.name.to_bytes(), b"." | b".."))
            })
    }
}
