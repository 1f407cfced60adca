//! Work on the whole machine, before its memory is stored and after it has been restored.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use pvisor_protocol::{CONTAINER_DIR, Channel, Chore, Survey};

use crate::cgroup::Cgroup;
use crate::registry::Entry;
use crate::report::explain;
use crate::sys;

/// The functions of the timers that only the kernel's own housekeeping waits for. That of a
/// CPU quota is not among them: it is the one sign of processes that are throttled.
const HOUSEKEEPING: [&str; 5] = ["tick_", "sched_rt_", "dl_", "inactive_task_timer", "hrtick"];

pub fn serve(host: &Channel) {
    if let Ok(chore) = host.recv() {
        let _ = host.send(&perform(chore).map_err(|error| explain(&error)));
    }
}

fn perform(chore: Chore) -> Result<Survey> {
    match chore {
        Chore::Refresh { missed_nanoseconds, seed } => {
            // The boot id is drawn when it is first read, so a template's guests each get their own.
            sys::reseed(&seed).context("reseed the kernel's random numbers")?;
            sys::shift_clock(missed_nanoseconds).context("set the clock")?;
        }
        Chore::Trim { drop_cache } => {
            if drop_cache {
                fs::write("/proc/sys/vm/drop_caches", "1").context("drop the file cache")?;
            }
            match fs::write("/sys/module/page_reporting/parameters/flush", "1") {
                // With an older kernel the host only stores more than it has to.
                Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                }
                flushed => flushed.context("report free memory")?,
            }
        }
        Chore::ForgetFiles => {
            fs::write("/proc/sys/vm/drop_caches", "3").context("drop the cached files")?;
        }
        Chore::Rename { container, name } => {
            let open = |pid| File::open(format!("/proc/{pid}/ns/uts"));
            let enter = |it: File| rustix::thread::move_into_link_name_space(it.as_fd(), None);
            let own = open(1)?;
            enter(open(Entry::find(&container)?.pid)?)?;
            let named = rustix::system::sethostname(name.as_bytes());
            enter(own).and(named).context("set the host name")?;
        }
        Chore::Survey { cgroup_files, timers } => {
            let names = fs::read_dir(CONTAINER_DIR).into_iter().flatten().flatten();
            let names = names.filter_map(|entry| entry.file_name().into_string().ok());
            let cgroups: BTreeMap<_, _> = names
                .map(|name| (name.clone(), Cgroup::at(&name).read_all(&cgroup_files)))
                .collect();
            return Ok(Survey { cgroups, idle_for: if timers { idle_for()? } else { None } });
        }
    }
    Ok(Survey::default())
}

fn idle_for() -> Result<Option<Duration>> {
    let is_alone = || {
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        load.split(' ').nth(3).is_some_and(|tasks| tasks.starts_with("1/"))
    };
    // A kernel thread may be passing by, and a process may set a timer while we read the list.
    for _ in 0..5 {
        if is_alone() {
            let timers = fs::read_to_string("/proc/timer_list").context("list the timers")?;
            if is_alone() {
                return Ok(next_timer(&timers));
            }
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(Some(Duration::ZERO))
}

fn next_timer(list: &str) -> Option<Duration> {
    let timer = |(head, expiry): (&str, &str)| {
        let function = head.strip_prefix(" #")?.split(", ").nth(1)?;
        let left: i64 = expiry.split_once("[in ")?.1.split(' ').next()?.parse().ok()?;
        let counts = !HOUSEKEEPING.iter().any(|name| function.starts_with(name));
        counts.then(|| Duration::from_nanos(left.max(0) as u64))
    };
    list.lines().zip(list.lines().skip(1)).filter_map(timer).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_timer_is_the_earliest_that_a_process_waits_for() {
        let list = "active timers:
 #0: <00000000a1b2c3d4>, tick_nohz_handler, S:01
 # expires at 5010000000-5010000000 nsecs [in 10000000 to 10000000 nsecs]
 #1: <00000000a1b2c3d5>, hrtimer_wakeup, S:01
 # expires at 9000000000-9000050000 nsecs [in 4000000000 to 4000050000 nsecs]
active timers:
 #0: <00000000a1b2c3d6>, timerfd_tmrproc, S:01
 # expires at 7000000000-7000000000 nsecs [in 2000000000 to 2000000000 nsecs]
";
        assert_eq!(next_timer(list), Some(Duration::from_secs(2)));
        assert_eq!(next_timer(&list[..120]), None);
    }
}
