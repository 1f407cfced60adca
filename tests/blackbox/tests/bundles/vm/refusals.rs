use pvisor_blackbox::Bundle;
use serde_json::json;

use super::call_with_settings;

#[test]
fn what_a_vm_cannot_honour_is_refused_by_name_with_a_remedy() {
    let notify = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir"], "action": "SCMP_ACT_NOTIFY"}]});
    for (pointer, value, words) in [
        (
            "/linux/devices",
            json!([{"path": "/dev/sda", "type": "b", "major": 8, "minor": 0}]),
            ["/dev/sda", "runc"],
        ),
        ("/linux/namespaces", json!([{"type": "mount"}]), ["pid namespace", "of its own"]),
        ("/linux/intelRdt", json!({"closID": "a"}), ["linux.intelRdt", "remove it"]),
        ("/linux/seccomp", notify, ["SCMP_ACT_NOTIFY", "another action"]),
        (
            "/mounts/-",
            json!({"destination": "/d", "type": "ext4", "source": "/dev/sda"}),
            ["ext4", "bind that"],
        ),
        ("/annotations/pvisor.kernel", json!("/tmp/mine"), ["pvisor.kernel", "memory, vcpus"]),
        ("/process/user/uid", json!("root"), ["process.user.uid", "config.json"]),
        ("/process/cwd", json!("relative"), ["process.cwd", "absolute"]),
    ] {
        let bundle = Bundle::idle().with(pointer, value);
        bundle.call(&["create", "ID"]).fails(1, &words);
        bundle.assert_nothing_left_behind();
    }
}

#[test]
fn a_malformed_deep_or_huge_config_is_refused_with_the_cause() {
    let bundle = Bundle::idle();
    for (text, cause) in [
        ("{\"a\":", "line 1"),
        (&"[".repeat(100_000), "128 levels"),
        (&" ".repeat(9 << 20), "8 MiB"),
        ("[]", "object"),
    ] {
        bundle.write("config.json", text);
        bundle.call(&["create", "ID"]).fails(1, &["config.json", cause]);
    }
    bundle.assert_nothing_left_behind();
}

#[test]
fn a_setting_without_effect_is_warned_of() {
    let bundle = Bundle::running("true")
        .with("/process/apparmorProfile", "strict")
        .with("/linux/resources/memory/swappiness", 10);
    bundle.call(&["--log", "log", "run", "ID"]).ok();
    let log = bundle.read("log");
    assert!(
        log.contains("process.apparmorProfile has no effect") && log.contains("memory.swappiness"),
        "{log}"
    );
}

#[test]
fn a_missing_or_broken_kernel_is_named() {
    let bundle = Bundle::idle();
    call_with_settings(&bundle, "kernel = '/absent/vmlinux'", &["create", "ID"])
        .fails(1, &["/absent/vmlinux", "pvisor setup"]);
    call_with_settings(&bundle, "kernel = '/etc/passwd'", &["create", "ID"])
        .fails(1, &["/etc/passwd"]);
    bundle.assert_nothing_left_behind();
}

#[test]
fn without_kvm_emulation_is_never_chosen_silently() {
    let bundle = Bundle::idle();
    bundle.write("settings.toml", "");
    let script = "export PVISOR_CONFIG=settings.toml; unshare -m bash -c '[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm; rt create $ID'";
    bundle.sh(script).fails(1, &["/dev/kvm", "--allow-emulation"]);
    bundle.assert_nothing_left_behind();
}
