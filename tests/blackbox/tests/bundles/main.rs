//! The runtime's command line, on bare bundles.

mod bad_input;
mod exec;
mod hooks;
mod lifecycle;
mod limits;
mod mounts;
mod process;
mod stdio;
mod vm;
