//! Manifests and indexes of platforms, in OCI's and Docker's spelling.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use ureq::http::Method;

use super::{Registry, Request};
use crate::error::despite_damage;
use crate::reference::Version;
use crate::{Digest, Error, Result};

pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const OTHERS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json, \
    application/vnd.docker.distribution.manifest.list.v2+json";
/// Podman marks the zstd twin of an image with this. It may be zstd:chunked.
const ZSTD_TWIN: &str = "io.github.containers.compression.zstd";
const MAX_NESTING: usize = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub annotations: Option<BTreeMap<String, String>>,
    #[serde(default, skip_serializing)]
    pub platform: Option<Platform>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    media_type: Option<String>,
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

pub struct Manifest {
    pub own: Descriptor,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

impl Descriptor {
    pub fn of(media_type: &str, bytes: &[u8]) -> Self {
        let (digest, size) = (Digest::of(bytes), bytes.len() as u64);
        Self { media_type: media_type.into(), digest, size, annotations: None, platform: None }
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }
}

impl Registry {
    /// The manifest for linux/amd64.
    pub fn manifest(&self, version: &Version) -> Result<Manifest> {
        let mut version = version.clone();
        for _ in 0..MAX_NESTING {
            let (own, document) = despite_damage(|| self.document(&version))?;
            match document {
                Document { manifests: Some(all), .. } => {
                    version = Version::Digest(self.choose(&all)?)
                }
                Document { config: Some(config), layers, .. } => {
                    return Ok(Manifest { own, config, layers: layers.unwrap_or_default() });
                }
                _ => break,
            }
        }
        Err(Error::refused(
            format_args!("manifest {version}"),
            "it is not that of an OCI or Docker 2 image",
        ))
    }

    fn document(&self, version: &Version) -> Result<(Descriptor, Document)> {
        let request = Request::new(Method::GET, format!("manifests/{version}"))
            .with("accept", format!("{OCI_MANIFEST}, {OTHERS}"));
        let (headers, bytes) = self.ask(&request)?;
        let mut own = Descriptor::of(OCI_MANIFEST, &bytes);
        let what = format!("manifest {version}");
        let document = serde_json::from_slice::<Document>(&bytes);
        let expected = match version {
            Version::Digest(digest) => Some(*digest),
            // Docker's first format, which is refused, has a digest of its own kind.
            Version::Tag(_)
                if document.as_ref().is_ok_and(|d| d.config.is_none() && d.manifests.is_none()) =>
            {
                None
            }
            Version::Tag(_) => {
                headers.get("docker-content-digest").and_then(|v| v.to_str().ok()?.parse().ok())
            }
        };
        if expected.is_some_and(|expected| expected != own.digest) {
            return Err(Error::Corrupt(what));
        }
        let mut document = document.map_err(|error| Error::refused(what, error))?;
        own.media_type = document.media_type.take().unwrap_or(own.media_type);
        Ok((own, document))
    }

    fn choose(&self, all: &[Descriptor]) -> Result<Digest> {
        let rank = |one: &Descriptor| match &one.platform {
            None => Some((2, true)),
            Some(Platform { os, architecture, variant })
                if os == "linux" && architecture == "amd64" =>
            {
                Some((
                    u8::from(!matches!(variant.as_str(), "" | "v1")),
                    one.annotation(ZSTD_TWIN).is_none(),
                ))
            }
            Some(_) => None,
        };
        let best = all
            .iter()
            .filter_map(|one| Some((rank(one)?, one.digest)))
            .min_by_key(|(rank, _)| *rank);
        best.map(|(_, digest)| digest).ok_or_else(|| {
            let platforms = all.iter().take(16).filter_map(|one| one.platform.as_ref());
            let names: Vec<_> = platforms.map(|p| format!("{}/{}", p.os, p.architecture)).collect();
            Error::refused(
                "the image",
                format_args!("it is for {names:?}, and not for linux/amd64"),
            )
        })
    }
}
