//! The user and capabilities of a workload.

use anyhow::{Context, Result};
use pvisor_protocol::{Capabilities, ProcessPlan};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

fn members(mask: u64) -> impl Iterator<Item = CapabilitySet> {
    (0..64)
        .map(|bit| 1 << bit)
        .filter(move |bit| mask & bit != 0)
        .map(CapabilitySet::from_bits_retain)
}

fn set(wanted: &Capabilities, effective: CapabilitySet, permitted: CapabilitySet) -> Result<()> {
    let sets = CapabilitySets {
        effective: effective | CapabilitySet::from_bits_retain(wanted.effective),
        permitted: permitted | CapabilitySet::from_bits_retain(wanted.permitted),
        inheritable: CapabilitySet::from_bits_retain(wanted.inheritable),
    };
    thread::set_capabilities(None, sets).context("set the capabilities")
}

/// Becomes the workload's user. `CAP_SYS_ADMIN` stays permitted, but not effective, until
/// [`finish`]: the seccomp filter needs it, and must come last so that it binds only the workload.
pub fn assume(process: &ProcessPlan) -> Result<()> {
    let held = thread::capabilities(None)?.permitted.bits();
    for capability in members(held & !process.capabilities.bounding) {
        thread::remove_capability_from_bounding_set(capability)
            .context("shrink the bounding set")?;
    }
    thread::set_keep_capabilities(true)?;
    let (uid, gid, groups) = (process.uid, process.gid, &process.groups);
    let group_ids: Vec<_> = groups.iter().map(|&group| Gid::from_raw_unchecked(group)).collect();
    let unmapped = |what| format!("{what}, which a user namespace has to map");
    thread::set_thread_groups(&group_ids)
        .with_context(|| unmapped(format!("join the groups {groups:?}")))?;
    thread::set_thread_gid(Gid::from_raw_unchecked(gid))
        .with_context(|| unmapped(format!("change to gid {gid}")))?;
    thread::set_thread_uid(Uid::from_raw_unchecked(uid))
        .with_context(|| unmapped(format!("change to uid {uid}")))?;
    thread::set_keep_capabilities(false)?;
    set(&process.capabilities, CapabilitySet::empty(), CapabilitySet::SYS_ADMIN)
}

/// Runs `confine` with the right to load a seccomp filter, and leaves exactly the workload's
/// capabilities.
pub fn finish(process: &ProcessPlan, confine: impl FnOnce() -> Result<()>) -> Result<()> {
    let wanted = &process.capabilities;
    // The kernel holds as ambient only what is both permitted and inheritable.
    for capability in members(wanted.ambient & wanted.permitted & wanted.inheritable) {
        thread::configure_capability_in_ambient_set(capability, true)?;
    }
    let none = CapabilitySet::empty();
    if process.no_new_privileges {
        thread::set_no_new_privs(true)?;
        set(wanted, none, none)?;
        confine()
    } else {
        set(wanted, CapabilitySet::SYS_ADMIN, CapabilitySet::SYS_ADMIN)?;
        confine()?;
        set(wanted, none, none)
    }
}
