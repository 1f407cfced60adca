//! The mounts that a snapshotter prescribes for a container's root.

use std::path::Path;

use containerd_shim::Result;
use containerd_shim::mount::mount_rootfs;
use containerd_shim::protos::api::Mount;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use crate::{Context, failure};

const ROOTFS: &str = "rootfs";

pub fn mount(bundle: &Path, mounts: &[Mount]) -> Result<()> {
    for mount in mounts {
        let target = bundle.join(ROOTFS).join(mount.target.trim_start_matches('/'));
        std::fs::create_dir_all(&target).cannot(format_args!("create {target:?}"))?;
        let (kind, source) = (&mount.type_, &mount.source);
        mount_rootfs(Some(kind), Some(source), &mount.options, &target).map_err(|error| {
            failure(format_args!(
                "cannot mount the {kind} snapshot {source:?} on {target:?}: {error}; `dmesg` may say why"
            ))
        })?;
    }
    Ok(())
}

pub fn unmount(bundle: &Path) -> Result<()> {
    let rootfs = bundle.join(ROOTFS);
    loop {
        match rustix::mount::unmount(&rootfs, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(errno) => return Err(errno).cannot(format_args!("unmount {rootfs:?}")),
        }
    }
}
