//! Where a VM differs from runc.

mod checkpoint;

use pvisor_blackbox::Scene;

#[test]
fn privilege_is_over_the_guest_only() {
    let script = "uname -r | grep -o pvisor; mount -t tmpfs none /tmp && echo mounted; ls /dev | grep -cE \"^(kvm|[sv]da|mem)\"";
    Scene::default()
        .sh(&format!("podman run --rm --privileged busybox sh -c '{script}'"))
        .exits(1, "pvisor\nmounted\n0");
}

#[test]
fn the_hosts_pid_namespace_is_refused_in_podmans_own_output() {
    Scene::default()
        .sh("podman run --rm --pid host busybox true")
        .fails(126, &["pid namespace", "runc"]);
}

#[test]
fn an_oom_kill_in_the_guest_shows_in_podman() {
    let scene = Scene::default();
    scene
        .sh("podman run --name $N -m 32m busybox dd if=/dev/zero of=/dev/null bs=100M count=1")
        .exits(137, "");
    scene.eventually("podman inspect -f '{{.State.OOMKilled}}' $N", "true");
}

#[test]
fn memory_that_the_workload_frees_goes_back_to_the_host() {
    let scene = Scene::after("podman run -d --name $N -m 400m busybox");
    let is_large = "podman stats --no-stream --format '{{.MemUsageBytes}}' $N | awk '{ print ($1 + 0 > BASE + 150) }' BASE=$(<base)";
    scene.sh("podman stats --no-stream --format '{{.MemUsageBytes}}' $N | awk '{ print $1 + 0 }' >base").ok();
    scene.sh("podman exec $N mkfifo /tmp/p").ok();
    scene.sh("podman exec -d $N sh -c 'dd if=/dev/zero bs=200M count=1 | cat /tmp/p'").ok();
    scene.eventually(is_large, "1");
    scene.sh("podman exec $N sh -c 'echo >/tmp/p'").ok();
    scene.eventually(is_large, "0");
}
