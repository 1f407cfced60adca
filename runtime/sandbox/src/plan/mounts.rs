//! Which side of the VM each mount comes from.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use rustix::fs::StatVfsMountFlags as Flags;

use super::devices::Devices;
use crate::error::Context;
use crate::{Error, Result, log, oci};

const MAX_MOUNTS: usize = 1024;

/// The options that say how to mount, as opposed to those that a file system interprets.
const PLAIN_OPTIONS: &str = "async atime bind defaults dev diratime dirsync exec mand noatime nodev \
    nodiratime noexec nomand norelatime nostrictatime nosuid nosymfollow private ratime rbind rdev rdiratime \
    relatime rexec rnoatime rnodev rnodiratime rnoexec rnorelatime rnostrictatime rnosuid \
    rnosymfollow ro rprivate rrelatime rro rrw rshared rslave rstrictatime rsuid rsymfollow \
    runbindable rw shared slave strictatime suid sync tmpcopyup unbindable";

pub fn known_options() -> Vec<&'static str> {
    PLAIN_OPTIONS.split(' ').collect()
}

#[derive(Clone, Debug)]
pub struct Mount {
    /// Absolute, inside the container.
    pub destination: PathBuf,
    pub options: Vec<String>,
    pub origin: Origin,
    /// Whether it is a volume that only this VM uses, and so is served as a rootfs is.
    pub is_private: bool,
}

#[derive(Clone, Debug)]
pub enum Origin {
    /// A host file or directory, served over virtio-fs.
    Volume { source: PathBuf, is_dir: bool },
    /// An overlay of host directories. It is mounted in the view, and is a volume from there on.
    Overlay,
    /// A file system that the guest makes.
    Guest { kind: String, source: String },
    /// A path of the guest, in place of the host's own kernel interface.
    GuestPath { path: PathBuf, is_dir: bool },
    /// An engine's tmpfs for `/dev/shm`. It becomes one in the guest, where memory can be shared.
    SharedMemory { identity: String, size: u64 },
}

impl Mount {
    fn in_guest(destination: &str, kind: &str, options: &str) -> Self {
        let origin = Origin::Guest { kind: kind.into(), source: kind.into() };
        Self {
            destination: destination.into(),
            options: options.split(',').map(Into::into).collect(),
            origin,
            is_private: false,
        }
    }

    /// As under runc, a bind without options of its own has those of the host's mount.
    fn inherit_flags(&mut self) {
        let Origin::Volume { source, .. } = &self.origin else { return };
        let (data, flags) = self.split_options();
        if !data.is_empty() {
            log::warn(format_args!(
                "the options {data:?} have no effect on the bind mount {:?}",
                self.destination
            ));
        }
        let is_neutral = |flag: &String| {
            ["bind", "private", "slave", "shared", "w"]
                .contains(&flag.strip_prefix('r').unwrap_or(flag))
        };
        let Some(host) = rustix::fs::statvfs(source).ok().filter(|_| flags.iter().all(is_neutral))
        else {
            return;
        };
        let kept = [
            (Flags::RDONLY, "ro"),
            (Flags::NOSUID, "nosuid"),
            (Flags::NODEV, "nodev"),
            (Flags::NOEXEC, "noexec"),
        ];
        self.options.extend(
            kept.iter()
                .filter(|(flag, _)| host.f_flag.contains(*flag))
                .map(|(_, name)| name.to_string()),
        );
    }

    pub fn has(&self, option: &str) -> bool {
        self.options.iter().any(|listed| listed == option)
    }

    pub fn is_read_only(&self) -> bool {
        let last = self.options.iter().rfind(|option| matches!(option.as_str(), "ro" | "rw"));
        last.is_some_and(|option| option == "ro") || self.has("rro")
    }

    pub fn is_dir(&self) -> bool {
        match self.origin {
            Origin::Volume { is_dir, .. } | Origin::GuestPath { is_dir, .. } => is_dir,
            _ => true,
        }
    }

    pub fn is_kind(&self, wanted: &str) -> bool {
        matches!(&self.origin, Origin::Guest { kind, .. } if kind == wanted)
    }

    /// Its options for the file system, such as `size=1m`, and those that say how to mount.
    pub fn split_options(&self) -> (Vec<String>, Vec<String>) {
        self.options.iter().cloned().partition(|option| !known_options().contains(&option.as_str()))
    }
}

