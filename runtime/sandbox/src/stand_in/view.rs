//! The view: the container's files as a mount tree on the host.
//!
//! The stand-in lives in it, so that `podman cp` finds the right files, and the monitor exports it.
//! What is read-only in the container is read-only here, whatever the guest kernel does.

mod resolve;

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::CWD;
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, UnmountFlags,
};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use self::resolve::{Root, Target};
use crate::error::Context;
use crate::monitor::Monitor;
use crate::plan::Plan;
use crate::plan::mounts::{Mount, Origin};
use crate::{Error, Result, log, mountinfo, sys};

/// What building the view found out about a mount.
#[derive(Debug, Serialize, Deserialize)]
pub struct Placement {
    /// Its destination, with symlinks resolved.
    pub path: PathBuf,
    /// The permissions of the directory that it covers, if that was there.
    pub mode: Option<u32>,
    /// Whether it is a tmpfs that starts with what it covers, which is then exported.
    pub is_copied_up: bool,
    /// The mounts inside a read-only volume that stay writable.
    pub writable_below: Vec<PathBuf>,
}

/// The name under which the mount at `index` is exported.
pub fn export_name(container: &str, index: usize) -> String {
    format!("{container}.{index}")
}

pub struct View {
    root: Root,
    read_only: bool,
    /// The index of a mount, what to export for it, and whether all of that is read-only.
    exports: Vec<(usize, OwnedFd, bool)>,
    /// Empty tmpfs mounts where the guest has file systems of its own. They end up read-only, so
    /// that a file copied there is an error and is not lost.
    placeholders: Vec<OwnedFd>,
    pub placements: Vec<Placement>,
}

impl View {
    /// Builds the view over the rootfs, in a new mount namespace.
    pub fn build(plan: &Plan) -> Result<Self> {
        sys::unshare(UnshareFlags::NEWNS).cannot("create a mount namespace")?;
        mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
            .cannot("keep the view's mounts from the host")?;
        let bind_rootfs = || -> io::Result<_> {
            let tree = copy_tree(CWD, &plan.rootfs, true)?;
            mount::move_mount(
                &tree,
                "",
                CWD,
                &plan.rootfs,
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH,
            )?;
            Ok(tree)
        };
        let owner =
            plan.namespaces.id_maps.as_ref().map(|maps| maps.outer(0, 0)).unwrap_or_default();
        let root = Root {
            dir: bind_rootfs().cannot(format_args!("bind the rootfs {:?}", plan.rootfs))?,
            owner,
        };
        let (exports, placeholders, placements) = Default::default();
        let mut view = Self { root, read_only: plan.read_only, exports, placeholders, placements };
        for mount in &plan.mounts {
            view.add(mount)?;
        }
        // If this fails, entering it will, in the guest, with the right words.
        let _ = view.root.make(Path::new(&plan.process.cwd), true);
        Ok(view)
    }

    fn add(&mut self, mount: &Mount) -> Result<()> {
        let destination = &mount.destination;
        let target = self.root.make(destination, mount.is_dir());
        let target =
            target.cannot(format_args!("create the mount point {destination:?} in the rootfs"))?;
        if (mount.is_kind("proc") || mount.is_kind("sysfs")) && target.is_link {
            let problem = "proc and sysfs must be mounted on ordinary directory, not on a symlink";
            return Err(Error::invalid(format!("mount point {destination:?}"), problem));
        }
        let mut placement = Placement {
            path: target.path.clone(),
            mode: target.mode,
            is_copied_up: false,
            writable_below: Vec::new(),
        };
        match &mount.origin {
            Origin::Volume { source, .. } => {
                if mount.is_read_only() && mount.has("rbind") && !mount.has("rro") && mount.is_dir()
                {
                    placement.writable_below = writable_mounts_below(source)?;
                }
                let tree = bind(mount, source, &target)
                    .cannot(format_args!("mount {source:?} on {destination:?}"))?;
                let read_only = mount.is_read_only() && placement.writable_below.is_empty();
                self.exports.push((self.placements.len(), tree, read_only));
            }
            _ if mount.is_dir() => {
                let covered = self.cover(mount, &target);
                placement.is_copied_up =
                    covered.cannot(format_args!("cover {destination:?} on the host"))?;
            }
            _ => {}
        }
        self.placements.push(placement);
        Ok(())
    }

