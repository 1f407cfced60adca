use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Totals since the VM started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    /// vCPU exits by kind; empty on the emulated engine. `user_io` and `user_mmio` came out to this
    /// process. The rest are KVM's own figures, where it gives them, and `total` is all exits.
    pub exits: BTreeMap<String, u64>,
    pub devices: BTreeMap<String, DeviceCounters>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceCounters {
    /// Times that the guest woke the device. Kicks close together count once.
    pub kicks: u64,
    pub interrupts: u64,
}
