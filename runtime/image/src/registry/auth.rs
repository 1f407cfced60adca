//! Answering a registry's challenge, with a password or with a token from its token service.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::http::{Method, Uri};

use super::transport::header;
use super::{Credentials, Fault, Registry, Request, credentials};
use crate::{Error, lock};

/// The `Authorization` in use, and the challenge that it has answered.
#[derive(Default)]
pub struct Session {
    pub authorization: Option<String>,
    challenge: String,
}

impl Registry {
    /// Returns the `Authorization` to use in place of the one that was `refused`.
    pub(super) fn log_in(
        &self,
        challenge: Option<String>,
        request: &Request,
        refused: Option<String>,
    ) -> Result<String, Fault> {
        // Held throughout, so that many requests whose token has expired ask for one new one.
        let session = &mut *lock(&self.session);
        if let Some(newer) =
            session.authorization.clone().filter(|_| session.authorization != refused)
        {
            return Ok(newer);
        }
        self.patience.begin()?;
        challenge.into_iter().for_each(|challenge| session.challenge = challenge);
        let answer = |credentials| self.answer(&session.challenge, request, credentials);
        // A pod's secret may have expired, while the node has a login of its own.
        let own = self.login.own()?.map(|own| answer(Some(own)));
        let authorization = match own {
            Some(Ok(new)) if Some(&new) != refused.as_ref() => new,
            Some(Err(fault)) if !matches!(fault, Fault::Lasting(Error::Denied { .. })) => {
                return Err(fault);
            }
            own => match (credentials::of_engines(&self.reference, self.patience.limit)?, own) {
                (None, Some(own)) => own?,
                (engines, _) => answer(engines)?,
            },
        };
        Ok(session.authorization.insert(authorization).clone())
    }

    fn answer(
        &self,
        challenge: &str,
        request: &Request,
        credentials: Option<Credentials>,
    ) -> Result<String, Fault> {
        let denied = |cause: &str| Error::Denied {
            repository: self.reference.repository(),
            cause: cause.into(),
        };
        let (scheme, parameters) = parse(challenge);
        match (scheme.as_str(), credentials) {
            (_, Some(Credentials::Token(token))) => Ok(format!("Bearer {token}")),
            ("bearer", credentials) => {
                let actions = if request.method.is_safe() { "pull" } else { "pull,push" };
                Ok(format!("Bearer {}", self.get_token(&parameters, actions, credentials)?))
            }
            ("basic", Some(Credentials::Password { user, password })) => {
                Ok(basic(&user, &password))
            }
            ("basic", _) => Err(denied("it wants a password").into()),
            _ => Err(denied("it asks for no login that is known").into()),
        }
    }

    fn get_token(
        &self,
        challenge: &HashMap<String, String>,
        actions: &str,
        credentials: Option<Credentials>,
    ) -> Result<String, Fault> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs(challenge.get_key_value("service"));
        form.append_pair("scope", &format!("repository:{}:{actions}", self.reference.name));
        let realm = challenge.get("realm").map_or("", String::as_str);
        let (mut request, body, authorization);
        if let Some(Credentials::Refresh(token)) = credentials {
            let grant = [
                ("grant_type", "refresh_token"),
                ("refresh_token", &token),
                ("client_id", "pvisor"),
            ];
            (body, authorization) = (form.extend_pairs(grant).finish(), None);
            request = Request::new(Method::POST, realm.into())
                .with("content-type", "application/x-www-form-urlencoded");
            request.body = body.as_bytes();
        } else {
            let sign = if realm.contains('?') { '&' } else { '?' };
            request = Request::new(Method::GET, format!("{realm}{sign}{}", form.finish()));
            authorization = match credentials {
                Some(Credentials::Password { user, password }) => Some(basic(&user, &password)),
                _ => None,
            };
        }

        let mut uri: Uri =
            request.path.parse().map_err(|_| self.problem("it names no token service"))?;
        let mut response = self.transport.send(&request, &uri, authorization.as_deref())?;
        if response.status().is_redirection() && request.method == Method::GET {
            let service = super::transport::origin(&uri);
            uri = self.locate(&uri, header(&response, "location"))?;
            let own = authorization.filter(|_| super::transport::origin(&uri) == service);
            response = self.transport.send(&request, &uri, own.as_deref())?;
        }
        if !response.status().is_success() {
            return Err(self.refusal(&request, response));
        }
        let answer: serde_json::Value =
            serde_json::from_slice(&self.read_document(response)?).unwrap_or_default();
        let token = ["token", "access_token"]
            .iter()
            .find_map(|key| answer[key].as_str().filter(|t| !t.is_empty()));
        token
            .map(Into::into)
            .ok_or_else(|| Fault::Passing("its token service gives no token".into(), None))
    }
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// Splits `Scheme key="value", key=value`.
fn parse(challenge: &str) -> (String, HashMap<String, String>) {
    let (scheme, mut rest) = challenge.split_once(' ').unwrap_or((challenge, ""));
    let mut parameters = HashMap::new();
    while let Some((key, after)) = rest.split_once('=') {
        let (text, end) = after.strip_prefix('"').map_or((after, ','), |quoted| (quoted, '"'));
        let (value, after) = text.split_once(end).unwrap_or((text, ""));
        parameters.insert(key.trim_matches([' ', ',']).to_ascii_lowercase(), value.to_owned());
        rest = after;
    }
    (scheme.to_ascii_lowercase(), parameters)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quoted_value_may_hold_commas_and_equals_signs() {
        let (scheme, got) =
            super::parse(r#"Bearer Realm="https://a/t?x=1",scope="r:a:pull,push", service=s"#);
        let got = ["realm", "scope", "service"].map(|key| got[key].as_str());
        assert_eq!((scheme.as_str(), got), ("bearer", ["https://a/t?x=1", "r:a:pull,push", "s"]));
    }
}
