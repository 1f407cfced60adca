//! What `tests/fuzz` drives. Nothing here opens a network socket.

use std::net::SocketAddr;

use crate::egress::Guard;
pub use crate::gateway::packet::Packet;
pub use crate::session::Session;

/// The answer to a DNS query, with `upstream` in place of the host's resolvers.
pub fn resolve(
    guard: &Guard,
    query: &[u8],
    upstream: impl Fn(&[u8]) -> Vec<u8>,
) -> Option<Vec<u8>> {
    guard.answer_with(query, &|_, query| Ok(upstream(query)))
}

pub fn permits(guard: &Guard, to: SocketAddr) -> bool {
    guard.would_permit(to)
}
