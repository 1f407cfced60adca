//! Stages on disk, one directory for each.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::copies::Files;
use crate::ledger::Ledger;
use crate::tree::{self, Tree};
use crate::{Changes, Context, Error, Name, Result, Version, stored};

const LEDGER: &str = "stage.json";
const SCRATCH: &str = "run";
/// In a fork of a stage, until its run begins.
const UNBORN: &str = "unborn";
const REMEDY: &str = "its changed files are in `upper` beside it, and `pvisor drop` removes it";

/// The directory that holds a user's stages and records.
pub struct Stages {
    dir: PathBuf,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// It is locked for as long as this lives.
pub struct Stage {
    pub(crate) name: String,
    dir: PathBuf,
    pub(crate) ledger: Ledger,
    _lock: File,
}

#[derive(Serialize)]
pub struct Summary {
    pub name: String,
    /// Both are absent if the stage cannot be read.
    pub workspace: Option<PathBuf>,
    /// As of the last command that used it.
    pub changes: Option<usize>,
    pub record: Option<PathBuf>,
    pub is_running: bool,
}

fn make_private(dir: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).cannot(format_args!("create {dir:?}"))
}

impl Stages {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir }
    }

    fn dir_of(&self, name: &str) -> PathBuf {
        self.dir.join("stages").join(name)
    }

    pub fn scratch_of(&self, name: &str) -> PathBuf {
        self.dir_of(name).join(SCRATCH)
    }

    /// A path that no other run has.
    pub fn new_record_path(&self, name: &str) -> Result<PathBuf> {
        let dir = self.dir.join("records");
        make_private(&dir)?;
        Ok(dir.join(format!("{name}-{}.json", tree::now() / 1000)))
    }

    fn names(&self) -> Result<Vec<String>> {
        let dir = self.dir.join("stages");
        let entries = match fs::read_dir(&dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.cannot(format_args!("list the stages in {dir:?}"))?,
        };
        let mut names: Vec<_> =
            entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
        names.sort();
        Ok(names)
    }

    /// The name that is `prefix`, or else the only one that begins with it.
    pub fn find(&self, prefix: &str) -> Result<String> {
        let mut names = self.names()?;
        names.retain(|name| name.starts_with(prefix));
        match &names[..] {
            [] => Err(Error::Unknown { name: prefix.into() }),
            [first, second, ..] if first != prefix => Err(Error::Refused(format!(
                "{prefix} could be the stage {first} or {second}; type more of it"
            ))),
            [first, ..] => Ok(first.clone()),
        }
    }

    pub fn list(&self) -> Result<Vec<Summary>> {
        let describe = |name: String| {
            let ledger = stored::read::<Ledger>(&self.dir_of(&name).join(LEDGER), REMEDY).ok();
            Summary {
                is_running: matches!(self.lock(&name, Access::Read), Err(Error::InUse { .. })),
                changes: ledger.as_ref().map(|ledger| Changes::of(ledger).listed().count()),
                record: ledger.as_ref().and_then(|ledger| ledger.record.clone()),
                workspace: ledger.map(|ledger| ledger.workspace),
                name,
            }
        };
        Ok(self.names()?.into_iter().map(describe).collect())
    }

    fn lock(&self, name: &str, access: Access) -> Result<File> {
        let (dir, unknown) = (self.dir_of(name), || Error::Unknown { name: name.into() });
        let lock = match File::open(&dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(unknown()),
            opened => opened.cannot(format_args!("open {dir:?}"))?,
        };
        match if access == Access::Read { lock.try_lock_shared() } else { lock.try_lock() } {
            Err(TryLockError::WouldBlock) => Err(Error::InUse { name: name.into() }),
            Err(TryLockError::Error(error)) => Err(error).cannot(format_args!("lock {dir:?}")),
            Ok(()) if lock.metadata().is_ok_and(|status| status.nlink() == 0) => Err(unknown()),
            Ok(()) => Ok(lock),
        }
    }

    /// A stage that exists, brought up to date.
    pub fn open(&self, name: &str, access: Access) -> Result<Stage> {
        self.load(name, self.lock(name, access)?)
    }

    fn load(&self, name: &str, lock: File) -> Result<Stage> {
        let dir = self.dir_of(name);
        let ledger = stored::read(&dir.join(LEDGER), REMEDY)?;
        let mut stage = Stage { name: name.into(), dir, ledger, _lock: lock };
        // On a full disk a stage can still be reviewed and applied, which is how to empty it.
        stage.refresh().map(|is_changed| drop(is_changed.then(|| stage.save())))?;
        Ok(stage)
    }

    /// The stage of that name, or else a new one for what `workspace` returns.
    pub fn open_or_make(
        &self,
        name: &str,
        workspace: impl FnOnce() -> Result<PathBuf>,
    ) -> Result<Stage> {
        let dir = self.dir_of(name);
        make_private(&dir)?;
        let lock = self.lock(name, Access::Write)?;
        if dir.join(LEDGER).exists() {
            return self.load(name, lock);
        }
        let made = workspace().and_then(|workspace| {
            lay_out(&dir, &workspace).cannot(format_args!(
                "make a stage in {dir:?} (`stage_dir` needs a local disk with extended attributes)"
            ))?;
            let ledger = Ledger::new(workspace);
            stored::write(&dir.join(LEDGER), &ledger, false).map(|()| ledger)
        });
        let ledger = made.inspect_err(|_| drop(erase(&dir)))?;
        Ok(Stage { name: name.into(), dir, ledger, _lock: lock })
    }

    /// A new stage in the middle of the run that `parent` is in, which must be still. `inside` names
    /// the directories of that run's scratch that are copied too.
    pub fn fork(&self, parent: &str, name: &str, inside: &[&str]) -> Result<Stage> {
        let (from, dir) = (self.dir_of(parent), self.dir_of(name));
        // What a fork that was killed has left.
        for name in self.names()?.iter().filter(|name| self.dir_of(name).join(UNBORN).exists()) {
            let _ = self.remove(name, || ());
        }
        match DirBuilder::new().mode(0o700).create(&dir) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let remedy = "drop it, or choose another name";
                return Err(Error::Refused(format!("there is a stage {name} already; {remedy}")));
            }
            made => made.cannot(format_args!("create {dir:?}"))?,
        }
        let lock = self.lock(name, Access::Write)?;
        let copy = || {
            fs::write(dir.join(UNBORN), "").cannot(format_args!("write to {dir:?}"))?;
            let ledger: Ledger = stored::read(&from.join(LEDGER), REMEDY)?;
            let inside = inside.iter().map(|part| Path::new(SCRATCH).join(part));
            for part in ["upper", "home"].map(PathBuf::from).into_iter().chain(inside) {
                let files = Files::upper_at(&from.join(&part))?;
                make_private(&dir.join(&part))?;
                files.copy(&files.list()?, &dir.join(part))?;
            }
            stored::write(&dir.join(LEDGER), &ledger, false).map(|()| ledger)
        };
        let ledger = copy().inspect_err(|_| drop(erase(&dir)))?;
        Ok(Stage { name: name.into(), dir, ledger, _lock: lock })
    }

    /// Removes even a stage that cannot be read. `first` runs once it is ours.
    pub fn remove(&self, name: &str, first: impl FnOnce()) -> Result<()> {
        let (_lock, dir) = (self.lock(name, Access::Write)?, self.dir_of(name));
        first();
        if let Ok(ledger) = stored::read::<Ledger>(&dir.join(LEDGER), REMEDY)
            && let Ok(host) = Tree::at(&ledger.workspace)
        {
            let _ = host.remove(&crate::apply::drafts_of(name));
        }
        erase(&dir).cannot(format_args!("remove {dir:?}"))
    }
}

