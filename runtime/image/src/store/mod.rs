//! The images that this user has: what `pvisor image` does.

mod mounts;
mod private;

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use self::mounts::is_alive;
pub use self::private::Mounted;
use crate::cache::Cache;
use crate::content::Content;
use crate::layer::published;
use crate::registry::{Login, Registry};
use crate::{Config, Digest, Error, Image, Progress, Reference, Result, files};

pub struct Store {
    config: Config,
    cache: Cache,
}

#[derive(Serialize)]
pub struct Listed {
    pub reference: Reference,
    pub digest: Digest,
    pub formats: BTreeSet<&'static str>,
    /// In the registry.
    pub size: u64,
    /// The share of its content that the cache has, from 0 to 1.
    pub cached: f64,
    pub mount: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Collected {
    pub freed: u64,
    pub used: u64,
}

impl Store {
    pub fn open(config: Config) -> Result<Self> {
        Ok(Self { cache: config.cache()?, config })
    }

    fn record_path(&self, reference: &Reference) -> PathBuf {
        self.config.dir.join("names").join(Digest::of(reference.to_string()).hex())
    }

    fn resolve(&self, reference: &Reference) -> Result<(Registry, Image)> {
        let registry = Registry::new(&self.config, reference, Login::Engines);
        let image = Image::resolve(&registry, &self.config, reference, None)?;
        Ok((registry, image))
    }

    /// Fetches all that the name means now.
    pub fn pull(&self, reference: &Reference, progress: &dyn Progress) -> Result<Image> {
        let (registry, image) = self.resolve(reference)?;
        let (_, layers) = image.open(&registry, &self.cache, progress)?;
        files::write(&self.record_path(reference), &image)?;
        Content::new(registry.into(), self.cache.clone(), layers).pull(progress)?;
        Ok(image)
    }

    /// Returns how many layers it has indexed, and the name that they were pushed under.
    pub fn index(
        &self,
        reference: &Reference,
        push: bool,
        progress: &dyn Progress,
    ) -> Result<(usize, Option<String>)> {
        let (registry, image) = self.resolve(reference)?;
        let indexes = image.make_indexes(&registry, &self.cache, progress)?;
        image.open(&registry, &self.cache, progress)?;
        files::write(&self.record_path(reference), &image)?;
        if !push || indexes.is_empty() {
            return Ok((indexes.len(), None));
        }
        published::push(&registry, &image.manifest, &indexes)?;
        Ok((
            indexes.len(),
            Some(format!("{}:{}", reference.repository(), published::tag(image.digest()))),
        ))
    }

    /// Those that have a name, and those that have lost theirs to a newer one but are mounted.
    fn images(&self) -> Result<Vec<Image>> {
        let mut images = read_all(&self.config.dir.join("names"))?;
        for (_, image) in self.mounts()? {
            if !images.contains(&image) {
                images.push(image);
            }
        }
        images.sort_by_key(|image| image.reference.to_string());
        Ok(images)
    }

    pub fn list(&self) -> Result<Vec<Listed>> {
        let describe = |image: Image| {
            let size = image.layers.iter().map(|layer| layer.size).sum();
            let cached = image.layers.iter().map(|layer| {
                let Some(stored) = layer.cached(&self.cache) else { return 0.0 };
                let chunks = stored.index.chunks.iter();
                let lacking: u64 = chunks
                    .clone()
                    .filter(|chunk| !self.cache.has(&chunk.digest, chunk.len))
                    .map(|chunk| u64::from(chunk.len))
                    .sum();
                let all: u64 = chunks.map(|chunk| u64::from(chunk.len)).sum();
                layer.size as f64 * (1.0 - lacking as f64 / all.max(1) as f64)
            });
            Listed {
                digest: image.digest(),
                formats: image.layers.iter().map(|layer| layer.format()).collect(),
                size,
                cached: if size == 0 { 1.0 } else { cached.sum::<f64>() / size as f64 },
                mount: Some(self.mount_path(&image)).filter(|path| is_alive(path)),
                reference: image.reference,
            }
        };
        Ok(self.images()?.into_iter().map(describe).collect())
    }

