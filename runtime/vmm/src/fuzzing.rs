//! What `tests/fuzz` drives: one device with its worker, but no engine and no thread.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use pvisor_fs::Server;
use pvisor_memory::GuestRam;

pub use crate::devices::net::frame;
use crate::devices::{balloon::Balloon, entropy::Entropy, fs::Fs, net::Net, vsock};
use crate::virtio::{Poller, Workers};
pub use crate::virtio::{RingSetup, SavedDevice, Worker};
use crate::vm::Machine;
use crate::{Engine, Error, error::Context};

/// A kind of device, with its side of the host.
pub enum Model {
    Balloon,
    Entropy,
    Fs(Arc<Server>),
    /// A VLAN, and the datagram socket that is its tap.
    Net(u16, OwnedFd),
    Vsock(vsock::OnConnect),
}

pub struct Rig {
    workers: Workers,
    machine: Machine,
    connector: Option<vsock::Connector>,
}

impl Rig {
    pub fn new(ram: &Arc<GuestRam>, model: Model) -> Result<Self, Error> {
        let files = if let Model::Fs(server) = &model { vec![server.clone()] } else { Vec::new() };
        let machine = Machine::new(ram.clone(), files.into())?;
        let (mut workers, poller, mut connector) = (Workers::new(&machine), Poller::new()?, None);
        match model {
            Model::Balloon => workers.add(poller, Balloon),
            Model::Entropy => workers.add(poller, Entropy),
            Model::Fs(server) => {
                workers.add(poller.clone(), Fs::new(&poller, "fs", server, ram, &Engine::Kvm)?)
            }
            Model::Net(vlan, socket) => {
                let (device, taps) = Net::new(&poller);
                taps.attach_socket(vlan, socket).to("attach a socket as a tap")?;
                workers.add(poller, device)
            }
            Model::Vsock(on_connect) => {
                let (device, own) = vsock::Vsock::new(&poller, on_connect, machine.offload.clone());
                connector = Some(own);
                workers.add(poller, device)
            }
        }?;
        Ok(Self { workers, machine, connector })
    }

    pub fn worker(&self) -> &Worker {
        &self.workers.all()[0]
    }

    pub fn has_stopped(&self) -> bool {
        self.machine.stop.get().is_some()
    }

    /// Any device but vsock drops the stream.
    pub fn connect(&self, port: u32, stream: UnixStream) {
        if let Some(connector) = &self.connector {
            connector.connect(port, stream);
        }
    }
}
