use pvisor_blackbox::Bundle;
use serde_json::json;

use super::inspect;

#[test]
fn a_container_that_joins_namespaces_joins_the_vm_and_can_outlive_its_founder() {
    let nested = json!({"destination": "/v/private", "source": "rootfs/etc", "options": ["bind"]});
    let first =
        Bundle::idle().with("/linux/resources/memory/limit", 32 << 20).with_volume(&["bind"]);
    let first = first.with("/mounts/-", nested).started();
    let pid = &first.state()["pid"];
    let joined =
        |kind: &str, file: &str| json!({"type": kind, "path": format!("/proc/{pid}/ns/{file}")});
    let namespaces = json!([{"type": "mount"}, {"type": "pid"}, {"type": "uts"}, joined("network", "net"), joined("ipc", "ipc")]);
    let second = Bundle::idle()
        .with("/linux/namespaces", namespaces)
        .with("/linux/resources/memory/limit", 256 << 20);
    std::os::unix::fs::symlink(first.path("state"), second.path("state")).unwrap();
    std::os::unix::fs::symlink(first.path("volume"), second.path("volume")).unwrap();
    let second = second.with_volume(&["bind"]).started();
    // A FIFO only connects if both have the same inode.
    first.exec("mkfifo /v/fifo; echo through >/v/fifo 2>&1 &").ok();
    second.exec("cat /v/fifo; ls /v/private").prints("through");

    let identity = "cat /proc/sys/kernel/random/boot_id; readlink /proc/self/ns/net; readlink /proc/self/ns/ipc";
    second.exec(identity).prints(first.exec(identity).ok());
    assert_eq!(inspect(&second)["containers"], json!([second.id, first.id]));
    second
        .exec("dd if=/dev/zero of=/dev/null bs=200M count=1 2>/dev/null && echo fits")
        .prints("fits");

    first.call(&["delete", "--force", "ID"]).ok();
    assert_eq!(first.cgroups(), Vec::<std::path::PathBuf>::new());
    second.exec("ls /v").prints("fifo\nprivate");
    second.call(&["delete", "--force", "ID"]).ok();
    second.assert_nothing_left_behind();
}

#[test]
fn a_parent_cgroup_that_was_made_for_one_container_goes_with_the_last() {
    let first = Bundle::idle();
    let parent = format!("{}-parent", first.id);
    let create = |bundle: Bundle| {
        let path = format!("/{parent}/{}", bundle.id);
        bundle.with("/linux/cgroupsPath", path).started()
    };
    let both = [create(first), create(Bundle::idle())];
    let count = format!("find /sys/fs/cgroup -maxdepth 2 -name {parent} | wc -l");
    for (bundle, is_last) in both.iter().zip([false, true]) {
        bundle.call(&["delete", "--force", "ID"]).ok();
        assert_eq!(bundle.sh(&count).ok() == "0", is_last);
    }
}
