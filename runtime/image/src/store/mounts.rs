//! The mounts of `pvisor image mount`.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::{Store, read_all};
use crate::error::Context;
use crate::registry::{Login, Registry};
use crate::server::{self, Order};
use crate::{Digest, Error, Image, Progress, Reference, Result, files};

/// Whether it has a server, which holds a lock on its log. A user's mounts are in Podman's
/// namespace, and so cannot be seen from outside.
pub(super) fn is_alive(path: &Path) -> bool {
    File::open(path.with_extension("log"))
        .is_ok_and(|log| matches!(log.try_lock(), Err(TryLockError::WouldBlock)))
}

impl Store {
    /// Two names of an image get a mount each, since each has its own registry and its own indexes.
    pub(super) fn mount_path(&self, image: &Image) -> PathBuf {
        let all = serde_json::to_vec(&(image, self.config.dir.to_string_lossy()))
            .expect("it has nothing that can fail");
        self.config.mount_dir.join(&Digest::of(all).hex()[..24])
    }

    fn mount_record(&self, path: &Path) -> PathBuf {
        self.config.dir.join("mounts").join(path.file_name().expect("it is one of `mount_path`"))
    }

    /// Without `refresh`, a name that is known means what it meant, and the registry is not asked.
    pub fn mount(
        &self,
        reference: &Reference,
        refresh: bool,
        progress: &dyn Progress,
    ) -> Result<PathBuf> {
        let (registry, image, is_new) = self.look_up(reference, refresh)?;
        let path = self.mount_path(&image);
        let _turn = self.take_turn(&path)?;
        if !server::is_serving(&path) {
            // The server would do this too, but has nowhere to show its progress.
            image.fetch_indexes(&registry, &self.cache, progress)?;
            let was_alive = is_alive(&path);
            let started = self.start_server(image.clone(), &path, is_new);
            if started.is_err() && !was_alive {
                let _ = self.remove_mount(&path);
            }
            started?;
        }
        if is_new {
            files::write(&self.record_path(reference), &image)?;
        }
        Ok(path)
    }

    /// Also tells whether the registry has been asked.
    pub(super) fn look_up(
        &self,
        name: &Reference,
        refresh: bool,
    ) -> Result<(Registry, Image, bool)> {
        match if refresh { None } else { files::read(&self.record_path(name))? } {
            Some(image) => {
                Ok((Registry::new(&self.config, name, Login::Engines).known(), image, false))
            }
            None => self.resolve(name).map(|(registry, image)| (registry, image, true)),
        }
    }

    /// Keeps other commands from mounting or unmounting at `path`.
    pub(super) fn take_turn(&self, path: &Path) -> Result<File> {
        files::make_dir(&self.config.mount_dir)?;
        files::exclusive(&path.with_extension("lock"))
    }

    fn start_server(&self, image: Image, path: &Path, is_cold: bool) -> Result<()> {
        server::unmount(path)?;
        files::make_dir(path)?;
        files::write(&self.mount_record(path), &image)?;
        let log = path.with_extension("log");
        let log = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .read(true)
            .open(&log)
            .and_then(|file| file.lock_shared().map(|()| file))
            .cannot(format_args!("open {log:?}"))?;
        Order {
            config: self.config.clone(),
            image,
            login: Login::Engines,
            path: path.into(),
            is_cold,
        }
        .place(log.into())
    }

    /// With those whose server has died, as all do at a reboot. A name has several if it has moved meanwhile.
    pub(super) fn mounts(&self) -> Result<Vec<(PathBuf, Image)>> {
        let images = read_all(&self.config.dir.join("mounts"))?;
        Ok(images.into_iter().map(|image| (self.mount_path(&image), image)).collect())
    }

    /// The lock stays, since another command may be waiting for it.
    pub(super) fn remove_mount(&self, path: &Path) -> Result<()> {
        server::unmount(path)?;
        let _ = fs::remove_dir(path);
        [path.with_extension("log"), self.mount_record(path)]
            .iter()
            .for_each(|path| _ = fs::remove_file(path));
        Ok(())
    }

    /// Takes a name, a path that `mount` has printed, or nothing for all.
    pub fn unmount(&self, which: Option<&str>) -> Result<()> {
        let mut mounts = self.mounts()?;
        if let Some(which) = which {
            let reference =
                (!which.starts_with('/')).then(|| which.parse::<Reference>()).transpose()?;
            mounts.retain(|(path, image)| {
                path == Path::new(which) || Some(&image.reference) == reference.as_ref()
            });
            if mounts.is_empty() {
                return Err(Error::Reported(format!(
                    "{which:?} is not mounted; `pvisor image ls` shows what is"
                )));
            }
        }
        mounts.iter().try_for_each(|(path, _)| {
            self.take_turn(path).and_then(|_turn| self.remove_mount(path))
        })
    }
}
