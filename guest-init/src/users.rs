//! A container's user namespace.
//!
//! `libcontainer` would look for `newuidmap` to write more than one range, which
//! `--userns keep-id` needs. So it is given a finished namespace to join.

use std::fs::{self, File};

use anyhow::{Context, Result};
use pvisor_protocol::Channel;
use rustix::process::{Signal, WaitOptions};

use crate::sys;

pub fn create([uids, gids]: &[String; 2]) -> Result<File> {
    let (ours, theirs) = Channel::pair()?;
    let Some(founder) = sys::fork()? else {
        if sys::unshare_users().is_ok() && theirs.send(&()).is_ok() {
            std::thread::sleep(std::time::Duration::MAX);
        }
        std::process::exit(1);
    };
    drop(theirs);
    let adopt = || {
        ours.recv::<()>().context("create a user namespace")?;
        for (file, field, map) in
            [("uid_map", "uidMappings", uids), ("gid_map", "gidMappings", gids)]
        {
            fs::write(format!("/proc/{founder}/{file}"), map)
                .with_context(|| format!("apply linux.{field}, whose ranges must not overlap"))?;
        }
        Ok(File::open(format!("/proc/{founder}/ns/user"))?)
    };
    let namespace = adopt();
    rustix::process::kill_process(founder, Signal::KILL)?;
    rustix::process::waitpid(Some(founder), WaitOptions::empty())?;
    namespace
}
