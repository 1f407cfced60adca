use pvisor_blackbox::Scene;

use crate::{in_pod, pod};

#[test]
fn a_task_has_its_streams_its_exit_code_and_its_events_in_order() {
    let scene = Scene::default();
    let script = r#"
        ctr events >events & trap "kill $!" EXIT
        until [ -s events ]; do ctr images label localhost/busybox:1 seen=$N >/dev/null; done
        ctr_run --rm $N sh -c 'seq 100000; echo err >&2; exit 7' 2>err | tail -n1 || echo $?
        until grep -q "/tasks/delete.*$N" events; do sleep 0.1; done
        cat err; grep -o "/tasks/[a-z]* .*$N" events | cut -d' ' -f1 | head -n4"#;
    scene
        .sh(script)
        .prints("100000\n7\nerr\n/tasks/create\n/tasks/start\n/tasks/exit\n/tasks/delete");
}

#[test]
fn a_pods_containers_share_localhost_and_outlive_one_that_cannot_start() {
    let scene = pod();
    let script = r#"
        member -d --null-io --memory-limit=$((32 << 20)) $N-web httpd -f -p 127.0.0.1:80 -h /etc
        member --rm $N-bad absent 2>&1 | grep -om1 'executable file not found' || :
        member --rm $N-user sh -c 'until wget -qO- 127.0.0.1/group; do sleep 0.2; done | head -n1'
        ctr tasks exec --exec-id e $N-web sh -c 'pidof httpd; exit 3'"#;
    scene.sh(&in_pod(script)).exits(3, "executable file not found\nroot:x:0:\n1");
}
