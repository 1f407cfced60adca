//! What a new process tells its keeper while it is being set up.

use std::fmt::{Debug, Write};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use pvisor_protocol::{Channel, describe};
use serde::{Deserialize, Serialize};
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// Comes with the two ends of its terminal, if it has one.
    Prepared,
    Failed(String),
    /// An error that `libcontainer` logged, and may have recovered from.
    Logged(String),
}

/// An error and its causes, with OS errors in the words that engines look for.
pub fn explain(error: &anyhow::Error) -> String {
    let causes = error.chain().map(|cause| match (cause.downcast_ref(), cause.downcast_ref()) {
        (Some(os_error), _) => describe(os_error),
        (_, Some(&errno)) => describe(&<io::Error as From<rustix::io::Errno>>::from(errno)),
        _ => cause.to_string(),
    });
    causes.collect::<Vec<_>>().join(": ")
}

/// Waits until the process is prepared, and returns its terminal's descriptors.
pub fn await_prepared(reports: &Channel) -> Result<Vec<OwnedFd>> {
    loop {
        match reports.recv_with() {
            Ok((Report::Prepared, terminal)) => return Ok(terminal),
            Ok((Report::Failed(reason), _)) => bail!(reason),
            Ok((Report::Logged(_), _)) => {}
            Err(_) => bail!("the process died while it was set up; is its memory limit too low?"),
        }
    }
}

/// The most specific account of why `libcontainer` failed with `error`, which alone names no path.
pub fn diagnose(reports: &Channel, error: impl std::error::Error) -> anyhow::Error {
    let _ = reports.set_timeout(Some(Duration::from_millis(1)));
    let mut logged = Vec::new();
    while let Ok(report) = reports.recv() {
        match report {
            Report::Failed(reason) => return anyhow!(reason),
            Report::Logged(line) => logged.push(line),
            Report::Prepared => {}
        }
    }
    let reason = mount_failure(&logged.join("\n")).or_else(|| logged.into_iter().next());
    anyhow!(reason.unwrap_or_else(|| error.to_string()))
}

/// A failed mount is logged as the dump of a struct, and its errno on another line.
fn mount_failure(log: &str) -> Option<String> {
    let between = |from: &str, to: &str| Some(log.split_once(from)?.1.split_once(to)?.0);
    let (destination, errno) = (between("Mount { destination: ", ", typ:")?, between("Nix(", ")")?);
    let options = between("options: Some(", "), uid_mappings")?;
    Some(format!("the guest cannot mount {destination} with the options {options}: {errno}"))
}

/// Forwards the errors that `libcontainer` logs, in this process and in those that it forks.
pub struct ErrorLog(pub Arc<Channel>);

impl Subscriber for ErrorLog {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() == Level::ERROR
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, ", {name} {value:?}"),
            };
        });
        let _ = self.0.send(&Report::Logged(line));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
