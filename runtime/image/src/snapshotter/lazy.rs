//! Deciding, for each layer that containerd is about to download, whether it need not.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::api::Labels;
use super::secrets::Secrets;
use crate::registry::{Login, Registry};
use crate::{Config, Digest, Image, Reference, Result, Silent, lock};

/// The labels for the image and the layer: those of containerd's CRI, and of `ctr-remote rpull`.
const NAMES: [(&str, &str); 2] = [
    ("containerd.io/snapshot/cri.image-ref", "containerd.io/snapshot/cri.layer-digest"),
    (
        "containerd.io/snapshot/remote/stargz.reference",
        "containerd.io/snapshot/remote/stargz.digest",
    ),
];
const MANIFEST: &str = "containerd.io/snapshot/cri.manifest-digest";
/// A decision is for one pull, whose layers come one after the other.
const LASTS: Duration = Duration::from_secs(60);

type Decision = Arc<OnceLock<(Option<Image>, Instant)>>;

#[derive(Default)]
pub struct Decisions(Mutex<HashMap<(Reference, Option<Digest>), Decision>>);

impl Decisions {
    /// The image of the layer's first `depth` layers, if that can be read lazily. If it cannot,
    /// containerd downloads and unpacks the layer as usual.
    pub fn image(
        &self,
        config: &Config,
        secrets: &Secrets,
        labels: &Labels,
        depth: usize,
    ) -> Option<Image> {
        let (name, layer) = NAMES
            .iter()
            .find_map(|(name, layer)| Some((labels.get(*name)?, labels.get(*layer)?)))?;
        let (reference, layer): (Reference, Digest) = (name.parse().ok()?, layer.parse().ok()?);
        let manifest = labels.get(MANIFEST).and_then(|digest| digest.parse().ok());
        if config
            .lazy_repositories
            .as_ref()
            .is_some_and(|all| !all.iter().any(|scope| reference.is_within(scope)))
        {
            return None;
        }

        let key = (reference.clone(), manifest);
        let mut decisions = lock(&self.0);
        decisions
            .retain(|_, decision| decision.get().is_none_or(|(_, made)| made.elapsed() < LASTS));
        // A new pull may have a better secret, or find an index that has been pushed since.
        if depth == 1 && decisions.get(&key).is_some_and(|decision| decision.get().is_some()) {
            decisions.remove(&key);
        }
        let decision = decisions.entry(key).or_default().clone();
        drop(decisions);
        let (image, _) = decision.get_or_init(|| {
            let opened = open(config, secrets, &reference, manifest);
            let opened =
                opened.inspect_err(|error| log::warn!("{reference} is not read lazily: {error}"));
            (opened.ok().flatten(), Instant::now())
        });
        let mut image = image
            .clone()
            .filter(|image| image.layers.get(depth - 1).is_some_and(|own| own.digest == layer))?;
        image.layers.truncate(depth);
        Some(image)
    }
}

fn open(
    config: &Config,
    secrets: &Secrets,
    reference: &Reference,
    manifest: Option<Digest>,
) -> Result<Option<Image>> {
    let login = secrets.for_pull(reference);
    let registry = Registry::new(config, reference, login.clone());
    let image = Image::resolve(&registry, config, reference, manifest)?;
    if !image.is_lazy() {
        return Ok(None);
    }
    image.open(&registry, &config.cache()?, &Silent)?;
    if let Login::Given(credentials) = login {
        secrets.keep(reference, &credentials)?;
    }
    Ok(Some(image))
}
