//! The OCI runtime specification's documents.
//!
//! The types are our own because they must be lenient where `oci-spec`'s are closed: a capability
//! or an architecture from a newer engine is a warning.

mod config;
mod cri;
mod features;
mod lenient;
mod resources;
mod template;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use config::*;
pub use features::features;
pub use resources::*;
use serde::de::DeserializeOwned;
use serde_json::Value;
pub use template::write_template;

use crate::error::Context;
use crate::{Error, Result};

/// The newest version of the specification that pVisor was written against.
pub const VERSION: &str = "1.2.1";

/// The largest file that is read. Linux itself runs no command with over 6 MiB of arguments.
const MAX_FILE: u64 = 8 << 20;

/// Reads a text file that a user supplied. `-` is stdin.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let source = if path == "-" { Path::new("/dev/stdin") } else { path };
    let mut bytes = Vec::new();
    let read = if path == "-" {
        std::io::stdin().take(MAX_FILE + 1).read_to_end(&mut bytes)
    } else {
        File::open(source).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
    };
    read.cannot(format_args!("read {source:?}"))?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(Error::file(source, format!("it is larger than {} MiB", MAX_FILE >> 20)));
    }
    let text = String::from_utf8(bytes).map_err(|_| Error::file(source, "save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

/// Reads a JSON document, such as a [`Process`] or [`Resources`].
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse(&read_text(path)?, path)
}

pub(crate) fn parse<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    let value: Value = serde_json::from_str(text).map_err(|error| match error.to_string() {
        text if text.starts_with("recursion limit") => Error::file(
            path,
            format!("line {}: it is nested 128 levels deep; flatten it", error.line()),
        ),
        text => Error::file(path, format!("it is not valid JSON: {text}")),
    })?;
    if !value.is_object() {
        return Err(Error::file(path, "it must hold a JSON object"));
    }
    serde_path_to_error::deserialize(lenient::Lenient(value))
        .map_err(|error| Error::file(path, error))
}
