//! What the forks of plain bundles keep under `store_dir/forks`.
//!
//! A *layer* is a tree that never changes. A *branch* is one container's directory: it has a hard link
//! to the name of each layer that it needs, so a layer is in use while that has a second link. Nothing
//! here outlives a restart of the host, as no container does.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use pvisor_workspace::copies::remove_all;
use rustix::mount::{UnmountFlags, unmount};

use crate::Result;
use crate::error::Context;
use crate::id::random_name;
use crate::reboot::boot_id;

/// Where a child's overlay is mounted.
pub const ROOTFS: &str = "rootfs";
const LAYER: &str = "layer-";
const NAME: &str = "name";
/// In a branch that a container's record names.
const KEPT: &str = "kept";

pub struct Branch {
    pub dir: PathBuf,
    /// Until it is kept, this is all that keeps it from being swept away.
    _lock: Option<File>,
}

fn locked(dir: &Path) -> io::Result<File> {
    File::open(dir).and_then(|dir| dir.lock().map(|()| dir))
}

impl Branch {
    /// Their directory in `store_dir`.
    pub const ALL: &str = "forks";

    pub fn new(store_dir: &Path) -> Result<Self> {
        let (all, name) = (store_dir.join(Self::ALL), format!("{}-{}", boot_id()?, random_name()?));
        let make = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&all)?;
            let (dir, _turn) = (all.join(name), locked(&all)?);
            fs::create_dir(&dir)?;
            io::Result::Ok(Self { _lock: Some(locked(&dir)?), dir })
        };
        make().cannot(format_args!("make a directory in {all:?} (see `store_dir`)"))
    }

    pub fn at(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), _lock: None }
    }

    fn all(&self) -> &Path {
        self.dir.parent().unwrap_or(&self.dir)
    }

    pub fn keep(&self) -> Result<()> {
        fs::write(self.dir.join(KEPT), "").cannot(format_args!("write to {:?}", self.dir))
    }

    /// Makes an empty layer, which this branch holds as `hold`. Returns its tree.
    pub fn add_layer(&self, hold: &str) -> Result<PathBuf> {
        let name = format!("{LAYER}{}", random_name()?);
        let dir = self.all().join(&name);
        let make = || {
            let _turn = locked(self.all())?;
            fs::create_dir_all(dir.join("tree"))?;
            fs::write(dir.join(NAME), &name)?;
            fs::hard_link(dir.join(NAME), self.dir.join(hold))
        };
        make().map(|()| dir.join("tree")).cannot(format_args!("make {dir:?}"))
    }

    /// Holds as `hold` what `other` holds as `theirs`.
    pub fn share(&self, hold: &str, (other, theirs): (&Self, &str)) -> Result<()> {
        let path = self.dir.join(hold);
        fs::hard_link(other.dir.join(theirs), &path).cannot(format_args!("make {path:?}"))
    }

    /// Holds all that `other` holds by number, under the same numbers.
    pub fn share_stack(&self, other: &Self) -> Result<()> {
        let mut holds = (0..other.stack().len()).map(|number| number.to_string());
        holds.try_for_each(|hold| self.share(&hold, (other, &hold)))
    }

    /// The tree of the layer that it holds as `hold`, if there is one.
    pub fn layer(&self, hold: &str) -> Option<PathBuf> {
        Some(self.all().join(fs::read_to_string(self.dir.join(hold)).ok()?).join("tree"))
    }

    /// The layers that it holds by number, from the lowest.
    pub fn stack(&self) -> Vec<PathBuf> {
        (0..).map_while(|number: usize| self.layer(&number.to_string())).collect()
    }

    /// Also removes all that nothing needs any more.
    pub fn remove(&self) -> Result<()> {
        // Only the process that has made the container sees this mount.
        let _ = unmount(self.dir.join(ROOTFS), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        let boot = boot_id()?;
        let removed = match locked(self.all()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            turn => {
                turn.and_then(|_turn| remove_all(&self.dir).and_then(|()| sweep(self.all(), boot)))
            }
        };
        removed.cannot(format_args!("remove {:?}", self.dir))
    }

    pub fn sweep_earlier_boots(all: &Path) -> Result<()> {
        let boot = boot_id()?;
        let is_stale = |name: String| !name.starts_with(LAYER) && !name.starts_with(boot);
        if !names_in(all).is_ok_and(|mut names| names.any(is_stale)) {
            return Ok(());
        }
        locked(all).and_then(|_turn| sweep(all, boot)).cannot(format_args!("clear up {all:?}"))
    }
}

/// Those of layers and branches. Anything else there is not ours to remove.
fn names_in(dir: &Path) -> io::Result<impl Iterator<Item = String>> {
    const BOOT_ID: [usize; 5] = [8, 4, 4, 4, 12];
    let is_hex = |part: &str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_ours = move |name: &String| {
        name.rsplit_once('-').is_some_and(|(start, random)| {
            let is_boot =
                start.split('-').map(str::len).eq(BOOT_ID) && start.split('-').all(is_hex);
            (is_boot || LAYER.strip_suffix('-') == Some(start))
                && random.len() >= 8
                && is_hex(random)
        })
    };
    let names = fs::read_dir(dir)?.flatten().filter_map(|it| it.file_name().into_string().ok());
    Ok(names.filter(is_ours))
}

fn sweep(all: &Path, boot: &str) -> io::Result<()> {
    let (layers, branches): (Vec<_>, Vec<_>) = names_in(all)?.partition(|it| it.starts_with(LAYER));
    for name in branches {
        let dir = all.join(&name);
        let is_kept = name.starts_with(boot) && dir.join(KEPT).exists();
        if !is_kept && File::open(&dir)?.try_lock().is_ok() {
            remove_all(&dir)?;
        }
    }
    for dir in layers.iter().map(|name| all.join(name)) {
        if !fs::metadata(dir.join(NAME)).is_ok_and(|name| name.nlink() > 1) {
            remove_all(&dir)?;
        }
    }
    Ok(())
}
