//! The virtio devices. Each keeps what it holds of the guest's as plain data, never as pointers.

pub mod balloon;
pub mod entropy;
pub mod fs;
pub mod net;
pub mod vsock;
