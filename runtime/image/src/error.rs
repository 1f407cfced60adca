use std::fmt::Display;
use std::io;
use std::path::PathBuf;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Its text may hold a registry's or an image's own words, which the caller escapes.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "invalid image name {text:?}: {problem}; write it as HOST/NAME:TAG or HOST/NAME@DIGEST"
    )]
    Reference { text: String, problem: &'static str },

    #[error(
        "the registry {host} is unreachable: {cause}; check the network, or raise `registry_timeout`"
    )]
    Unreachable { host: String, cause: String },

    #[error(
        "access to {repository} is denied: {cause}; check the name, and log in with `podman login` \
         or `docker login`"
    )]
    Denied { repository: String, cause: String },

    #[error("{repository} has no {what}; check the name")]
    NotFound { repository: String, what: String },

    #[error("cannot use the registry {host}: {problem}")]
    Registry { host: String, problem: String },

    /// Asking again may help.
    #[error(
        "{0} does not match its digest; the registry or a proxy damages it, or its index is false"
    )]
    Corrupt(String),

    #[error("{what} is refused: {problem}; rebuild the image")]
    Refused { what: String, problem: String },

    #[error("cannot use {path:?}: {problem}")]
    File { path: PathBuf, problem: String },

    #[error("cannot {action}: {source}")]
    Io { action: String, source: io::Error },

    #[error("{0} is not among the local images; `pvisor image ls` shows those that are")]
    Unknown(String),

    /// The finished message of another thread or process.
    #[error("{0}")]
    Reported(String),
}

impl Error {
    pub(crate) fn refused(what: impl Display, problem: impl Display) -> Self {
        Self::Refused { what: what.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn file(path: impl Into<PathBuf>, problem: impl Display) -> Self {
        Self::File { path: path.into(), problem: problem.to_string() }
    }

    /// Takes back an error that has passed through a decoder, or else makes one of the decoder's own.
    pub(crate) fn unwrap_or(error: io::Error, own: impl FnOnce(io::Error) -> Self) -> Self {
        error.downcast().unwrap_or_else(own)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Names the operation and the object of a failed system call.
pub(crate) trait Context<T> {
    fn cannot(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|source| Error::Io { action: action.to_string(), source: source.into() })
    }
}

/// Repeats a download whose bytes may have been damaged on the way. A refusal that comes twice alike
/// was no such damage.
pub(crate) fn despite_damage<T>(mut download: impl FnMut() -> Result<T>) -> Result<T> {
    const TRIES: usize = 4;
    let mut refusal = String::new();
    for _ in 1..TRIES {
        match download() {
            Err(error @ Error::Corrupt(_)) => log::debug!("trying again: {error}"),
            Err(Error::Refused { problem, .. }) if problem != refusal => refusal = problem,
            outcome => return outcome,
        }
    }
    download()
}