fn empty(dir: &Path) -> io::Result<()> {
    let tree = Tree::at(dir)?;
    // Without it, what a crash leaves of the rest is no stage.
    tree.remove(&Name(LEDGER.into()))?;
    tree.list(&Name::default())?.into_iter().try_for_each(|name| tree.remove(&Name(name)))
}

fn erase(dir: &Path) -> io::Result<()> {
    empty(dir).and_then(|()| fs::remove_dir(dir))
}

fn lay_out(dir: &Path, workspace: &Path) -> io::Result<()> {
    empty(dir)?;
    rustix::fs::setxattr(dir, "user.pvisor.stage", b"", rustix::fs::XattrFlags::empty())?;
    DirBuilder::new().mode(0o700).create(dir.join("home"))?;
    // An overlay's root shows the upper directory's owner and mode.
    let (upper, model) = (dir.join("upper"), fs::metadata(workspace)?);
    fs::create_dir(&upper)?;
    let _ = std::os::unix::fs::chown(&upper, Some(model.uid()), Some(model.gid()));
    fs::set_permissions(upper, fs::Permissions::from_mode(model.mode()))
}

impl Stage {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn workspace(&self) -> &Path {
        &self.ledger.workspace
    }

    pub fn last_record(&self) -> Option<&Path> {
        self.ledger.record.as_deref()
    }

