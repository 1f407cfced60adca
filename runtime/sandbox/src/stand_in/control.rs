//! The socket on which a container's stand-in takes commands for the guest.

use std::collections::HashMap;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, RwLock, mpsc};
use std::thread;
use std::time::Duration;

use pvisor_protocol::{Channel, Exit, Reply, Request, ToGuest};
use serde::{Deserialize, Serialize};

use super::{StandIn, lock};
use crate::sys;

/// How long the guest gets to answer.
const PATIENCE: Duration = Duration::from_secs(30);
/// After SIGKILL, how long a stand-in waits for a stuck guest or a reader that has stopped. Podman
/// reports a failure if the exit takes five seconds.
const KILL_PATIENCE: Duration = Duration::from_secs(3);
/// How long a checkpoint waits for the reader of output that has left the guest.
const READER_PATIENCE: Duration = Duration::from_secs(5);

type Answer = Result<Reply, String>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Answered with `Result<Reply, String>`.
    Guest(Request),
    /// Answered with a [`Notice`] for each event, until the container exits.
    Subscribe,
    /// Suspends the container for as long as the connection lasts, and is answered like `Guest`.
    /// The client may then send `true` to discard it or `false` to resume it, with the same answer.
    /// If it is to be discarded, all output that the guest has sent must be written first.
    Suspend { paused: bool, may_discard: bool },
    /// Begins the change to another VM.
    Replace,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    OomKilled,
}

#[derive(Default)]
pub(super) struct Control {
    next_number: AtomicU64,
    pending: Mutex<Pending>,
    subscribers: Mutex<Vec<Channel>>,
    /// Held for reading while a command is answered, so that an exit does not cut an answer off.
    answering: RwLock<()>,
}

#[derive(Default)]
struct Pending {
    waiting: HashMap<u64, mpsc::Sender<Answer>>,
    is_closed: bool,
}

impl Control {
    pub fn deliver(&self, number: u64, answer: Answer) {
        if let Some(asker) = lock(&self.pending).waiting.remove(&number) {
            let _ = asker.send(answer);
        }
    }

    pub fn announce(&self, notice: &Notice) {
        lock(&self.subscribers).retain(|subscriber| subscriber.send(notice).is_ok());
    }

    /// The process has exited, so nothing more is asked of the guest.
    pub fn close(&self) {
        *lock(&self.pending) = Pending { is_closed: true, ..Pending::default() };
        drop(self.answering.write());
    }
}

impl StandIn {
    pub(super) fn take_commands(&'static self, listener: &UnixListener) {
        for client in listener.incoming().flatten().map(Channel::new) {
            let _ = thread::Builder::new().spawn(move || self.obey(client));
        }
    }

    fn obey(&'static self, client: Channel) -> std::io::Result<()> {
        match client.recv()? {
            Command::Subscribe => {
                client.set_timeout(Some(Duration::from_millis(100)))?;
                lock(&self.control.subscribers).push(client);
                Ok(())
            }
            Command::Replace => self.replace_vm(&client),
            Command::Guest(request) => self.relay(&client, request),
            Command::Suspend { paused, may_discard } => {
                let _still = lock(&self.suspension);
                // Input that has been read by now reaches the guest ahead of the request.
                self.streams.hold(PATIENCE);
                let answer = self.perform(Request::Suspend).and_then(|reply| {
                    let is_stuck = may_discard && !self.streams.drain(READER_PATIENCE);
                    if is_stuck {
                        Err("nobody reads its output; read that and try again".into())
                    } else {
                        Ok(reply)
                    }
                });
                let discard = client.send(&answer).and_then(|()| client.recv());
                if discard.unwrap_or(false) {
                    return self.relay(&client, Request::Discard);
                }
                self.streams.release();
                self.relay(&client, Request::Resume { frozen: paused })
            }
        }
    }

    fn relay(&'static self, client: &Channel, request: Request) -> std::io::Result<()> {
        let _answering = self.control.answering.read();
        client.send(&self.perform(request))
    }

    fn perform(&'static self, request: Request) -> Answer {
        match request {
            Request::Start | Request::Resume { .. } => {
                self.monitor().sync().map_err(|error| error.to_string())?;
                self.open_inputs().map_err(|error| format!("cannot read its input: {error}"))?;
            }
            Request::Kill { signal: libc::SIGKILL, .. } | Request::Discard => {
                let _ = thread::Builder::new().spawn(|| self.exit_when_stuck());
            }
            _ => {}
        }
        // A process can exit so soon after these that its exit overtakes the answer.
        let may_end_it = matches!(
            request,
            Request::Start | Request::Kill { .. } | Request::Resume { .. } | Request::Discard
        );
        let not_running = || Err(pvisor_protocol::NOT_RUNNING.to_owned());

        let number = self.control.next_number.fetch_add(1, Ordering::Relaxed);
        let (sender, answer) = mpsc::channel();
        match &mut *lock(&self.control.pending) {
            Pending { is_closed: true, .. } if matches!(request, Request::Kill { .. }) => {
                return Ok(Reply::Done);
            }
            Pending { is_closed: true, .. } => return not_running(),
            Pending { waiting, .. } => waiting.insert(number, sender),
        };
        drop(lock(&self.replacing));
        let _ = self.session().send(&ToGuest::Request(number, request));
        match answer.recv_timeout(PATIENCE) {
            Ok(answer) => answer,
            Err(mpsc::RecvTimeoutError::Disconnected) if may_end_it => Ok(Reply::Done),
            Err(mpsc::RecvTimeoutError::Disconnected) => not_running(),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                lock(&self.control.pending).waiting.remove(&number);
                Err(format!(
                    "the guest did not answer within {PATIENCE:?}; `pvisor kill ID KILL` ends it"
                ))
            }
        }
    }

    /// SIGKILL must end the container whatever the guest does, and whoever has stopped reading.
    fn exit_when_stuck(&self) {
        let mut delivered = None;
        // A hostile guest could trickle output for ever.
        for _ in 0..3 {
            if delivered.replace(self.streams.delivered()) == delivered {
                break;
            }
            thread::sleep(KILL_PATIENCE);
        }
        sys::exit(self.exit.get().unwrap_or(&Exit::Signal(libc::SIGKILL as u8)).code());
    }
}
