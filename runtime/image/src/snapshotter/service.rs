//! containerd's calls.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;
use std::time::SystemTime;

use bytes::Bytes;

use super::api::{CommitRequest, Infos, Mounts, PrepareRequest, UpdateRequest};
use super::grpc::{Code, Status, decode, encode};
use super::lazy::{Decisions, TARGET};
use super::secrets::{Offer, Secrets};
use super::snapshots::{self, Kind, Snapshot, Snapshots};
use crate::error::Context;
use crate::server::{self, Order};
use crate::{Config, Digest, Result, files, lock};

pub struct Service {
    config: Config,
    pub secrets: Secrets,
    snapshots: Mutex<Snapshots>,
    decisions: Decisions,
}

impl Service {
    pub fn new(config: Config, dir: &Path) -> Result<Self> {
        let snapshots = Snapshots::load(dir.join("snapshots"))?;
        let secrets = Secrets::new(dir.join("secrets"));
        let service = Self {
            config,
            secrets,
            snapshots: Mutex::new(snapshots),
            decisions: Decisions::default(),
        };
        lock(&service.snapshots).iter().try_for_each(|snapshot| service.hold(snapshot))?;
        Ok(service)
    }

    pub fn call(&self, method: &str, body: &[u8]) -> Result<Vec<Bytes>, Status> {
        let named = || {
            Ok::<_, Status>(
                lock(&self.snapshots).get(&decode::<PrepareRequest>(body)?.key)?.clone(),
            )
        };
        Ok(vec![match method {
            "Prepare" => encode(&self.prepare(decode(body)?, Kind::Active)?),
            "View" => encode(&self.prepare(decode(body)?, Kind::View)?),
            "Mounts" => encode(&self.mounts(&named()?)?),
            "Commit" => encode(&self.commit(decode(body)?)?),
            "Remove" => encode(&self.remove(&named()?.name)?),
            "Stat" => encode(&Infos { infos: vec![named()?.info()] }),
            "Update" => encode(&self.update(decode(body)?)?),
            "Usage" => encode(&named()?.usage()),
            "Cleanup" => encode(&()),
            // containerd applies its filters again to what it gets.
            "List" => {
                let one = |snapshot: &Snapshot| encode(&Infos { infos: vec![snapshot.info()] });
                return Ok(lock(&self.snapshots).iter().map(one).collect());
            }
            _ => return Err(Status(Code::Unimplemented, format!("there is no method {method}"))),
        }])
    }

    fn prepare(
        &self,
        PrepareRequest { key, parent, labels }: PrepareRequest,
        kind: Kind,
    ) -> Result<Mounts, Status> {
        let depth = lock(&self.snapshots).chain(&parent)?.len() + 1;
        if let Some(target) = labels.get(TARGET).cloned()
            && let Some(image) = self.decisions.image(&self.config, &self.secrets, &labels, depth)
        {
            let snapshots = &mut *lock(&self.snapshots);
            let is_twin = |other: &Snapshot| {
                other.kind == Kind::Committed
                    && other.parent == parent
                    && other.labels.get(TARGET) == Some(&target)
            };
            if !snapshots.iter().any(is_twin) {
                self.hold(&snapshots.create(key, parent, Kind::Committed, labels, Some(image))?)?;
            }
            // On this answer containerd looks for the target, and skips the layer.
            return Err(Status(Code::AlreadyExists, format!("snapshot {target} is read lazily")));
        }

        let snapshot = lock(&self.snapshots).create(key, parent, kind, labels, None)?;
        let mounts =
            self.mounts(&snapshot).and_then(|mounts| self.inherit_root(&snapshot).map(|()| mounts));
        mounts.inspect_err(|_| _ = self.remove(&snapshot.name))
    }

