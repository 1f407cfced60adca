//! Keeps a fault in the code under test from the machine.

use std::cell::Cell;
use std::path::Path;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::thread::UnshareFlags;

/// A small tmpfs, in which no device opens.
pub const SCRATCH: &str = "/dev/shm";

thread_local!(static IS_CONFINED: Cell<bool> = const { Cell::new(false) });

/// Leaves this thread, and those that it starts, no network and nothing to write but [`SCRATCH`].
pub fn enter() {
    if IS_CONFINED.replace(true) {
        return;
    }
    // SAFETY: the descriptor table stays shared with the other threads.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWNET) }
        .expect("the fuzzers need root, to confine themselves");
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
    change_attributes(c"/", libc::MOUNT_ATTR_RDONLY, 0);
    let flags = MountFlags::NODEV | MountFlags::NOSUID | MountFlags::NOEXEC;
    mount("scratch", SCRATCH, "tmpfs", flags, c"size=4m").unwrap();
}

pub fn allow_writes(dir: &Path) {
    mount_bind(dir, dir).unwrap();
    std::env::set_current_dir(dir).unwrap();
    change_attributes(c".", 0, libc::MOUNT_ATTR_RDONLY);
}

/// Of the mount at `path`, and of all below it.
fn change_attributes(path: &std::ffi::CStr, attr_set: u64, attr_clr: u64) {
    let change = libc::mount_attr { attr_set, attr_clr, propagation: 0, userns_fd: 0 };
    let (at, flags, size) = (libc::AT_FDCWD, libc::AT_RECURSIVE, size_of_val(&change));
    // SAFETY: the kernel only reads the string and `size` bytes of `change`, which outlive the call.
    let result =
        unsafe { libc::syscall(libc::SYS_mount_setattr, at, path.as_ptr(), flags, &change, size) };
    assert_eq!(result, 0, "mount_setattr {path:?}: {}", std::io::Error::last_os_error());
}
