use pvisor_blackbox::{Registry, Scene};
use serde_json::json;

use crate::{Pod, container, share_node};

#[test]
fn a_pod_is_one_vm_that_follows_its_annotations_and_is_replaced_if_it_dies() {
    let _node = share_node();
    let idle = |name| container(name, "exec sleep 9999", json!({}));
    let spec = json!({"hostNetwork": true, "hostIPC": true, "containers": [idle("a"), idle("b")]});
    let pod =
        Pod::create(Scene::default(), json!({"pvisor.vcpus": "1", "pvisor.memory": "256Mi"}), spec);
    pod.wait_for("condition=Ready");
    let id = pod.status(".containerStatuses[0].containerID[13:]").ok().to_owned();
    let vm = pod.sh(&format!("$PVISOR_BIN inspect --json {id}")).json();
    assert_eq!((&vm["vcpus"], &vm["memory"]), (&json!(1), &json!(256 << 20)), "{vm}");
    assert_eq!(vm["containers"].as_array().map(Vec::len), Some(3), "{vm}");

    pod.sh(&format!("kill -KILL {}", vm["monitor_pid"])).ok();
    pod.wait_for("jsonpath={.status.containerStatuses[1].restartCount}=1");
    pod.wait_for("condition=Ready");
    pod.status(".containerStatuses[].lastState.terminated.exitCode").prints("255\n255");
}

#[test]
fn a_pod_starts_lazily_with_its_pull_secret_and_outlives_the_snapshotter() {
    let _alone = crate::NODE.write();
    let (registry, scene) = (Registry::default(), Scene::default());
    let image = registry.publish_data("estargz", "private/app");
    registry.proxy.require_tokens(6);
    let server = &registry.proxy.address;
    let login = format!("--docker-server={server} --docker-username=user --docker-password=secret");
    scene.sh(&format!("kubectl create secret docker-registry $N {login}")).ok();
    let lazy = json!({"image": image, "imagePullPolicy": "Always"});
    let spec = json!({"imagePullSecrets": [{"name": "$N"}], "containers": [container("a", "exec sleep 9999", lazy)]});
    let pod = Pod::start(scene, spec);
    pod.exec("a", "grep /2$ data/sums | sha256sum -c").prints("data/2: OK");
    let (requests, bytes) = registry.proxy.traffic();
    assert!(bytes < 4 << 20, "{bytes} of 17 MiB in {requests:#?}");

    // This takes new tokens, and so the secret that the snapshotter has kept.
    pod.sh("restart-daemon pvisor").ok();
    pod.exec("a", "sha256sum -c data/sums | grep -c OK").prints("16");
}

#[test]
fn a_bad_annotation_shows_in_describe() {
    let _node = share_node();
    let spec = json!({"containers": [container("a", "true", json!({}))]});
    let pod = Pod::create(Scene::default(), json!({"pvisor.memroy": "1Gi"}), spec);
    let complaint =
        r#"invalid annotation "pvisor.memroy": after `pvisor.`, the nearest is `memory`"#;
    pod.eventually(&format!("kubectl describe pod $N | grep -om1 '{complaint}'"), complaint);
}

/// There is no controller to run a DaemonSet, so this runs its pod. The node's `/etc`, `/usr/local`
/// and `/var/lib` are those of `tests/engines`.
#[test]
fn the_installer_makes_a_node_ready() {
    let _node = share_node();
    let dir = pvisor_blackbox::repository().join("integration/kubernetes/installer");
    let scene = Scene::after(&format!(
        "mkdir files; cp {dir:?}/install-node $PVISOR_BIN ${{PVISOR_BIN%/*}}/containerd-shim-pvisor-v2 files/
        cp $PVISOR_KERNEL files/vmlinux"
    ));
    let set = scene.sh(&format!(
        "kubectl create --validate=false --dry-run=server -o json -f {dir:?}/daemon-set.yaml"
    ));
    let mut spec = set.json()["spec"]["template"]["spec"].take();
    spec["runtimeClassName"] = json!(null);
    spec["dnsPolicy"] = json!("Default");
    // Busybox with a volume stands for the image.
    spec["containers"][0]["image"] = crate::IMAGE.into();
    spec["initContainers"][0]["image"] = crate::IMAGE.into();
    let add = |list: &mut serde_json::Value, item| list.as_array_mut().unwrap().push(item);
    add(
        &mut spec["volumes"],
        json!({"name": "files", "hostPath": {"path": scene.dir().join("files")}}),
    );
    add(
        &mut spec["initContainers"][0]["volumeMounts"],
        json!({"name": "files", "mountPath": "/pvisor"}),
    );
    // The tests' own settings name another kernel.
    spec["initContainers"][0]["env"] =
        json!([{"name": "PVISOR_CONFIG", "value": scene.dir().join("settings")}]);
    spec["initContainers"][0]["args"] = json!(["--allow-emulation"]);

    let pod = Pod::start(scene, spec);
    let verdict = r#"/usr/local/bin/pvisor doctor --json | jq -r '.checks[] | select(.name == "containerd") | .verdict'"#;
    pod.sh(verdict).prints("ok");
    pod.sh("containerd config dump | grep -c /usr/local/bin/containerd-shim-pvisor-v2").prints("1");
}

#[test]
fn pods_go_on_from_a_registered_checkpoint_each_with_its_own_name_and_address() {
    let _alone = crate::NODE.write();
    let script = "mkdir /www; echo $HOSTNAME >/www/maker; httpd -h /www; while :; do sleep 1; done";
    let pod = |checkpoint: &str, script| {
        let spec = json!({"automountServiceAccountToken": false, "containers": [container("a", script, json!({}))]});
        let pod = Pod::create(Scene::default(), json!({"pvisor.checkpoint": checkpoint}), spec);
        pod.wait_for("condition=Ready");
        pod
    };
    let fetch = "busybox wget -Y off -qO- $(kubectl get pod $N -o jsonpath={.status.podIP})/maker";
    let warm = pod("none", script);
    let name = warm.sh("echo $N").ok().to_owned();
    warm.eventually(fetch, &name);
    let id = warm.status(".containerStatuses[0].containerID[13:]").ok().to_owned();
    let save = "--root /run/containerd/pvisor/k8s.io checkpoint --leave-running --files --image-path saved";
    if !warm.checkpoint(&format!("$PVISOR_BIN {save} {id}")) {
        return;
    }
    warm.sh("echo \"checkpoints.$N = '$PWD/saved'\" >>/etc/pvisor/config.toml").ok();

    for rollout in [pod(&name, "exit 1"), pod(&name, "exit 1")] {
        rollout.eventually(fetch, &name);
        rollout.exec("a", "hostname").prints(rollout.sh("echo $N").ok());
    }
}
