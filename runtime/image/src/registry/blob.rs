//! Reading part of a blob, across cut connections.

use std::io::{self, Read};
use std::ops::Range;

use ureq::BodyReader;
use ureq::http::{Method, StatusCode};

use super::patience::{LEAST_PROGRESS, Wait, Watched};
use super::transport::header;
use super::{Fault, Registry, Request};
use crate::{Digest, Error, Result};

/// Nothing that it returns has been checked.
pub struct Blob<'a> {
    registry: &'a Registry,
    digest: Digest,
    /// What is still to be read.
    range: Range<u64>,
    body: Option<Watched<BodyReader<'static>>>,
    /// Where the body is. That is before the range if the registry has ignored it.
    position: u64,
    unreported: u64,
    wait: Wait<'a>,
    is_partial: bool,
}

impl Registry {
    /// Returns once the answer has begun.
    pub fn blob(&self, digest: Digest, range: Range<u64>) -> Result<Blob<'_>> {
        let wait = self.patience.begin()?;
        let mut blob = Blob {
            registry: self,
            digest,
            range,
            body: None,
            position: 0,
            unreported: 0,
            wait,
            is_partial: true,
        };
        if !blob.range.is_empty() {
            blob.connect()?;
        }
        Ok(blob)
    }

    /// Some bytes of a blob, or nothing if the registry ignores ranges.
    pub fn part(&self, digest: Digest, range: Range<u64>) -> Result<Option<Vec<u8>>> {
        let is_first = range.start == 0;
        let blob = self.blob(digest, range)?;
        (blob.is_partial || is_first).then(|| blob.bytes()).transpose()
    }
}

impl Blob<'_> {
    pub fn bytes(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.read_to_end(&mut bytes);
        read.map_err(|error| {
            Error::unwrap_or(error, |own| self.registry.problem(own.to_string()))
        })?;
        Ok(bytes)
    }

    fn connect(&mut self) -> Result<()> {
        let Range { start, end } = self.range;
        let mut request = Request::new(Method::GET, format!("blobs/{}", self.digest))
            .with("range", format!("bytes={start}-{}", end - 1));
        request.blob = Some(self.digest);
        let response = loop {
            match self.registry.attempt(&request) {
                Ok(response) => break response,
                Err(fault) => self.wait.bear(fault)?,
            }
        };
        self.is_partial = response.status() == StatusCode::PARTIAL_CONTENT;
        let first = header(&response, "content-range")
            .and_then(|range| range.strip_prefix("bytes ")?.split('-').next()?.parse().ok());
        self.position = match first {
            _ if !self.is_partial => 0,
            Some(first) if first <= start => first,
            _ => {
                return Err(self
                    .registry
                    .problem("it answers with another range than was asked for"));
            }
        };
        self.body = Some(self.registry.patience.watch(response.into_body().into_reader()));
        Ok(())
    }
}

impl Read for Blob<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.range.is_empty() && !buffer.is_empty() {
            let Some(body) = &mut self.body else {
                self.connect()?;
                continue;
            };
            let is_early = self.position < self.range.start;
            let left = if is_early { self.range.start } else { self.range.end } - self.position;
            let most = left.min(buffer.len() as u64) as usize;
            let cause = match body.read(&mut buffer[..most]) {
                Ok(0) => format!("its answer for {} ends early", self.digest),
                Err(error) => error.to_string(),
                Ok(len) => {
                    self.position += len as u64;
                    if is_early {
                        continue;
                    }
                    (self.range.start, self.unreported) =
                        (self.position, self.unreported + len as u64);
                    if self.range.is_empty() && self.is_partial {
                        // Only a body that has been read to its end frees the connection.
                        let _ = body.read(&mut [0]);
                    }
                    if self.range.is_empty() || self.unreported >= LEAST_PROGRESS {
                        self.unreported = 0;
                        self.wait.progress();
                    }
                    return Ok(len);
                }
            };
            self.body = None;
            self.wait.bear(Fault::Passing(cause, None))?;
        }
        Ok(0)
    }
}
