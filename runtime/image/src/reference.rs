//! The names of images, as Docker reads them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Digest, Error};

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Reference {
    pub(crate) host: String,
    pub(crate) name: String,
    pub(crate) version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    pub fn repository(&self) -> String {
        format!("{}/{}", self.host, self.name)
    }

    /// Whether `scope` is the registry, the repository, or a directory of repositories above it.
    pub(crate) fn is_within(&self, scope: &str) -> bool {
        format!("{}/", self.repository()).starts_with(&format!("{}/", scope.trim_end_matches('/')))
    }
}

fn consists_of(text: &str, allowed: impl Fn(&u8) -> bool, signs: &[u8]) -> bool {
    !text.is_empty() && text.bytes().all(|byte| allowed(&byte) || signs.contains(&byte))
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |problem| Error::Reference { text: text.chars().take(600).collect(), problem };
        let rest = text.strip_prefix("docker://").unwrap_or(text);
        let (rest, digest) = match rest.split_once('@') {
            Some((rest, digest)) => (rest, Some(digest.parse().map_err(bad)?)),
            None => (rest, None),
        };
        let (rest, tag) =
            rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((rest, "latest"));
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (host, name) = match rest.split_once('/') {
            Some(("index.docker.io" | "registry-1.docker.io", name)) => (DOCKER_HUB, name),
            Some((host, name)) if is_host(host) => (host, name),
            _ => (DOCKER_HUB, rest),
        };

        let is_small = |byte: &u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
        let is_part = |part: &str| {
            consists_of(part, is_small, b"._-")
                && part.bytes().next().as_ref().is_some_and(is_small)
        };
        let authority = host.parse::<ureq::http::uri::Authority>().ok();
        let has_port_or_none = authority.is_some_and(|a| a.port().is_some() || a.host() == host);
        if !consists_of(host, u8::is_ascii_alphanumeric, b".-:[]") || !has_port_or_none {
            return Err(bad("it does not start with a host name"));
        }
        if rest.len() > 255 || !name.split('/').all(is_part) {
            return Err(bad("a name is up to 255 lower-case letters, digits and . _ - /"));
        }
        if tag.len() > 128
            || tag.starts_with(['.', '-'])
            || !consists_of(tag, u8::is_ascii_alphanumeric, b"._-")
        {
            return Err(bad("a tag is up to 128 letters, digits and . _ -"));
        }
        let official = if host == DOCKER_HUB && !name.contains('/') { "library/" } else { "" };
        Ok(Self {
            host: host.to_ascii_lowercase(),
            name: format!("{official}{name}"),
            version: digest.map_or(Version::Tag(tag.into()), Version::Digest),
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sign = if matches!(self.version, Version::Tag(_)) { ':' } else { '@' };
        write!(f, "{}{sign}{}", self.repository(), self.version)
    }
}

impl TryFrom<String> for Reference {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_completed_as_docker_does() {
        let digest = Digest::of("");
        for (text, whole) in [
            ("debian", "docker.io/library/debian:latest"),
            ("index.docker.io/a/b:V1", "docker.io/a/b:V1"),
            ("docker://localhost/a", "localhost/a:latest"),
            ("[::1]:5000/a/b-c:1.2", "[::1]:5000/a/b-c:1.2"),
            (&format!("r.test:1/a:1@{digest}"), &format!("r.test:1/a@{digest}")),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), whole);
        }
    }

    #[test]
    fn nothing_that_could_change_a_url_is_a_name() {
        for text in [
            "",
            "A",
            "a:",
            "a//b",
            "r.test/../a",
            "a?b",
            "a:..",
            "a@sha256:1",
            "http://r.test/a",
            "u@r.test/a",
            "r.test:x/a",
        ] {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_scope_ends_at_a_slash() {
        let reference: Reference = "r.test/team/app".parse().unwrap();
        let within = ["r.test", "r.test/team/", "r.test/team/app", "r.tes", "r.test/te"];
        assert_eq!(
            within.map(|scope| reference.is_within(scope)),
            [true, true, true, false, false]
        );
    }
}
