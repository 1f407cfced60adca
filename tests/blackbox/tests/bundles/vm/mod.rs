//! What sets a VM runtime apart, and so does not hold for runc.

mod checkpoint;
mod faults;
mod host;
mod isolation;
mod refusals;
mod sharing;
mod templates;

use pvisor_blackbox::{Bundle, Outcome, finish};

/// Writes the suite's settings to the bundle's `settings.toml`, with those in `changed` replaced.
fn write_settings(bundle: &Bundle, changed: &str) {
    let key = |line: &str| line.split(' ').next().map(str::to_owned);
    let usual =
        std::fs::read_to_string(std::env::var_os("PVISOR_CONFIG").expect("set PVISOR_CONFIG"))
            .unwrap();
    let kept = usual.lines().filter(|line| changed.lines().all(|new| key(new) != key(line)));
    bundle.write("settings.toml", &kept.chain(changed.lines()).collect::<Vec<_>>().join("\n"));
}

fn call_with_settings(bundle: &Bundle, changed: &str, args: &[&str]) -> Outcome {
    write_settings(bundle, changed);
    finish(bundle.command(args).env("PVISOR_CONFIG", bundle.path("settings.toml")))
}

fn inspect(bundle: &Bundle) -> serde_json::Value {
    bundle.call(&["inspect", "--json", "ID"]).json()
}

/// The host's clock, as `date +%s` prints it.
fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Inverts the byte in the middle of a file.
fn corrupt(path: &std::path::Path) {
    use std::os::unix::fs::FileExt;
    let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
    let (middle, mut byte) = (file.metadata().unwrap().len() / 2, [0]);
    file.read_exact_at(&mut byte, middle).unwrap();
    file.write_all_at(&[!byte[0]], middle).unwrap();
}

/// Cuts a file to half its length.
fn truncate(path: &std::path::Path) {
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
}
