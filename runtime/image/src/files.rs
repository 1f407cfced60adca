//! Small private files of JSON that carry their format, and that appear whole or not at all.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Context;
use crate::{Error, Result};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    content: T,
}

pub fn make_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).cannot(format_args!("make {path:?}"))
}

/// Without the files that are still being written.
pub fn list(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let whole = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    whole.map(|entry| entry.path()).collect()
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.cannot(format_args!("read {path:?}"))?,
    };
    let damaged = |error| Error::file(path, format_args!("it is damaged: {error}; delete it"));
    let Envelope::<serde_json::Value> { format, content } =
        serde_json::from_slice(&bytes).map_err(damaged)?;
    if format != FORMAT {
        let problem = format!(
            "it has format {format}, but this pvisor reads {FORMAT}; use the release that wrote it"
        );
        return Err(Error::file(path, problem));
    }
    serde_json::from_value(content).map(Some).map_err(damaged)
}

pub fn write(path: &Path, content: &impl Serialize) -> Result<()> {
    let dir = path.parent().expect("it is in one of our directories");
    make_dir(dir)?;
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(dir)?;
        file.write_all(&serde_json::to_vec(&Envelope { format: FORMAT, content })?)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(dir)?.sync_all()
    };
    write().cannot(format_args!("write {path:?}"))
}

/// Waits for every other process and thread that holds the result for this path.
pub fn exclusive(path: &Path) -> Result<File> {
    let mut options = File::options();
    let file = options.read(true).write(true).create(true).mode(0o600).open(path);
    file.and_then(|file| file.lock().map(|()| file)).cannot(format_args!("lock {path:?}"))
}