    /// An overlay's root is its top layer's.
    fn inherit_root(&self, snapshot: &Snapshot) -> Result<(), Status> {
        let Ok(parent) = lock(&self.snapshots).get(&snapshot.parent).map(Snapshot::fs) else {
            return Ok(());
        };
        let own = snapshot.fs();
        let inherit =
            |root: fs::Metadata| std::os::unix::fs::chown(&own, Some(root.uid()), Some(root.gid()));
        Ok(fs::metadata(parent).and_then(inherit).cannot(format_args!("give {own:?} its owner"))?)
    }

    fn mounts(&self, snapshot: &Snapshot) -> Result<Mounts, Status> {
        if snapshot.kind == Kind::Committed {
            return Err(Status(
                Code::FailedPrecondition,
                format!("snapshot {} is committed", snapshot.name),
            ));
        }
        let chain = lock(&self.snapshots).chain(&snapshot.parent)?;
        let lower = snapshots::layers(&chain);
        if let Some(lazy @ Snapshot { image: Some(image), .. }) = lower.last() {
            let (path, _turn) = (lazy.fs(), files::exclusive(&lazy.dir.join("lock"))?);
            if !server::is_serving(&path) {
                let (config, login) =
                    (self.config.clone(), self.secrets.for_reads(&image.reference));
                Order { config, image: image.clone(), login, path, is_cold: true }
                    .place(Stdio::inherit())?;
            }
        }
        Ok(Mounts { mounts: vec![snapshots::mount(snapshot, lower)] })
    }

    fn commit(&self, CommitRequest { name, key, labels }: CommitRequest) -> Result<(), Status> {
        lock(&self.snapshots).commit(&key, name, labels)
    }

    fn remove(&self, name: &str) -> Result<(), Status> {
        let mut snapshots = lock(&self.snapshots);
        let snapshot = snapshots.forget(name)?;
        if snapshot.image.is_some() {
            let _ = fs::remove_file(self.held_path(&snapshot));
            self.secrets.keep_only(
                snapshots.iter().filter_map(|other| Some(&other.image.as_ref()?.reference)),
            );
        }
        drop(snapshots);
        Ok(snapshots::erase(&snapshot.dir)?)
    }

    fn update(&self, UpdateRequest { info, mask }: UpdateRequest) -> Result<Infos, Status> {
        let snapshots = &mut *lock(&self.snapshots);
        let mut snapshot =
            Snapshot { updated: SystemTime::now(), ..snapshots.get(&info.name)?.clone() };
        for path in
            mask.paths.iter().map(String::as_str).chain(mask.paths.is_empty().then_some("labels"))
        {
            match path.strip_prefix("labels.").map(|key| (key, info.labels.get(key))) {
                Some((key, Some(value))) if !value.is_empty() => {
                    _ = snapshot.labels.insert(key.into(), value.clone())
                }
                Some((key, _)) => _ = snapshot.labels.remove(key),
                None if path == "labels" => snapshot.labels.clone_from(&info.labels),
                None => {
                    return Err(Status(Code::InvalidArgument, format!("{path} cannot be changed")));
                }
            }
        }
        let infos = vec![snapshot.info()];
        snapshots.save(snapshot)?;
        Ok(Infos { infos })
    }

    /// A pull has succeeded. Its secret is kept only if a lazy image may need it.
    pub fn note_pull(&self, offer: &Offer) -> Result<()> {
        let repository = offer.reference().repository();
        let snapshots = lock(&self.snapshots);
        let mut images = snapshots.iter().filter_map(|snapshot| snapshot.image.as_ref());
        if images.any(|image| image.reference.repository() == repository) {
            offer.accept()
        } else {
            Ok(())
        }
    }

    fn held_path(&self, snapshot: &Snapshot) -> PathBuf {
        self.config.held_dir().join(Digest::of(snapshot.dir.as_os_str().as_encoded_bytes()).hex())
    }

    fn hold(&self, snapshot: &Snapshot) -> Result<()> {
        let path = self.held_path(snapshot);
        snapshot
            .image
            .as_ref()
            .filter(|_| !path.exists())
            .map_or(Ok(()), |image| files::write(&path, image))
    }
}
