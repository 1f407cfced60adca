mod probe;
use crate::*;
pub use probe::{KvmProblem, probe_kvm};
pub struct Kvm;
impl Kvm {
    pub fn start(
        _: &Config,
        _: kernel::Kernel,
        _: &vm::Machine,
        _: &[std::sync::Arc<virtio::Worker>],
    ) -> Result<Self, Error> {
        Err(KvmProblem::Capability("an engine in this build").into())
    }
    pub fn pause(&self, _: std::time::Instant) -> Option<gate::Closed<'_>> {
        None
    }
    pub fn exits(&self) -> std::collections::BTreeMap<String, u64> {
        Default::default()
    }
}
