//! Podman habits. Run under `tests/engines --image debian`.

mod files;
mod pods;
mod processes;
mod smoke;
mod vm;
