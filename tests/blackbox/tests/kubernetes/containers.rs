use pvisor_blackbox::Scene;
use serde_json::json;

use crate::{Pod, container, share_node};

#[test]
fn each_container_ends_with_its_own_reason_and_the_others_run_on() {
    let _node = share_node();
    let small = json!({"resources": {"limits": {"memory": "32Mi"}}});
    let containers = [
        container("a-fails", "echo because >/dev/termination-log; exit 3", json!({})),
        container("b-hog", "exec dd if=/dev/zero of=/dev/null bs=100M count=1", small),
        container("c-absent", "", json!({"command": ["absent"]})),
        container("d-reader", "tr a-z A-Z", json!({"stdin": true, "stdinOnce": true})),
    ];
    let pod = Pod::create(
        Scene::default(),
        json!({}),
        json!({"restartPolicy": "Never", "containers": containers}),
    );
    pod.wait_for("jsonpath={.status.containerStatuses[3].started}=true");
    pod.sh("echo typed | kubectl attach -qi $N -c d-reader").ok();
    pod.wait_for("jsonpath={.status.phase}=Failed");
    pod.sh("kubectl logs $N -c d-reader").prints("TYPED");
    pod.status(r#".containerStatuses[].state.terminated | "\(.exitCode) \(.reason)""#)
        .prints("3 Error\n137 OOMKilled\n128 StartError\n0 Completed");
    pod.status(".containerStatuses[0].state.terminated.message").prints("because");
}

#[test]
fn security_contexts_a_shared_process_namespace_and_restarts_work() {
    let _node = share_node();
    let confined = json!({
        "volumeMounts": [{"name": "v", "mountPath": "/v"}],
        "securityContext": {
            "readOnlyRootFilesystem": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    let pod = Pod::start(
        Scene::default(),
        json!({
            "shareProcessNamespace": true,
            "securityContext": {
                "runAsUser": 1000, "runAsGroup": 1001, "fsGroup": 1002,
                "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "77"}],
            },
            "containers": [container("a", "exec sleep 1001", confined), container("b", "exec tail -f /dev/null", json!({}))],
            "volumes": [{"name": "v", "emptyDir": {}}],
        }),
    );
    let script = r#"touch /v/f; stat -c %u:%g /v/f; id -G; touch /tmp/f 2>/dev/null || echo read-only
        cat /proc/sys/net/ipv4/ip_unprivileged_port_start; grep -E "^(CapBnd|NoNewPrivs|Seccomp):" /proc/self/status | cut -f2"#;
    pod.exec("a", script).prints("1000:1002\n1001 1002\nread-only\n77\n0000000000000000\n1\n2");
    pod.exec("a", "kill $(pidof tail)").ok();
    pod.wait_for("jsonpath={.status.containerStatuses[1].restartCount}=1");
    pod.status(".containerStatuses[] | .lastState.terminated.exitCode").prints("null\n143");
}

#[test]
fn a_resize_gives_memory_and_stats_show_its_use() {
    let _node = share_node();
    let size = |memory: &str| json!({"resources": {"limits": {"memory": memory, "cpu": "1"}, "requests": {"memory": "16Mi", "cpu": "10m"}}});
    let script =
        "until [ -e /tmp/go ]; do sleep 1; done; dd if=/dev/zero bs=300M count=1 | sleep 9999";
    let pod = Pod::start(
        Scene::default(),
        json!({"containers": [container("a", script, size("200Mi"))]}),
    );
    let patch =
        json!({"spec": {"containers": [crate::merged(json!({"name": "a"}), size("600Mi"))]}});
    pod.sh(&format!("kubectl patch pod $N --subresource resize -p '{patch}'")).ok();
    pod.wait_for("jsonpath={.status.containerStatuses[0].resources.limits.memory}=600Mi");
    pod.exec("a", "touch /tmp/go").ok();
    let used = "kubectl get --raw /api/v1/nodes/node/proxy/stats/summary | \
        jq '.pods[] | select(.podRef.name == env.N) | .containers[0].memory.workingSetBytes / 1048576 / 20 | floor * 20'";
    pod.eventually(used, "300");
    pod.status(".containerStatuses[0].restartCount").prints("0");
}

#[test]
fn the_example_agent_pod_runs() {
    let _node = share_node();
    let example = pvisor_blackbox::repository().join("integration/kubernetes/agent-pod.yaml");
    let scene = Scene::default();
    let mut spec = scene
        .sh(&format!("kubectl create --validate=false --dry-run=client -o json -f {example:?}"))
        .json()["spec"]
        .take();
    spec["containers"][0]["image"] = crate::IMAGE.into();
    Pod::start(scene, spec).exec("agent", "touch f; pwd; id -u").prints("/workspace\n1000");
}
