//! A client for one repository, by the OCI distribution specification.

mod auth;
mod blob;
mod credentials;
pub mod manifest;
mod patience;
mod push;
mod transport;

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use ureq::http::{Method, Uri};

pub use self::credentials::{Credentials, Login};
use self::patience::Patience;
use self::transport::{Response, Transport, header};
use crate::reference::DOCKER_HUB;
use crate::{Config, Digest, Error, Reference, Result, limits, lock};

const MAX_REDIRECTS: usize = 8;

pub struct Registry {
    reference: Reference,
    transport: Transport,
    patience: Patience,
    login: Login,
    /// The scheme and the host, once one has answered.
    origin: OnceLock<String>,
    session: Mutex<auth::Session>,
    /// Where the registry has sent us for each blob. That spares a round trip until it expires.
    places: Mutex<HashMap<Digest, Uri>>,
}

#[derive(Clone)]
struct Request<'a> {
    method: Method,
    /// Below `/v2/NAME/`, or else a whole URL.
    path: String,
    headers: Vec<(&'static str, String)>,
    body: &'a [u8],
    /// The blob that this reads.
    blob: Option<Digest>,
}

enum Fault {
    /// With how long the registry asks us to wait.
    Passing(String, Option<Duration>),
    Lasting(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

impl Request<'_> {
    fn new(method: Method, path: String) -> Self {
        Self { method, path, headers: Vec::new(), body: &[], blob: None }
    }

    fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.headers.push((name, value.into()));
        self
    }
}

impl Registry {
    pub fn new(config: &Config, reference: &Reference, login: Login) -> Self {
        let (origin, session, places) = Default::default();
        Self {
            reference: reference.clone(),
            transport: Transport::new(config, &reference.host),
            patience: Patience::new(&reference.host, config.registry_timeout),
            login,
            origin,
            session,
            places,
        }
    }

    /// For an image that has come from it: a name that is unknown now is then an outage, and no typo.
    pub fn known(self) -> Self {
        self.transport.has_answered.store(true, std::sync::atomic::Ordering::Relaxed);
        self
    }

    /// Connects and logs in, so that the first read need not.
    pub fn warm_up(&self, manifest: &manifest::Descriptor) {
        let request = Request::new(Method::HEAD, format!("manifests/{}", manifest.digest));
        let answer = self.attempt(&request.with("accept", &manifest.media_type));
        let _ = answer.and_then(|response| self.read_document(response));
    }

    fn problem(&self, problem: impl Into<String>) -> Error {
        Error::Registry { host: self.reference.host.clone(), problem: problem.into() }
    }

    /// Returns the answer's headers and its body, which must be small.
    fn ask(&self, request: &Request) -> Result<(ureq::http::HeaderMap, Vec<u8>)> {
        let mut wait = self.patience.begin()?;
        loop {
            let answer = self.attempt(request).and_then(|response| {
                let headers = response.headers().clone();
                Ok((headers, self.read_document(response)?))
            });
            match answer {
                Ok(answer) => {
                    wait.progress();
                    return Ok(answer);
                }
                Err(fault) => wait.bear(fault)?,
            }
        }
    }

    fn read_document(&self, response: Response) -> Result<Vec<u8>, Fault> {
        let body = self.patience.watch(response.into_body().into_reader());
        let read = limits::read_at_most(body, limits::DOCUMENT);
        let too_large =
            || self.problem(format!("an answer is over {} MiB", limits::DOCUMENT >> 20));
        Ok(read.map_err(|error| Fault::Passing(error.to_string(), None))?.ok_or_else(too_large)?)
    }

