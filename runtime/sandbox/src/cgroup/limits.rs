//! The host's limits for a container: its own, plus what the VM around it needs.

use crate::oci::Resources;
use crate::resources::{host_memory_overhead, is_host_file, or_max};
use crate::state::Record;

/// The threads of a monitor, of QEMU, and of relayed connections.
const VM_TASKS: u64 = 2048;
/// A stand-in has a thread for each stream, and every guest process could have a stand-in.
const TASKS_PER_PROCESS: u64 = 4;

#[derive(Clone, Debug)]
pub struct HostLimits {
    pub(super) memory: Option<u64>,
    /// Beyond `memory`.
    pub(super) swap: Option<u64>,
    pub(super) quota: Option<u64>,
    pub(super) tasks: Option<u64>,
    /// For the settings that the host takes as they are.
    pub(super) resources: Resources,
}

/// Whether a limit is lost if the host cannot set `file`.
pub fn has_no_twin_in_guest(file: &str) -> bool {
    file.starts_with("io.") || file.starts_with("blkio.")
}

impl HostLimits {
    /// `ram` is the VM's memory. CPU limits hold on the host only if the VM `serves_one` container,
    /// as its vCPUs also run the others.
    pub fn new(record: &Record, ram: u64, serves_one: bool) -> Self {
        let mut resources = record.resources.clone();
        let limit = resources.memory_limit();
        let memory = limit.map(|limit| {
            let held = if record.holds_vm { ram } else { limit };
            held + host_memory_overhead(held, record.vm.emulated)
        });
        let with_swap = u64::try_from(resources.memory.swap).ok().filter(|&total| total > 0);
        let swap = with_swap.zip(limit).map(|(total, limit)| total.saturating_sub(limit));
        if record.holds_vm && !serves_one {
            resources.cpu.quota = -1;
            resources.cpu.cpus.clear();
        }
        // A quarter of a CPU for the devices and the file server.
        let (quota, period) = resources.cpu_quota();
        let quota = quota.map(|quota| quota.saturating_add(period / 4));
        let tasks = resources
            .pids_limit()
            .map(|n| n.saturating_mul(TASKS_PER_PROCESS).saturating_add(VM_TASKS));
        Self { memory, swap, quota, tasks: tasks.filter(|&n| n < 1 << 22), resources }
    }

    /// What to write, in order, to a directory with these v1 `controllers`, or to a v2 one.
    pub(super) fn files(&self, controllers: &[String]) -> Vec<(String, String)> {
        let all = if controllers.is_empty() { self.v2_files() } else { self.v1_files() };
        let applies = |file: &str| {
            controllers.is_empty()
                || controllers.iter().any(|name| file.split('.').next() == Some(name))
        };
        all.into_iter().filter(|(file, value)| applies(file) && !value.is_empty()).collect()
    }

    fn v2_files(&self) -> Vec<(String, String)> {
        let Resources { cpu, block_io, unified, .. } = &self.resources;
        let io_weight = (block_io.weight != 0)
            .then(|| 1 + u64::from(block_io.weight.clamp(10, 1000) - 10) * 9999 / 990);
        let mut files = owned([
            ("memory.max", or_max(self.memory)),
            ("memory.swap.max", or_max(self.swap)),
            ("cpu.max", format!("{} {}", or_max(self.quota), self.resources.cpu_quota().1)),
            ("cpu.weight", or_nothing(self.resources.cpu_weight())),
            // A lone newline gives the cgroup its parent's CPUs again.
            ("cpuset.cpus", format!("{}\n", cpu.cpus)),
            ("cpuset.mems", cpu.mems.clone()),
            ("pids.max", or_max(self.tasks)),
            ("io.weight", or_nothing(io_weight)),
        ]);
        for (key, _, device, rate) in self.throttles() {
            files.push((
                "io.max".into(),
                format!("{device} {key}={}", or_max(Some(rate).filter(|&r| r > 0))),
            ));
        }
        files.extend(unified.clone().into_iter().filter(|(key, _)| is_host_file(key)));
        files
    }

    fn v1_files(&self) -> Vec<(String, String)> {
        let Resources { cpu, block_io, .. } = &self.resources;
        let or_none = |limit: Option<u64>| limit.map_or("-1".to_owned(), |limit| limit.to_string());
        let mut files = owned([
            // The kernel wants the sum to be above the limit after every single write.
            ("memory.memsw.limit_in_bytes", or_none(None)),
            ("memory.limit_in_bytes", or_none(self.memory)),
            (
                "memory.memsw.limit_in_bytes",
                or_none(self.memory.zip(self.swap).map(|(a, b)| a + b)),
            ),
            ("cpu.cfs_period_us", self.resources.cpu_quota().1.to_string()),
            ("cpu.cfs_quota_us", or_none(self.quota)),
            ("cpu.shares", or_nothing((cpu.shares != 0).then_some(cpu.shares))),
            ("cpuset.cpus", cpu.cpus.clone()),
            ("cpuset.mems", cpu.mems.clone()),
            ("pids.max", or_max(self.tasks)),
            (
                "blkio.bfq.weight",
                or_nothing((block_io.weight != 0).then_some(block_io.weight.into())),
            ),
        ]);
        for (_, name, device, rate) in self.throttles() {
            files.push((format!("blkio.throttle.{name}_device"), format!("{device} {rate}")));
        }
        files
    }

    /// Each as its v2 key, its v1 name, its device and its rate.
    fn throttles(&self) -> impl Iterator<Item = (&'static str, &'static str, String, u64)> {
        let io = &self.resources.block_io;
        let kinds = [
            ("rbps", "read_bps", &io.throttle_read_bps_device),
            ("wbps", "write_bps", &io.throttle_write_bps_device),
            ("riops", "read_iops", &io.throttle_read_iops_device),
            ("wiops", "write_iops", &io.throttle_write_iops_device),
        ];
        kinds.into_iter().flat_map(|(key, name, list)| {
            list.iter().map(move |t| (key, name, format!("{}:{}", t.major, t.minor), t.rate))
        })
    }
}

fn or_nothing(value: Option<u64>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn owned<const N: usize>(files: [(&str, String); N]) -> Vec<(String, String)> {
    files.into_iter().map(|(file, value)| (file.to_owned(), value)).collect()
}
