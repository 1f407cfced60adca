//! From the initramfs to a machine that can run containers.

use std::ffi::CStr;
use std::fs;

use anyhow::{Context, Result};
use pvisor_protocol::{PRIVATE_FS, SHARED_FS};
use rustix::mount::{MountFlags, mount, mount_move};

use crate::{cgroup, devices};

const SETTINGS: &[(&str, &str)] = &[
    // Keepers inherit this: running out of memory must cost a workload, never its supervisor.
    ("/proc/self/oom_score_adj", "-1000"),
    // By default a mapping larger than the VM would fail, where a host grants it and a limit kills.
    ("/proc/sys/vm/overcommit_memory", "1"),
    // Any descriptor limit that the host allows must be possible here.
    ("/proc/sys/fs/nr_open", "1073741816"),
    // Databases ask for this to be raised on the host, which would not reach them here.
    ("/proc/sys/vm/max_map_count", "1048576"),
    // The rest default to shares of the memory at boot, which is small and can grow.
    ("/proc/sys/fs/file-max", "9223372036854775807"),
    ("/proc/sys/kernel/threads-max", "1000000"),
    ("/proc/sys/user/max_user_namespaces", "65536"),
    ("/proc/sys/fs/inotify/max_user_watches", "524288"),
];

pub fn prepare() -> Result<()> {
    leave_initramfs().context("switch to a new root")?;
    mount_at("/dev", "devtmpfs", "devtmpfs", c"")?;
    open_standard_descriptors().context("open /dev/null")?;
    mount_at("/proc", "proc", "proc", c"")?;
    mount_at("/sys", "sysfs", "sysfs", c"")?;
    // Without favordynmods, each move of a process waits for an RCU grace period.
    mount_at(cgroup::ROOT, "cgroup2", "cgroup2", c"nsdelegate,favordynmods")?;
    for (tag, path) in [PRIVATE_FS, SHARED_FS] {
        mount_at(path, tag, "virtiofs", c"")?;
    }
    for (path, value) in SETTINGS {
        fs::write(path, value).with_context(|| format!("write {path}"))?;
    }
    cgroup::enable_controllers()?;
    prime_kernel().context("make the first cgroup")
}

/// The first cgroup and the first device rule make Linux patch its own code, in its allocators too.
/// Done here, that is part of a template, whose guests then go on sharing those pages.
fn prime_kernel() -> Result<()> {
    let first = cgroup::Cgroup::at("primer");
    first.create()?;
    Ok(devices::restrict(first.path(), &[])?)
}

/// `pivot_root`, which every container needs, does not work on the initramfs itself.
fn leave_initramfs() -> Result<()> {
    fs::remove_file("/init")?;
    mount_at("/new", "tmpfs", "tmpfs", c"mode=755")?;
    std::env::set_current_dir("/new")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}

fn open_standard_descriptors() -> Result<()> {
    let null = fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

fn mount_at(path: &str, source: &str, kind: &str, options: &CStr) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("create {path}"))?;
    mount(source, path, kind, MountFlags::empty(), options)
        .with_context(|| format!("mount {kind} on {path}"))
}
