//! The snapshots on disk, each a directory with its record.
//!
//! A *local* one has its changes in `fs`, as a layer of an overlay. A *lazy* one stands for all
//! layers of an image up to its own, which are mounted at `fs` once a container needs them.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::api::{Info, Labels, Mount, Timestamp, Usage};
use super::grpc::{Code, Status};
use crate::error::Context;
use crate::{Image, Result, files, server};

const RECORD: &str = "snapshot.json";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    View = 1,
    Active = 2,
    Committed = 3,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(skip)]
    pub dir: PathBuf,
    pub name: String,
    /// Empty if there is none.
    pub parent: String,
    pub kind: Kind,
    pub created: SystemTime,
    pub updated: SystemTime,
    pub labels: Labels,
    pub image: Option<Image>,
}

pub struct Snapshots {
    dir: PathBuf,
    all: BTreeMap<String, Snapshot>,
    last_number: u64,
}

impl Snapshot {
    pub fn fs(&self) -> PathBuf {
        self.dir.join("fs")
    }

    pub fn info(&self) -> Info {
        let stamp = |time: SystemTime| {
            let time = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            Timestamp { seconds: time.as_secs() as i64, nanos: time.subsec_nanos() as i32 }
        };
        let Self { name, parent, labels, .. } = self.clone();
        Info {
            name,
            parent,
            kind: self.kind as i32,
            created: stamp(self.created),
            updated: stamp(self.updated),
            labels,
        }
    }

    /// What is lazy is in the cache, which has a limit of its own.
    pub fn usage(&self) -> Usage {
        let (mut usage, mut seen) = (Usage::default(), HashSet::new());
        let mut left = Vec::from_iter(self.image.is_none().then(|| self.fs()));
        while let Some(path) = left.pop() {
            let Ok(metadata) = fs::symlink_metadata(&path) else { continue };
            if seen.insert(metadata.ino()) {
                (usage.size, usage.inodes) =
                    (usage.size + metadata.blocks() as i64 * 512, usage.inodes + 1);
            }
            if metadata.is_dir() {
                left.extend(
                    fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()),
                );
            }
        }
        usage
    }
}

impl Snapshots {
    pub fn load(dir: PathBuf) -> Result<Self> {
        files::make_dir(&dir)?;
        let (mut all, mut last_number) = (BTreeMap::new(), 0);
        for dir in files::list(&dir) {
            last_number = last_number
                .max(dir.file_name().and_then(|name| name.to_str()?.parse().ok()).unwrap_or(0));
            match files::read::<Snapshot>(&dir.join(RECORD))? {
                Some(snapshot) => {
                    _ = all.insert(snapshot.name.clone(), Snapshot { dir, ..snapshot })
                }
                // It was being made or removed.
                None => erase(&dir)?,
            }
        }
        Ok(Self { dir, all, last_number })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Snapshot> {
        self.all.values()
    }

    pub fn get(&self, name: &str) -> Result<&Snapshot, Status> {
        self.all
            .get(name)
            .ok_or_else(|| Status(Code::NotFound, format!("snapshot {name} does not exist")))
    }

    /// `name` and its ancestors, the nearest first.
    pub fn chain<'a>(&'a self, mut name: &'a str) -> Result<Vec<Snapshot>, Status> {
        let mut chain = Vec::new();
        while !name.is_empty() && chain.len() <= self.all.len() {
            let snapshot = self.get(name)?;
            chain.push(snapshot.clone());
            name = &snapshot.parent;
        }
        Ok(chain)
    }

    fn check_free(&self, name: &str) -> Result<(), Status> {
        match self.all.contains_key(name) {
            true => Err(Status(Code::AlreadyExists, format!("snapshot {name} exists already"))),
            false => Ok(()),
        }
    }

    pub fn create(
        &mut self,
        name: String,
        parent: String,
        kind: Kind,
        labels: Labels,
        image: Option<Image>,
    ) -> Result<Snapshot, Status> {
        self.check_free(&name)?;
        if !parent.is_empty() && self.get(&parent)?.kind != Kind::Committed {
            return Err(Status(
                Code::InvalidArgument,
                format!("the parent {parent} is not committed"),
            ));
        }
        self.last_number += 1;
        let (dir, now) = (self.dir.join(self.last_number.to_string()), SystemTime::now());
        let snapshot =
            Snapshot { dir, name, parent, kind, created: now, updated: now, labels, image };
        let make =
            |name| DirBuilder::new().recursive(true).mode(0o755).create(snapshot.dir.join(name));
        let made = ["fs", "work"]
            .into_iter()
            .try_for_each(make)
            .cannot(format_args!("make {:?}", snapshot.dir));
        made.and_then(|()| self.save(snapshot.clone()))
            .inspect_err(|_| _ = erase(&snapshot.dir))?;
        Ok(snapshot)
    }

