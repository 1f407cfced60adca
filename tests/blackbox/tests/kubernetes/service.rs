//! One pod with all that a service has. A pod takes long to start in the lab, so it is shared.

use pvisor_blackbox::Scene;
use serde_json::{Value, json};

use crate::{Pod, container, merged, share_node};

const WEB: &str = "httpd -p 80 -h /disk; httpd -p 127.0.0.1:81 -h /disk; echo serving; \
    trap 'echo term >>/host/stop; exit' TERM; while :; do sleep 1; done";

fn spec(scene: &Scene) -> Value {
    let at = |name: &str| json!({"name": name, "mountPath": format!("/{name}")});
    let mut mounts: Vec<_> =
        ["disk", "memory", "host", "map", "secret", "projected"].map(at).into();
    mounts.push(json!({"name": "map", "mountPath": "/etc/one", "subPath": "key"}));
    mounts.push(json!({"name": "disk", "mountPath": "/part", "subPath": "part"}));
    let probe = |how: Value| {
        merged(json!({"periodSeconds": 5, "timeoutSeconds": 60, "failureThreshold": 30}), how)
    };
    let hook = |script: &str| json!({"exec": {"command": ["sh", "-c", script]}});
    let name = json!({"path": "name", "fieldRef": {"fieldPath": "metadata.name"}});
    json!({
        "terminationGracePeriodSeconds": 120,
        "initContainers": [
            container("init", "echo page >/disk/index.html; echo ram >/memory/f; echo in >/part/f", json!({"volumeMounts": mounts})),
            container("sidecar", "trap exit TERM; while :; do sleep 1; done", json!({"restartPolicy": "Always", "volumeMounts": mounts})),
        ],
        "containers": [container("web", WEB, json!({
            "volumeMounts": mounts,
            "ports": [{"containerPort": 80, "hostPort": 18080}],
            "startupProbe": probe(hook("test -e /host/started")),
            "readinessProbe": probe(json!({"httpGet": {"port": 80}})),
            "livenessProbe": probe(json!({"tcpSocket": {"port": 80}})),
            "lifecycle": {"postStart": hook("touch /host/started"), "preStop": hook("echo hook >>/host/stop")},
        }))],
        "volumes": [
            {"name": "disk", "emptyDir": {}},
            {"name": "memory", "emptyDir": {"medium": "Memory"}},
            {"name": "host", "hostPath": {"path": scene.dir()}},
            {"name": "map", "configMap": {"name": "$N"}},
            {"name": "secret", "secret": {"secretName": "$N"}},
            {"name": "projected", "projected": {"sources": [{"configMap": {"name": "$N"}}, {"downwardAPI": {"items": [name]}}]}},
        ],
    })
}

#[test]
fn a_service_has_its_volumes_network_probes_hooks_and_kubectls_tools() {
    let _node = share_node();
    let scene = Scene::after(
        "kubectl create configmap $N --from-literal key=old; kubectl create secret generic $N --from-literal key=old",
    );
    let spec = spec(&scene);
    let pod = Pod::start(scene, spec);
    volumes(&pod);
    network(&pod);
    tools(&pod);
    pod.status("[.containerStatuses[], .initContainerStatuses[] | .restartCount] | add")
        .prints("0");
    pod.sh("kubectl delete pod $N >/dev/null; cat stop").prints("hook\nterm");
}

fn volumes(pod: &Pod) {
    let script = r#"cat /memory/f /disk/part/f; [ $(cat /projected/name) = $(hostname) ] && ! touch /map/new 2>/dev/null"#;
    pod.exec("sidecar", script).prints("ram\nin");
    let settings = "kubectl exec $N -c web -- cat /map/key /secret/key /projected/key /etc/one";
    pod.sh(settings).prints("oldoldoldold");
    let change = r#"kubectl patch configmap $N -p '{"data": {"key": "new"}}'; kubectl patch secret $N -p '{"stringData": {"key": "new"}}'"#;
    pod.sh(change).ok();
    // A subPath never follows.
    pod.eventually(settings, "newnewnewold");
}

fn network(pod: &Pod) {
    let address = pod.status(".podIP").ok().to_owned();
    pod.sh(&format!("curl -s --noproxy '*' {address} $TEST_NODE_ADDRESS:18080"))
        .prints("page\npage");
    pod.exec("sidecar", "wget -qO- 127.0.0.1:81").prints("page");
    let forward = r#"kubectl port-forward $N 18081:81 >out & trap "kill $!" EXIT
        until [ -s out ]; do sleep 0.2; done; curl -s --noproxy '*' 127.0.0.1:18081"#;
    pod.sh(forward).prints("page");
}

fn tools(pod: &Pod) {
    pod.sh("kubectl logs $N -c web").prints("serving");
    pod.sh("seq 100000 | kubectl exec -i $N -c web -- sh -c 'wc -l; exit 3'").exits(3, "100000");
    let probe = r#"until [ \"\$(stty size 2>&1)\" = \"31 97\" ]; do sleep 0.1; done; tty"#;
    let script = format!(
        r#"mkfifo keys; in_terminal "stty rows 31 cols 97; kubectl exec -it $N -c web -- sh -c '{probe}'" <>keys"#
    );
    pod.sh(&script).prints("/dev/pts/0\r");
    let copy = "head -c 1M /dev/urandom >sent; kubectl cp -c web sent $N:/tmp/f; kubectl cp -c web $N:/tmp/f back; cmp sent back";
    pod.sh(copy).ok();
    let debug = "kubectl debug $N -c debug --target web --image localhost/busybox:1 --image-pull-policy Never --profile general \
        -- sh -c 'pidof httpd | wc -w; cat /proc/1/root/disk/index.html'";
    pod.sh(debug).ok();
    pod.eventually("kubectl logs $N -c debug | tail -n1", "page");
}
