//! What a container's resource settings mean for the VM's size, the guest's cgroup and the host's.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::monitor::Shape;
use crate::oci::Resources;
use crate::settings::{Settings, host_cpus};
use crate::{Error, Result, log};

const MIB: u64 = 1 << 20;
/// The step in which a VM grows.
pub const MEMORY_BLOCK: u64 = 128 * MIB;
/// The least that a guest boots and runs a small container in.
const MIN_RAM: u64 = 80 * MIB;
const DEFAULT_PERIOD: u64 = 100_000;
/// Larger limits are what engines and cgroup v1 write for "none".
const MAX_LIMIT: u64 = 1 << 50;

impl Resources {
    pub(crate) fn memory_limit(&self) -> Option<u64> {
        let limit = match self.unified.get("memory.max") {
            Some(text) => crate::parse_size(text),
            None => positive(self.memory.limit),
        };
        limit.filter(|&limit| limit < MAX_LIMIT)
    }

    /// The CPU time allowed in each period, and the period, in microseconds.
    pub(crate) fn cpu_quota(&self) -> (Option<u64>, u64) {
        let period = if self.cpu.period == 0 { DEFAULT_PERIOD } else { self.cpu.period };
        (positive(self.cpu.quota), period)
    }

    /// The shares as a cgroup v2 weight, by runc's formula.
    pub(crate) fn cpu_weight(&self) -> Option<u64> {
        (self.cpu.shares != 0).then(|| 1 + (self.cpu.shares.clamp(2, 262_144) - 2) * 9999 / 262_142)
    }

    pub(crate) fn pids_limit(&self) -> Option<u64> {
        positive(self.pids.limit)
    }

    pub(crate) fn cpu_set(&self) -> BTreeSet<u32> {
        parse_cpu_list(&self.cpu.cpus).unwrap_or_default()
    }

    /// Refuses what is wrong, and warns of what has no effect in a VM.
    pub(crate) fn check(&self) -> Result<()> {
        let field = |name| format!("linux.resources.{name}");
        for (name, list) in [("cpu.cpus", &self.cpu.cpus), ("cpu.mems", &self.cpu.mems)] {
            if parse_cpu_list(list).is_none() {
                return Err(Error::invalid(
                    field(name),
                    format!("{list:?} is not a list like 0-3,7"),
                ));
            }
        }
        if self.memory.swap > 0 && self.memory.swap < self.memory.limit {
            return Err(Error::invalid(field("memory.swap"), "it must be at least memory.limit"));
        }
        let is_setting = |key: &str| key.contains('.') && !key.contains('/');
        if let Some(key) = self.unified.keys().find(|key| !is_setting(key)) {
            return Err(Error::invalid(field("unified"), format!("{key:?} is not a cgroup file")));
        }
        let (memory, cpu, io) = (&self.memory, &self.cpu, &self.block_io);
        for (name, is_set, reason) in [
            ("memory.kernel", memory.kernel > 0 || memory.kernel_tcp > 0, "memory.limit covers it"),
            (
                "memory.swappiness",
                memory.swappiness.is_some_and(|n| n <= 200),
                "the guest has no swap",
            ),
            ("memory.disableOOMKiller", memory.disable_oom_killer, "the guest uses cgroup v2"),
            ("cpu.realtimeRuntime", cpu.realtime_runtime > 0, "vCPUs are not real-time threads"),
            (
                "blockIO.weightDevice",
                io.leaf_weight > 0 || !io.weight_device.is_empty(),
                "use weight",
            ),
            (
                "hugepageLimits",
                self.hugepage_limits.iter().any(|h| h.limit > 0),
                "the guest has none",
            ),
            ("network", self.network.as_ref().is_some_and(is_set), "the guest uses cgroup v2"),
            ("rdma", !self.rdma.is_empty(), "the guest has no RDMA device"),
        ] {
            if is_set {
                log::warn(format_args!("{} has no effect: {reason}", field(name)));
            }
        }
        Ok(())
    }

    /// These settings, with those replaced that `change` sets. Device rules never change.
    pub(crate) fn updated(&self, change: &Self) -> Self {
        let (mut merged, change) = (serde_json::json!(self), serde_json::json!(change));
        overlay(&mut merged, change);
        let merged = serde_json::from_value(merged).expect("both sides have the same fields");
        Self { devices: self.devices.clone(), ..merged }
    }

    /// The files of the container's cgroup in a guest with `vcpus` CPUs.
    pub(crate) fn guest_files(&self, vcpus: u32) -> Vec<(String, String)> {
        let (quota, period) = self.cpu_quota();
        let mut cpus = self.cpu_set();
        // The guest's CPUs are numbered from 0, whichever of the host's they run on.
        if cpus.last().is_some_and(|&last| last >= vcpus) {
            cpus = (0..vcpus).take(cpus.len()).collect();
        }
        let cpus: Vec<_> = cpus.iter().map(u32::to_string).collect();
        let files = [
            ("memory.max", Some(or_max(self.memory_limit()))),
            (
                "memory.low",
                (self.memory.reservation != 0).then(|| self.memory.reservation.max(0).to_string()),
            ),
            (
                "cpu.max",
                (self.cpu.quota != 0 || self.cpu.period != 0)
                    .then(|| format!("{} {period}", or_max(quota))),
            ),
            ("cpu.max.burst", (self.cpu.burst != 0).then(|| self.cpu.burst.to_string())),
            ("cpu.weight", self.cpu_weight().map(|weight| weight.to_string())),
            ("cpu.idle", (self.cpu.idle != 0).then(|| self.cpu.idle.to_string())),
            ("cpuset.cpus", (!cpus.is_empty()).then(|| cpus.join(","))),
            ("pids.max", (self.pids.limit != 0).then(|| or_max(self.pids_limit()))),
        ];
        let files = files.into_iter().filter_map(|(file, value)| Some((file.to_owned(), value?)));
        files
            .chain(self.unified.clone().into_iter().filter(|(key, _)| !is_host_file(key)))
            .collect()
    }

