//! The containers that share one VM, and the size and limits that follow from them.

use std::path::Path;

use pvisor_protocol::Limits;

use crate::cgroup::HostLimits;
use crate::monitor::Monitor;
use crate::state::{Record, StateDir};
use crate::{Result, Status, resources};

/// The live containers in the VM of `record`, with `record` itself as given and first.
pub fn members(root: &Path, record: &Record) -> Result<Vec<Record>> {
    let mut members = vec![record.clone()];
    members.extend(companions(root, record)?.filter(|other| other.status() != Status::Stopped));
    Ok(members)
}

/// The other containers of its VM, stopped ones included.
fn companions<'a>(root: &Path, record: &'a Record) -> Result<impl Iterator<Item = Record> + 'a> {
    // Each holds a link to the monitor's socket, which spares a lone container the search.
    let dirs = if StateDir::at(root, &record.id).shares_monitor() {
        StateDir::all(root)?
    } else {
        Vec::new()
    };
    let others =
        dirs.into_iter().filter(|dir| dir.id != record.id).filter_map(|dir| dir.load().ok());
    Ok(others.filter(|other| other.monitor.is_some() && other.monitor == record.monitor))
}

/// Sizes the VM and the host's cgroups for `record` and its companions, and returns what the guest
/// has to apply for it.
pub fn fit(root: &Path, record: &Record, monitor: &Monitor) -> Result<Limits> {
    let (live, stopped): (Vec<_>, Vec<_>) =
        companions(root, record)?.partition(|c| c.status() != Status::Stopped);
    // The cgroup that holds the VM stays until its container is deleted, stopped or not.
    let holder = live.iter().chain(&stopped).find(|companion| companion.holds_vm);
    let home = holder.unwrap_or(record);
    let mut room =
        resources::ram_under(home.cgroup.inherited_memory_limit(&home.id), home.vm.emulated);
    let needs = live.iter().chain([record]).map(Record::memory_need);
    // The last step may pass the ceiling only if limits keep the containers from using all of it.
    if needs.clone().any(|need| need.is_none()) {
        room -= room.saturating_sub(home.vm.boot_memory) % resources::MEMORY_BLOCK;
    }
    let memory = monitor.grow(resources::vm_memory(needs, record.default_memory).min(room))?;
    for member in holder.into_iter().chain([record]) {
        let serves_one = live.is_empty() && member.id == record.id && !member.is_sandbox;
        member.cgroup.limit(&member.id, &HostLimits::new(member, memory.ram, serves_one))?;
    }
    Ok(Limits {
        memory_blocks: memory.blocks,
        cgroup: record.resources.guest_files(record.vm.vcpus),
    })
}

/// Makes a pod's VM as likely a victim of the host's OOM killer as the least likely of its containers.
/// The sandbox's own score would protect even a pod that has asked for no memory.
pub fn share_oom_score(root: &Path, record: &Record) -> Result<()> {
    let score =
        |member: Record| StateDir::at(root, &member.id).config().ok()?.process?.oom_score_adj;
    let lowest =
        members(root, record)?.into_iter().filter(|m| !m.is_sandbox).filter_map(score).min();
    if let Some((monitor, score)) = record.monitor.filter(|monitor| monitor.is_alive()).zip(lowest)
    {
        // Lowering it may need a privilege that we lack.
        let _ = std::fs::write(format!("/proc/{}/oom_score_adj", monitor.pid), score.to_string());
    }
    Ok(())
}

/// Moves the VM out of the cgroup of `leaving`, if other containers still run in it. Returns whether
/// any do. Those without a cgroup of their own end with their sandbox.
pub fn hand_over(root: &Path, leaving: &Record) -> Result<bool> {
    let mut heirs: Vec<_> = members(root, leaving)?.into_iter().skip(1).collect();
    heirs.retain(|heir| !(leaving.holds_vm && heir.cgroup.is_borrowed()));
    if !leaving.holds_vm {
        return Ok(!heirs.is_empty());
    }
    for heir in heirs {
        let dir = StateDir::at(root, &heir.id);
        // An heir that is being deleted at the same moment is passed over.
        let Ok((_lock, mut heir)) = dir.lock().and_then(|lock| Ok((lock, dir.load()?))) else {
            continue;
        };
        let Ok(memory) = Monitor::connect(&dir).and_then(|monitor| monitor.grow(0)) else {
            continue;
        };
        if heir.status() == Status::Stopped {
            continue;
        }
        heir.holds_vm = true;
        heir.cgroup.limit(&heir.id, &HostLimits::new(&heir, memory.ram, false))?;
        leaving.cgroup.move_processes_to(&heir.cgroup);
        dir.save(&heir)?;
        return Ok(true);
    }
    Ok(false)
}
