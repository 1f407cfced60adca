use pvisor_blackbox::Scene;

#[test]
fn cp_works_both_ways_and_commit_diff_and_export_see_the_result() {
    let scene =
        Scene::after("mkdir vol; echo in >given; podman run -d --name $N -v $PWD/vol:/v busybox");
    scene.sh("podman exec $N cat /given").exits(1, "");
    scene
        .sh("podman cp given $N:/given; podman cp given $N:/v/; podman exec $N cat /given /v/given")
        .prints("in\nin");
    scene
        .sh("podman exec $N sh -c 'echo out >/made; rm /bin/yes'; podman cp $N:/made .; cat made")
        .prints("out");
    scene.sh("podman diff $N | grep -E 'made|yes' | sort").prints("A /made\nD /bin/yes");
    scene.sh("podman export $N | tar -xO made").prints("out");
    scene.sh("podman commit -q $N $N >/dev/null; podman run --rm $N cat /made").prints("out");
}

#[test]
fn a_build_runs_each_step_on_the_last() {
    let steps = "FROM busybox\\nRUN echo one >/f && ln /f /g\\nUSER 7\\nRUN cat /g >/tmp/h && id -u >>/tmp/h";
    let scene = Scene::after(&format!(
        "printf '{steps}' >Containerfile; podman build -q --network none -t $N ."
    ));
    scene.sh("podman run --rm $N cat /tmp/h").prints("one\n7");
}

#[test]
fn a_volume_follows_the_host_with_its_events_and_locks() {
    let watch = "import ctypes, os; c = ctypes.CDLL(None); fd = c.inotify_init(); c.inotify_add_watch(fd, b\"/w\", 0x100); \
        print(\"watching\"); print(os.read(fd, 999)[16:].strip(b\"\\0\").decode()); os.execlp(\"sleep\", \"sleep\", \"999\")";
    let scene = Scene::after(&format!(
        "echo old >f; podman run -d --name $N -v $PWD:/w debian python3 -uc '{watch}'"
    ));
    scene.eventually("podman logs $N", "watching");
    scene
        .sh("podman exec $N cat /w/f; echo newer >next; mv next f; podman exec $N cat /w/f")
        .prints("old\nnewer");
    scene.eventually("podman logs $N", "watching\nnext");
    scene.sh("exec 3<f; flock 3; podman exec $N flock -n /w/f true || echo busy; flock -u 3; podman exec $N flock -n /w/f echo free")
        .prints("busy\nfree");
}

#[test]
fn read_only_tmpfs_shm_and_id_maps_are_as_asked() {
    let options = "--read-only --tmpfs /etc --shm-size 10m --uidmap 0:200000:65536 -u 5 -v $PWD:/w";
    let script = "touch /w/mine /tmp/f; grep -c ^root /etc/passwd; df -k /dev/shm | awk \"END { print \\$2 }\"; touch /bin/f 2>&1";
    let scene = Scene::default();
    scene
        .sh(&format!("chmod o+x ..; podman run --rm {options} busybox sh -c '{script}'"))
        .exits(1, "1\n10240\ntouch: /bin/f: Read-only file system");
    scene.sh("stat -c %u mine").prints("200005");
}

#[test]
fn python_and_git_work_on_a_volume_in_debian() {
    let scene = Scene::after("echo 'import json; print(json.dumps(sum(range(10))))' >sum.py");
    let script = "python3 sum.py && git init -q -b main . && git add sum.py && git -c user.name=t -c user.email=t@localhost commit -qm first";
    scene.sh(&format!("podman run --rm -v $PWD:/w -w /w debian sh -c '{script}'")).prints("45");
    scene.sh("git fsck --strict && git log --format=%s --name-only").prints("first\n\nsum.py");
}

#[test]
fn overlays_the_hosts_dev_systemd_mode_and_interface_sysctls_work() {
    let scene = Scene::after("mkdir lower; echo old >lower/f");
    let options = "--systemd always -v $PWD/lower:/o:O --sysctl net.ipv4.conf.eth0.rp_filter=2";
    let script = "echo new >>/o/f; cat /o/f /proc/sys/net/ipv4/conf/eth0/rp_filter";
    scene
        .sh(&format!("podman run --rm {options} busybox sh -c '{script}'; cat lower/f"))
        .prints("old\nnew\n2\nold");
    scene
        .sh("podman run --rm -v /dev:/dev busybox ls -d /dev/pts/ptmx /dev/shm")
        .prints("/dev/pts/ptmx\n/dev/shm");
}
