//! The events that posted changes raise. They are told apart once for a whole batch, by when names
//! have moved on, so they are known by name and not by node.

use std::collections::{HashSet, VecDeque};

use rustix::fs::inotify::ReadFlags;

use crate::nodes::{Name, NodeId};
use crate::state::State;

#[derive(Default)]
pub struct PostedEchoes {
    /// In the order in which they will come.
    names: VecDeque<(NodeId, Name, ReadFlags)>,
    /// Files whose other events are all echoes: by directory and name, or by their own watch.
    muted: HashSet<(NodeId, Option<Name>)>,
}

impl PostedEchoes {
    pub fn await_name(&mut self, dir: NodeId, name: &Name, event: ReadFlags) {
        self.names.push_back((dir, name.clone(), event));
    }

    pub fn are_awaited(&self) -> bool {
        !self.names.is_empty() || !self.muted.is_empty()
    }

    pub(super) fn take_name(&mut self, dir: NodeId, name: &Name, event: ReadFlags) -> bool {
        let index = self.names.iter().position(|e| (e.0, &e.1, e.2) == (dir, name, event));
        index.and_then(|index| self.names.remove(index)).is_some()
    }

    pub(super) fn is_muted(&self, at: NodeId, name: &Option<Name>) -> bool {
        !self.muted.is_empty() && self.muted.contains(&(at, name.clone()))
    }
}

impl State {
    /// Takes the node's next events for echoes. Its attributes must be checked afterwards.
    pub fn mute(&mut self, id: NodeId) {
        let Ok(node) = self.nodes.get(id) else { return };
        let muted = &mut self.coherence.echoes.muted;
        muted.extend(node.names.iter().map(|(dir, name)| (*dir, Some(name.clone()))));
        if node.watch != crate::nodes::Watch::Parent {
            muted.insert((id, None));
        }
    }
}