    pub fn save(&mut self, snapshot: Snapshot) -> Result<()> {
        files::write(&snapshot.dir.join(RECORD), &snapshot)?;
        self.all.insert(snapshot.name.clone(), snapshot);
        Ok(())
    }

    pub fn commit(&mut self, key: &str, name: String, labels: Labels) -> Result<(), Status> {
        self.check_free(&name)?;
        let active = self.get(key)?.clone();
        if active.kind != Kind::Active {
            return Err(Status(Code::FailedPrecondition, format!("snapshot {key} is not active")));
        }
        self.save(Snapshot {
            name,
            labels,
            kind: Kind::Committed,
            updated: SystemTime::now(),
            ..active
        })?;
        self.all.remove(key);
        Ok(())
    }

    /// The caller then [`erase`]s its directory, which can take long.
    pub fn forget(&mut self, name: &str) -> Result<Snapshot, Status> {
        let record = self.get(name)?.dir.join(RECORD);
        if self.iter().any(|other| other.parent == name) {
            return Err(Status(Code::FailedPrecondition, format!("snapshot {name} has children")));
        }
        fs::remove_file(&record).cannot(format_args!("remove {record:?}"))?;
        Ok(self.all.remove(name).expect("it has been found"))
    }
}

pub fn erase(dir: &Path) -> Result<()> {
    server::unmount(&dir.join("fs"))?;
    fs::remove_dir_all(dir).cannot(format_args!("remove {dir:?}"))
}

/// The layers of an overlay for `chain`: nothing below a lazy snapshot counts.
pub fn layers(chain: &[Snapshot]) -> &[Snapshot] {
    &chain[..chain
        .iter()
        .position(|snapshot| snapshot.image.is_some())
        .map_or(chain.len(), |lazy| lazy + 1)]
}

pub fn mount(own: &Snapshot, lower: &[Snapshot]) -> Mount {
    let text = |path: PathBuf| path.display().to_string();
    let bind = |of: &Snapshot, access: &str| Mount {
        kind: "bind".into(),
        source: text(of.fs()),
        options: vec![access.into(), "rbind".into()],
    };
    let mut options = match (own.kind, lower) {
        (Kind::Active, []) => return bind(own, "rw"),
        (_, []) => return bind(own, "ro"),
        (Kind::Active, _) => vec![
            format!("workdir={}", text(own.dir.join("work"))),
            format!("upperdir={}", text(own.fs())),
        ],
        (_, [only]) => return bind(only, "ro"),
        _ => Vec::new(),
    };
    let lower: Vec<_> = lower.iter().map(|snapshot| text(snapshot.fs())).collect();
    options.extend(["index=off".into(), format!("lowerdir={}", lower.join(":"))]);
    Mount { kind: "overlay".into(), source: "overlay".into(), options }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_of_format_1_opens_and_one_without_a_record_is_erased() {
        let dir = tempfile::tempdir().unwrap();
        ["1", "2/fs"].iter().for_each(|name| fs::create_dir_all(dir.path().join(name)).unwrap());
        fs::write(
            dir.path().join("1").join(RECORD),
            include_str!("../../fixtures/snapshot-1.json"),
        )
        .unwrap();
        let mut snapshots = Snapshots::load(dir.path().into()).unwrap();
        assert_eq!(files::list(dir.path()).len(), 1);
        let lazy = snapshots.iter().next().unwrap().clone();
        assert!(lazy.kind == Kind::Committed && lazy.image.as_ref().is_some_and(Image::is_lazy));

        let own = snapshots
            .create("c".into(), lazy.name.clone(), Kind::Active, Labels::new(), None)
            .unwrap();
        let options = mount(&own, layers(&snapshots.chain(&own.parent).unwrap())).options;
        assert_eq!(options.last(), Some(&format!("lowerdir={}/1/fs", dir.path().display())));
        assert_eq!(snapshots.forget(&lazy.name).unwrap_err().0, Code::FailedPrecondition);
    }
}
