//! Uploads.

use ureq::http::{Method, Uri};

use super::manifest::OCI_MANIFEST;
use super::{Registry, Request};
use crate::{Digest, Error, Result};

impl Registry {
    pub fn push_blob(&self, digest: Digest, bytes: &[u8]) -> Result<()> {
        match self.ask(&Request::new(Method::HEAD, format!("blobs/{digest}"))) {
            Err(Error::NotFound { .. }) => {}
            present => return present.map(drop),
        }
        let (headers, _) = self.ask(&Request::new(Method::POST, "blobs/uploads/".into()))?;
        let origin = self.origin.get().expect("it has answered");
        let base = format!("{origin}/v2/{}/blobs/uploads/", self.reference.name);
        let base: Uri = base.parse().expect("it has been requested");
        let place = self.locate(&base, headers.get("location").and_then(|v| v.to_str().ok()))?;
        let sign = if place.query().is_some() { '&' } else { '?' };
        let request = Request::new(Method::PUT, format!("{place}{sign}digest={digest}"))
            .with("content-type", "application/octet-stream");
        self.ask(&Request { body: bytes, ..request }).map(drop)
    }

    pub fn push_manifest(&self, tag: &str, bytes: &[u8]) -> Result<()> {
        let request = Request::new(Method::PUT, format!("manifests/{tag}"))
            .with("content-type", OCI_MANIFEST);
        self.ask(&Request { body: bytes, ..request }).map(drop)
    }
}
