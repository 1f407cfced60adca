use pvisor_blackbox::Bundle;
use serde_json::json;

#[test]
fn a_read_only_root_still_has_writable_volumes_and_tmpfs() {
    let script = "touch /no 2>&1; echo a >/v/made; echo b >/scratch/f; cat /v/given /scratch/f /etc/single; \
        df -k /scratch | awk 'END { print $2 }'";
    let bundle = Bundle::running(script)
        .with("/root/readonly", true)
        .with_volume(&["rbind", "rw"])
        .with("/mounts/-", json!({"destination": "/scratch", "type": "tmpfs", "source": "tmpfs", "options": ["size=3m"]}))
        .with("/mounts/-", json!({"destination": "/etc/single", "source": "single", "options": ["bind", "ro"]}));
    bundle.write("volume/given", "given\n");
    bundle.write("single", "single\n");
    bundle.run().prints("touch: /no: Read-only file system\ngiven\nb\nsingle\n3072");
    assert_eq!(bundle.read("volume/made"), "a\n");
    assert!(!bundle.path("rootfs/scratch/f").exists());
}

#[test]
fn masked_and_read_only_paths_hold() {
    let bundle =
        Bundle::running("cat /etc/passwd; ls -A /root; touch /tmp/f 2>&1; touch /v/f 2>&1")
            .with("/linux/maskedPaths", json!(["/etc/passwd", "/root", "/absent"]))
            .with("/linux/readonlyPaths", json!(["/tmp"]))
            .with_volume(&["bind", "ro"]);
    bundle.sh("mkdir -p rootfs/root; touch rootfs/root/secret").ok();
    bundle
        .run()
        .exits(1, "touch: /tmp/f: Read-only file system\ntouch: /v/f: Read-only file system");
}

#[test]
fn tmpcopyup_starts_a_tmpfs_with_what_it_covers() {
    let mount = json!({"destination": "/data", "type": "tmpfs", "source": "tmpfs", "options": ["tmpcopyup"]});
    let bundle = Bundle::running("cat /data/link; stat -c %a /data /data/d/f; echo new >/data/d/f")
        .with("/mounts/-", mount);
    bundle.sh("mkdir -p rootfs/data/d; cd rootfs/data; echo old >d/f; chmod 640 d/f; chmod 750 .; ln -s d/f link").ok();
    bundle.run().prints("old\n750\n640");
    assert_eq!(bundle.read("rootfs/data/d/f"), "old\n");
}

#[test]
fn a_mount_point_behind_a_symlink_stays_inside_the_rootfs() {
    let bundle = Bundle::running("cat /etc/resolv.conf").with(
        "/mounts/-",
        json!({"destination": "/etc/resolv.conf", "source": "resolv", "options": ["bind"]}),
    );
    bundle.write("resolv", "bound\n");
    bundle.sh("ln -sf ../../outside/stub rootfs/etc/resolv.conf").ok();
    bundle.run().prints("bound");
    assert!(bundle.path("rootfs/outside/stub").is_file() && !bundle.path("outside").exists());
}

#[test]
fn device_rules_decide_which_nodes_can_be_opened() {
    let bundle = Bundle::running("mknod /dev/a c 10 229; mknod /dev/b c 1 5; (: </dev/a) 2>&1 | grep -o 'not permitted'; head -c3 /dev/b | wc -c")
        .with_capabilities(&["CAP_MKNOD"]);
    bundle.run().prints("not permitted\n3");
}

#[test]
fn binds_keep_their_flags_and_can_lie_in_a_read_only_tmpfs() {
    let bundle = Bundle::running("/x/y/true; cat /x/y/plain /v/link; touch /x/f")
        .with(
            "/mounts/-",
            json!({"destination": "/x", "type": "tmpfs", "source": "tmpfs", "options": ["ro"]}),
        )
        .with("/mounts/-", json!({"destination": "/x/y", "source": "inert", "options": ["rbind"]}))
        .with_volume(&["bind", "nosymfollow"]);
    let fill = "mount -t tmpfs -o noexec none inert; cp rootfs/bin/busybox inert/true; echo plain >inert/plain";
    let out = bundle.sh(&format!(
        "mkdir inert; ln -s /etc/passwd volume/link; unshare -m bash -c '{fill}; rt run $ID'"
    ));
    out.exits(1, "plain");
    for words in ["Permission denied", "Too many levels of symbolic links", "Read-only file system"]
    {
        assert!(out.stderr.contains(words), "{out:#?}");
    }
}
