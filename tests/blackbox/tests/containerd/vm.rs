mod snapshotter;

use pvisor_blackbox::Scene;

use crate::{in_pod, pod};

/// Prints whatever is left of the scene's tasks, whose processes are in the file `pids`.
const REMAINS: &str = r#"
    for pid in $(<pids); do grep -s '^State:.[^Z]' /proc/$pid/status || :; done
    grep $N /proc/self/mountinfo || :
    find /run/containerd/pvisor /run/containerd/io.containerd.runtime.v2.task /sys/fs/cgroup -maxdepth 5 -name "$N*" \
        -not -path "*$TEST_CGROUP_PARENT/$N" 2>/dev/null || :
    [ ! -e "$(<socket)" ] || echo socket"#;

/// A pod with a second container. The file `pids` has its shim, its monitor and its two stand-ins.
fn busy_pod() -> Scene {
    let scene = pod();
    let script = r#"
        member -d --null-io $N-b
        cut -c8- /run/containerd/io.containerd.runtime.v2.task/k8s.io/$N/address >socket
        { ps -o ppid= $(task_pid $N); $PVISOR_BIN inspect --json $N | jq .monitor_pid,.pid; task_pid $N-b; } >pids"#;
    scene.sh(&in_pod(script)).ok();
    scene
}

#[test]
fn a_pod_has_one_vm_that_is_sized_by_its_annotations_and_grows() {
    let scene = pod();
    let vm = "$PVISOR_BIN inspect --json $N | jq -c '[(.containers | length), .memory / 1048576]'";
    scene.sh(vm).prints("[1,130]");
    scene
        .sh(&in_pod(&format!("member -d --null-io --memory-limit=$((64 << 20)) $N-a; {vm}")))
        .prints("[2,130]");
    // This one shares no namespace, as in a pod on the host's network and ipc.
    let script = "ctr_run -d --null-io $cri.container-type=container $cri.sandbox-id=$N --memory-limit=$((200 << 20)) $N-b";
    scene.sh(&in_pod(&format!("{script}; {vm}"))).prints("[3,386]");
    scene.sh("ctr tasks exec --exec-id a $N-b dd if=/dev/zero of=/dev/null bs=180M count=1").ok();
}

#[test]
fn a_bad_annotation_is_refused_by_name_and_leaves_nothing() {
    let scene = Scene::after(": >pids; echo none >socket");
    scene.sh("ctr_run --annotation=pvisor.vcpus=many $N true").fails(1, &["pvisor.vcpus", "many"]);
    let orphan = "ctr_run $cri.container-type=container $cri.sandbox-id=gone $N-b true";
    scene.sh(&in_pod(orphan)).fails(1, &["sandbox-id", "not running"]);
    scene.eventually(REMAINS, "");
}

#[test]
fn a_killed_monitor_is_an_exit_of_each_container() {
    let scene = busy_pod();
    scene.sh("kill -KILL $(sed -n 2p pids)").ok();
    scene
        .eventually("ctr tasks ls | awk -v id=$N 'index($1, id) { print $3 }'", "STOPPED\nSTOPPED");
    scene.sh("ctr tasks rm $N-b $N 2>&1 | grep -c 'exit code 255'").prints("2");
    scene.eventually(REMAINS, "");
}

#[test]
fn a_killed_shim_is_an_exit_and_leaves_nothing() {
    let scene = busy_pod();
    let script = r#"
        ctr events >events & trap "kill $!" EXIT
        until [ -s events ]; do ctr images label localhost/busybox:1 seen=$N >/dev/null; done
        kill -KILL $(head -n1 pids)
        until [ $(grep -c "/tasks/exit.*$N.*\"exit_status\":137" events) = 2 ]; do sleep 0.1; done"#;
    scene.sh(script).ok();
    scene.eventually(REMAINS, "");
}

#[test]
fn a_create_that_its_client_gives_up_on_leaves_nothing() {
    let scene = Scene::default();
    let script = r#"
        bundle=/run/containerd/io.containerd.runtime.v2.task/k8s.io/$N
        ctr run -d --null-io --runtime $TEST_SHIM --cgroup $TEST_CGROUP_PARENT/$N/$N localhost/busybox:1 $N &
        until [ -e /run/containerd/pvisor/k8s.io/$N ]; do sleep 0.02; done
        cut -c8- $bundle/address >socket; : >pids; kill -KILL $!"#;
    scene.sh(script).ok();
    scene.eventually(REMAINS, "");
}

#[test]
#[ignore = "long: runs in make test-full"]
fn a_task_is_restored_from_a_checkpoint_in_the_content_store() {
    let scene = Scene::after("ctr_run -d --null-io $N");
    let id = scene.sh("ctr tasks exec --exec-id a $N sh -c 'touch /made; tee /dev/id </proc/sys/kernel/random/uuid'");
    let taken = scene.checkpoint("ctr containers checkpoint --task --rw $N localhost/$N:saved");
    scene.sh("ctr tasks exec --exec-id b $N cat /dev/id").prints(id.ok());
    if !taken {
        return;
    }
    // The new container has the same cgroup.
    let script = r#"
        ctr tasks rm -f $N 2>/dev/null
        ctr containers restore --live --rw $N-b localhost/$N:saved
        $PVISOR_BIN inspect --json $N-b | jq -r .origin
        ctr tasks exec --exec-id c $N-b cat /made /dev/id"#;
    scene.sh(script).prints(&format!("checkpoint\n{}", id.ok()));
    scene.sh("ctr tasks kill -s KILL $N-b").ok();
    scene.eventually("ctr tasks ls | awk -v id=$N-b '$1 == id { print $3 }'", "STOPPED");
    scene.sh("ctr tasks rm $N-b 2>&1 | grep -c 'exit code 137'").prints("1");
}
