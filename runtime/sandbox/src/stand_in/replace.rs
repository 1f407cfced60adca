//! Going on with another VM, for a rollback.
//!
//! The client is answered once the old VM has been let go. It then sends a connection to the new
//! monitor, and later a session that has rejoined the container; each is followed by an empty message
//! that is answered. If the client leaves before the end, so does the stand-in.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pvisor_protocol::{Channel, Reply, describe};

use super::{StandIn, VM_LOST, lock};
use crate::monitor::Monitor;
use crate::{log, sys};

/// How long the old monitor gets to put the network back as it found it.
const PATIENCE: Duration = Duration::from_secs(20);

impl StandIn {
    /// The container must be suspended.
    pub(super) fn replace_vm(&self, client: &Channel) -> io::Result<()> {
        // Whoever follows the session waits for this.
        let _turn = lock(&self.replacing);
        if self.exit.get().is_some() {
            return client.send(&Err::<Reply, _>(pvisor_protocol::NOT_RUNNING));
        }
        self.is_between_vms.store(true, SeqCst);
        if let Err(reason) = self.take_next_vm(client) {
            let _ = client.send(&Err::<Reply, _>(&reason));
            log::error(format_args!("the rollback was not finished: {reason}"));
            sys::exit(VM_LOST);
        }
        Ok(())
    }

    fn take_next_vm(&self, client: &Channel) -> Result<(), String> {
        let broken = |error: io::Error| describe(&error);
        let done = || client.send(&Ok::<_, String>(Reply::Done)).map_err(broken);
        let next = || {
            let (_, mut fds) = client.recv_with::<()>().map_err(broken)?;
            client.recv::<()>().map_err(broken)?;
            fds.pop().map(Channel::new).ok_or("the stand-in has run out of descriptors".to_owned())
        };
        let mut monitor = self.monitor();
        let _ = monitor.channel.set_timeout(Some(PATIENCE));
        let _ = monitor.release();
        done()?;

        *monitor = Monitor::over(next()?, None);
        for (name, root, kind) in &self.loans {
            monitor
                .export(name.clone(), root.as_fd(), kind.clone())
                .map_err(|it| it.to_string())?;
        }
        done()?;

        *lock(&self.session) = Arc::new(next()?);
        self.is_between_vms.store(false, SeqCst);
        self.streams.rewind().map_err(broken)?;
        done()
    }
}
