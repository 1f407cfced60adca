//! Real guests, on the kvm engine where it works and on the emulated one elsewhere.

mod fs;
mod guest;
mod kvm;
mod machine;
mod net;
mod vsock;
