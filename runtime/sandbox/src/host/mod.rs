//! Preparing a host to run pVisor, and checking that it can.

mod containerd;
mod doctor;
mod engines;
mod kernel;
mod removal;
mod setup;

pub use doctor::{Check, Diagnosis, Verdict, diagnose};
pub use removal::unregister;
pub use setup::{SetupOptions, setup};
