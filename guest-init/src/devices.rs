//! A container's device rules, as the BPF program that cgroup v2 needs for them.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use pvisor_protocol::DeviceRule;

use crate::sys::check;

// From <linux/bpf.h>.
const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_TYPE_CGROUP_DEVICE: u64 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
const F_ALLOW_MULTI: u32 = 2;
const DEV_BLOCK: u32 = 1;
const DEV_CHAR: u32 = 2;

// Opcodes.
const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x54;
const SHIFT_RIGHT: u8 = 0x74;
const MOVE: u8 = 0xb4;
const JUMP_IF_EQUAL: u8 = 0x16;
const JUMP_UNLESS_EQUAL: u8 = 0x56;
const EXIT: u8 = 0x95;

// Registers.
const VERDICT: u8 = 0;
const CONTEXT: u8 = 1;
const KIND: u8 = 2;
const ACCESS: u8 = 3;
const MAJOR: u8 = 4;
const MINOR: u8 = 5;

fn instruction(opcode: u8, target: u8, source: u8, offset: usize, value: u32) -> u64 {
    let registers = u64::from(source << 4 | target);
    u64::from(opcode) | registers << 8 | (offset as u64) << 16 | u64::from(value) << 32
}

/// Walks the rules from the last. One that allows takes its kinds of access off the request, which
/// passes once none is left; one that denies any kind that is still left refuses it.
fn compile(rules: &[DeviceRule]) -> Vec<u64> {
    let mut program = vec![
        instruction(LOAD_WORD, KIND, CONTEXT, 0, 0),
        instruction(AND, KIND, 0, 0, 0xffff),
        instruction(LOAD_WORD, ACCESS, CONTEXT, 0, 0),
        instruction(SHIFT_RIGHT, ACCESS, 0, 0, 16),
        instruction(LOAD_WORD, MAJOR, CONTEXT, 4, 0),
        instruction(LOAD_WORD, MINOR, CONTEXT, 8, 0),
    ];
    let verdict = |allow: bool| {
        [instruction(MOVE, VERDICT, 0, 0, allow.into()), instruction(EXIT, 0, 0, 0, 0)]
    };
    for rule in rules.iter().rev() {
        let access = u32::from(rule.access);
        let mut body = if rule.allow {
            vec![
                instruction(AND, ACCESS, 0, 0, !access),
                instruction(JUMP_UNLESS_EQUAL, ACCESS, 0, 2, 0),
            ]
        } else {
            vec![
                instruction(MOVE | 8, VERDICT, ACCESS, 0, 0), // the form that takes a register
                instruction(AND, VERDICT, 0, 0, access),
                instruction(JUMP_IF_EQUAL, VERDICT, 0, 2, 0),
            ]
        };
        body.extend(verdict(rule.allow));
        let kind = rule.block.map(|block| if block { DEV_BLOCK } else { DEV_CHAR });
        for (register, wanted) in [(MINOR, rule.minor), (MAJOR, rule.major), (KIND, kind)] {
            if let Some(wanted) = wanted {
                body.insert(0, instruction(JUMP_UNLESS_EQUAL, register, 0, body.len(), wanted));
            }
        }
        program.extend(body);
    }
    program.extend(verdict(false));
    program
}

fn bpf<T>(command: u32, attributes: &T) -> io::Result<libc::c_long> {
    // SAFETY: the kernel reads `size_of::<T>()` bytes and takes the rest of its union as zeros. The
    // pointers among them are valid for the call, and ask for no output.
    check(unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) })
}

pub fn restrict(cgroup: &Path, rules: &[DeviceRule]) -> io::Result<()> {
    let program = compile(rules);
    let load = [
        PROG_TYPE_CGROUP_DEVICE | (program.len() as u64) << 32,
        program.as_ptr() as u64,
        c"Apache-2.0".as_ptr() as u64,
    ];
    let loaded = bpf(PROG_LOAD, &load)?;
    // SAFETY: a successful load returns a new descriptor.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded as i32) };
    let cgroup = File::open(cgroup)?;
    let (target, program) = (cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32);
    bpf(PROG_ATTACH, &[target, program, ATTACH_CGROUP_DEVICE, F_ALLOW_MULTI]).map(drop)
}
