//! An image as the registry has described it, and the opening of its layers.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::error::despite_damage;
use crate::layer::index::Codec;
use crate::layer::{Layer, Source, Stored, published};
use crate::reference::Version;
use crate::registry::Registry;
use crate::registry::manifest::Descriptor;
use crate::tree::{Merger, Tree};
use crate::{Config, Digest, Error, Progress, Reference, Result, in_parallel, limits};

/// How many layers are fetched at once.
const CONNECTIONS: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub reference: Reference,
    pub(crate) manifest: Descriptor,
    pub(crate) config: Descriptor,
    pub(crate) layers: Vec<Layer>,
}

impl Image {
    /// `manifest` is what the reference is known to mean, if anything.
    pub(crate) fn resolve(
        registry: &Registry,
        config: &Config,
        reference: &Reference,
        manifest: Option<Digest>,
    ) -> Result<Self> {
        let found =
            registry.manifest(&manifest.map_or(reference.version.clone(), Version::Digest))?;
        if found.layers.len() > limits::LAYERS {
            return Err(Error::refused(
                "the image",
                format_args!("it has over {} layers", limits::LAYERS),
            ));
        }
        let mut layers = found.layers.iter().map(Layer::new).collect::<Result<Vec<_>>>()?;
        // Whoever names a digest does not take the registry's word, and the digest covers no published index.
        let may_look = matches!(reference.version, Version::Tag(_)) || config.trust_indexes;
        if may_look && layers.iter().any(|layer| layer.source == Source::Scan) {
            published::find(registry, found.own.digest, &mut layers)?;
        }
        Ok(Self { reference: reference.clone(), manifest: found.own, config: found.config, layers })
    }

    /// That of the manifest for this platform.
    pub fn digest(&self) -> Digest {
        self.manifest.digest
    }

    pub(crate) fn is_lazy(&self) -> bool {
        self.layers.iter().any(|layer| layer.source != Source::Scan)
    }

    /// Puts each layer's index into the cache.
    pub(crate) fn fetch_indexes(
        &self,
        registry: &Registry,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut layers = self.distinct_layers();
        layers.retain(|layer| {
            [layer.key(), layer.scanned().key()].iter().all(|key| !cache.index_path(key).exists())
        });
        let budget = Budget::default();
        let fetch = |layer: &&Layer| budget.index(layer, registry, cache, progress).map(drop);
        in_parallel(&layers, CONNECTIONS, fetch).map(drop)
    }

    /// A layer can be in an image twice, and is then fetched once. The largest come first.
    fn distinct_layers(&self) -> Vec<&Layer> {
        let by_size = self.layers.iter().map(|layer| ((Reverse(layer.size), layer.key()), layer));
        by_size.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Gets each layer's index, and merges their entries, which it takes out of them.
    pub(crate) fn open(
        &self,
        registry: &Registry,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<(Tree, Vec<(Layer, Stored)>)> {
        let budget = Budget::default();
        let index = |layer: &Layer| budget.index(layer, registry, cache, progress);
        let fetch = |layer: &&Layer| Ok((layer.key(), index(layer)?));
        let fetched = in_parallel(&self.distinct_layers(), CONNECTIONS, fetch)?;
        let mut fetched: BTreeMap<_, _> = fetched.into_iter().collect();

        let (mut merger, mut opened) = (Merger::new(), Vec::new());
        for layer in &self.layers {
            let mut stored = fetched.remove(&layer.key()).map_or_else(|| index(layer), Ok)?;
            let entries = std::mem::take(&mut stored.index.entries);
            merger.add_layer(&entries).map_err(|problem| Error::refused(layer, problem))?;
            opened.push((layer.clone(), stored));
        }
        Ok((merger.finish(), opened))
    }

    /// Indexes the layers that have no table of their own, and can be entered in the middle.
    pub(crate) fn make_indexes(
        &self,
        registry: &Registry,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Vec<(Layer, Stored)>> {
        let mut plain: Vec<_> = self.distinct_layers();
        plain.retain(|layer| matches!(layer.source, Source::Scan | Source::Published(_)));
        let budget = Budget::default();
        let make = |layer: &&Layer| {
            let stored = budget.index(&layer.scanned(), registry, cache, progress)?;
            if stored.index.codec == Codec::Zstd {
                log::warn!(
                    "{layer} is plain zstd, which cannot be indexed; push it as zstd:chunked or gzip"
                );
                return Ok(None);
            }
            Ok(Some((layer.scanned(), stored)))
        };
        let mut made: Vec<_> =
            in_parallel(&plain, CONNECTIONS, make)?.into_iter().flatten().collect();
        made.sort_by_key(|(layer, _)| layer.digest);
        Ok(made)
    }

    /// What containerd calls each layer together with those below it, by the image's own word.
    pub(crate) fn chain_ids(&self, registry: &Registry) -> Result<Vec<Digest>> {
        const WHAT: &str = "the image's configuration";
        let Descriptor { digest, size, .. } = self.config;
        if size > limits::DOCUMENT {
            return Err(Error::refused(
                WHAT,
                format_args!("it is over {} MiB", limits::DOCUMENT >> 20),
            ));
        }
        let json = despite_damage(|| {
            let json = registry.blob(digest, 0..size)?.bytes()?;
            Some(json).filter(|json| Digest::of(json) == digest).ok_or(Error::Corrupt(WHAT.into()))
        })?;
        let ids = serde_json::from_slice(&json).and_then(|mut all: serde_json::Value| {
            serde_json::from_value::<Vec<Digest>>(
                all.pointer_mut("/rootfs/diff_ids").map(|ids| ids.take()).unwrap_or_default(),
            )
        });
        let mut ids = ids.map_err(|error| Error::refused(WHAT, error))?;
        (1..ids.len()).for_each(|n| ids[n] = Digest::of(format!("{} {}", ids[n - 1], ids[n])));
        Ok(ids)
    }
}

/// What the indexes of one image have taken. Each is within the limits, but a few bytes can make one.
#[derive(Default)]
struct Budget(AtomicU64);

impl Budget {
    fn index(
        &self,
        layer: &Layer,
        registry: &Registry,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Stored> {
        let stored = layer.index(registry, cache, progress)?;
        let weight = stored.index.weight();
        if self.0.fetch_add(weight, Relaxed) + weight > limits::TABLES {
            let problem =
                format!("the indexes of its layers take over {} MiB", limits::TABLES >> 20);
            return Err(Error::refused("the image", problem));
        }
        Ok(stored)
    }
}
