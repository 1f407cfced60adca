//! What sets a VM runtime apart, and so does not hold for runc.

mod faults;
mod host;
mod isolation;
mod refusals;
mod sharing;

use pvisor_blackbox::{Bundle, Outcome, finish};

/// Calls the runtime with the suite's settings, of which those in `changed` are replaced.
fn call_with_settings(bundle: &Bundle, changed: &str, args: &[&str]) -> Outcome {
    let key = |line: &str| line.split(' ').next().map(str::to_owned);
    let usual =
        std::fs::read_to_string(std::env::var_os("PVISOR_CONFIG").expect("set PVISOR_CONFIG"))
            .unwrap();
    let kept = usual.lines().filter(|line| changed.lines().all(|new| key(new) != key(line)));
    bundle.write("settings.toml", &kept.chain(changed.lines()).collect::<Vec<_>>().join("\n"));
    finish(bundle.command(args).env("PVISOR_CONFIG", bundle.path("settings.toml")))
}

fn inspect(bundle: &Bundle) -> serde_json::Value {
    bundle.call(&["inspect", "--json", "ID"]).json()
}
