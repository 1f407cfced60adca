//! `offload` and `wake`.

use super::Container;
use crate::monitor::Monitor;
use crate::{Result, log};

impl Container {
    /// Moves the memory of its VM to the page store. It comes back by itself when it is needed.
    pub fn offload(&self) -> Result<()> {
        let monitor = self.monitor_for("offload")?;
        log::phase("offloading");
        monitor.offload().map(|warning| warning.into_iter().for_each(log::warn))
    }

    /// Brings all of that memory back now.
    pub fn wake(&self) -> Result<()> {
        self.monitor_for("wake")?.wake()
    }

    pub(super) fn monitor_for(&self, action: &str) -> Result<Monitor> {
        self.require_alive()?;
        self.record.require_wiring(action)?;
        Monitor::connect(&self.dir)
    }
}
