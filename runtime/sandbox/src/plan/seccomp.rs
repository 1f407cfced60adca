//! A seccomp profile as a BPF program. It is compiled on the host, while the guest boots.

use std::fs::File;
use std::io::{Read, Seek};
use std::str::FromStr;

use libseccomp::{
    ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall,
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::error::Context;
use crate::{Error, Result, oci};

pub const ACTIONS: [&str; 8] = [
    "SCMP_ACT_ALLOW",
    "SCMP_ACT_ERRNO",
    "SCMP_ACT_KILL",
    "SCMP_ACT_KILL_PROCESS",
    "SCMP_ACT_KILL_THREAD",
    "SCMP_ACT_LOG",
    "SCMP_ACT_TRACE",
    "SCMP_ACT_TRAP",
];
pub const OPERATORS: [&str; 7] = [
    "SCMP_CMP_EQ",
    "SCMP_CMP_GE",
    "SCMP_CMP_GT",
    "SCMP_CMP_LE",
    "SCMP_CMP_LT",
    "SCMP_CMP_MASKED_EQ",
    "SCMP_CMP_NE",
];
/// The guest can make no other kind of system call, so rules for the rest would never run.
pub const ARCHITECTURES: [&str; 2] = ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"];
pub const FLAGS: [(&str, u32); 3] = [
    // The process has one thread when the filter is loaded.
    ("SECCOMP_FILTER_FLAG_TSYNC", 0),
    ("SECCOMP_FILTER_FLAG_LOG", libc::SECCOMP_FILTER_FLAG_LOG as u32),
    ("SECCOMP_FILTER_FLAG_SPEC_ALLOW", libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW as u32),
];

// From <linux/audit.h>.
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const AUDIT_ARCH_I386: u32 = 0x4000_0003;

fn invalid(problem: impl ToString) -> Error {
    Error::invalid("linux.seccomp", problem.to_string())
}

pub fn compile(profile: &oci::Seccomp) -> Result<Option<pvisor_protocol::Seccomp>> {
    if profile.default_action.is_empty() && profile.syscalls.is_empty() {
        return Ok(None);
    }
    let default = action(&profile.default_action, profile.default_errno_ret)?;
    let mut filter = ScmpFilterContext::new(default).map_err(invalid)?;
    let mut architectures = vec![(ScmpArch::X8664, AUDIT_ARCH_X86_64)];
    if profile.architectures.iter().any(|name| name == "SCMP_ARCH_X86") {
        filter.add_arch(ScmpArch::X86).map_err(invalid)?;
        architectures.push((ScmpArch::X86, AUDIT_ARCH_I386));
    }
    for rule in &profile.syscalls {
        add_rule(&mut filter, rule, default)?;
    }

    let mut program = Vec::new();
    if !matches!(default, ScmpAction::Allow | ScmpAction::Log | ScmpAction::Trace(_)) {
        for (architecture, audit) in architectures {
            let names = profile.syscalls.iter().flat_map(|rule| &rule.names);
            let numbers =
                names.filter_map(|name| ScmpSyscall::from_name_by_arch(name, architecture).ok());
            let newest = numbers.filter_map(|number| u32::try_from(i32::from(number)).ok()).max();
            program.extend(newest.into_iter().flat_map(|newest| enosys_above(audit, newest)));
        }
    }
    let mut exported =
        File::from(memfd_create("seccomp", MemfdFlags::CLOEXEC).cannot("create a memfd")?);
    filter.export_bpf(&exported).map_err(invalid)?;
    exported
        .rewind()
        .and_then(|()| exported.read_to_end(&mut program))
        .cannot("read the seccomp filter")?;
    if program.len() > libc::BPF_MAXINSNS as usize * 8 {
        return Err(invalid(format!(
            "it needs over {} instructions; use fewer rules",
            libc::BPF_MAXINSNS
        )));
    }

    let flags = profile.flags.iter().try_fold(0, |flags, name| {
        let known = FLAGS.iter().find(|(known, _)| known == name);
        known.map(|(_, flag)| flags | flag).ok_or_else(|| invalid(format!("unknown flag {name:?}")))
    })?;
    Ok(Some(pvisor_protocol::Seccomp { program, flags }))
}

fn action(name: &str, errno: Option<u16>) -> Result<ScmpAction> {
    if name == "SCMP_ACT_NOTIFY" {
        let reason = "a seccomp listener on the host cannot see into the guest";
        return Err(Error::unsupported(
            "linux.seccomp SCMP_ACT_NOTIFY",
            reason,
            "use another action",
        ));
    }
    ScmpAction::from_str(name, Some(errno.map_or(libc::EPERM, i32::from)))
        .map_err(|_| invalid(format!("unknown action {name:?}; use one of {ACTIONS:?}")))
}

fn add_rule(
    filter: &mut ScmpFilterContext,
    rule: &oci::SyscallRule,
    default: ScmpAction,
) -> Result<()> {
    let action = action(&rule.action, rule.errno_ret)?;
    if action == default {
        return Ok(());
    }
    let conditions = rule.args.iter().map(condition).collect::<Result<Vec<_>>>()?;
    // Conditions must all hold, unless two test one argument: then any of them is enough.
    let indexes: std::collections::BTreeSet<_> = rule.args.iter().map(|arg| arg.index).collect();
    let alternatives: Vec<_> = if indexes.len() < conditions.len() {
        conditions.chunks(1).collect()
    } else {
        vec![&conditions[..]]
    };
    // Profiles name the system calls of every architecture and kernel version.
    for (name, syscall) in
        rule.names.iter().filter_map(|n| Some((n, ScmpSyscall::from_name(n).ok()?)))
    {
        for conditions in &alternatives {
            let added = filter.add_rule_conditional(action, syscall, conditions);
            added.map_err(|error| invalid(format!("the rule for {name:?}: {error}")))?;
        }
    }
    Ok(())
}

fn condition(argument: &oci::SyscallArgument) -> Result<ScmpArgCompare> {
    let oci::SyscallArgument { index, value, value_two, op } = argument;
    match ScmpCompareOp::from_str(op) {
        _ if *index > 5 => Err(invalid(format!("argument {index} is not from 0 to 5"))),
        Ok(ScmpCompareOp::MaskedEqual(_)) => {
            Ok(ScmpArgCompare::new(*index, ScmpCompareOp::MaskedEqual(*value), *value_two))
        }
        Ok(operator) => Ok(ScmpArgCompare::new(*index, operator, *value)),
        Err(_) => Err(invalid(format!("unknown operator {op:?}; use one of {OPERATORS:?}"))),
    }
}

/// Answers ENOSYS to system calls that are newer than any in the profile. A C library falls back
/// from that, but not from the EPERM that most profiles give.
fn enosys_above(architecture: u32, newest: u32) -> Vec<u8> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET};
    let offset_of_number = std::mem::offset_of!(libc::seccomp_data, nr) as u32;
    let offset_of_architecture = std::mem::offset_of!(libc::seccomp_data, arch) as u32;
    // Each is an opcode, how many instructions to skip if its test fails, and a value.
    let program = [
        (BPF_LD | BPF_ABS, 0, offset_of_architecture),
        (BPF_JMP | BPF_JEQ, 3, architecture),
        (BPF_LD | BPF_ABS, 0, offset_of_number),
        (BPF_JMP | BPF_JGT, 1, newest),
        (BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ];
    let encode = |(opcode, skip, value): (u32, u64, u32)| {
        u64::from(opcode) | skip << 24 | u64::from(value) << 32
    };
    program.into_iter().map(encode).flat_map(u64::to_le_bytes).collect()
}
