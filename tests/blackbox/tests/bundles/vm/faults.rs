use pvisor_blackbox::{Bundle, eventually};
use serde_json::json;

use super::{call_with_settings, inspect};

#[test]
fn a_guest_that_does_not_boot_in_time_is_an_error() {
    let bundle = Bundle::idle();
    call_with_settings(&bundle, "boot_timeout = '1ms'\ntemplates = false", &["create", "ID"])
        .fails(1, &["did not boot within 1ms", "guest kernel"]);
    bundle.assert_nothing_left_behind();
}

#[test]
fn a_guest_that_panics_is_reported_with_its_last_messages() {
    // With this setting, an OOM kill takes the kernel down.
    let script = "echo 2 >/proc/sys/vm/panic_on_oom; echo before; sleep 1; dd if=/dev/zero of=/dev/null bs=100M count=1";
    let bundle = Bundle::running(script)
        .with("/linux/readonlyPaths", json!([]))
        .with("/linux/resources/memory/limit", 16 << 20);
    let out = bundle.run();
    out.exits(255, "before");
    assert!(out.stderr.contains("Kernel panic - not syncing: Out of memory"), "{out:#?}");
    bundle.assert_nothing_left_behind();
}

#[test]
fn killing_the_monitor_or_the_stand_in_ends_the_container_and_delete_cleans_up() {
    for victim in ["monitor_pid", "pid"] {
        let bundle = Bundle::idle().started();
        let vm = inspect(&bundle);
        bundle.sh(&format!("kill -KILL {}", vm[victim])).ok();
        bundle.await_status("stopped");
        let processes = bundle.cgroups()[0].join("cgroup.procs");
        eventually("", || std::fs::read_to_string(&processes).unwrap());
        bundle.call(&["delete", "--force", "ID"]).ok();
        bundle.assert_nothing_left_behind();
    }
}

#[test]
fn a_vm_that_has_hung_can_still_be_deleted() {
    let bundle = Bundle::idle().started();
    bundle.sh(&format!("kill -STOP {}", inspect(&bundle)["monitor_pid"])).ok();
    bundle.call(&["delete", "--force", "ID"]).ok();
    bundle.assert_nothing_left_behind();
}

#[test]
fn a_create_that_is_killed_leaves_only_what_delete_removes() {
    let hook = json!([{"path": "/bin/sh", "args": ["sh", "-c", "kill -KILL $PPID"]}]);
    let bundle = Bundle::idle().with("/hooks/prestart", hook);
    assert_eq!(bundle.call(&["create", "ID"]).code, None);
    assert_eq!(bundle.state()["status"], "stopped");
    bundle.call(&["delete", "ID"]).ok();
    bundle.assert_nothing_left_behind();
}

#[test]
fn a_damaged_record_can_be_deleted_by_force() {
    let bundle = Bundle::idle();
    bundle.sh("mkdir -p state/$ID; echo '{\"form' >state/$ID/state.json").ok();
    bundle.call(&["state", "ID"]).fails(1, &["state.json", "delete --force"]);
    bundle.call(&["delete", "--force", "ID"]).ok();
    bundle.assert_nothing_left_behind();
}

#[test]
fn a_disk_that_fills_at_any_point_of_a_create_gives_an_error_and_leaves_nothing() {
    let bundle = Bundle::running("echo ran");
    let script = r#"mkdir state; mount -t tmpfs -o size=4k tmpfs state
        for ((kib = 4; ; kib += 4)); do
            mount -o remount,size=${kib}k state
            ! rt run $ID 2>said || break
            grep -q "no space left" said || cat said
            rt delete --force $ID; ls state
        done
        ((kib > 4)); ls state"#;
    bundle.write("script", script);
    bundle.sh("unshare --mount bash -eu script").prints("ran");
    bundle.assert_nothing_left_behind();
}

#[test]
fn a_container_on_a_full_disk_gets_the_error_and_keeps_what_it_had_written() {
    let fill = "for dir in / /v/; do echo kept >${dir}note; sync
        dd if=/dev/zero of=${dir}large bs=64k count=999 conv=fsync 2>&1 | grep -c 'No space left'; done";
    let bundle = Bundle::running(fill).with_volume(&["bind"]);
    let script = "mv rootfs image; mkdir rootfs
        for dir in rootfs volume; do mount -t tmpfs -o size=8m tmpfs $dir; done
        cp -a image/. rootfs; rt run $ID; cat rootfs/note volume/note";
    bundle.write("script", script);
    bundle.sh("unshare --mount bash -eu script").prints("1\n1\nkept\nkept");
    bundle.assert_nothing_left_behind();
}
