//! A connection to a monitor.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use pvisor_memory::Layout;
use pvisor_protocol::{Channel, describe};

use super::{Condition, ExportKind, Memory, Reply, Request};
use crate::error::Context;
use crate::snapshot::SavedContainer;
use crate::state::{MONITOR_SOCKET, StateDir};
use crate::{Error, Result, is_ready, jail, log, printable};

/// How long a monitor that has dropped a session gets to say why.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// A request may take any time. But after each `SILENCE`, the monitor must show within `PATIENCE`
/// that it is still there.
const SILENCE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Monitor {
    pub channel: Channel,
    /// Where to reach it again. A stand-in cannot, and its own clients stop waiting for it.
    dir: Option<StateDir>,
}

impl Monitor {
    pub fn over(channel: Channel, dir: Option<&StateDir>) -> Self {
        Self { channel, dir: dir.cloned() }
    }

    pub fn connect(dir: &StateDir) -> Result<Self> {
        dir.connect(MONITOR_SOCKET).map(|it| Self::over(it, Some(dir))).map_err(|error| match error
            .kind()
        {
            io::ErrorKind::ConnectionRefused => Error::NotRunning { id: dir.id.clone() },
            _ => Error::Io {
                action: format!("reach the monitor of container {}", dir.id),
                source: error,
            },
        })
    }

    /// Returns the name under which the guest finds it.
    pub fn export(&self, name: String, root: BorrowedFd<'_>, kind: ExportKind) -> Result<String> {
        match self.ask(&Request::Export { name, kind }, &[root])? {
            Reply::Exported(name) => Ok(name),
            other => Err(unexpected(&other)),
        }
    }

    /// Joins the other end of `session` to guest-init. Returns once the guest has booted.
    pub fn connect_guest(&self, session: Channel) -> Result<()> {
        self.ask(&Request::Connect, &[session.as_fd()]).map(drop)
    }

    pub fn sync(&self) -> Result<()> {
        self.ask(&Request::Sync, &[]).map(drop)
    }

    /// Without a `namespace`, the container has the host's network.
    pub fn attach_network(
        &self,
        container: String,
        companion: Option<String>,
        namespace: Option<BorrowedFd<'_>>,
    ) -> Result<()> {
        let is_hosts = namespace.is_none();
        let hosts =
            (is_hosts && jail::leaves_host_network()).then(|| File::open("/proc/self/ns/net"));
        let hosts = hosts.transpose().cannot("open our network namespace")?;
        let namespace = namespace.or(hosts.as_ref().map(File::as_fd));
        let request = Request::AttachNetwork { container, companion, is_hosts };
        self.ask(&request, namespace.as_slice()).map(drop)
    }

    pub fn sync_network(&self, container: String) -> Result<()> {
        self.ask(&Request::SyncNetwork { container }, &[]).map(drop)
    }

    pub fn grow(&self, ram: u64) -> Result<Memory> {
        match self.ask(&Request::Grow(ram), &[])? {
            Reply::Memory(memory) => Ok(memory),
            other => Err(unexpected(&other)),
        }
    }

    pub fn counters(&self) -> Result<serde_json::Value> {
        match self.ask(&Request::Inspect, &[])? {
            Reply::Counters(text) => {
                serde_json::from_str(&text).cannot("read the monitor's counters")
            }
            other => Err(unexpected(&other)),
        }
    }

