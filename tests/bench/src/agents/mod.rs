//! The machinery of the offload benchmarks: agents in sandboxes, and the memory that they cost.

mod sandbox;
pub mod tasks;
pub mod timeline;

use std::fs;

use anyhow::{Context, Result};
use clap::Args;

pub use self::sandbox::{Agent, Arm, Sandbox};

#[derive(Args, Clone)]
#[command(next_help_heading = "Offload benchmarks")]
pub struct AgentOptions {
    /// The heap of an agent in offload and density
    #[arg(long, default_value_t = 150)]
    pub heap_mib: u64,
    /// The heap of an agent in replay
    #[arg(long, default_value_t = 24)]
    pub replay_heap_mib: u64,
    /// The mean wait for the model in replay, in seconds
    #[arg(long, default_value_t = 30)]
    pub replay_wait: u32,
    /// The memory that all agents of replay have together
    #[arg(long, default_value_t = 1024)]
    pub replay_budget_mib: u64,
    /// What replay keeps free for each agent that is working
    #[arg(long, default_value_t = 96)]
    pub replay_reserve_mib: u64,
    /// Leave offloading in replay to the idle policy, with this `offload_after` in seconds
    /// [default: `pvisor offload` as each wait begins]
    #[arg(long)]
    pub replay_offload_after: Option<u32>,
    /// The most sandboxes that density starts [default: 256, or 16 in the emulated lab]
    #[arg(long)]
    pub density_most: Option<u64>,
}

/// All of the host's memory that is not free, in MiB. That includes page cache and the kernel's.
pub fn host_memory() -> Result<f64> {
    let (meminfo, zoneinfo) =
        (fs::read_to_string("/proc/meminfo")?, fs::read_to_string("/proc/zoneinfo")?);
    let field = |label| numbers(&meminfo, label).next().context("/proc/meminfo lacks a field");
    // Each CPU keeps free pages that meminfo leaves out.
    let kept_by_cpus = numbers(&zoneinfo, "count:").sum::<i64>() * 4;
    Ok((field("MemTotal:")? - field("MemFree:")? - kept_by_cpus) as f64 / 1024.0)
}

/// The number after `label` on each line that starts with it.
pub fn numbers(text: &str, label: &str) -> impl Iterator<Item = i64> {
    let rests = text.lines().filter_map(move |line| line.trim_start().strip_prefix(label));
    rests.filter_map(|rest| rest.split_whitespace().next()?.parse().ok())
}
