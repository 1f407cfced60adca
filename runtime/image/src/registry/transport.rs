//! Single HTTP requests: TLS, proxies, and where plain HTTP is allowed.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, fs};

use ureq::Agent;
use ureq::http::{self, Method, Uri};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};

use super::{Fault, Request};
use crate::error::Context;
use crate::{Config, Error, Result};

pub type Response = http::Response<ureq::Body>;

/// A connection that is silent for this long is given up, and another is tried.
const SILENCE: Duration = Duration::from_secs(15);

pub struct Transport {
    host: String,
    plain_hosts: Vec<String>,
    silence: Duration,
    /// For plain HTTP, and for TLS. Reading the certificates takes as long as a request.
    agents: [OnceLock<Result<Agent, String>>; 2],
    pub has_answered: AtomicBool,
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn origin(uri: &Uri) -> String {
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    format!("{}://{}", uri.scheme_str().unwrap_or(""), authority.to_ascii_lowercase())
}

pub fn is_loopback(authority: &str) -> bool {
    authority.parse::<http::uri::Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

impl Transport {
    pub fn new(config: &Config, host: &str) -> Self {
        Self {
            host: host.into(),
            plain_hosts: config.insecure_registries.clone(),
            silence: SILENCE.min(config.registry_timeout),
            agents: Default::default(),
            has_answered: AtomicBool::new(false),
        }
    }

    /// A registry elsewhere cannot send us to a plain service of this machine.
    pub fn allows_plain(&self, authority: &str) -> bool {
        self.plain_hosts.iter().any(|host| host.eq_ignore_ascii_case(authority))
            || is_loopback(authority) && is_loopback(&self.host)
    }

    pub fn send(
        &self,
        request: &Request,
        uri: &Uri,
        authorization: Option<&str>,
    ) -> Result<Response, Fault> {
        let problem =
            |problem| Fault::Lasting(Error::Registry { host: self.host.clone(), problem });
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        if uri.scheme_str() != Some("https") && !self.allows_plain(authority) {
            return Err(problem(format!(
                "it sends us to {authority:?} without TLS; to allow that, add it to `insecure_registries`"
            )));
        }
        // A proxy may want it too.
        let needs_tls = uri.scheme_str() == Some("https") || !is_loopback(authority);
        let agent = self.agents[usize::from(needs_tls)]
            .get_or_init(|| self.make_agent(needs_tls).map_err(|error| error.to_string()));
        let agent = agent.as_ref().map_err(|error| Error::Reported(error.clone()))?;

        let mut builder = http::Request::builder().method(&request.method).uri(uri);
        let headers = request.headers.iter().map(|(name, value)| (*name, value.as_str()));
        for (name, value) in headers.chain(authorization.map(|value| ("authorization", value))) {
            builder = builder.header(name, value);
        }
        let invalid = |error| problem(format!("cannot make a request of what it says: {error}"));
        let sent = match request.method {
            Method::GET | Method::HEAD => run(agent, builder.body(()).map_err(invalid)?, authority),
            _ => run(agent, builder.body(request.body).map_err(invalid)?, authority),
        };
        let error = match sent {
            Ok(response) => {
                self.has_answered.store(true, Relaxed);
                return Ok(response);
            }
            Err(error) => error,
        };
        let tls = match &error {
            ureq::Error::Rustls(error) => Some(error),
            ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
            _ => None,
        };
        let is_unknown = matches!(error, ureq::Error::HostNotFound)
            || error.to_string().contains("failed to lookup address");
        Err(match tls {
            Some(error @ rustls::Error::InvalidCertificate(_)) => problem(format!(
                "{error}; put its authority's certificate in /etc/containers/certs.d/{}/ca.crt",
                self.host
            )),
            Some(rustls::Error::InvalidMessage(_))
                if !self.allows_plain(authority) && !self.has_answered.load(Relaxed) =>
            {
                problem(
                    "it does not speak TLS; to allow that, add it to `insecure_registries`".into(),
                )
            }
            _ if is_unknown && !self.has_answered.load(Relaxed) => {
                problem("its name is unknown; check the image's name and the network".into())
            }
            _ => Fault::Passing(error.to_string(), None),
        })
    }

    fn make_agent(&self, needs_tls: bool) -> Result<Agent> {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("pvisor/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(self.silence))
            .timeout_connect(Some(self.silence))
            .timeout_recv_response(Some(self.silence))
            .timeout_per_read(Some(self.silence))
            .timeout_per_write(Some(self.silence))
            .max_idle_connections(32)
            .max_idle_connections_per_host(16)
            .max_idle_age(Duration::from_secs(60))
            .tls_config(if needs_tls { self.tls()? } else { TlsConfig::default() });
        Ok(config.build().new_agent())
    }

    /// The system's authorities, and what Podman and Docker have for this registry.
    fn tls(&self) -> Result<TlsConfig> {
        let system = rustls_native_certs::load_native_certs().certs;
        let mut roots: Vec<_> =
            system.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
        let mut client = None;
        let home = env::var_os("HOME").map(|home| PathBuf::from(home).join(".config/containers"));
        for place in home.into_iter().chain(["/etc/containers", "/etc/docker"].map(PathBuf::from)) {
            let entries = fs::read_dir(place.join("certs.d").join(&self.host));
            for path in entries.into_iter().flatten().flatten().map(|entry| entry.path()) {
                let read = |path: &PathBuf| fs::read(path).cannot(format_args!("read {path:?}"));
                let certificates = || {
                    let pem = read(&path)?;
                    let items = ureq::tls::parse_pem(&pem).filter_map(|item| match item {
                        Ok(PemItem::Certificate(certificate)) => Some(certificate),
                        _ => None,
                    });
                    Some(items.collect::<Vec<_>>())
                        .filter(|all| !all.is_empty())
                        .ok_or_else(|| Error::file(&path, "it holds no certificate in PEM"))
                };
                match path.extension().and_then(|extension| extension.to_str()) {
                    Some("crt") => roots.extend(certificates()?),
                    Some("cert") if client.is_none() => {
                        let path = path.with_extension("key");
                        let key = PrivateKey::from_pem(&read(&path)?)
                            .map_err(|e| Error::file(path, e))?;
                        client = Some(ClientCert::new_with_certs(&certificates()?, key));
                    }
                    _ => {}
                }
            }
        }
        #[expect(
            deprecated,
            reason = "it lacks post-quantum key exchange, but is small, and every VM's processes map it"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let config = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(RootCerts::new_with_certs(&roots))
            .client_cert(client);
        Ok(config.build())
    }
}

/// As with the engines, the environment's proxy is not used for this machine.
fn run(
    agent: &Agent,
    request: http::Request<impl ureq::AsSendBody>,
    authority: &str,
) -> Result<Response, ureq::Error> {
    match is_loopback(authority) && agent.config().proxy().is_some() {
        true => agent.run(agent.configure_request(request).proxy(None).build()),
        false => agent.run(request),
    }
}
