//! Putting a mount tree together by descriptor.

mod resolve;

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags,
    MoveMountFlags, OpenTreeFlags, UnmountFlags,
};
use rustix::thread::UnshareFlags;

pub use self::resolve::{Root, Target};
use crate::error::Context;
use crate::paths::fd_path;
use crate::{Result, sys};

/// Moves this process to a mount namespace of its own, whose mounts never reach the host.
pub fn go_private() -> Result<()> {
    sys::unshare(UnshareFlags::NEWNS).cannot("create a mount namespace")?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
        .cannot("keep our mounts from the host")
}

pub fn copy_tree(dir: impl AsFd, path: impl AsRef<Path>, recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    Ok(mount::open_tree(dir, path.as_ref(), flags)?)
}

pub fn new_mount(kind: &str, option: Option<(&str, &str)>) -> io::Result<OwnedFd> {
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    option.map_or(Ok(()), |(key, value)| mount::fsconfig_set_string(&context, key, value))?;
    mount::fsconfig_create(&context)?;
    let inert = MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert)?)
}

pub fn attach(tree: &OwnedFd, target: &Target) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", &target.fd, "", flags)?)
}

pub fn attach_at(tree: &OwnedFd, path: &Path) -> io::Result<()> {
    Ok(mount::move_mount(tree, "", rustix::fs::CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

/// Makes the working directory the root.
pub fn change_root() -> io::Result<()> {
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

/// Each directory is named by a descriptor, since its path may have the options' commas and colons.
///
/// Without `volatile`, each first write to a file would wait for the disk, and the end of a run for
/// all that the whole file system has yet to write.
pub fn overlay(
    lower: &[&Path],
    layer: Option<(&Path, &Path)>,
    target: &impl AsFd,
) -> io::Result<()> {
    let mut held = Vec::new();
    let mut name = |dir: &Path| -> io::Result<String> {
        held.push(File::open(dir)?);
        Ok(fd_path(&held[held.len() - 1]))
    };
    let lower = lower.iter().map(|dir| name(dir)).collect::<io::Result<Vec<_>>>()?.join(":");
    let mut options = format!("userxattr,index=off,lowerdir={lower}");
    if let Some((upper, work)) = layer {
        fs::create_dir(work)?;
        options += &format!(",volatile,upperdir={},workdir={}", name(upper)?, name(work)?);
    }
    let target = fd_path(target);
    Ok(mount::mount(
        "overlay",
        target,
        "overlay",
        MountFlags::NOSUID | MountFlags::NODEV,
        CString::new(options)?.as_c_str(),
    )?)
}
