//! Running for an ordinary user whose engine has not made a user namespace for us.
//!
//! The view needs one, so we make it and become its root. That root is the only user there is.

use std::fs;
use std::os::fd::AsFd;

use rustix::process::{getegid, geteuid};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags, move_into_thread_name_spaces};

use crate::error::Context;
use crate::plan::Plan;
use crate::state::Record;
use crate::{Error, Result, sys};

pub fn become_root(plan: &mut Plan) -> Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    if uid == 0 {
        return Ok(());
    }
    let remedy = "run it as root or under rootless Podman, or start from `pvisor spec --rootless`";
    let refused = || {
        Error::unsupported(
            "linux.uidMappings",
            "an ordinary user can only map their own ids",
            remedy,
        )
    };
    let maps = plan.namespaces.id_maps.as_mut().ok_or_else(refused)?;
    for (mappings, own) in [(&mut maps.uids, uid), (&mut maps.gids, gid)] {
        match &mut mappings[..] {
            [only] if (only.host_id, only.size) == (own, 1) => only.host_id = 0,
            _ => return Err(refused()),
        }
    }
    if let Some(companion) = &plan.namespaces.companion {
        return join_root_of(companion);
    }
    take_ids((0, 0))
}

/// Moves to a new user namespace, in which our own user and group have these ids.
pub fn take_ids((inner_uid, inner_gid): (u32, u32)) -> Result<()> {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    sys::unshare(UnshareFlags::NEWUSER).cannot("create a user namespace")?;
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("{inner_uid} {uid} 1")),
        ("gid_map", format!("{inner_gid} {gid} 1")),
    ];
    maps.into_iter().try_for_each(|(file, text)| {
        fs::write(format!("/proc/self/{file}"), text).cannot(format_args!("write our {file}"))
    })
}

pub fn join_root_of(record: &Record) -> Result<()> {
    if geteuid().is_root() {
        return Ok(());
    }
    let stand_in = record.stand_in.and_then(|stand_in| stand_in.open());
    let stand_in = stand_in.ok_or_else(|| Error::NotRunning { id: record.id.clone() })?;
    move_into_thread_name_spaces(stand_in.as_fd(), ThreadNameSpaceType::USER)
        .cannot(format_args!("join the user namespace of container {}", record.id))
}
