//! An image as the registry has described it, and the opening of its layers.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cache::Cache;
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
        in_parallel(&layers, CONNECTIONS, |layer| layer.index(registry, cache, progress).map(drop))
            .map(drop)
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
        let fetch = |layer: &&Layer| Ok((layer.key(), layer.index(registry, cache, progress)?));
        let fetched = in_parallel(&self.distinct_layers(), CONNECTIONS, fetch)?;
        let mut fetched: BTreeMap<_, _> = fetched.into_iter().collect();

        let (mut merger, mut opened) = (Merger::new(), Vec::new());
        for layer in &self.layers {
            let mut stored = fetched
                .remove(&layer.key())
                .map_or_else(|| layer.index(registry, cache, progress), Ok)?;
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
        let mut plain: Vec<Layer> = Vec::new();
        for layer in self
            .layers
            .iter()
            .filter(|layer| matches!(layer.source, Source::Scan | Source::Published(_)))
        {
            if layer.codec == crate::layer::index::Codec::Zstd {
                log::warn!(
                    "{layer} is plain zstd, which cannot be indexed; push it as zstd:chunked or gzip"
                );
            } else if !plain.contains(&layer.scanned()) {
                plain.push(layer.scanned());
            }
        }
        in_parallel(&plain, CONNECTIONS, |layer| {
            Ok((layer.clone(), layer.index(registry, cache, progress)?))
        })
    }
}
