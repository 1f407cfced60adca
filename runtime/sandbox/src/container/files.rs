//! The trees that only one container writes to, as its stand-in sees them.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use pvisor_workspace::copies::{Files, Listing};

use super::Container;
use crate::error::Context;
use crate::mounting::Root;
use crate::snapshot::Tree;
use crate::{Error, Result};

impl Container {
    fn view(&self) -> Result<Root> {
        let stand_in = self.record.stand_in.filter(|it| it.is_alive());
        let path = format!("/proc/{}/root", stand_in.ok_or_else(|| self.not_running())?.pid);
        let dir = File::open(&path).cannot(format_args!("open the container's files at {path}"))?;
        Ok(Root { dir: dir.into(), owner: (None, None) })
    }

    pub(crate) fn trees(&self) -> Result<Vec<Tree>> {
        let (view, top) = (self.view()?, Path::new("/"));
        let Some(recipe) = &self.record.recipe else {
            return Ok(vec![(top.into(), Files::of(&view.dir, &self.record.rootfs)?)]);
        };
        let open = |(path, layers): &(PathBuf, Option<[PathBuf; 2]>)| {
            let files = match path == top {
                true => Files::of(&view.dir, top)?,
                false => {
                    Files::of(view.find(path).cannot(format_args!("find {path:?}"))?.fd, path)?
                }
            };
            match layers {
                Some([upper, lower]) => Ok((path.clone(), files.layered(upper, lower)?)),
                None => Ok((path.clone(), files)),
            }
        };
        recipe.trees.iter().map(open).collect()
    }

    /// A mount that came with the rootfs would be left out, and so is refused.
    pub(crate) fn list(&self, (_, files): &Tree) -> Result<Listing> {
        let (listing, view, config) = (files.list()?, self.view()?, self.dir.config()?);
        let listed = config.mounts.iter().map(|mount| mount.destination.as_path());
        let usual = listed.chain(["/proc", "/dev"].map(Path::new));
        let known: Vec<_> = usual.filter_map(|path| Some(view.find(path).ok()?.path)).collect();
        let stray = listing.mounts().find(|it| self.record.recipe.is_none() && !known.contains(it));
        match stray {
            None => Ok(listing),
            Some(path) => Err(Error::Reported(format!(
                "cannot copy the files of container {}: {path:?} is a mount that its config.json \
                 does not list there; make it a volume, or unmount it",
                self.record.id
            ))),
        }
    }

    /// A time before which it has changed no file, in nanoseconds since 1970.
    pub(super) fn began(&self) -> i64 {
        /// Files get their times from a clock that lags.
        const LAG: i64 = 20_000_000;
        let created = humantime::parse_rfc3339(&self.record.created).unwrap_or(UNIX_EPOCH);
        created.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as i64 - LAG
    }

    /// Whether an engine has made it, and looks after its files and its network.
    pub(crate) fn is_managed(&self) -> bool {
        let is_engines = |name: &std::ffi::OsStr| name == "containerd" || name == "runtime-runc";
        self.record.is_shims
            || self.record.annotations.contains_key("io.container.manager")
            || self.dir.root().iter().any(is_engines)
    }
}
