//! Private network namespaces that join a client to a guest.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::{panic, thread};

use anyhow::Result;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::host::Host;
use crate::process::output_of;

const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 99, 0, 1);
pub const SERVER: Ipv4Addr = Ipv4Addr::new(10, 99, 0, 2);
pub const TAP: &str = "tap0";

/// A network namespace, which is deleted on drop.
pub struct Namespace {
    name: String,
}

impl Namespace {
    fn new(host: &Host) -> Result<Self> {
        let name = host.unique_name();
        output_of(Command::new("ip").args(["netns", "add", &name]))?;
        let namespace = Self { name };
        namespace.ip("link set lo up")?;
        Ok(namespace)
    }

    /// The client's namespace, with a tap that leads to the server.
    pub fn with_tap(host: &Host) -> Result<Self> {
        let client = Self::new(host)?;
        client.ip(&format!("tuntap add {TAP} mode tap vnet_hdr"))?;
        client.bring_up(TAP, CLIENT)?;
        Ok(client)
    }

    /// The client's namespace and a container's, joined by a veth as an engine would.
    pub fn veth_pair(host: &Host) -> Result<(Self, Self)> {
        let (client, server) = (Self::new(host)?, Self::new(host)?);
        client.ip(&format!("link add veth0 type veth peer name eth0 netns {}", server.name))?;
        client.bring_up("veth0", CLIENT)?;
        server.bring_up("eth0", SERVER)?;
        server.ip(&format!("route add default via {CLIENT}"))?;
        Ok((client, server))
    }

    pub fn path(&self) -> PathBuf {
        PathBuf::from("/run/netns").join(&self.name)
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.path().display())).arg(program);
        command
    }

    /// Runs `work` on a thread that is inside the namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let namespace = File::open(self.path())?;
        thread::scope(|scope| {
            let inside = scope.spawn(|| {
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
                work()
            });
            inside.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }

    fn bring_up(&self, link: &str, address: Ipv4Addr) -> Result<()> {
        self.ip(&format!("address add {address}/24 dev {link}"))?;
        self.ip(&format!("link set {link} up"))
    }

    fn ip(&self, words: &str) -> Result<()> {
        output_of(Command::new("ip").args(["-n", &self.name]).args(words.split(' '))).map(drop)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // If this fails, it still goes with the mount namespace of tests/engines.
        let _ = output_of(Command::new("ip").args(["netns", "delete", &self.name]));
    }
}
