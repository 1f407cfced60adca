//! The monitor's root: a read-only tmpfs with a few devices and parts of `/proc`.

use std::ffi::CStr;
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::mount::{UnmountFlags, mount_bind_recursive, unmount};
use rustix::thread::UnshareFlags;

use crate::error::Context;
use crate::mounting::{self, Root, attach, change_root, copy_tree, new_mount};
use crate::{Result, process, sys};

pub const USERFAULTFD: &str = "/dev/userfaultfd";
/// All that it has of its own directory in `/proc`. The links in `exe` and `map_files` lead to the
/// host's writable mounts, and `mem` would let it write code.
const OWN: [&str; 4] =
    ["/proc/self/fd", "/proc/self/pagemap", "/proc/self/uid_map", "/proc/self/gid_map"];
/// QEMU's `/proc`, until QEMU has taken it.
const PROCESSES: &CStr = c"/proc/processes";
/// What a dynamically linked program loads from.
const LIBRARIES: [&str; 6] =
    ["/usr", "/lib", "/lib64", "/nix/store", "/etc/ld.so.cache", "/dev/urandom"];

/// Each path keeps its place.
#[derive(Default)]
pub struct Needs {
    /// Without it, the engine is KVM.
    pub qemu: Option<PathBuf>,
    pub userfaultfd: bool,
    pub read_only: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
}

impl Needs {
    /// Each with its `MOUNT_ATTR_*` flags. One that is absent is missed later, by name.
    fn paths(&self) -> Vec<(PathBuf, u64)> {
        use libc::{
            MOUNT_ATTR_NODEV as NODEV, MOUNT_ATTR_NOEXEC as NOEXEC, MOUNT_ATTR_RDONLY as RDONLY,
        };
        let mut paths = vec![("/proc/sys/net".into(), 0), ("/proc/sys/fs/inotify".into(), RDONLY)];
        paths.extend(OWN.map(|path| (path.into(), RDONLY)));
        let mut devices = vec!["/dev/null", "/dev/net/tun"];
        match &self.qemu {
            None => devices
                .extend(["/dev/kvm"].into_iter().chain(self.userfaultfd.then_some(USERFAULTFD))),
            Some(qemu) => {
                let real = fs::canonicalize(qemu).unwrap_or(qemu.clone());
                let prefix = real.ancestors().nth(2).into_iter();
                let own = prefix
                    .flat_map(|it| ["lib", "share/qemu", "share/seabios"].map(|dir| it.join(dir)));
                let all = LIBRARIES.map(PathBuf::from).into_iter().chain(own).chain([qemu.clone()]);
                paths.extend(all.map(|path| (path, RDONLY)));
            }
        }
        paths.extend(devices.into_iter().map(|device| (device.into(), RDONLY)));
        paths.extend(self.read_only.iter().map(|path| (path.clone(), RDONLY | NODEV | NOEXEC)));
        paths.extend(self.writable.iter().map(|path| (path.clone(), NODEV | NOEXEC)));
        paths.retain(|(path, _)| path.exists());
        paths
    }
}

pub fn enter(needs: &Needs) -> Result<()> {
    mounting::go_private()?;
    let (mut trees, mut taken) = (Vec::new(), Vec::<PathBuf>::new());
    for (path, flags) in needs.paths() {
        if taken.iter().any(|above| path.starts_with(above)) && flags & libc::MOUNT_ATTR_RDONLY != 0
        {
            continue;
        }
        let tree = copy(&path, flags).cannot(format_args!("show the monitor {path:?}"))?;
        trees.push((path.clone(), path.is_dir(), tree));
        taken.push(path);
    }
    if needs.qemu.is_some() {
        // Inside a container whose own /proc is partly masked, the kernel allows only a copy of that.
        let processes = new_mount("proc", Some(("subset", "pid")));
        let processes = processes.or_else(|_| copy(Path::new("/proc"), libc::MOUNT_ATTR_RDONLY));
        let path = PROCESSES.to_string_lossy().into_owned();
        trees.push((path.into(), true, processes.cannot("give QEMU a /proc")?));
    }

    let build = || {
        let root = Root { dir: new_mount("tmpfs", Some(("mode", "755")))?, owner: (None, None) };
        mounting::attach_at(&root.dir, Path::new("/"))?;
        for (path, is_dir, tree) in &trees {
            attach(tree, &root.make(path, *is_dir)?)?;
        }
        sys::set_mount_attributes(root.dir.as_fd(), false, libc::MOUNT_ATTR_RDONLY, 0)?;
        rustix::process::fchdir(&root.dir)?;
        change_root()?;
        // Through the host's mount of it, the device's mode and owner could be changed.
        process::detach_stdio(process::open_null()?, true)
    };
    build().cannot("make the monitor's root")
}

/// For the child that becomes QEMU, which opens its own descriptors by name.
pub fn take_processes() -> io::Result<()> {
    sys::unshare(UnshareFlags::NEWNS)?;
    Ok(mount_bind_recursive(PROCESSES, c"/proc")?)
}

pub fn give_up_processes() -> io::Result<()> {
    match unmount(PROCESSES, UnmountFlags::DETACH) {
        Err(rustix::io::Errno::NOENT) => Ok(()),
        unmounted => Ok(unmounted?),
    }
}

fn copy(path: &Path, flags: u64) -> io::Result<OwnedFd> {
    let (tree, flags) = (copy_tree(CWD, path, true)?, flags | libc::MOUNT_ATTR_NOSUID);
    sys::set_mount_attributes(tree.as_fd(), true, flags, libc::MS_PRIVATE).map(|()| tree)
}
