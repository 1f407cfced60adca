//! What the user asks of a sandbox.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use pvisor_net::egress::Rule;
use pvisor_workspace::record::Isolation;

use crate::ContainerId;

#[derive(Clone)]
pub struct SandboxOptions {
    /// Without one, the stage gets a new name, and goes again if nothing has changed.
    pub name: Option<ContainerId>,
    pub image: Option<String>,
    /// The stage's own, or else the working directory.
    pub workspace: Option<PathBuf>,
    pub allow: Vec<Rule>,
    /// Rules that follow those, and whether each allows.
    pub later: Vec<(bool, Rule)>,
    pub isolation: Isolation,
    pub env: Vec<(String, String)>,
    pub mounts: Vec<ExtraMount>,
    pub publish: Vec<Publication>,
    /// A shell if it is empty.
    pub command: Vec<String>,
    /// Where it starts, if that is in the workspace.
    pub directory: Option<PathBuf>,
}

/// `SRC:DST[:ro]`. Its writes are not staged.
#[derive(Clone, Debug)]
pub struct ExtraMount {
    pub source: PathBuf,
    pub destination: PathBuf,
    pub is_read_only: bool,
}

impl FromStr for ExtraMount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (source, destination, is_read_only) = match text.split(':').collect::<Vec<_>>()[..] {
            [source, destination] | [source, destination, "rw"] => (source, destination, false),
            [source, destination, "ro"] => (source, destination, true),
            _ => return Err("write SRC:DST or SRC:DST:ro".into()),
        };
        let destination: PathBuf = Path::new(destination).components().collect();
        let is_plain = destination.is_absolute()
            && destination.file_name().is_some()
            && destination.components().all(|part| part != Component::ParentDir);
        if !is_plain || ["/dev", "/proc", "/sys"].iter().any(|own| destination.starts_with(own)) {
            return Err(
                "DST must be an absolute path, other than / and outside /dev, /proc and /sys"
                    .into(),
            );
        }
        let source = std::fs::canonicalize(source).map_err(|error| {
            format!("cannot find {source:?}: {}", pvisor_protocol::describe(&error))
        })?;
        Ok(Self { source, destination, is_read_only })
    }
}

impl fmt::Display for ExtraMount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = if self.is_read_only { ":ro" } else { "" };
        write!(f, "{}:{}{suffix}", self.source.display(), self.destination.display())
    }
}

/// `[ADDRESS:]PORT:PORT`: where the host listens, by default on loopback, and the sandbox's port.
#[derive(Clone, Copy, Debug)]
pub struct Publication {
    pub host: SocketAddr,
    pub port: u16,
}

impl FromStr for Publication {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let on_loopback = host.parse().ok().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
            let own = Self { host: on_loopback.or(host.parse().ok())?, port: port.parse().ok()? };
            (own.host.port() != 0 && own.port != 0).then_some(own)
        };
        parse().ok_or("write HOST_PORT:PORT or ADDRESS:HOST_PORT:PORT, as in 8080:80".into())
    }
}

impl fmt::Display for Publication {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