    /// Forgets the images that are named, or with `all` every one that is not mounted. Then frees
    /// what no image needs.
    pub fn collect(&self, forget: &[Reference], all: bool) -> Result<Collected> {
        let mounts = self.mounts()?;
        let is_mounted = |name: &Reference| {
            mounts.iter().any(|(path, image)| image.reference == *name && is_alive(path))
        };
        let mut records: Vec<_> =
            if all { files::list(&self.config.dir.join("names")) } else { Vec::new() };
        records.retain(|path| {
            !mounts.iter().any(|(_, image)| {
                is_mounted(&image.reference) && self.record_path(&image.reference) == *path
            })
        });
        for name in forget {
            if is_mounted(name) {
                return Err(Error::Reported(format!(
                    "{name} is mounted; run `pvisor image umount` first"
                )));
            }
            records.push(
                Some(self.record_path(name))
                    .filter(|path| path.exists())
                    .ok_or(Error::Unknown(name.to_string()))?,
            );
        }
        records.iter().for_each(|path| _ = fs::remove_file(path));
        for (path, _) in &mounts {
            let _turn = self.take_turn(path)?;
            if !is_alive(path) {
                self.remove_mount(path)?;
            }
        }

        let mut wanted = HashSet::new();
        for image in [self.images()?, read_all(&self.config.held_dir())?].concat() {
            for layer in image.layers {
                wanted.extend(
                    [layer.key(), layer.scanned().key()].map(|key| self.cache.index_path(&key)),
                );
                let chunks =
                    layer.cached(&self.cache).into_iter().flat_map(|stored| stored.index.chunks);
                wanted.extend(chunks.map(|chunk| self.cache.chunk_path(&chunk.digest)));
            }
        }
        let (freed, used) = self.cache.collect(|path| wanted.contains(path))?;
        Ok(Collected { freed, used })
    }
}

fn read_all(dir: &Path) -> Result<Vec<Image>> {
    files::list(dir).iter().filter_map(|path| files::read(path).transpose()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Silent;
    use crate::trace::Trace;

    /// It has the second of its layer's two chunks.
    #[test]
    fn a_cache_of_format_1_opens_whole_without_its_registry() {
        let dir = tempfile::tempdir().unwrap();
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/cache-1");
        assert!(
            std::process::Command::new("cp")
                .args(["-rT", fixture])
                .arg(dir.path())
                .status()
                .unwrap()
                .success()
        );
        let store = Store::open(Config {
            dir: dir.path().into(),
            mount_dir: dir.path().join("run"),
            cache_size: 1 << 30,
            fill_after: None,
            registry_timeout: std::time::Duration::from_millis(1),
            insecure_registries: Vec::new(),
            trust_indexes: false,
            lazy_repositories: None,
        })
        .unwrap();
        assert_eq!(store.collect(&[], false).unwrap().freed, 0);
        let [image] = store.images().unwrap().try_into().unwrap();
        assert!(store.record_path(&image.reference).exists());
        assert_eq!((store.list().unwrap()[0].cached * 100.0).round(), 9.0);

        let registry = Registry::new(&store.config, &image.reference, Login::Engines);
        let (tree, layers) = image.open(&registry, &store.cache, &Silent).unwrap();
        let small = tree.find(b"d/small").unwrap();
        assert_eq!(Trace::new(store.config.trace_path(&image.reference)).load(&tree), [(small, 0)]);
        let text = tree.places[tree.find(b"d/text").unwrap()].start + 17 * 35_000;
        let content = Content::new(registry.into(), store.cache, layers);
        assert_eq!(content.read_local(0, text..text + 17).unwrap(), b"0123456789abcdef\n");
    }
}
