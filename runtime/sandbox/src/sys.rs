//! The system calls that have no safe wrapper.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::process::Pid;

fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Runs `child` in a new process, which exits with what that returns. The caller has one thread.
///
/// The child never returns or unwinds into its parent's frames, so nothing there is dropped twice.
pub fn fork(child: impl FnOnce() -> u8) -> io::Result<Pid> {
    // SAFETY: with one thread, the child inherits no lock that another thread holds.
    let pid = check(unsafe { libc::fork() }.into())?;
    Pid::from_raw(pid as i32).ok_or(()).or_else(|()| {
        exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(child)).unwrap_or(255))
    })
}

/// Keeps a test that forks apart from one whose locks the child would inherit.
#[cfg(test)]
pub static FORKING: std::sync::Mutex<()> = std::sync::Mutex::new(());

/// Ends every thread at once, without running exit handlers.
pub fn exit(code: u8) -> ! {
    // SAFETY: the call takes no pointers and does not return.
    unsafe { libc::_exit(code.into()) }
}

/// In a child of [`fork`]: closes all descriptors above stderr but `kept`, which have to be all
/// that the child uses from then on.
pub fn close_all_but(kept: impl IntoIterator<Item = RawFd>) {
    let mut kept: Vec<u32> = kept.into_iter().map(|fd| fd as u32).filter(|&fd| fd > 2).collect();
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().chain([u32::MAX]) {
        if first < next {
            // SAFETY: the owners of these descriptors are in frames that the child never returns to.
            unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) };
        }
        first = next.saturating_add(1);
    }
}

/// In a child of [`fork`]: closes a descriptor that only the parent goes on to use.
pub fn close_inherited(fd: BorrowedFd<'_>) {
    // SAFETY: its owner is in a frame that the child never returns to.
    unsafe { libc::close(fd.as_raw_fd()) };
}

/// A copy of descriptor `number`, if our caller passed one. Those that we opened are close-on-exec.
pub fn inherited(number: RawFd) -> io::Result<Option<OwnedFd>> {
    // SAFETY: both calls only take numbers, and the second returns a new descriptor.
    unsafe {
        if libc::fcntl(number, libc::F_GETFD) != 0 {
            return Ok(None);
        }
        let copy = check(libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3).into())?;
        Ok(Some(OwnedFd::from_raw_fd(copy as RawFd)))
    }
}

/// Takes any signal number, which `rustix` does not for the real-time ones.
pub fn send_signal(pidfd: impl AsFd, signal: i32) -> io::Result<()> {
    let pidfd = pidfd.as_fd().as_raw_fd();
    // SAFETY: the only pointer, to extra information, is null.
    check(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd, signal, 0usize, 0) }).map(drop)
}

/// Blocks every signal in this thread and those it starts, and returns where they now arrive.
pub fn divert_signals() -> io::Result<OwnedFd> {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set, and `signalfd` returns a new descriptor.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), std::ptr::null_mut());
        let fd = check(libc::signalfd(-1, all.as_ptr(), libc::SFD_CLOEXEC).into())?;
        Ok(OwnedFd::from_raw_fd(fd as RawFd))
    }
}

/// A signal read from [`divert_signals`].
pub struct Caught {
    pub number: i32,
    /// Whether it only reports on our own children or our own writes.
    pub is_own: bool,
}

pub fn next_signal(signals: impl AsFd) -> io::Result<Caught> {
    let mut info = [0; size_of::<libc::signalfd_siginfo>()];
    rustix::io::retry_on_intr(|| rustix::io::read(&signals, &mut info))?;
    let field =
        |at: usize| i32::from_ne_bytes([info[at], info[at + 1], info[at + 2], info[at + 3]]);
    let number = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_signo));
    let from_kernel = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_code)) > 0;
    let sender = field(std::mem::offset_of!(libc::signalfd_siginfo, ssi_pid));
    let is_own = sender as u32 == std::process::id() || (number == libc::SIGCHLD && from_kernel);
    Ok(Caught { number, is_own })
}

/// Runs `action` with `signal` unblocked in this thread, so that it has its usual effect.
pub fn undiverted(signal: i32, action: impl FnOnce()) {
    let mask = |how| {
        let mut set = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set.
        unsafe {
            libc::sigemptyset(set.as_mut_ptr());
            libc::sigaddset(set.as_mut_ptr(), signal);
            libc::pthread_sigmask(how, set.as_ptr(), std::ptr::null_mut());
        }
    };
    mask(libc::SIG_UNBLOCK);
    action();
    mask(libc::SIG_BLOCK);
}

