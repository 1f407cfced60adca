//! A container's network, as its programs and its neighbours see it.
//!
//! Runs under `tests/engines --docker`, except for `rootless::`, which needs `--rootless`.
//! Everything outside `vm::` passes on runc too.

mod bridge;
mod checks;
mod docker;
mod host;
mod loopback;
mod party;
mod puppet;
mod rootless;
mod unix;
mod vm;
