//! Indexes beside an image: one manifest, under a tag made of the image's digest, with a stored
//! index as the blob for each layer.

use std::collections::BTreeMap;
use std::io::Read;

use serde::{Deserialize, Serialize};

use super::index::{self, FOOTER, Index};
use super::{Layer, Source, Stored, toc};
use crate::error::Context;
use crate::reference::Version;
use crate::registry::Registry;
use crate::registry::manifest::{Descriptor, OCI_MANIFEST};
use crate::{Digest, Error, Result};

const ARTIFACT: &str = "application/vnd.pvisor.indexes.v1+json";
const INDEX: &str = "application/vnd.pvisor.index.v1";
const LAYER: &str = "pvisor.index.layer";
const TABLE: &str = "pvisor.index.table-digest";
const TABLE_LEN: &str = "pvisor.index.table-length";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Published {
    pub blob: Digest,
    table: Digest,
    start: u64,
    len: u64,
}

pub fn tag(image: Digest) -> String {
    format!("sha256-{}.pvisor-index", image.hex())
}

/// Gives an index to each layer that lacks one and has one published.
pub fn find(registry: &Registry, image: Digest, layers: &mut [Layer]) -> Result<()> {
    let indexes = match registry.manifest(&Version::Tag(tag(image))) {
        Ok(manifest) => manifest.layers,
        // Registries differ in how they say that a tag is unknown.
        Err(Error::NotFound { .. } | Error::Denied { .. } | Error::Registry { .. }) => {
            return Ok(());
        }
        Err(error) => return Err(error),
    };
    let parse = |index: &Descriptor| {
        let len: u64 = index.annotation(TABLE_LEN)?.parse().ok()?;
        let (table, start) = (
            index.annotation(TABLE)?.parse().ok()?,
            index.size.checked_sub(len)?.checked_sub(FOOTER)?,
        );
        let layer: Digest = index.annotation(LAYER)?.parse().ok()?;
        Some((layer, Published { blob: index.digest, table, start, len }))
    };
    let found: BTreeMap<_, _> =
        indexes.iter().filter(|index| index.media_type == INDEX).filter_map(parse).collect();
    for layer in layers.iter_mut().filter(|layer| layer.source == Source::Scan) {
        layer.source = found.get(&layer.digest).cloned().map_or(Source::Scan, Source::Published);
    }
    Ok(())
}

impl Published {
    pub fn fetch(&self, registry: &Registry, layer: &Layer) -> Result<Option<Index>> {
        toc::check_size(layer, self.len)?;
        let table = match registry.part(self.blob, self.start..self.start + self.len) {
            Ok(Some(table)) => table,
            Ok(None) | Err(Error::NotFound { .. }) => return Ok(None),
            Err(error) => return Err(error),
        };
        if Digest::of(&table) != self.table {
            return Err(Error::Corrupt(format!("the published index of {layer}")));
        }
        Index::from_table(&table).map(Some).map_err(|problem| Error::refused(layer, problem))
    }
}

/// Takes indexes that we have made ourselves.
pub fn push(registry: &Registry, image: &Descriptor, indexes: &[(Layer, Stored)]) -> Result<()> {
    let mut blobs = Vec::new();
    for (layer, Stored { file, .. }) in indexes {
        let (mut file, mut bytes) = (file, Vec::new());
        let read = std::io::Seek::rewind(&mut file).and_then(|()| file.read_to_end(&mut bytes));
        read.cannot(format_args!("read the index of {layer}"))?;
        let table = index::read_table(file)
            .ok_or_else(|| Error::Corrupt(format!("the cached index of {layer}")))?;
        let notes = [
            (LAYER, layer.digest.to_string()),
            (TABLE, Digest::of(&table).to_string()),
            (TABLE_LEN, table.len().to_string()),
        ];
        let annotations = Some(notes.map(|(key, value)| (key.to_owned(), value)).into());
        let blob = Descriptor { annotations, ..Descriptor::of(INDEX, &bytes) };
        registry.push_blob(blob.digest, &bytes)?;
        blobs.push(blob);
    }
    let config = Descriptor::of(ARTIFACT, b"{}");
    registry.push_blob(config.digest, b"{}")?;
    let manifest = serde_json::json!({
        "schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": config, "layers": blobs, "subject": image,
    });
    registry.push_manifest(&tag(image.digest), manifest.to_string().as_bytes())
}