    /// Returns the parts that it needs of the checkpoint whose inventory is `earlier`.
    pub fn save(
        &self,
        container: SavedContainer,
        pipes: &[BorrowedFd<'_>],
        earlier: Option<BorrowedFd<'_>>,
        timeout: Duration,
    ) -> Result<Vec<u16>> {
        let request = match earlier {
            Some(_) => Request::SaveSince { container, timeout },
            None => Request::Save { container, timeout },
        };
        match self.ask(&request, &[pipes, earlier.as_slice()].concat())? {
            Reply::Kept(parts) => Ok(parts),
            _ => Ok(Vec::new()),
        }
    }

    pub fn branch(
        &self,
        container: SavedContainer,
        files: &[BorrowedFd<'_>],
        timeout: Duration,
    ) -> Result<(Layout, Vec<OwnedFd>)> {
        match self.exchange(&Request::Branch { container, timeout }, files)? {
            (Reply::Layout(layout), layers) => Ok((layout, layers)),
            (other, _) => Err(unexpected(&other)),
        }
    }

    /// A guest from an earlier release's checkpoint cannot, so that is only a warning.
    pub fn rename(&self, container: String, name: String) -> Result<()> {
        if let Reply::Warning(Some(reason)) = self.ask(&Request::Rename { container, name }, &[])? {
            log::warn(format_args!("the container keeps its host name: {}", printable(&reason)));
        }
        Ok(())
    }

    /// Returns a warning, if there is one.
    pub fn offload(&self) -> Result<Option<String>> {
        match self.ask(&Request::Offload, &[])? {
            Reply::Warning(warning) => Ok(warning),
            other => Err(unexpected(&other)),
        }
    }

    pub fn wake(&self) -> Result<()> {
        self.ask(&Request::Wake, &[]).map(drop)
    }

    pub fn condition(&self) -> Result<Condition> {
        match self.ask(&Request::Condition, &[])? {
            Reply::Condition(text) => serde_json::from_str(&text).cannot("read the VM's condition"),
            other => Err(unexpected(&other)),
        }
    }

    pub fn last_figures(&self, container: &str) -> Result<Option<BTreeMap<String, String>>> {
        match self.ask(&Request::LastFigures { container: container.to_owned() }, &[])? {
            Reply::Figures(files) => Ok(files),
            other => Err(unexpected(&other)),
        }
    }

    pub fn change_egress(&self, allows: bool, rule: String) -> Result<()> {
        self.ask(&Request::Egress { allows, rule }, &[]).map(drop)
    }

    pub fn use_resolver(&self, files: [String; 2]) -> Result<()> {
        self.ask(&Request::Resolver(files), &[]).map(drop)
    }

    pub fn release(&self) -> Result<()> {
        self.ask(&Request::Release, &[]).map(drop)
    }

    /// Why a session with the guest broke with `error`.
    pub fn explain(&self, error: &io::Error) -> Error {
        let _ = self.channel.set_timeout(Some(LAST_WORDS));
        Error::Reported(match self.channel.recv::<Result<Reply, String>>() {
            Ok(Err(reason)) => reason,
            Err(silence) if silence.kind() != io::ErrorKind::TimedOut => {
                "the VM is gone: its monitor was killed; `dmesg` says so if the host's OOM killer did it, and the audit log if its seccomp filter did".into()
            }
            _ if error.kind() == io::ErrorKind::TimedOut => {
                "the guest did not answer in time; if it has frozen, `pvisor delete --force` ends it".into()
            }
            _ => format!("the connection to the guest broke: {}", describe(error)),
        })
    }

    fn ask(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Reply> {
        Ok(self.exchange(request, fds)?.0)
    }

    fn exchange(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<(Reply, Vec<OwnedFd>)> {
        self.channel.send_with(request, fds).map_err(|error| self.explain(&error))?;
        self.await_answer()?;
        let received = self.channel.recv_with::<Result<_, String>>();
        let (answer, fds) = received.map_err(|error| self.explain(&error))?;
        Ok((answer.map_err(Error::Reported)?, fds))
    }

    fn await_answer(&self) -> Result<()> {
        let Some(dir) = &self.dir else { return Ok(()) };
        let probe = || {
            let second = dir.connect(MONITOR_SOCKET)?;
            second.set_timeout(Some(PATIENCE))?;
            second.send(&Request::Grow(0))?;
            second.recv::<Result<Reply, String>>()
        };
        while !is_ready(&self.channel, SILENCE) {
            let is_stuck = probe().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
            if is_stuck && !is_ready(&self.channel, Duration::ZERO) {
                return Err(Error::Reported(format!(
                    "the monitor of container {} did not answer within {PATIENCE:?}: it is stopped, \
                     frozen or starved; `pvisor delete --force` ends it",
                    dir.id
                )));
            }
        }
        Ok(())
    }
}

fn unexpected(reply: &Reply) -> Error {
    Error::Reported(format!(
        "the monitor answered {reply:?}; restart the container after an upgrade"
    ))
}