    /// One try, with its logins and redirects. It returns only a success.
    fn attempt(&self, request: &Request) -> Result<Response, Fault> {
        let known = request.blob.and_then(|blob| lock(&self.places).get(&blob).cloned());
        if let (Some(blob), Some(place)) = (request.blob, known) {
            match self.transport.send(request, &place, None) {
                Ok(response) if response.status().is_success() => return Ok(response),
                _ => lock(&self.places).remove(&blob),
            };
        }

        let mut authorization = lock(&self.session).authorization.clone();
        let (mut uri, mut response) = self.send_first(request, authorization.as_deref())?;
        let (mut logins, mut redirects) = (0, 0);
        loop {
            match response.status().as_u16() {
                200..=299 => break,
                // Another thread's token may have expired too, so there is room for two. Some
                // registries answer a login that has expired with 403.
                status @ (401 | 403)
                    if logins < 2
                        && self.is_own(&uri)
                        && (status == 401 || authorization.is_some()) =>
                {
                    logins += 1;
                    let challenge = header(&response, "www-authenticate").map(Into::into);
                    self.read_document(response)?;
                    authorization = Some(self.log_in(challenge, request, authorization)?);
                }
                301..=303 | 307 | 308 if redirects < MAX_REDIRECTS => {
                    redirects += 1;
                    uri = self.locate(&uri, header(&response, "location"))?;
                    self.read_document(response)?;
                }
                _ => return Err(self.refusal(request, response)),
            }
            let own = authorization.as_deref().filter(|_| self.is_own(&uri));
            response = self.transport.send(request, &uri, own)?;
        }
        if let Some(blob) = request.blob.filter(|_| !self.is_own(&uri)) {
            lock(&self.places).insert(blob, uri);
        }
        Ok(response)
    }

    /// Where plain HTTP is allowed, the first request finds out which the registry speaks.
    fn send_first(
        &self,
        request: &Request,
        authorization: Option<&str>,
    ) -> Result<(Uri, Response), Fault> {
        let send = |origin: &str| {
            let url = match request.path.contains("://") {
                true => request.path.clone(),
                false => format!("{origin}/v2/{}/{}", self.reference.name, request.path),
            };
            let uri: Uri = url.parse().map_err(|_| self.problem("it names an invalid URL"))?;
            let own = authorization.filter(|_| self.is_own(&uri));
            self.transport.send(request, &uri, own).map(|response| (uri, response))
        };
        if let Some(origin) = self.origin.get() {
            return send(origin);
        }
        let host = &self.reference.host;
        let host = if host == DOCKER_HUB { "registry-1.docker.io" } else { host };
        // Nobody can listen in on loopback, where TLS is rare. A TLS server answers plain HTTP with 400.
        let is_local = transport::is_loopback(host);
        let [first, second] = if is_local { ["http", "https"] } else { ["https", "http"] };
        let mut outcome = send(&format!("{first}://{host}"));
        let is_wrong = match &outcome {
            Ok((_, response)) => is_local && response.status() == 400,
            Err(fault) => matches!(fault, Fault::Passing(..)),
        };
        if is_wrong && self.transport.allows_plain(host) {
            outcome = send(&format!("{second}://{host}"));
        }
        outcome.inspect(|(uri, _)| _ = self.origin.set(transport::origin(uri)))
    }

    /// Only the registry itself is shown our token.
    fn is_own(&self, uri: &Uri) -> bool {
        self.origin.get() == Some(&transport::origin(uri))
    }

    fn locate(&self, base: &Uri, location: Option<&str>) -> Result<Uri> {
        let url = match location.unwrap_or("") {
            url if url.starts_with("https://") || url.starts_with("http://") => url.to_owned(),
            rest if rest.starts_with("//") => format!("{}:{rest}", base.scheme_str().unwrap_or("")),
            path if path.starts_with('/') => format!("{}{path}", transport::origin(base)),
            "" => return Err(self.problem("it redirects to nowhere")),
            name => {
                let directory = base.path().rsplit_once('/').map_or("", |(directory, _)| directory);
                format!("{}{directory}/{name}", transport::origin(base))
            }
        };
        url.parse().map_err(|_| self.problem("it redirects to an invalid URL"))
    }

    fn refusal(&self, request: &Request, response: Response) -> Fault {
        let status = response.status();
        let delay = header(&response, "retry-after").and_then(|seconds| seconds.parse().ok());
        let body = self.read_document(response).unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let cause = match body["errors"][0]["message"].as_str() {
            Some(message) => {
                format!("{status}, {:?}", message.chars().take(200).collect::<String>())
            }
            None => status.to_string(),
        };
        let repository = self.reference.repository();
        Fault::Lasting(match status.as_u16() {
            408 | 429 | 500 | 502..=504 | 520..=530 => {
                return Fault::Passing(cause, delay.map(Duration::from_secs));
            }
            401 | 403 => Error::Denied { repository, cause },
            404 if !request.path.contains("://") => {
                Error::NotFound { repository, what: request.path.replacen("s/", " ", 1) }
            }
            _ => self.problem(format!("it answers {cause}")),
        })
    }
}
