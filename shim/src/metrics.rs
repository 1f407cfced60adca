//! The figures of a container's cgroup in the guest, as containerd's metrics for cgroup v2.

use containerd_shim::protos::cgroups_v2::metrics::{MemoryStat, Metrics, PidsStat};
use containerd_shim::protos::protobuf::MessageFull;
use containerd_shim::protos::protobuf::reflect::{RuntimeFieldType, RuntimeType};
use pvisor_sandbox::Figures;

pub fn of(figures: &Figures) -> Metrics {
    let number = |file| figures.number(file).unwrap_or(0);
    let limit = |file| figures.number(file).unwrap_or(u64::MAX);
    let memory = MemoryStat {
        usage: number("memory.current"),
        usage_limit: limit("memory.max"),
        max_usage: number("memory.peak"),
        ..table(figures, "memory.stat")
    };
    let pids = PidsStat {
        current: number("pids.current"),
        limit: limit("pids.max"),
        ..Default::default()
    };
    Metrics {
        pids: Some(pids).into(),
        cpu: Some(table(figures, "cpu.stat")).into(),
        memory: Some(memory).into(),
        memory_events: Some(table(figures, "memory.events")).into(),
        ..Default::default()
    }
}

/// The messages' fields have the names of the kernel's keys.
fn table<M: MessageFull>(figures: &Figures, file: &str) -> M {
    let (mut message, values) = (M::new(), figures.table(file));
    for field in M::descriptor().fields() {
        if let Some(&value) = values.get(field.name())
            && matches!(field.runtime_field_type(), RuntimeFieldType::Singular(RuntimeType::U64))
        {
            field.set_singular_field(&mut message, value.into());
        }
    }
    message
}