    /// Returns whether the guest's mount starts with the directory's contents.
    fn cover(&mut self, mount: &Mount, target: &Target) -> io::Result<bool> {
        let device = |fd: &OwnedFd| rustix::fs::fstat(fd).map(|status| status.st_dev);
        if self.placeholders.iter().any(|placeholder| device(placeholder) == device(&target.fd)) {
            return Ok(false);
        }
        let is_copied_up =
            mount.is_kind("tmpfs") && mount.has("tmpcopyup") && !target.is_empty()?;
        if is_copied_up {
            self.exports.push((self.placements.len(), copy_tree(&target.fd, "", true)?, true));
        }
        let placeholder = new_mount("tmpfs", Some(("mode", "755")))?;
        attach(&placeholder, target)?;
        self.placeholders.push(placeholder);
        Ok(is_copied_up)
    }

    /// Makes the rootfs the working directory, as `createContainer` hooks expect.
    pub fn visit(&self) -> Result<()> {
        rustix::process::fchdir(&self.root.dir).cannot("enter the rootfs")
    }

    /// Lends the view to the monitor under `name`, and makes it this process's root.
    pub fn enter(self, name: &str, monitor: &Monitor) -> Result<()> {
        let sealed = self.placeholders.iter().chain(self.read_only.then_some(&self.root.dir));
        for mount in sealed {
            sys::set_mount_attributes(mount.as_fd(), false, libc::MOUNT_ATTR_RDONLY, 0)
                .cannot("make the view read-only")?;
        }
        // A copy, which the host's /proc never becomes part of.
        let rootfs = copy_tree(&self.root.dir, "", true).cannot("copy the view")?;
        monitor.export(name.to_owned(), rootfs.as_fd(), false, false)?;
        for (index, root, read_only) in &self.exports {
            monitor.export(export_name(name, *index), root.as_fd(), true, *read_only)?;
        }
        // `podman cp` and `podman top` need it. A rootless engine may not be allowed one.
        let proc = self
            .root
            .find(Path::new("/proc"))
            .and_then(|target| attach(&new_mount("proc", None)?, &target));
        if let Err(error) = proc {
            log::debug(format_args!("the view has no /proc: {error}"));
        }
        self.visit()?;
        change_root().cannot("make the view the stand-in's root")
    }
}

fn copy_tree(dir: impl AsFd, path: impl AsRef<Path>, recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    Ok(mount::open_tree(dir, path.as_ref(), flags)?)
}

fn new_mount(kind: &str, option: Option<(&str, &str)>) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    option.map_or(Ok(()), |(key, value)| mount::fsconfig_set_string(&context, key, value))?;
    mount::fsconfig_create(&context)?;
    let inert = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert)?)
}

fn attach(tree: &OwnedFd, target: &Target) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", &target.fd, "", flags)?)
}

fn bind(mount: &Mount, source: &Path, target: &Target) -> io::Result<OwnedFd> {
    let tree = copy_tree(CWD, source, mount.has("rbind"))?;
    if mount.is_read_only() {
        sys::set_mount_attributes(tree.as_fd(), mount.has("rro"), libc::MOUNT_ATTR_RDONLY, 0)?;
    }
    if mount.has("rprivate") || mount.has("private") {
        sys::set_mount_attributes(tree.as_fd(), mount.has("rprivate"), 0, libc::MS_PRIVATE)?;
    }
    attach(&tree, target)?;
    Ok(tree)
}

/// The guest sees a volume as one file system, so it binds these again to keep them writable.
fn writable_mounts_below(source: &Path) -> Result<Vec<PathBuf>> {
    /// The guest is served nothing that it could write to from these.
    const KERNEL_INTERFACES: [&str; 3] = ["/proc", "/sys", "/dev"];
    let mounts =
        mountinfo::read()?.into_iter().filter(|mount| mount.is_writable && mount.point != source);
    let mounts =
        mounts.filter(|mount| KERNEL_INTERFACES.iter().all(|dir| !mount.point.starts_with(dir)));
    let mounts = mounts
        .filter(|mount| fs::symlink_metadata(&mount.point).is_ok_and(|status| status.is_dir()));
    Ok(mounts.filter_map(|mount| Some(mount.point.strip_prefix(source).ok()?.to_owned())).collect())
}

/// Makes the working directory the root.
fn change_root() -> io::Result<()> {
    match rustix::process::pivot_root(".", ".") {
        Ok(()) => mount::unmount(".", UnmountFlags::DETACH)?,
        // A host that runs from its initramfs cannot pivot.
        Err(rustix::io::Errno::INVAL) => {
            mount::mount_move(".", "/")?;
            rustix::process::chroot(".")?;
        }
        Err(errno) => return Err(errno.into()),
    }
    std::env::set_current_dir("/")
}