pub fn is_pending(signal: i32) -> bool {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigpending` initialises the set.
    unsafe {
        libc::sigpending(set.as_mut_ptr()) == 0 && libc::sigismember(set.as_ptr(), signal) == 1
    }
}

/// What the children that have been waited for have used.
pub fn children_usage() -> libc::rusage {
    // SAFETY: the struct is all integers, and the call writes one.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    }
}

/// Undoes an inherited `SIG_IGN`, with which children could not be waited for.
pub fn expect_children() {
    // SAFETY: the default disposition runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

pub fn unshare(flags: rustix::thread::UnshareFlags) -> io::Result<()> {
    assert!(!flags.contains(rustix::thread::UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table can invalidate a descriptor.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Sets `MOUNT_ATTR_*` flags and the propagation (unless 0) of a mount, or of the tree below it.
pub fn set_mount_attributes(
    mount: BorrowedFd<'_>,
    recursive: bool,
    attr_set: u64,
    propagation: u64,
) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation, userns_fd: 0 };
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, path, size) = (mount.as_raw_fd(), c"".as_ptr(), size_of_val(&attributes));
    // SAFETY: the kernel reads the empty path and `size` bytes of `attributes`.
    check(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, path, flags, &attributes, size) })
        .map(drop)
}

/// The calling process's limit, as (soft, hard).
pub fn rlimit(resource: u32) -> (u64, u64) {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the kernel writes one `rlimit`.
    unsafe { libc::getrlimit(resource, &mut limit) };
    (limit.rlim_cur, limit.rlim_max)
}

/// Keeps the allocator to one arena, where threads would each get their own.
pub fn use_one_heap() {
    // SAFETY: the call takes no pointers, and only tunes later allocations.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives the allocator's free memory back to the kernel.
pub fn trim_heap() {
    // SAFETY: the call takes no pointers.
    unsafe { libc::malloc_trim(0) };
}

/// The CPU time of all threads of a process, or nothing if it has gone.
pub fn cpu_time(pid: u32) -> Option<std::time::Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes one value, through a reference.
    let read = unsafe {
        libc::clock_getcpuclockid(pid as i32, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    read.then(|| std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// The kernel's `prctl_mm_map`: eleven addresses, then an auxiliary vector and an executable.
#[repr(C)]
struct MemoryMap {
    addresses: [u64; 11],
    auxv: usize,
    auxv_size: u32,
    exe_fd: u32,
}

/// Points the process's command line at `line`. `stat` is the content of `/proc/self/stat`.
pub fn set_command_line(stat: &str, line: &'static [u8]) -> io::Result<()> {
    let field = |number| crate::process::stat_field(stat, number).ok_or(io::ErrorKind::InvalidData);
    let start = line.as_ptr() as u64;
    // SAFETY: with an increment of 0 the call only reads the program break.
    let brk = unsafe { libc::sbrk(0) } as u64;
    let (code, data) = ((field(26)?, field(27)?), (field(45)?, field(46)?));
    let (heap, stack, env) = (field(47)?, field(28)?, (field(50)?, field(51)?));
    let end = start + line.len() as u64;
    let addresses = [code.0, code.1, data.0, data.1, heap, brk, stack, start, end, env.0, env.1];
    let map = MemoryMap { addresses, auxv: 0, auxv_size: 0, exe_fd: u32::MAX };
    // SAFETY: every address but the command line's keeps its value, and `line` is never freed.
    let result = unsafe {
        libc::prctl(libc::PR_SET_MM, libc::PR_SET_MM_MAP, &map, size_of_val(&map), 0usize)
    };
    check(result.into()).map(drop)
}

/// Overwrites the variables that this process, which has one thread, was started with.
pub fn wipe_environment() {
    // SAFETY: no other thread reads the list, which ends in a null pointer. Each entry is a writable
    // string that is overwritten within its length, and the list is then emptied.
    unsafe {
        let mut entry = libc::environ;
        while !entry.is_null() && !(*entry).is_null() {
            (*entry).write_bytes(0, libc::strlen(*entry));
            entry = entry.add(1);
        }
        libc::clearenv();
    }
}

/// Starts a process that volunteers for the OOM killer and then takes `bytes` of memory.
pub fn fork_memory_hog(bytes: usize, proc: BorrowedFd<'_>) -> io::Result<Pid> {
    // SAFETY: the caller may have threads, so the child makes only system calls, on memory that
    // it maps itself, and then exits.
    unsafe {
        let pid = check(libc::fork().into())?;
        if let Some(pid) = Pid::from_raw(pid as i32) {
            return Ok(pid);
        }
        let file = libc::openat(proc.as_raw_fd(), c"self/oom_score_adj".as_ptr(), libc::O_WRONLY);
        // Unless it is the certain victim, it could get the VM killed instead.
        if libc::write(file, c"1000".as_ptr().cast(), 4) == 4 {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            let area = libc::mmap(std::ptr::null_mut(), bytes, libc::PROT_WRITE, flags, -1, 0);
            if area != libc::MAP_FAILED {
                libc::mlock2(area, bytes, libc::MLOCK_ONFAULT);
                (0..bytes).step_by(4096).for_each(|at| area.cast::<u8>().add(at).write_volatile(1));
            }
        }
        libc::_exit(0)
    }
}

/// For a PID 1: whether its pid namespace has any other process.
pub fn has_other_processes() -> bool {
    // SAFETY: the call takes no pointers, and signal 0 is never delivered.
    unsafe { libc::kill(-1, 0) == 0 }
}
