//! Every command ends, and says why, when the guest or its monitor no longer answers.

use pvisor_blackbox::{Bundle, eventually, on_kvm};
use serde_json::json;

use super::{inspect, write_settings};

/// Each gets a container of its own, because some wait for a lock that another holds.
const COMMANDS: &[&str] = &[
    "exec $ID true",
    "pause $ID",
    "kill $ID TERM",
    "events --stats $ID",
    "update --pids-limit 99 $ID",
    "offload $ID",
];
const ON_KVM: &[&str] = &["checkpoint --image-path saved $ID", "fork $ID child"];

fn try_each_command(freeze: fn(&Bundle)) {
    let commands = COMMANDS.iter().chain(if on_kvm() { ON_KVM } else { &[] });
    let start = |_| {
        let bundle = Bundle::idle().with("/linux/readonlyPaths", json!([]));
        let bundle = bundle.with("/linux/resources/memory/limit", 64 << 20);
        write_settings(
            &bundle,
            &format!("store_dir = {:?}\nsnapshot_timeout = '20s'", bundle.path("store")),
        );
        bundle.sh("PVISOR_CONFIG=settings.toml rt run -d $ID >out 2>&1").ok();
        bundle.exec("echo acknowledged >/note").ok();
        bundle
    };
    let bundles: Vec<_> = commands.clone().map(start).collect();
    std::thread::scope(|scope| {
        for (bundle, command) in bundles.iter().zip(commands) {
            scope.spawn(move || {
                freeze(bundle);
                let out = bundle.sh(&format!("PVISOR_CONFIG=settings.toml rt {command}"));
                out.fails(if command.starts_with("exec") { 255 } else { 1 }, &["did not answer"]);
                bundle.call(&["delete", "--force", "ID"]).ok();
                assert_eq!(bundle.read("rootfs/note"), "acknowledged\n");
                bundle.assert_nothing_left_behind();
                bundle.sh("find store -mindepth 1 ! -name forks").prints("");
            });
        }
    });
}

#[test]
#[ignore = "long"]
fn with_a_frozen_guest() {
    try_each_command(|bundle| {
        // A kernel that panics with this setting spins for ever.
        let panic = "cd /proc/sys; echo 0 >kernel/panic; echo 2 >vm/panic_on_oom; sleep 2
            dd if=/dev/zero of=/dev/null bs=100M count=1";
        bundle.call(&["exec", "-d", "ID", "sh", "-c", panic]).ok();
        eventually(Some(137), || {
            bundle.sh("timeout -s KILL 20 bash -c 'exec $PVISOR_BIN --root state exec $ID true'; exit").code
        });
    });
}

#[test]
#[ignore = "long"]
fn with_a_frozen_monitor() {
    try_each_command(|bundle| {
        bundle.sh(&format!("kill -STOP {}", inspect(bundle)["monitor_pid"])).ok();
    });
}
