//! Pull secrets. containerd tells a snapshotter none, so the kubelet's pulls pass through us.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::api::{AuthConfig, PullImageRequest};
use crate::registry::{Credentials, Login};
use crate::{Digest, Reference, Result, files, lock};

pub struct Secrets {
    dir: PathBuf,
    /// Those of the pulls that are under way, by repository.
    offered: Mutex<HashMap<String, Vec<Credentials>>>,
}

/// A secret that counts for as long as its pull lasts.
pub struct Offer<'a> {
    secrets: &'a Secrets,
    reference: Reference,
    credentials: Credentials,
}

fn credentials(auth: AuthConfig) -> Option<Credentials> {
    let AuthConfig { username, password, auth, identity_token, registry_token } = auth;
    if !username.is_empty() {
        Some(Credentials::Password { user: username, password })
    } else if !identity_token.is_empty() {
        Some(Credentials::Refresh(identity_token))
    } else if !registry_token.is_empty() {
        Some(Credentials::Token(registry_token))
    } else {
        let pair = String::from_utf8(BASE64_STANDARD.decode(auth).ok()?).ok()?;
        let (user, password) = pair.split_once(':')?;
        Some(Credentials::Password { user: user.into(), password: password.into() })
    }
}

impl Secrets {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, offered: Mutex::default() }
    }

    fn path(&self, reference: &Reference) -> PathBuf {
        self.dir.join(Digest::of(reference.repository()).hex())
    }

    pub fn offer(&self, pull: PullImageRequest) -> Option<Offer<'_>> {
        let (reference, credentials): (Reference, _) =
            (pull.image.name.parse().ok()?, credentials(pull.auth)?);
        lock(&self.offered).entry(reference.repository()).or_default().push(credentials.clone());
        Some(Offer { secrets: self, reference, credentials })
    }

    pub fn for_pull(&self, reference: &Reference) -> Login {
        let offered =
            lock(&self.offered).get(&reference.repository()).and_then(|all| all.last().cloned());
        offered.map_or_else(|| self.for_reads(reference), Login::Given)
    }

    pub fn for_reads(&self, reference: &Reference) -> Login {
        Login::File(self.path(reference))
    }

    /// A lazy image needs its secret for as long as it is on the node, also after a reboot.
    pub fn keep(&self, reference: &Reference, credentials: &Credentials) -> Result<()> {
        files::write(&self.path(reference), credentials)
    }

    pub fn keep_only<'a>(&self, needed: impl Iterator<Item = &'a Reference>) {
        let needed: HashSet<_> = needed.map(|reference| self.path(reference)).collect();
        let stale = files::list(&self.dir).into_iter().filter(|path| !needed.contains(path));
        stale.for_each(|path| _ = fs::remove_file(path));
    }
}

impl Offer<'_> {
    pub fn reference(&self) -> &Reference {
        &self.reference
    }

    /// The registry has taken it, so it replaces one that may expire sooner.
    pub fn accept(&self) -> Result<()> {
        self.secrets.keep(&self.reference, &self.credentials)
    }
}

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        let (mut offered, repository) = (lock(&self.secrets.offered), self.reference.repository());
        let all = offered.get_mut(&repository).expect("ours is there");
        all.remove(all.iter().position(|one| *one == self.credentials).expect("ours is there"));
        if all.is_empty() {
            offered.remove(&repository);
        }
    }
}
