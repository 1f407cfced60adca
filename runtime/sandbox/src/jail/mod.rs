//! The second wall: what is left to a monitor that a guest has taken over. See `docs/security.md`.

mod calls;
mod root;

use std::io;

use caps::{CapSet, Capability, CapsHashSet};
use pvisor_protocol::Channel;
use pvisor_vmm::Role;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::UnshareFlags;

pub use self::root::Needs;
use crate::container::launch::{await_report, report};
use crate::error::Context;
use crate::{Result, log, process, sys};

/// Two file servers' budgets, and room for every connection that a guest may have.
const MAX_DESCRIPTORS: u64 = 65_536;
const MAX_LOG_LINES: u32 = 1000;

/// To serve files on any user's behalf.
const FOR_FILES: [Capability; 8] = [
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_FSETID,
    Capability::CAP_MKNOD,
    Capability::CAP_SETFCAP,
    Capability::CAP_SETGID,
    Capability::CAP_SETUID,
];
/// To enter a container's network namespace, and to wire it.
const FOR_NETWORKS: [Capability; 3] =
    [Capability::CAP_NET_ADMIN, Capability::CAP_NET_BIND_SERVICE, Capability::CAP_SYS_ADMIN];

/// Whether a monitor lives in its first container's network namespace. Only root's has any power
/// over the host's, and only root's could enter that again for a later container.
pub fn leaves_host_network() -> bool {
    process::is_real_root()
}

/// Runs `monitor` as the PID 1 of a new namespace, and returns its pid here. It falls to the nearest
/// subreaper.
pub fn fork(monitor: impl FnOnce() -> u8) -> Result<i32> {
    let (ours, theirs) = Channel::pair().cannot("create a socket pair")?;
    // Only children enter a new pid namespace, and the caller has others to fork.
    let between = sys::fork(|| {
        let forked = sys::unshare(UnshareFlags::NEWPID).and_then(|()| sys::fork(monitor));
        report(&theirs, forked.map(|pid| pid.as_raw_pid()).cannot("fork the monitor"));
        0
    });
    let between = between.cannot("fork the monitor")?;
    drop(theirs);
    let pid = await_report(&ours, "launcher");
    process::reap(between);
    pid
}

/// Leaves this process, which has one thread, only what it `needs`. Each thread of a VM that it
/// starts then filters its own system calls, and [`seal`] does that for the rest.
pub fn enter(needs: &Needs) -> Result<()> {
    sys::unshare(UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)
        .cannot("create the monitor's namespaces")?;
    root::enter(needs)?;
    let limit = |resource, most: u64| {
        let most = Some(getrlimit(resource).maximum.map_or(most, |hard| hard.min(most)));
        setrlimit(resource, Rlimit { current: most, maximum: most })
    };
    limit(Resource::Nofile, MAX_DESCRIPTORS).cannot("limit the monitor's descriptors")?;
    limit(Resource::Core, 0).cannot("forbid the monitor's core files")?;
    sys::wipe_environment();
    log::ration(MAX_LOG_LINES);
    // The first call looks for the kernel's shared library, in ways that a filter would refuse.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);

    let mut kept = CapsHashSet::from_iter(FOR_FILES.into_iter().chain(FOR_NETWORKS));
    // Before Linux 6.1 userfaultfd has no device.
    if needs.userfaultfd && !std::path::Path::new(root::USERFAULTFD).exists() {
        kept.insert(Capability::CAP_SYS_PTRACE);
    }
    let restrict = || {
        rustix::thread::set_no_new_privs(true)?;
        // An engine may not have left us the right to, and no program gains any from it now.
        let bounding = caps::all().into_iter().filter(|it| !kept.contains(it));
        bounding.for_each(|it| _ = caps::drop(None, CapSet::Bounding, it));
        keep_only(&kept)
    };
    restrict().cannot("drop the monitor's privileges")?;
    pvisor_vmm::confine_threads(confine);
    Ok(())
}

/// For the calling thread, and those that it starts.
pub fn seal() -> Result<()> {
    root::give_up_processes().cannot("unmount QEMU's /proc")?;
    calls::allow_only(calls::CONTROL).cannot("filter the monitor's system calls")
}

fn confine(role: Role) -> io::Result<()> {
    let (kept, allowed) = match role {
        Role::Vcpu => (&[][..], calls::VCPU),
        Role::Device => (&FOR_FILES[..], calls::DEVICE),
        Role::Emulator => return root::take_processes(),
    };
    keep_only(&kept.iter().copied().collect()).and_then(|()| calls::allow_only(allowed))
}

fn keep_only(kept: &CapsHashSet) -> io::Result<()> {
    use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
    let mask = CapabilitySet::from_bits_retain(kept.iter().map(Capability::bitmask).sum());
    let held = capabilities(None)?.permitted & mask;
    let inheritable = CapabilitySet::empty();
    Ok(set_capabilities(None, CapabilitySets { effective: held, permitted: held, inheritable })?)
}
