//! What sets a VM runtime apart, and so does not hold for runc.

mod checkpoint;
mod faults;
mod fork;
mod frozen;
mod host;
mod isolation;
mod jail;
mod offload;
mod offload_endurance;
mod reboot;
mod refusals;
mod shared_backing;
mod sharing;
mod sleeper;
mod templates;

use pvisor_blackbox::{Bundle, Outcome, eventually, finish};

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

/// Gives `script` to a container whose shell reads the FIFO `in` and writes the file `out`.
fn tell(bundle: &Bundle, script: &str) {
    tell_through(bundle, "in", script);
}

fn tell_through(bundle: &Bundle, input: &str, script: &str) {
    use std::io::Write;
    let input = std::fs::File::options().read(true).write(true).open(bundle.path(input));
    input.unwrap().write_all(format!("{script}\n").as_bytes()).unwrap();
}

/// Has such a shell run `script`, and returns what that printed. Unlike an exec, this does not
/// set the guest's clock.
#[track_caller]
fn ask(bundle: &Bundle, script: &str) -> String {
    ask_through(bundle, ["in", "out"], script)
}

#[track_caller]
fn ask_through(bundle: &Bundle, [input, output]: [&str; 2], script: &str) -> String {
    const END: &str = "-end-\n";
    let start = bundle.read(output).len();
    tell_through(bundle, input, &format!("{script}\necho {}", END.trim_end()));
    let answer = || bundle.read(output).split_off(start);
    // A failure shows what has come instead.
    eventually(END, || Some(answer()).filter(|text| !text.ends_with(END)).unwrap_or(END.into()));
    answer().trim_end_matches(END).trim_end().to_owned()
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
