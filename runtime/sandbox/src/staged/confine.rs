//! The last steps of a process that has no VM around it: capabilities, Landlock and seccomp.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use caps::{CapSet, Capability};
use landlock::{
    ABI, Access, AccessFs, LandlockStatus, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, Scope, path_beneath_rules,
};
use libseccomp::error::SeccompError;
use libseccomp::{ScmpAction, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use pvisor_workspace::record::Confinement;
use rustix::fs::{FileType, OFlags};

use super::tree::Tree;
use super::user::User;
use crate::container::rootless;
use crate::error::Context;
use crate::paths::fd_path;
use crate::{Error, Result};

/// The newest whose rights have been thought through. An older kernel enforces what it can.
const LANDLOCK: ABI = ABI::V6;

/// What root keeps: the say over the files that it sees, and over its own processes.
pub const CAPABILITIES: [Capability; 7] = [
    Capability::CAP_CHOWN,
    Capability::CAP_DAC_OVERRIDE,
    Capability::CAP_FOWNER,
    Capability::CAP_KILL,
    Capability::CAP_NET_BIND_SERVICE,
    Capability::CAP_SETGID,
    Capability::CAP_SETUID,
];

/// Ways out of the namespaces, and large parts of the kernel that tools do without.
const FORBIDDEN: &str = "acct add_key bpf chroot delete_module fanotify_init finit_module fsconfig \
    fsmount fsopen fspick init_module ioperm iopl kexec_file_load kexec_load keyctl modify_ldt mount \
    mount_setattr move_mount open_by_handle_at open_tree perf_event_open pivot_root quotactl \
    quotactl_fd reboot request_key setns swapoff swapon syslog umount2 userfaultfd";
/// Their arguments are in memory, where a filter cannot look. Programs fall back from these.
const ABSENT: &str = "clone3 io_uring_setup";

fn failed<E: std::fmt::Display>(action: &str) -> impl FnOnce(E) -> Error {
    move |error| Error::Reported(format!("cannot {action}: {error}"))
}

pub fn confine(tree: &Tree, user: &User) -> Result<Confinement> {
    if user.uid != 0 {
        // All capabilities then end with the exec.
        rootless::take_ids((user.uid, user.gid))?;
    }
    let mut dropped = caps::runtime::thread_all_supported().into_iter();
    dropped
        .try_for_each(|it| match CAPABILITIES.contains(&it) {
            true => Ok(()),
            false => caps::drop(None, CapSet::Bounding, it),
        })
        .and_then(|()| caps::clear(None, CapSet::Inheritable))
        .map_err(failed("drop capabilities"))?;
    rustix::thread::set_no_new_privs(true).cannot("give up new privileges")?;
    let landlock = restrict_files(tree).map_err(failed("apply Landlock"))?;
    filter_calls().map_err(failed("load the seccomp filter"))?;
    Ok(Confinement { engine: None, landlock, seccomp: true })
}

/// The mounts say the same. This also covers what descriptors and `/proc` lead to.
fn restrict_files(tree: &Tree) -> Result<Option<u32>, RulesetError> {
    let (all, read) = (AccessFs::from_all(LANDLOCK), AccessFs::from_read(LANDLOCK));
    let places = tree.places.iter().filter(|place| !place.is_read_only);
    let mut writable: Vec<_> = places.map(|place| place.path.clone()).collect();
    writable.push("/dev".into());
    if tree.is_image {
        let top = std::fs::read_dir("/").into_iter().flatten().flatten();
        let top = top.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
        writable.extend(top.map(|entry| entry.path()).filter(|path| path != Path::new("/proc")));
    }
    let mut rules = Ruleset::default()
        .handle_access(all)?
        .scope(Scope::from_all(LANDLOCK))?
        .create()?
        .add_rules(path_beneath_rules(["/"], read))?
        .add_rules(path_beneath_rules(writable, all))?;
    // So that /dev/stdout and the like open, for no more than the descriptor allows.
    for fd in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        let kind = rustix::fs::fstat(fd).map(|status| FileType::from_raw_mode(status.st_mode));
        let access = match rustix::fs::fcntl_getfl(fd).map(|flags| flags & OFlags::ACCMODE) {
            Ok(OFlags::RDONLY) => AccessFs::ReadFile.into(),
            _ => AccessFs::WriteFile | AccessFs::Truncate,
        };
        // Landlock neither takes nor needs a rule for a pipe or a memfd.
        let link = std::fs::read_link(fd_path(fd));
        let has_path =
            link.is_ok_and(|it| it.is_absolute() && !it.to_string_lossy().starts_with("/memfd:"));
        if has_path && kind.is_ok_and(|kind| kind != FileType::Directory) {
            rules = rules.add_rule(PathBeneath::new(fd, access))?;
        }
    }
    Ok(match rules.restrict_self()?.landlock {
        LandlockStatus::Available { effective_abi, .. } => Some(effective_abi.min(LANDLOCK) as u32),
        _ => None,
    })
}

fn filter_calls() -> Result<(), SeccompError> {
    let mut filter = ScmpFilterContext::new(ScmpAction::Allow)?;
    let mut refuse = |name: &str, errno, conditions: &[ScmpArgCompare]| {
        let call = ScmpSyscall::from_name(name)?;
        filter.add_rule_conditional(ScmpAction::Errno(errno), call, conditions).map(drop)
    };
    // The kernel reads only the low half of these arguments.
    let is = |index, value| {
        ScmpArgCompare::new(index, ScmpCompareOp::MaskedEqual(u32::MAX.into()), value)
    };
    FORBIDDEN.split(' ').try_for_each(|name| refuse(name, libc::EPERM, &[]))?;
    ABSENT.split(' ').try_for_each(|name| refuse(name, libc::ENOSYS, &[]))?;
    let new_users = libc::CLONE_NEWUSER as u64;
    let with_new_users = [ScmpArgCompare::new(0, ScmpCompareOp::MaskedEqual(new_users), new_users)];
    ["clone", "unshare"]
        .into_iter()
        .try_for_each(|name| refuse(name, libc::EPERM, &with_new_users))?;
    // These type on the user's terminal.
    for request in [libc::TIOCSTI, libc::TIOCLINUX] {
        refuse("ioctl", libc::EPERM, &[is(1, request)])?;
    }
    // Some of the others, such as vsock, know no namespaces.
    let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    for family in (0..libc::AF_NETLINK).filter(|family| !families.contains(family)) {
        refuse("socket", libc::EAFNOSUPPORT, &[is(0, family as u64)])?;
    }
    let later = ScmpArgCompare::new(0, ScmpCompareOp::Greater, libc::AF_NETLINK as u64);
    refuse("socket", libc::EAFNOSUPPORT, &[later])?;
    filter.load()
}
