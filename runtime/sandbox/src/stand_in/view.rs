//! The view: the container's files as a mount tree on the host.
//!
//! The stand-in lives in it, so that `podman cp` finds the right files, and the monitor exports it.
//! What is read-only in the container is read-only here, whatever the guest kernel does.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::CWD;
use rustix::mount::{self, MountFlags};
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::monitor::{ExportKind, Monitor};
use crate::mounting::{self, Root, Target, attach, change_root, copy_tree, new_mount};
use crate::paths::fd_path;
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
    /// The export of a volume, or of what a tmpfs starts with.
    pub export: Option<String>,
    /// The mounts inside a read-only volume that stay writable.
    pub writable_below: Vec<PathBuf>,
}

/// An export: its name, its root and its kind.
pub type Loan = (String, OwnedFd, ExportKind);

pub struct View {
    root: Root,
    read_only: bool,
    /// The index of a mount, and what to export for it.
    exports: Vec<(usize, OwnedFd, ExportKind)>,
    /// For a restore: the name that the guest knows each mount's export by, if it has one.
    known_names: Option<Vec<Option<String>>>,
    /// Empty tmpfs mounts where the guest has file systems of its own. They end up read-only, so
    /// that a file copied there is an error and is not lost.
    placeholders: Vec<OwnedFd>,
    placements: Vec<Placement>,
}

impl View {
    /// Builds the view over the rootfs, in a new mount namespace.
    pub fn build(plan: &Plan, known_names: Option<Vec<Option<String>>>) -> Result<Self> {
        mounting::go_private()?;
        let bind_rootfs = || -> io::Result<_> {
            let tree = copy_tree(CWD, &plan.rootfs, true)?;
            mounting::attach_at(&tree, &plan.rootfs).map(|()| tree)
        };
        // A sandbox's root user exists only in the guest.
        let maps = plan.namespaces.id_maps.as_ref().filter(|_| !plan.is_staged);
        let owner = maps.map(|maps| maps.outer(0, 0)).unwrap_or_default();
        let root = Root {
            dir: bind_rootfs().cannot(format_args!("bind the rootfs {:?}", plan.rootfs))?,
            owner,
        };
        let (exports, placeholders, placements) = Default::default();
        let mut view = Self {
            root,
            read_only: plan.read_only,
            exports,
            known_names,
            placeholders,
            placements,
        };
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
            export: None,
            writable_below: Vec::new(),
        };
        match &mount.origin {
            Origin::Volume { source, .. } => {
                if mount.is_read_only() && mount.has("rbind") && !mount.has("rro") && mount.is_dir()
                {
                    placement.writable_below = writable_mounts_below(source)?;
                }
                let tree = bind(mount, source, &target, placement.writable_below.is_empty())
                    .cannot(format_args!("mount {source:?} on {destination:?}"))?;
                let read_only = mount.is_read_only() && placement.writable_below.is_empty();
                let (root, manner) =
                    to_export(mount, tree).cannot(format_args!("copy the mount of {source:?}"))?;
                let kind = match mount.is_private {
                    true => ExportKind::Rootfs,
                    false => ExportKind::Volume { read_only, manner },
                };
                self.exports.push((self.placements.len(), root, kind));
            }
            Origin::Overlay => {
                let mounted = overlay(mount, &target).and_then(|()| self.root.find(&target.path));
                let root = mounted.cannot(format_args!("mount an overlay on {destination:?}"))?.fd;
                let kind = ExportKind::Volume { read_only: mount.is_read_only(), manner: None };
                self.exports.push((self.placements.len(), root, kind));
            }
            _ if mount.is_dir() => {
                self.cover(mount, &target)
                    .cannot(format_args!("cover {destination:?} on the host"))?;
            }
            _ => {}
        }
        self.placements.push(placement);
        Ok(())
    }

    fn cover(&mut self, mount: &Mount, target: &Target) -> io::Result<()> {
        let device = |fd: &OwnedFd| rustix::fs::fstat(fd).map(|status| status.st_dev);
        if self.placeholders.iter().any(|placeholder| device(placeholder) == device(&target.fd)) {
            return Ok(());
        }
        let is_copied = match &self.known_names {
            Some(names) => names[self.placements.len()].is_some(),
            None => mount.is_kind("tmpfs") && mount.has("tmpcopyup") && !target.is_empty()?,
        };
        if is_copied {
            let kind = ExportKind::Volume { read_only: true, manner: None };
            self.exports.push((self.placements.len(), copy_tree(&target.fd, "", true)?, kind));
        }
        let placeholder = new_mount("tmpfs", Some(("mode", "755")))?;
        attach(&placeholder, target)?;
        self.placeholders.push(placeholder);
        Ok(())
    }

    /// Makes the rootfs the working directory, as `createContainer` hooks expect.
    pub fn visit(&self) -> Result<()> {
        rustix::process::fchdir(&self.root.dir).cannot("enter the rootfs")
    }

    /// Lends the view to the monitor under `name`, and makes it this process's root.
    /// Returns a placement for each of the plan's mounts, and what it has lent.
    pub fn enter(mut self, name: &str, monitor: &Monitor) -> Result<(Vec<Placement>, Vec<Loan>)> {
        let sealed = self.placeholders.iter().chain(self.read_only.then_some(&self.root.dir));
        for mount in sealed {
            sys::set_mount_attributes(mount.as_fd(), false, libc::MOUNT_ATTR_RDONLY, 0)
                .cannot("make the view read-only")?;
        }
        // The guest can have a node made for any device, which the monitor must then be unable to open.
        for tree in self.exports.iter().map(|(_, root, _)| root).chain([&self.root.dir]) {
            sys::set_mount_attributes(tree.as_fd(), true, libc::MOUNT_ATTR_NODEV, 0)
                .cannot("close the view's devices")?;
        }
        // A copy, which the host's /proc never becomes part of.
        let rootfs = copy_tree(&self.root.dir, "", true).cannot("copy the view")?;
        monitor.export(name.to_owned(), rootfs.as_fd(), ExportKind::Rootfs)?;
        let mut loans = vec![(name.to_owned(), rootfs, ExportKind::Rootfs)];
        for (index, root, kind) in self.exports.drain(..) {
            let name = match &self.known_names {
                Some(names) => names[index].clone(),
                None => Some(format!("{name}.{index}")),
            };
            let name =
                name.map(|name| monitor.export(name, root.as_fd(), kind.clone())).transpose()?;
            self.placements[index].export.clone_from(&name);
            loans.extend(name.map(|name| (name, root, kind)));
        }
        // `podman cp` and `podman top` need it. A rootless engine may not be allowed one.
        let proc = self.root.find(Path::new("/proc")).and_then(|target| {
            // From a volume that follows the host's mounts, the monitor can climb to it.
            let proc = new_mount("proc", None)?;
            sys::set_mount_attributes(proc.as_fd(), false, libc::MOUNT_ATTR_RDONLY, 0)?;
            attach(&proc, &target)
        });
        if let Err(error) = proc {
            log::debug(format_args!("the view has no /proc: {error}"));
        }
        self.visit()?;
        change_root().cannot("make the view the stand-in's root")?;
        Ok((self.placements, loans))
    }
}

