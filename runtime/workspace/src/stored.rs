//! The JSON files of stages and records, each with the number of its format.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Context, Error, Result};

/// A field may be added with a default. Any other change needs a new number, a migration and a fixture.
pub const FORMAT: u32 = 1;
/// Room for a stage of about two million paths.
const LARGEST: u64 = 1 << 30;

pub fn read<T: DeserializeOwned>(path: &Path, remedy: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let unusable = |problem| Error::File { path: path.to_owned(), problem };
    let status = fs::metadata(path);
    let status =
        status.map_err(|it| unusable(format!("{}; {remedy}", pvisor_protocol::describe(&it))))?;
    if !status.is_file() || status.len() > LARGEST {
        return Err(unusable(format!("it is not a file of at most 1 GiB; {remedy}")));
    }
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(LARGEST).read_to_end(&mut bytes));
    read.cannot(format_args!("read {path:?}"))?;
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let damaged = |error| unusable(format!("{error}; {remedy}"));
    match serde_json::from_slice(bytes).map_err(damaged)? {
        Header { format: FORMAT } => serde_json::from_slice(bytes).map_err(damaged),
        Header { format } => Err(unusable(format!(
            "it has format {format}, but this pvisor reads format {FORMAT}; use the release that wrote it"
        ))),
    }
}

/// Readers see the old content or all of the new, also after a power cut.
pub fn write(path: &Path, value: &impl Serialize, is_for_people: bool) -> Result<()> {
    let draft = path.with_extension(format!("{}.draft", std::process::id()));
    let write = || -> io::Result<()> {
        let encode = if is_for_people { serde_json::to_vec_pretty } else { serde_json::to_vec };
        let mut bytes = encode(value)?;
        bytes.push(b'\n');
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let mut file = options.open(&draft)?;
        file.write_all(&bytes).and_then(|()| file.sync_data())?;
        fs::rename(&draft, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft))).cannot(format_args!("write {path:?}"))
}
