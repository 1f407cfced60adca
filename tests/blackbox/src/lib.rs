//! What the black-box suites are written with.
//!
//! They drive the binary in `$PVISOR_BIN`, directly on bundles or through real engines. Everything
//! outside a module named `vm` also passes on runc.

mod bundle;
mod outcome;
pub mod proxy;
mod registry;
mod scene;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use bundle::Bundle;
pub use outcome::{Outcome, finish};
pub use registry::Registry;
pub use scene::Scene;

/// Only a hang comes near this, even in the lab.
pub const PATIENCE: Duration = Duration::from_secs(240);

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The runtime under test.
pub fn runtime() -> PathBuf {
    std::env::var_os("PVISOR_BIN")
        .expect("set PVISOR_BIN to the runtime, or use `make test`")
        .into()
}

/// A number that sets a long test's course, from the environment.
pub fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

/// Whether pvisor takes the kvm engine here. The other has neither templates nor checkpoints.
pub fn on_kvm() -> bool {
    static ON_KVM: LazyLock<bool> = LazyLock::new(|| {
        // It also fails for what no test needs.
        let doctor = finish(Command::new(runtime()).args(["doctor", "--json"]));
        match doctor.stdout.parse::<serde_json::Value>().unwrap_or_default()["engine"].as_str() {
            Some("kvm") => true,
            Some("emulated") => false,
            _ => panic!("no engine works: {doctor:#?}"),
        }
    });
    *ON_KVM
}

/// Repeats `probe` until it gives `wanted`.
#[track_caller]
pub fn eventually<T: PartialEq<W> + std::fmt::Debug, W: std::fmt::Debug>(
    wanted: W,
    mut probe: impl FnMut() -> T,
) {
    let deadline = Instant::now() + PATIENCE / 2;
    loop {
        let got = probe();
        if got == wanted {
            return;
        }
        assert!(Instant::now() < deadline, "wanted {wanted:?}, still got {got:?}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
