//! The trees that only one container writes to, as its stand-in sees them.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use pvisor_workspace::copies::{Files, Listing};
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fspick};

use super::Container;
use crate::error::Context;
use crate::mounting::Root;
use crate::snapshot::{Circumstances, Tree};
use crate::staged::OwnTree;
use crate::{Error, Result, mountinfo};

impl Container {
    fn stand_in_pid(&self) -> Result<i32> {
        Ok(self.record.stand_in.filter(|it| it.is_alive()).ok_or_else(|| self.not_running())?.pid)
    }

    fn view(&self) -> Result<Root> {
        let path = format!("/proc/{}/root", self.stand_in_pid()?);
        let dir = File::open(&path).cannot(format_args!("open the container's files at {path}"))?;
        Ok(Root { dir: dir.into(), owner: (None, None) })
    }

    fn own_trees(&self) -> &[OwnTree] {
        self.record.recipe.as_ref().map_or(&[], |recipe| &recipe.trees)
    }

    pub(crate) fn trees(&self) -> Result<Vec<Tree>> {
        if self.record.recipe.is_none() {
            return Ok(vec![("/".into(), Files::of(&self.view()?.dir, &self.record.rootfs)?)]);
        }
        let open = |OwnTree { path, dir, is_upper }: &OwnTree| {
            Ok((path.clone(), if *is_upper { Files::upper_at(dir) } else { Files::at(dir) }?))
        };
        self.own_trees().iter().map(open).collect()
    }

    /// Has a sandbox's overlays look at their upper directories again, once those have been changed
    /// behind them. No file may be open there: reconfiguring drops only the names that nothing holds.
    pub(super) fn refresh_overlays(&self) -> Result<()> {
        let view = self.view()?;
        self.own_trees().iter().filter(|tree| tree.is_upper).try_for_each(
            |OwnTree { path, .. }| {
                let refresh = || {
                    let top = if path == "/" { view.dir.try_clone()? } else { view.find(path)?.fd };
                    let flags = FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH;
                    std::io::Result::Ok(fsconfig_reconfigure(fspick(top, "", flags)?)?)
                };
                refresh().cannot(format_args!("refresh the overlay on {path:?}"))
            },
        )
    }

    /// The mounts of its view: those of its volumes and inside them, and the others.
    pub(crate) fn mounts(&self) -> Result<(Vec<mountinfo::Mount>, Vec<mountinfo::Mount>)> {
        let view = self.view()?;
        let is_own = |path: &PathBuf| self.own_trees().iter().any(|tree| tree.path == *path);
        let exported = self.record.wiring.iter().flat_map(|wiring| &wiring.exports);
        let volumes = exported.map(|(path, _)| path).filter(|path| !is_own(path));
        let volumes: Vec<_> =
            volumes.map(|it| view.find(it).map_or(it.clone(), |it| it.path)).collect();
        let is_shared = |mount: &mountinfo::Mount| {
            !is_own(&mount.point) && volumes.iter().any(|volume| mount.point.starts_with(volume))
        };
        Ok(mountinfo::of_process(self.stand_in_pid()?)?.into_iter().partition(is_shared))
    }

    /// Where its files end and other mounts begin.
    pub(super) fn mount_points(&self) -> Result<Vec<PathBuf>> {
        let (shared, own) = self.mounts()?;
        let is_top = |it: &&mountinfo::Mount| {
            !shared
                .iter()
                .any(|above| it.point != above.point && it.point.starts_with(&above.point))
        };
        Ok(shared.iter().filter(is_top).chain(&own).map(|mount| mount.point.clone()).collect())
    }

    /// A mount that came with the rootfs would be left out, and so is refused.
    pub(crate) fn list(&self, (_, files): &Tree) -> Result<Listing> {
        let (listing, view, config) = (files.list()?, self.view()?, self.dir.config()?);
        let listed = config.mounts.iter().map(|mount| mount.destination.as_path());
        let usual = listed.chain(["/proc", "/dev"].map(Path::new));
        let known: Vec<_> = usual.filter_map(|path| Some(view.find(path).ok()?.path)).collect();
        let stray = listing.mounts().find(|it| !known.contains(it));
        match stray {
            None => Ok(listing),
            Some(path) => Err(Error::Reported(format!(
                "cannot copy the files of container {}: {path:?} is a mount that its config.json \
                 does not list there; move it back, make it a volume, or unmount it",
                self.record.id
            ))),
        }
    }

    pub(super) fn circumstances(&self) -> Result<Circumstances> {
        /// Files get their times from a clock that lags.
        const LAG: i64 = 20_000_000;
        let created = humantime::parse_rfc3339(&self.record.created).unwrap_or(UNIX_EPOCH);
        let created = created.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i64;
        // What an earlier life has written is older too.
        let image_before = (!self.record.is_restored).then_some(created - LAG);
        let rootfs = self.record.rootfs.clone();
        Ok(Circumstances { image_before, rootfs, mount_points: self.mount_points()? })
    }

    /// Whether an engine has made it, and looks after its files and its network.
    pub(crate) fn is_managed(&self) -> bool {
        let is_engines = |name: &std::ffi::OsStr| name == "containerd" || name == "runtime-runc";
        self.record.is_shims
            || self.record.annotations.contains_key("io.container.manager")
            || self.dir.root().iter().any(is_engines)
    }
}
