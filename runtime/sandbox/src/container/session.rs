//! Joining a container's processes and its network to the guest.

use std::fs;
use std::os::fd::AsFd;
use std::time::Duration;

use pvisor_protocol::{Channel, Open};

use crate::error::Context;
use crate::monitor::Monitor;
use crate::state::Record;
use crate::{Error, Result};

/// How long a guest that has booted gets to set a process up.
const GUEST_PATIENCE: Duration = Duration::from_secs(120);

/// Asks the guest for a process, and waits until it has been set up.
pub fn open_session(
    session: &Channel,
    monitor: &Monitor,
    request: &Open,
    action: &'static str,
) -> Result<()> {
    let exchange = || {
        session.set_timeout(Some(GUEST_PATIENCE))?;
        session.send(request)?;
        let answer: Result<(), String> = session.recv()?;
        session.set_timeout(None).map(|()| answer)
    };
    exchange()
        .map_err(|error| monitor.explain(&error))?
        .map_err(|reason| Error::Guest { action, reason })
}

/// The monitor does the work while the engine goes on, and `start` waits for it.
pub fn attach_network(
    record: &Record,
    monitor: &Monitor,
    is_hosts: bool,
    companion: Option<String>,
) -> Result<()> {
    let path = format!("/proc/{}/ns/net", record.state().pid);
    let open = || fs::File::open(&path).cannot(format_args!("open {path}"));
    let namespace = (!is_hosts).then(open).transpose()?;
    monitor.attach_network(
        record.guest_name.clone(),
        companion,
        namespace.as_ref().map(AsFd::as_fd),
    )
}