pub fn classify(listed: &[oci::Mount], bundle: &Path, devices: &mut Devices) -> Result<Vec<Mount>> {
    if listed.len() > MAX_MOUNTS {
        return Err(Error::invalid(
            "mounts",
            format!("there are {}; the limit is {MAX_MOUNTS}", listed.len()),
        ));
    }
    let mut mounts: Vec<Mount> = Vec::new();
    for mount in listed {
        let destination = Path::new("/").join(&mount.destination);
        let field = format!("the mount on {destination:?}");
        let has = |option: &str| mount.options.iter().any(|listed| listed == option);
        if !destination.components().any(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::unsupported(field, "it would hide the rootfs", "use root.path"));
        }
        if has("idmap")
            || has("ridmap")
            || !mount.uid_mappings.is_empty()
            || !mount.gid_mappings.is_empty()
        {
            return Err(Error::unsupported(
                field,
                "virtio-fs cannot map ids",
                "chown the files instead",
            ));
        }
        // These are for the host's cgroup v1. A workload that may write to any gets the guest's v2.
        if destination.parent().is_some_and(|parent| parent.starts_with("/sys/fs/cgroup")) {
            let cgroups = mounts.iter_mut().filter(|mount| mount.is_kind("cgroup") && !has("ro"));
            cgroups.for_each(|cgroup| cgroup.options.retain(|option| option != "ro"));
            continue;
        }
        let origin = if mount.kind == "bind" || has("bind") || has("rbind") {
            bound(&bundle.join(&mount.source), &destination, &field, devices)?
        } else if mount.kind == "overlay" {
            Some(Origin::Overlay)
        } else {
            Some(made_in_guest(mount, field)?)
        };
        if matches!(origin, Some(Origin::Volume { .. })) && (has("shared") || has("rshared")) {
            log::warn(format_args!(
                "mounts made in the guest below {destination:?} will not reach the host"
            ));
        }
        mounts.extend(origin.map(|origin| Mount {
            destination,
            options: mount.options.clone(),
            origin,
            is_private: false,
        }));
    }
    mounts.iter_mut().for_each(Mount::inherit_flags);
    let is_on = |path: &'static str| move |mount: &Mount| mount.destination == Path::new(path);
    // Otherwise the guest's device nodes would be left in the rootfs.
    if !mounts.iter().any(is_on("/dev")) {
        mounts.insert(0, Mount::in_guest("/dev", "tmpfs", "nosuid,mode=755"));
    }
    // A bind of the host's /dev would have brought these with it.
    let binds_dev =
        listed.iter().any(|m| m.source == Path::new("/dev") && m.destination == m.source);
    if let Some(dev) = mounts.iter().rposition(is_on("/dev")).filter(|_| binds_dev) {
        let inside = [
            Mount::in_guest(
                "/dev/pts",
                "devpts",
                "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620",
            ),
            Mount::in_guest("/dev/shm", "tmpfs", "nosuid,nodev,mode=1777"),
            Mount::in_guest("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
        ];
        mounts.splice(dev + 1..dev + 1, inside);
    }
    Ok(mounts)
}

fn made_in_guest(mount: &oci::Mount, field: String) -> Result<Origin> {
    let kind = match mount.kind.as_str() {
        "cgroup2" => "cgroup",
        kind @ ("proc" | "sysfs" | "tmpfs" | "ramfs" | "devpts" | "mqueue" | "cgroup"
        | "binfmt_misc") => kind,
        other => {
            let field = format!("{field}, of type {other:?},");
            let reason = "the guest cannot reach its source";
            return Err(Error::unsupported(field, reason, "mount it on the host and bind that"));
        }
    };
    let source = Some(mount.source.to_string_lossy()).filter(|source| !source.is_empty());
    Ok(Origin::Guest { kind: kind.into(), source: source.map_or(kind.into(), Into::into) })
}

/// Returns nothing for a device, which is no mount in the guest.
fn bound(
    source: &Path,
    destination: &Path,
    field: &str,
    devices: &mut Devices,
) -> Result<Option<Origin>> {
    let action = format!("find {source:?}, the source of {field}");
    let source = fs::canonicalize(source).cannot(&action)?;
    let status = fs::metadata(&source).cannot(&action)?;
    let kind = status.file_type();
    if kind.is_block_device() || kind.is_char_device() {
        let id = (rustix::fs::major(status.rdev()), rustix::fs::minor(status.rdev()));
        // A file that is masked with /dev/null, for instance.
        if !destination.starts_with("/dev") && Devices::is_in_guest(kind.is_block_device(), id) {
            return Ok(Some(Origin::GuestPath { path: source, is_dir: false }));
        }
        return devices.add_bound(destination, kind.is_block_device(), id).map(|()| None);
    }

    let guest = |kind: &str| Origin::Guest { kind: kind.into(), source: kind.into() };
    let twin = match source.to_str() {
        Some("/proc") => Some(guest("proc")),
        Some("/sys") => Some(guest("sysfs")),
        Some("/sys/fs/cgroup") => Some(guest("cgroup")),
        Some("/dev/mqueue") => Some(guest("mqueue")),
        Some("/dev") => Some(Origin::Guest { kind: "tmpfs".into(), source: "tmpfs".into() }),
        _ => None,
    };
    // Rootless engines bind these in their usual places when they cannot mount new ones.
    if twin.is_some() && (source != destination || source == Path::new("/dev")) {
        log::warn(format_args!(
            "{field} does not show the host's {source:?}: the guest has its own"
        ));
    }
    if twin.is_none() && source.starts_with("/proc") {
        let reason = "a VM cannot see the host's /proc";
        return Err(Error::unsupported(
            field,
            reason,
            "copy the file out of /proc and bind the copy",
        ));
    }
    let origin = twin.or_else(|| {
        shared_memory(&source, &status).filter(|_| destination == Path::new("/dev/shm"))
    });
    Ok(Some(origin.unwrap_or(Origin::Volume { source, is_dir: status.is_dir() })))
}

/// Recognises an empty tmpfs that an engine has mounted for one container or pod.
fn shared_memory(source: &Path, status: &Metadata) -> Option<Origin> {
    let filesystem = rustix::fs::statfs(source).ok()?;
    let is_own_mount = fs::metadata(source.parent()?).ok()?.dev() != status.dev();
    let is_engines =
        filesystem.f_type == libc::TMPFS_MAGIC && is_own_mount && source != Path::new("/dev/shm");
    let size = filesystem.f_blocks * filesystem.f_bsize as u64;
    let is_empty = fs::read_dir(source).ok()?.next().is_none();
    (is_engines && is_empty)
        .then(|| Origin::SharedMemory { identity: format!("shm-{}", status.dev()), size })
}
