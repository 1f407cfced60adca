use pvisor_blackbox::Bundle;
use serde_json::json;

use super::now;

#[test]
fn the_guest_has_its_own_kernel_several_cpus_and_memory_above_4_gib() {
    let script = "cat /proc/sys/kernel/random/boot_id; uname -r | grep -o pvisor; nproc; \
        awk '/MemTotal/ { print ($2 > 4500 * 1024) }' /proc/meminfo; taskset 4 true && date +%s";
    let bundle = Bundle::running(script);
    let before = now();
    let out = super::call_with_settings(&bundle, "vcpus = 3\nmemory = '5G'", &["run", "ID"]);
    let lines: Vec<_> = out.ok().lines().collect();
    assert_ne!(
        lines[0],
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim()
    );
    assert_eq!(lines[1..4], ["pvisor", "3", "1"]);
    assert!((before..=now()).contains(&lines[4].parse().unwrap()), "{out:#?}");
}

#[test]
fn root_of_the_guest_cannot_write_what_the_host_made_read_only() {
    let script = "mount -o remount,rw /v; mount -o remount,rw /; touch /v/f; touch /f; \
        mkdir /dev/x; mount -t virtiofs shared /dev/x; touch /dev/x/*/f; ls /dev/x | wc -l";
    let bundle = Bundle::running(script)
        .with("/root/readonly", true)
        .with_volume(&["bind", "ro"])
        .with_capabilities(&["CAP_SYS_ADMIN"]);
    bundle.run().prints("1");
    assert!(!bundle.path("volume/f").exists() && !bundle.path("rootfs/f").exists());
}

#[test]
fn a_privileged_container_has_the_guests_devices_and_none_of_the_hosts() {
    let disk = json!({"path": "/dev/sda", "type": "b", "major": 8, "minor": 0});
    let bundle =
        Bundle::running("ls /dev/sda 2>&1; : </dev/fuse && : </dev/net/tun && echo opened")
            .with("/linux/resources/devices", json!([{"allow": true, "access": "rwm"}]))
            .with("/linux/devices", json!([disk]));
    bundle.run().prints("ls: /dev/sda: No such file or directory\nopened");
}

#[test]
fn the_stand_in_sees_only_the_view() {
    let bundle = Bundle::idle().with_volume(&["bind"]).started();
    bundle.write("volume/f", "in the volume");
    let root = format!("/proc/{}/root", bundle.state()["pid"]);
    bundle.sh(&format!("cat {root}/v/f; ! test -e {root}/$PWD")).prints("in the volume");
    // A copy to a tmpfs of the guest must fail, not vanish.
    bundle.sh(&format!("touch {root}/dev/shm/f")).exits(1, "");
}

#[test]
fn an_emulated_guest_survives_patching_its_own_code() {
    // Each quota that comes and goes flips a static key, while the other vCPU runs that code.
    let script = "cd /sys/fs/cgroup; mount -o remount,rw .; mkdir a b; echo 1 >a/cgroup.procs; echo +cpu >cgroup.subtree_control; \
        (while :; do /bin/true; done) & for n in $(seq 200); do echo 50000 >b/cpu.max; echo max >b/cpu.max; done; echo survived";
    Bundle::running(script).with_capabilities(&["CAP_SYS_ADMIN"]).run().prints("survived");
}

#[test]
fn walking_a_tree_leaves_the_monitor_with_few_descriptors() {
    let bundle = Bundle::idle().with_volume(&["bind"]);
    bundle.sh("cd volume; seq 1200 | xargs touch").ok();
    let bundle = bundle.started();
    bundle.exec("cat /v/* && ls /v | wc -l").prints("1200");
    let open = std::fs::read_dir(format!("/proc/{}/fd", super::inspect(&bundle)["monitor_pid"]));
    let open = open.unwrap().count();
    assert!(open < 512, "{open} are open");
}
