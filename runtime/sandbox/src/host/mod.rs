//! Preparing a host to run pVisor, and checking that it can.

mod containerd;
mod doctor;
mod engines;
mod kernel;
mod setup;

pub use doctor::{Check, Diagnosis, Verdict, diagnose};
pub use setup::{SetupOptions, setup};
