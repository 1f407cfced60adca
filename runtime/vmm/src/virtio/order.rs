//! Keeps what crosses a ring in order with the guest's files.
//!
//! The guest does not wait for its changes to reach the host, nor ask whether its caches are fresh.
//! Nobody can tell, because each message in either direction first brings the files up to date.

use std::sync::Arc;

use pvisor_fs::Server;

use super::Kind;

#[derive(Default)]
pub struct Order {
    outbound: Vec<Arc<Server>>,
    inbound: Vec<Arc<Server>>,
}

impl Order {
    pub fn of(kind: &Kind, ring: usize, servers: &[Arc<Server>]) -> Order {
        match (kind, ring) {
            (Kind::Balloon | Kind::Entropy, _) => Order::default(),
            (Kind::Net | Kind::Vsock, 0) => Order { inbound: servers.to_vec(), ..Order::default() },
            _ => Order { outbound: servers.to_vec(), ..Order::default() },
        }
    }

    /// A chain has been taken from the ring, and is about to be read.
    pub fn taken(&self) {
        self.outbound.iter().for_each(|server| server.before_output());
    }

    /// Chains are about to be shown to the guest.
    pub fn showing(&self) {
        self.inbound.iter().for_each(|server| server.before_input());
    }
}
