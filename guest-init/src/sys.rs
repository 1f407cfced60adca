//! The few system calls that have no safe wrapper, and the kernel log.

use std::ffi::CString;
use std::fmt::Display;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::Path;

use rustix::process::Pid;

/// Writes to the kernel log at a level that reaches the monitor.
pub fn log(message: impl Display) {
    let _ = std::fs::write("/dev/kmsg", format!("<2>guest-init: {message}\n"));
}

pub fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Returns the child's pid in the parent. No thread may have been started yet.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: PID 1 never starts a thread, and a keeper starts its first one after its last fork,
    // so the child inherits no lock that another thread holds.
    let pid = check(unsafe { libc::fork() }.into())?;
    Ok(Pid::from_raw(pid as i32))
}

pub fn unshare_users() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table can invalidate a descriptor.
    Ok(unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWUSER) }?)
}

pub fn reap_children_automatically(automatic: bool) {
    // SAFETY: neither disposition runs code of ours.
    unsafe { libc::signal(libc::SIGCHLD, if automatic { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// Takes any signal number, which `rustix` does not for the real-time ones.
pub fn kill(pid: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    check(unsafe { libc::kill(pid.as_raw_pid(), signal) }.into()).map(drop)
}

/// Puts `fd` at `target`, open across exec. Whatever owned `target` must not be used again.
pub fn install_before_exec(fd: Option<BorrowedFd<'_>>, target: RawFd) -> io::Result<()> {
    // SAFETY: the caller goes on to exec or exit without dropping any other descriptor.
    unsafe {
        match fd {
            Some(fd) => check(libc::dup2(fd.as_raw_fd(), target).into()).map(drop),
            None => {
                libc::close(target);
                Ok(())
            }
        }
    }
}

pub fn load_seccomp(filter: &pvisor_protocol::Seccomp) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: (filter.program.len() / size_of::<libc::sock_filter>()) as u16,
        filter: filter.program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: the kernel copies `len` instructions, which `filter.program` holds, and keeps no pointer.
    let result = unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, filter.flags, &program)
    };
    check(result).map(drop)
}

pub fn set_rlimit(pid: Option<Pid>, limit: &pvisor_protocol::Rlimit) -> io::Result<()> {
    let value = libc::rlimit { rlim_cur: limit.soft, rlim_max: limit.hard };
    // SAFETY: `value` outlives the call, and the old limit is not asked for.
    let result =
        unsafe { libc::prlimit(Pid::as_raw(pid), limit.resource, &value, std::ptr::null_mut()) };
    check(result.into()).map(drop)
}

pub fn set_personality(persona: u64) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    check(unsafe { libc::personality(persona) }.into()).map(drop)
}

/// Steps the wall clock by an exact amount, however long the call takes to be made.
pub fn shift_clock(nanoseconds: i64) -> io::Result<()> {
    const SECOND: i64 = 1_000_000_000;
    // SAFETY: the struct is all integers.
    let mut request: libc::timex = unsafe { std::mem::zeroed() };
    request.modes = libc::ADJ_SETOFFSET | libc::ADJ_NANO;
    request.time.tv_sec = nanoseconds.div_euclid(SECOND);
    request.time.tv_usec = nanoseconds.rem_euclid(SECOND);
    // SAFETY: the call reads and writes one `timex`.
    check(unsafe { libc::clock_adjtime(libc::CLOCK_REALTIME, &mut request) }.into()).map(drop)
}

/// Has every later random number of the kernel's depend on `seed`.
pub fn reseed(seed: &[u8; 32]) -> io::Result<()> {
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    let mut device = std::fs::File::options().write(true).open("/dev/urandom")?;
    io::Write::write_all(&mut device, seed)?;
    // SAFETY: the request takes no argument.
    check(unsafe { libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG) }.into()).map(drop)
}

/// Brings up `lo` in the caller's network namespace.
pub fn raise_loopback() -> io::Result<()> {
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    let mut name = [0; libc::IFNAMSIZ];
    name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    let flags = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ };
    let request = libc::ifreq { ifr_name: name, ifr_ifru: flags };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, of which it uses the name and the flags.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) }.into()).map(drop)
}

/// Keeps the order of `variables`; of two with one name, the later value counts.
pub fn replace_environment<'a>(variables: impl Iterator<Item = (&'a str, &'a str)>) {
    // SAFETY: a process that is about to become a workload has one thread.
    unsafe {
        libc::clearenv();
        variables.for_each(|(name, value)| std::env::set_var(name, value));
    }
}

/// An `execve` whose preparation is done, so that no other system call has to pass the workload's
/// seccomp filter. Unlike `Command`, it never hands a file of unknown format to a shell.
pub struct Image {
    program: CString,
    _args: Vec<CString>,
    argv: Vec<*const libc::c_char>,
}

impl Image {
    pub fn new(program: &Path, args: &[String]) -> io::Result<Self> {
        let program = CString::new(program.as_os_str().as_encoded_bytes())?;
        let args = args.iter().map(|a| CString::new(a.as_str())).collect::<Result<Vec<_>, _>>()?;
        let argv = args.iter().map(|arg| arg.as_ptr()).chain([std::ptr::null()]).collect();
        // SAFETY: the default disposition runs no code of ours. Rust's runtime ignores this signal,
        // and the workload would inherit that.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        Ok(Self { program, _args: args, argv })
    }

    pub fn exec(&self) -> io::Error {
        // SAFETY: `argv` ends in a null pointer, and its strings live in `self`.
        unsafe { libc::execv(self.program.as_ptr(), self.argv.as_ptr()) };
        io::Error::last_os_error()
    }
}
