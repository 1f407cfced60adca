//! How a suspended container's keepers get new connections to the host after a restore.
//!
//! A restore resets every connection. The old keeper then waits on a unix socket, and the keeper
//! that is forked for the new connection passes that on and exits.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result};
use pvisor_protocol::Channel;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::registry;
use crate::report::explain;

/// How long an old keeper gets to notice that its connection has gone.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Process,
    Network,
}

/// A keeper's connection to the host, whichever that is now.
pub struct Line(Mutex<Arc<Channel>>);

fn marker(container: &str) -> PathBuf {
    registry::directory(container).join("suspended")
}

fn meeting_place(container: &str, role: Role) -> PathBuf {
    registry::directory(container).join(format!("{role:?}.sock"))
}

pub fn set_suspended(container: &str, suspended: bool) -> io::Result<()> {
    match suspended {
        true => fs::write(marker(container), ""),
        false if is_suspended(container) => fs::remove_file(marker(container)),
        false => Ok(()),
    }
}

pub fn is_suspended(container: &str) -> bool {
    marker(container).exists()
}

/// The life of a new keeper.
pub fn pass_on(host: &Channel, container: &str, role: Role) -> Result<()> {
    let began = Instant::now();
    let old = loop {
        match UnixStream::connect(meeting_place(container, role)) {
            Err(_) if is_suspended(container) && began.elapsed() < PATIENCE => {
                thread::sleep(Duration::from_millis(1));
            }
            other => break other.map(Channel::new).context("find the suspended container"),
        }
    };
    host.send(&old.as_ref().map(drop).map_err(explain))?;
    Ok(old?.send_with(&(), &[host.as_fd()])?)
}

impl Line {
    pub fn new(host: Channel) -> Self {
        Self(Mutex::new(Arc::new(host)))
    }

    fn current(&self) -> Arc<Channel> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.current().send(message)
    }

    pub fn recv<T: DeserializeOwned>(&self) -> io::Result<T> {
        self.current().recv()
    }

    /// For a connection that has broken: waits for the next, if the container is suspended.
    pub fn renew(&self, container: &str, role: Role) -> io::Result<bool> {
        if !is_suspended(container) {
            return Ok(false);
        }
        let place = meeting_place(container, role);
        let (new, _) = UnixListener::bind(&place)?.accept()?;
        fs::remove_file(place)?;
        let host =
            Channel::new(new).recv_with::<()>()?.1.pop().ok_or(io::ErrorKind::InvalidData)?;
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(Channel::new(host));
        Ok(true)
    }
}
