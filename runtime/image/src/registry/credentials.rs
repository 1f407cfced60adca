//! Where passwords come from.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, io, thread};

use docker_credential::{CredentialRetrievalError as Problem, DockerCredential};
use serde::{Deserialize, Serialize};

use super::Fault;
use crate::error::Context;
use crate::reference::DOCKER_HUB;
use crate::{Error, Reference, Result, files};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Credentials {
    Password {
        user: String,
        password: String,
    },
    /// For the token service.
    Refresh(String),
    /// For the registry itself.
    Token(String),
}

/// Credentials to try before the logins of Podman and Docker.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Login {
    #[default]
    Engines,
    Given(Credentials),
    /// Read at each login, so that newer credentials reach a server that is running.
    File(PathBuf),
}

impl Login {
    pub fn own(&self) -> Result<Option<Credentials>> {
        match self {
            Self::Engines => Ok(None),
            Self::Given(credentials) => Ok(Some(credentials.clone())),
            Self::File(path) => files::read(path),
        }
    }
}

/// A helper that hangs is left to its thread.
pub(super) fn of_engines(
    reference: &Reference,
    limit: Duration,
) -> Result<Option<Credentials>, Fault> {
    let (reference, (sender, found)) = (reference.clone(), mpsc::channel());
    let find = move || auth_files().iter().find_map(|path| look_up(path, &reference).transpose());
    thread::Builder::new().spawn(move || sender.send(find()).is_ok()).cannot("start a thread")?;
    let late = |_| Fault::Passing("its credential helper does not answer".into(), None);
    Ok(found.recv_timeout(limit).map_err(late)?.transpose()?)
}

/// In the order of containers-auth.json(5).
fn auth_files() -> Vec<PathBuf> {
    let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = |below| Some(path("HOME")?.join(below));
    let running = path("XDG_RUNTIME_DIR").map_or_else(
        || format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw()).into(),
        |dir| dir.join("containers/auth.json"),
    );
    let config = path("XDG_CONFIG_HOME").or_else(|| home(".config"));
    let docker = path("DOCKER_CONFIG").or_else(|| home(".docker"));
    let files = [
        path("REGISTRY_AUTH_FILE").or(Some(running)),
        config.map(|dir| dir.join("containers/auth.json")),
        docker.map(|dir| dir.join("config.json")),
    ];
    files.into_iter().flatten().collect()
}

fn look_up(path: &Path, reference: &Reference) -> Result<Option<Credentials>> {
    let text = match fs::read_to_string(path) {
        Ok(text) => text,
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied
            ) =>
        {
            return Ok(None);
        }
        Err(error) => return Err(Error::file(path, error)),
    };
    let text = text.trim_start_matches('\u{feff}');
    let file: serde_json::Value =
        serde_json::from_str(text).map_err(|error| Error::file(path, error))?;
    // Podman can have a login for each namespace of a registry. Docker has its own name for the Hub.
    let keys = ["auths", "credHelpers"].map(|table| file[table].as_object()).into_iter().flatten();
    let keys = keys.flat_map(|table| table.keys()).filter(|key| reference.is_within(key));
    let host =
        if reference.host == DOCKER_HUB { "https://index.docker.io/v1/" } else { &reference.host };
    let key = keys.max_by_key(|key| key.len()).map_or(host, String::as_str);

    match docker_credential::get_credential_from_reader(text.as_bytes(), key) {
        Ok(DockerCredential::IdentityToken(token)) => Ok(Some(Credentials::Refresh(token))),
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok(Some(Credentials::Password { user, password }))
        }
        Err(Problem::NoCredentialConfigured) => Ok(None),
        Err(Problem::HelperFailure { stdout, .. }) if stdout.contains("credentials not found") => {
            Ok(None)
        }
        // The image may be public. What a helper has printed may be secret.
        Err(Problem::HelperFailure { .. } | Problem::HelperCommunicationError) => {
            log::warn!("the credential helper that {path:?} names for {key} is missing or fails");
            Ok(None)
        }
        Err(problem) => Err(Error::file(path, format_args!("{problem}; log in again"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_login_is_used_and_no_other_registrys() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let login = |user| serde_json::json!({"username": user, "password": "p"});
        let auths = serde_json::json!({"auths": {
            "r.test": login("all"), "r.test/team": login("team"), "https://index.docker.io/v1/": login("hub"),
        }});
        fs::write(&file, auths.to_string()).unwrap();
        let user = |name: &str| match look_up(file.path(), &name.parse().unwrap()).unwrap() {
            Some(Credentials::Password { user, .. }) => user,
            _ => "none".into(),
        };
        let names = ["r.test/team/a", "r.test/teams/a", "debian", "r.test.other/a", "r.test:1/a"];
        assert_eq!(names.map(user), ["team", "all", "hub", "none", "none"]);
    }
}
