//! One file per benchmark. A new one is added to `ALL`, and its guest side to `WORKLOADS`.

mod checkpoint;
mod exec;
mod files;
mod idle;
mod memory;
mod network;
mod pod;
mod start;
mod stdout;

use crate::harness::Benchmark;
use crate::workload::Workload;

pub const ALL: &[Benchmark] = &[
    start::FROM_TEMPLATE,
    start::COLD,
    idle::BENCHMARK,
    checkpoint::BENCHMARK,
    memory::BENCHMARK,
    exec::BENCHMARK,
    pod::BENCHMARK,
    stdout::BENCHMARK,
    network::BENCHMARK,
    files::SEVEN_TOOLS,
    files::REPAIR,
    files::GENERAL,
];

pub const WORKLOADS: &[Workload] = &[stdout::WRITER, network::SERVER];
