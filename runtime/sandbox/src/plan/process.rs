//! A process, with every default filled in.

use std::str::FromStr;

use pvisor_protocol::{Capabilities, ProcessPlan, Rlimit, Stdio};

use crate::{Error, Result, log, oci, sys};

/// In the order of their numbers.
const RLIMITS: [&str; 16] = [
    "CPU",
    "FSIZE",
    "DATA",
    "STACK",
    "CORE",
    "RSS",
    "NPROC",
    "NOFILE",
    "MEMLOCK",
    "AS",
    "LOCKS",
    "SIGPENDING",
    "MSGQUEUE",
    "NICE",
    "RTPRIO",
    "RTTIME",
];

pub fn first(process: &oci::Process, stdio: Stdio) -> Result<ProcessPlan> {
    if process.args.is_empty() {
        return Err(Error::invalid(
            "process.args",
            "it must not be empty; give the command to run",
        ));
    }
    if !process.cwd.starts_with('/') {
        return Err(Error::invalid(
            "process.cwd",
            format!("{:?} must be an absolute path", process.cwd),
        ));
    }
    if let Some(index) = process.args.iter().position(|arg| arg.contains('\0')) {
        return Err(Error::invalid(format!("process.args[{index}]"), "it contains a null byte"));
    }
    // The value may be a secret, so only its place is named.
    let is_variable =
        |entry: &String| entry.find('=').is_some_and(|at| at > 0) && !entry.contains('\0');
    if let Some(index) = process.env.iter().position(|entry| !is_variable(entry)) {
        let problem = "it must be NAME=VALUE, without a null byte";
        return Err(Error::invalid(format!("process.env[{index}]"), problem));
    }
    for (field, is_set, reason) in [
        (
            "apparmorProfile",
            !matches!(&*process.apparmor_profile, "" | "unconfined"),
            "the guest has no AppArmor",
        ),
        ("selinuxLabel", !process.selinux_label.is_empty(), "the guest has no SELinux"),
    ] {
        if is_set {
            log::warn(format_args!("process.{field} has no effect: {reason}"));
        }
    }
    Ok(ProcessPlan {
        args: process.args.clone(),
        env: process.env.clone(),
        cwd: process.cwd.clone(),
        uid: process.user.uid,
        gid: process.user.gid,
        groups: process.user.additional_gids.clone(),
        umask: process.user.umask.unwrap_or(0o022),
        capabilities: process.capabilities.as_ref().map(capabilities).unwrap_or_default(),
        no_new_privileges: process.no_new_privileges,
        rlimits: rlimits(&process.rlimits)?,
        oom_score_adj: process.oom_score_adj.unwrap_or(0),
        stdio,
    })
}

/// An exec, which takes from the container's first process what it does not say itself.
pub fn exec(process: &oci::Process, container: &oci::Process, stdio: Stdio) -> Result<ProcessPlan> {
    let mut process = process.clone();
    process.capabilities = process.capabilities.or(container.capabilities.clone());
    process.oom_score_adj = process.oom_score_adj.or(container.oom_score_adj);
    process.user.umask = process.user.umask.or(container.user.umask);
    process.rlimits.splice(..0, container.rlimits.iter().cloned());
    process.no_new_privileges |= container.no_new_privileges;
    for (field, value) in [
        ("scheduler", &process.scheduler),
        ("ioPriority", &process.io_priority),
        ("execCPUAffinity", &process.exec_cpu_affinity),
    ] {
        if value.is_some() {
            log::warn(format_args!("process.{field} has no effect on an exec"));
        }
    }
    first(&process, stdio)
}

fn capabilities(sets: &oci::Capabilities) -> Capabilities {
    let mut unknown = std::collections::BTreeSet::new();
    let mut mask = |names: &[String]| {
        names.iter().fold(0, |mask, name| match caps::Capability::from_str(name) {
            Ok(capability) => mask | capability.bitmask(),
            Err(_) => {
                unknown.insert(name.clone());
                mask
            }
        })
    };
    let capabilities = Capabilities {
        bounding: mask(&sets.bounding),
        effective: mask(&sets.effective),
        permitted: mask(&sets.permitted),
        inheritable: mask(&sets.inheritable),
        ambient: mask(&sets.ambient),
    };
    if !unknown.is_empty() {
        log::warn(format_args!("ignoring unknown or unavailable capabilities: {unknown:?}"));
    }
    capabilities
}

/// As under runc, a limit that is not listed is inherited from the runtime's caller.
fn rlimits(listed: &[oci::Rlimit]) -> Result<Vec<Rlimit>> {
    let inherited = |resource| {
        let (soft, hard) = sys::rlimit(resource);
        Rlimit { resource, soft, hard }
    };
    let mut limits: Vec<_> = (0..RLIMITS.len() as u32).map(inherited).collect();
    for oci::Rlimit { kind, soft, hard } in listed {
        let invalid = |problem| Error::invalid("process.rlimits", format!("{kind:?} {problem}"));
        let index = RLIMITS.iter().position(|name| kind.strip_prefix("RLIMIT_") == Some(name));
        let limit =
            &mut limits[index.ok_or_else(|| invalid("is not a limit; see getrlimit(2)"))?];
        if soft > hard {
            return Err(invalid("has a soft limit above its hard one"));
        }
        (limit.soft, limit.hard) = (*soft, *hard);
    }
    Ok(limits)
}