    /// For a run that never started.
    pub fn set_last_record(&mut self, record: Option<PathBuf>) {
        self.ledger.record = record;
    }

    /// The overlay's upper layer.
    pub fn upper(&self) -> PathBuf {
        self.dir.join("upper")
    }

    /// The sandbox's home directory, which lasts as long as the stage.
    pub fn home(&self) -> PathBuf {
        self.dir.join("home")
    }

    /// Empty when a run begins, and removed when it ends.
    pub fn scratch(&self) -> PathBuf {
        self.dir.join(SCRATCH)
    }

    /// Directories in which something is left out of every change, because its path is too long.
    pub fn too_deep(&self) -> impl Iterator<Item = &Name> {
        self.ledger.too_deep.iter()
    }

    /// Whether either side has a file or a directory that its owner would first have to open up.
    pub fn has_closed_files(&self) -> bool {
        let versions =
            self.ledger.entries.values().flat_map(|it| [&it.host.version, &it.staged.version]);
        versions.into_iter().any(|version| match version {
            Version::File { mode, .. } => mode & 0o400 == 0,
            Version::Directory { mode } => mode & 0o700 != 0o700,
            _ => false,
        })
    }

    /// Those at or below `paths`, which start at the workspace. Without any path, all.
    pub fn changes(&self, paths: &[OsString]) -> Result<Changes> {
        Changes::of(&self.ledger).select(self.workspace(), paths)
    }

    /// Call it before anything can read the workspace. Returns the time from which a change on the
    /// host is one that the run may have missed, in nanoseconds since 1970.
    pub fn begin(&mut self, record: PathBuf) -> Result<i64> {
        self.ledger.prune(&self.trees()?.1)?;
        self.clear_scratch()?;
        make_private(&self.scratch())?;
        (self.ledger.since, self.ledger.is_settled) = (tree::now(), false);
        self.ledger.record = Some(record);
        self.save().map(|()| self.ledger.since)
    }

    /// In place of [`Stage::begin`], for one that [`Stages::fork`] has made.
    pub fn go_on(&mut self, record: PathBuf) -> Result<i64> {
        self.ledger.record = Some(record);
        fs::remove_file(self.dir.join(UNBORN)).cannot(format_args!("write to {:?}", self.dir))?;
        self.save().map(|()| self.ledger.since)
    }

    /// Call it when nothing of the run is left. After a crash, the next to open the stage makes up for it.
    pub fn end(&mut self) -> Result<()> {
        self.clear_scratch()?;
        self.refresh()?;
        self.save()
    }

    pub fn remove(self) -> Result<()> {
        erase(&self.dir).cannot(format_args!("remove {:?}", self.dir))
    }

    fn clear_scratch(&self) -> Result<()> {
        let removed = Tree::at(&self.dir).and_then(|dir| dir.remove(&Name(SCRATCH.into())));
        removed.cannot(format_args!("remove {:?}", self.scratch()))
    }

    /// The workspace, and the upper layer.
    pub(crate) fn trees(&self) -> Result<(Tree, Tree)> {
        let (name, workspace, upper) = (&self.name, self.workspace(), self.upper());
        let host = Tree::at(workspace).map_err(|error| {
            let cause = pvisor_protocol::describe(&error);
            let problem =
                format!("{cause}; put the workspace of {name} back there, or drop the stage");
            Error::File { path: workspace.into(), problem }
        });
        Ok((host?, Tree::at(&upper).cannot(format_args!("open {upper:?}"))?))
    }

    /// Returns whether the ledger has changed.
    fn refresh(&mut self) -> Result<bool> {
        let (host, upper) = self.trees()?;
        let ledger = self.ledger.refreshed(&host, &upper)?;
        Ok(std::mem::replace(&mut self.ledger, ledger) != self.ledger)
    }

    pub(crate) fn save(&self) -> Result<()> {
        stored::write(&self.dir.join(LEDGER), &self.ledger, false)
    }
}