    /// The VM that starts with this container, under a cgroup whose memory limit is `ceiling`.
    pub(crate) fn shape(&self, settings: &Settings, emulated: bool, ceiling: Option<u64>) -> Shape {
        let most = settings.max_memory.max(MIN_RAM) / (2 * MIB) * (2 * MIB);
        let wanted = vm_memory([self.memory_limit()], settings.memory);
        let boot_memory = wanted.min(most).min(ram_under(ceiling, emulated));
        let max_memory =
            (most - most % MEMORY_BLOCK).max(boot_memory.next_multiple_of(MEMORY_BLOCK));
        Shape { emulated, vcpus: self.vcpus(settings), boot_memory, max_memory }
    }

    /// How many CPUs the quota or the CPU set counts on.
    pub(crate) fn cpus_asked(&self) -> u64 {
        let (quota, period) = self.cpu_quota();
        quota.unwrap_or(0).div_ceil(period).max(self.cpu_set().len() as u64)
    }

    fn vcpus(&self, settings: &Settings) -> u32 {
        let asked = self.cpus_asked().min(host_cpus().into()) as u32;
        let asked = if settings.vcpus.is_some() { 0 } else { asked };
        settings.vcpus().max(asked)
    }
}

/// Whether a key of `unified` is about something that only the host has: disks and swap.
pub fn is_host_file(key: &str) -> bool {
    ["io.", "memory.swap.", "memory.zswap."].iter().any(|prefix| key.starts_with(prefix))
}

/// The RAM of a VM whose containers have these memory limits. Those without one share `default`.
pub fn vm_memory(limits: impl IntoIterator<Item = Option<u64>>, default: u64) -> u64 {
    let (mut limited, mut any_unlimited) = (0, false);
    for limit in limits {
        limited += limit.unwrap_or(0);
        any_unlimited |= limit.is_none();
    }
    // The guest kernel and guest-init take a fixed part, and page structures and reserves a share.
    let base = if any_unlimited { default.max(128 * MIB) } else { 64 * MIB };
    (base + limited + limited / 32).next_multiple_of(2 * MIB)
}

/// The most RAM that fits under `ceiling`, the limit of a cgroup above the VM. There the guest's OOM
/// killer must act first, or the host's would end the whole VM.
pub fn ram_under(ceiling: Option<u64>, emulated: bool) -> u64 {
    let room = ceiling.map(|all| all.saturating_sub(host_memory_overhead(all, emulated)));
    room.unwrap_or(u64::MAX).max(MIN_RAM) / (2 * MIB) * (2 * MIB)
}

/// What the host's processes and kernel need beside a VM's RAM.
pub fn host_memory_overhead(ram: u64, emulated: bool) -> u64 {
    ram / 128 + if emulated { 256 * MIB } else { 48 * MIB }
}

pub fn or_max(limit: Option<u64>) -> String {
    limit.map_or("max".to_owned(), |limit| limit.to_string())
}

fn positive(number: i64) -> Option<u64> {
    u64::try_from(number).ok().filter(|&number| number > 0)
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(flag) => *flag,
        Value::Number(number) => number.as_u64() != Some(0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
    }
}

fn overlay(base: &mut Value, change: Value) {
    match change {
        Value::Object(fields) if base.is_object() => {
            for (key, field) in fields.into_iter().filter(|(_, field)| is_set(field)) {
                overlay(&mut base[key], field);
            }
        }
        change => *base = change,
    }
}

fn parse_cpu_list(list: &str) -> Option<BTreeSet<u32>> {
    /// Linux's own limit.
    const MAX_CPUS: u32 = 8192;
    let mut cpus = BTreeSet::new();
    for part in list.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
        (first <= last && last < MAX_CPUS).then(|| cpus.extend(first..=last))?;
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn resources(value: Value) -> Resources {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn an_update_keeps_what_it_sends_as_zero() {
        let old = resources(json!({"memory": {"limit": 64}, "cpu": {"quota": 5, "cpus": "1"}}));
        let change = resources(json!({"memory": {"limit": 0}, "cpu": {"quota": -1, "cpus": ""}}));
        let new = old.updated(&change);
        assert_eq!((new.memory_limit(), new.cpu_quota().0), (Some(64), None));
        assert_eq!(new.cpu.cpus, "1");
    }

    #[test]
    fn host_cpus_that_the_guest_lacks_become_as_many_of_its_own() {
        let cpus = |list: &str| {
            let files = resources(json!({"cpu": {"cpus": list}})).guest_files(4);
            files.into_iter().find(|(file, _)| file == "cpuset.cpus").unwrap().1
        };
        assert_eq!([cpus("1,3"), cpus("10-11"), cpus("0-63")], ["1,3", "0,1", "0,1,2,3"]);
    }

    #[test]
    fn a_vm_has_room_for_every_limit_and_one_default() {
        assert_eq!(vm_memory([Some(64 * MIB)], 4096 * MIB), 130 * MIB);
        assert_eq!(vm_memory([None, None], 4096 * MIB), 4096 * MIB);
        assert_eq!(vm_memory([None, Some(1024 * MIB)], 4096 * MIB), 5152 * MIB);
    }
}
