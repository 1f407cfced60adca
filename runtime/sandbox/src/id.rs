//! The name of a container.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// An id that is safe as a file name, in a cgroup path and on a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ContainerId(String);

impl ContainerId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for ContainerId {
    type Error = Error;

    fn try_from(id: String) -> Result<Self, Error> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_+-.".contains(c);
        if matches!(id.as_str(), "" | "." | "..") || id.len() > 255 || !id.chars().all(allowed) {
            return Err(Error::BadId { id: id.chars().take(300).collect() });
        }
        Ok(Self(id))
    }
}

impl FromStr for ContainerId {
    type Err = Error;

    fn from_str(id: &str) -> Result<Self, Error> {
        id.to_owned().try_into()
    }
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// For what must not be taken for an earlier thing of its kind, as ids come back.
pub(crate) fn random_name() -> crate::Result<String> {
    Ok(format!("{:016x}", random_number()?))
}

pub(crate) fn random_number() -> crate::Result<u64> {
    let mut bytes = [0; 8];
    let drawn = rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty());
    crate::error::Context::cannot(drawn, "get random bytes")?;
    Ok(u64::from_ne_bytes(bytes))
}
