use pvisor_blackbox::Scene;
use serde_json::json;

use crate::{NODE, Pod, container};

#[test]
fn a_pod_and_its_output_survive_restarts_of_containerd_and_the_kubelet() {
    let _alone = NODE.write();
    let script = "echo before; until [ -e /host/go ]; do sleep 0.2; done; echo during; \
        until [ -e /tmp/end ]; do sleep 0.2; done; exit 7";
    let scene = Scene::default();
    let spec = json!({
        "restartPolicy": "Never",
        "containers": [container("a", script, json!({"volumeMounts": [{"name": "host", "mountPath": "/host"}]}))],
        "volumes": [{"name": "host", "hostPath": {"path": scene.dir()}}],
    });
    let pod = Pod::start(scene, spec);
    pod.sh("restart-daemon containerd; touch go; restart-daemon kubelet").ok();
    pod.eventually("kubectl logs $N", "before\nduring");
    pod.eventually("kubectl exec $N -- echo here", "here");
    pod.sh("kubectl exec $N -- touch /tmp/end");
    pod.wait_for("jsonpath={.status.containerStatuses[0].state.terminated.exitCode}=7");
}
