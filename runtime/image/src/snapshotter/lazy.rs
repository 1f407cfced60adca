//! Deciding, for each layer that containerd is about to download, whether it need not.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::api::Labels;
use super::secrets::Secrets;
use crate::registry::{Login, Registry};
use crate::{Config, Digest, Image, Reference, Result, Silent, lock};

/// The name that a layer is to get once it is unpacked.
pub const TARGET: &str = "containerd.io/snapshot.ref";
/// The label that names the image: that of containerd's CRI, and that of `ctr-remote rpull`.
const NAMES: [&str; 2] =
    ["containerd.io/snapshot/cri.image-ref", "containerd.io/snapshot/remote/stargz.reference"];
const MANIFEST: &str = "containerd.io/snapshot/cri.manifest-digest";
/// A decision is for one pull, whose layers come one after the other.
const LASTS: Duration = Duration::from_secs(60);

type Decision = Arc<OnceLock<(Option<Lazy>, Instant)>>;
/// An image with the target of each layer.
type Lazy = (Image, Vec<Digest>);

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
        let reference: Reference = NAMES.iter().find_map(|name| labels.get(*name))?.parse().ok()?;
        let target: Digest = labels.get(TARGET)?.parse().ok()?;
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
        let (lazy, _) = decision.get_or_init(|| {
            let opened = open(config, secrets, &reference, manifest);
            let opened =
                opened.inspect_err(|error| log::warn!("{reference} is not read lazily: {error}"));
            (opened.ok().flatten(), Instant::now())
        });
        // An image's annotations become labels too, so only the target is surely containerd's.
        let (mut image, _) =
            lazy.clone().filter(|(_, targets)| targets.get(depth - 1) == Some(&target))?;
        image.layers.truncate(depth);
        Some(image)
    }
}

fn open(
    config: &Config,
    secrets: &Secrets,
    reference: &Reference,
    manifest: Option<Digest>,
) -> Result<Option<Lazy>> {
    let login = secrets.for_pull(reference);
    let registry = Registry::new(config, reference, login.clone());
    let image = Image::resolve(&registry, config, reference, manifest)?;
    if !image.is_lazy() {
        return Ok(None);
    }
    let cache = config.cache()?;
    let targets = std::thread::scope(|scope| {
        let targets = scope.spawn(|| image.chain_ids(&registry));
        image.open(&registry, &cache, &Silent).and(targets.join().expect("a panic aborts"))
    })?;
    if let Login::Given(credentials) = login {
        secrets.keep(reference, &credentials)?;
    }
    Ok(Some((image, targets)))
}