/// `throughout` says whether being read-only extends to the mounts inside it.
fn bind(mount: &Mount, source: &Path, target: &Target, throughout: bool) -> io::Result<OwnedFd> {
    let tree = copy_tree(CWD, source, mount.has("rbind"))?;
    if mount.is_read_only() {
        sys::set_mount_attributes(tree.as_fd(), throughout, libc::MOUNT_ATTR_RDONLY, 0)?;
    }
    if mount.has("rprivate") || mount.has("private") {
        sys::set_mount_attributes(tree.as_fd(), mount.has("rprivate"), 0, libc::MS_PRIVATE)?;
    }
    attach(&tree, target)?;
    Ok(tree)
}

/// By `mount(2)`, because `fsconfig` takes no list of layers longer than 255 bytes.
fn overlay(mount: &Mount, target: &Target) -> io::Result<()> {
    let options = CString::new(mount.split_options().0.join(","))?;
    let flags = if mount.is_read_only() { MountFlags::RDONLY } else { MountFlags::empty() };
    let path = fd_path(&target.fd);
    Ok(mount::mount("overlay", path, "overlay", flags, options.as_c_str())?)
}

/// What to export for a volume, and the manner of its mount if other containers may share that.
///
/// They share a copy, which this container's later mounts are no part of. A volume that follows the
/// host's mounts has to be the mount in the view itself.
fn to_export(mount: &Mount, tree: OwnedFd) -> io::Result<(OwnedFd, Option<String>)> {
    if ["slave", "rslave", "shared", "rshared"].iter().any(|option| mount.has(option)) {
        return Ok((tree, None));
    }
    let manner = format!("{:?}", [mount.has("rbind"), mount.is_read_only(), mount.has("rro")]);
    Ok((copy_tree(tree, "", true)?, Some(manner)))
}

/// The guest sees a volume as one file system, so it binds these again to keep them writable.
fn writable_mounts_below(source: &Path) -> Result<Vec<PathBuf>> {
    // With the host's /proc, /sys and /dev inside, nothing stays writable.
    if ["/", "/dev", "/sys"].iter().any(|dir| source == Path::new(dir))
        || source.starts_with("/sys")
    {
        return Ok(Vec::new());
    }
    let mounts =
        mountinfo::read()?.into_iter().filter(|mount| mount.is_writable && mount.point != source);
    let below = mounts.filter_map(|mount| Some(mount.point.strip_prefix(source).ok()?.to_owned()));
    Ok(below
        .filter(|path| fs::symlink_metadata(source.join(path)).is_ok_and(|s| s.is_dir()))
        .collect())
}
