//! A sandbox's network: its gateway, its published ports, and the socket for `allow` and `deny`.

use std::io::{IsTerminal, Write};
use std::net::TcpListener;
use std::os::fd::BorrowedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use pvisor_net::Gateway;
use pvisor_net::egress::{BadRule, Rule};
use pvisor_protocol::Channel;
use pvisor_workspace::record::{Connection, LaterRule, Record};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Publication, SandboxOptions};
use crate::error::Context;
use crate::paths::{by_short_path, write_atomically};
use crate::plan::egress;
use crate::settings::read_optional;
use crate::{Error, Result};

const SOCKET: &str = "control.sock";
/// The rules that were added during the run, for a fork.
const LATER: &str = "rules.json";
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Network {
    gateway: Arc<Gateway>,
    control: UnixListener,
    published: Vec<(TcpListener, u16)>,
    later: Arc<Mutex<Vec<LaterRule>>>,
    later_path: PathBuf,
}

/// The terminal may be raw.
fn tell(line: &str) {
    let end = if std::io::stderr().is_terminal() { "\r\n" } else { "\n" };
    let _ = std::io::stderr().write_all(format!("pvisor: {line}{end}").as_bytes());
}

impl Network {
    pub fn new(name: &str, scratch: &Path, options: &SandboxOptions) -> Result<Self> {
        let guard = egress::guard(&[], name, tell).map_err(Error::Reported)?;
        guard.use_resolver(egress::host_resolver());
        let gateway = Gateway::new(guard).cannot("create a network namespace")?;
        let rules =
            options.allow.iter().map(|rule| (true, rule.clone())).chain(options.later.clone());
        for (allows, rule) in rules {
            gateway.change(allows, rule).map_err(Error::Reported)?;
        }
        let listen = |it: &Publication| {
            Ok((TcpListener::bind(it.host).cannot(format_args!("listen on {}", it.host))?, it.port))
        };
        let published = options.publish.iter().map(listen).collect::<Result<_>>()?;
        let control = by_short_path(&scratch.join(SOCKET), |path| UnixListener::bind(path));
        let control = control.cannot(format_args!("listen in {scratch:?}"))?;
        Ok(Self {
            gateway,
            control,
            published,
            later: Arc::default(),
            later_path: scratch.join(LATER),
        })
    }

    pub fn namespace(&self) -> BorrowedFd<'_> {
        self.gateway.namespace()
    }

    /// Call it after the last fork.
    pub fn start(&mut self) -> std::io::Result<()> {
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
        self.gateway.start()?;
        self.published
            .drain(..)
            .try_for_each(|(listener, port)| self.gateway.publish(listener, port))?;
        let (gateway, later, control) =
            (self.gateway.clone(), self.later.clone(), self.control.try_clone()?);
        let path = self.later_path.clone();
        let serve = move || {
            for client in control.incoming().flatten().map(Channel::new) {
                let request = client.set_timeout(Some(PATIENCE)).and_then(|()| client.recv());
                let Ok::<(bool, String), _>((allows, text)) = request else { continue };
                let rule = text.parse().map_err(|error: BadRule| error.to_string());
                let changed = rule.and_then(|rule| gateway.change(allows, rule));
                let changed = changed.and_then(|()| {
                    let mut later = later.lock().unwrap_or_else(PoisonError::into_inner);
                    later.push(LaterRule { allows, rule: text });
                    let noted =
                        write_atomically(&path, serde_json::json!(*later).to_string().as_bytes());
                    let action =
                        format!("note the rule in {path:?}, so it holds, but not for forks");
                    noted.cannot(action).map_err(|error| error.to_string())
                });
                let _ = client.send(&changed);
            }
        };
        std::thread::Builder::new().spawn(serve).map(drop)
    }

    pub fn finish(&self, record: &mut Record) {
        self.gateway.finish();
        let connections = self.gateway.guard().tallies().into_iter().map(|it| {
            let protocol = format!("{:?}", it.protocol).to_lowercase();
            Connection { protocol, to: it.to, allowed: it.allowed, count: it.count }
        });
        record.connections = connections.collect();
        record.run.later.append(&mut self.later.lock().unwrap_or_else(PoisonError::into_inner));
    }
}

/// The rules that have been added to the sandbox that runs in `scratch`.
pub fn later_rules(scratch: &Path) -> Result<Vec<LaterRule>> {
    let path = scratch.join(LATER);
    let parse = |text: String| serde_json::from_str(&text).map_err(|it| Error::file(&path, it));
    read_optional(&path)?.map_or(Ok(Vec::new()), parse)
}

/// Has the sandbox that runs in `scratch` change its policy.
pub fn change(name: &str, scratch: &Path, allows: bool, rule: &Rule) -> Result<()> {
    let sandbox = by_short_path(&scratch.join(SOCKET), |path| UnixStream::connect(path));
    let sandbox = sandbox.map(Channel::new).map_err(|_| {
        Error::Reported(format!(
            "the sandbox {name} is not running, and a policy lasts for one run; give --allow to the next"
        ))
    })?;
    let sent = sandbox
        .set_timeout(Some(PATIENCE))
        .and_then(|()| sandbox.send(&(allows, rule.to_string())));
    let answer = sent.and_then(|()| sandbox.recv::<Result<(), String>>());
    answer
        .cannot(format_args!("reach the sandbox {name}, which may be suspended"))?
        .map_err(Error::Reported)
}
