use std::path::PathBuf;

use pvisor_sandbox::oci::{self, Resources};
use pvisor_sandbox::{Result, Runtime};

/// Change the resource limits of a container
#[derive(clap::Args)]
pub struct Args {
    /// Take linux.resources from this JSON file, or - for stdin, instead of from flags
    #[arg(short, long, value_name = "FILE")]
    resources: Option<PathBuf>,

    /// The memory limit, such as 512m, or -1 for none
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory: Option<i64>,

    /// The memory that is kept from reclaim
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory_reservation: Option<i64>,

    /// The limit on memory and swap together
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    memory_swap: Option<i64>,

    /// The CPU weight
    #[arg(long, value_name = "SHARES")]
    cpu_share: Option<u64>,

    /// The CPU time in each period, or -1 for no limit
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_quota: Option<i64>,

    /// The length of a period
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_period: Option<u64>,

    /// The CPU time that may be saved up
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_burst: Option<u64>,

    /// Real-time CPU time, which is warned of: vCPUs are not real-time threads
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_runtime: Option<i64>,

    /// The period of that time
    #[arg(long, value_name = "MICROSECONDS")]
    cpu_rt_period: Option<u64>,

    /// The CPUs to run on
    #[arg(long, value_name = "LIST")]
    cpuset_cpus: Option<String>,

    /// The memory nodes to use
    #[arg(long, value_name = "LIST")]
    cpuset_mems: Option<String>,

    /// The most processes, or -1 for no limit
    #[arg(long, value_name = "N")]
    pids_limit: Option<i64>,

    /// The I/O weight, from 10 to 1000
    #[arg(long, value_name = "WEIGHT")]
    blkio_weight: Option<u16>,

    id: String,
}

fn parse_limit(text: &str) -> Result<i64, &'static str> {
    let size = if text == "-1" {
        Some(-1)
    } else {
        pvisor_sandbox::parse_size(text).map(|size| size as i64)
    };
    size.ok_or("use a size such as 512m, or -1")
}

impl Args {
    pub fn run(self, runtime: &Runtime) -> Result<u8> {
        let mut container = runtime.container(&self.id.parse()?)?;
        let change = match &self.resources {
            Some(path) => oci::load(path)?,
            None => self.into_resources(),
        };
        container.update(&change).map(|()| 0)
    }

    fn into_resources(self) -> Resources {
        let mut change = Resources::default();
        change.memory.limit = self.memory.unwrap_or(0);
        change.memory.reservation = self.memory_reservation.unwrap_or(0);
        change.memory.swap = self.memory_swap.unwrap_or(0);
        change.cpu.shares = self.cpu_share.unwrap_or(0);
        change.cpu.quota = self.cpu_quota.unwrap_or(0);
        change.cpu.period = self.cpu_period.unwrap_or(0);
        change.cpu.burst = self.cpu_burst.unwrap_or(0);
        change.cpu.realtime_runtime = self.cpu_rt_runtime.unwrap_or(0);
        change.cpu.realtime_period = self.cpu_rt_period.unwrap_or(0);
        change.cpu.cpus = self.cpuset_cpus.unwrap_or_default();
        change.cpu.mems = self.cpuset_mems.unwrap_or_default();
        change.pids.limit = self.pids_limit.unwrap_or(0);
        change.block_io.weight = self.blkio_weight.unwrap_or(0);
        change
    }
}
