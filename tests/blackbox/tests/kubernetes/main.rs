//! Pods with `runtimeClassName: pvisor`, through `kubectl`. Run under `tests/engines --kubernetes`.

mod containers;
mod node;
mod service;
mod vm;

use std::sync::{RwLock, RwLockReadGuard};

use pvisor_blackbox::{Outcome, Scene};
use serde_json::{Value, json};

const IMAGE: &str = "localhost/busybox:1";

/// A test that restarts the node's daemons has it alone.
static NODE: RwLock<()> = RwLock::new(());

fn share_node() -> RwLockReadGuard<'static, ()> {
    NODE.read().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// A container that runs `script`, with `more` fields.
fn container(name: &str, script: &str, more: Value) -> Value {
    let plain = json!({"name": name, "image": IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script]});
    merged(plain, more)
}

fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    base
}

/// The pod of a scene, whose name is `$N`. That also stands for the name in its specification.
struct Pod(Scene);

impl Pod {
    fn create(scene: Scene, annotations: Value, spec: Value) -> Self {
        let usual = json!({
            "runtimeClassName": "pvisor",
            "nodeName": "node",
            "dnsPolicy": "Default",
            "terminationGracePeriodSeconds": 1,
        });
        let metadata = json!({"name": "$N", "labels": {"scene": "$N"}, "annotations": annotations});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": merged(usual, spec)});
        std::fs::write(scene.dir().join("pod.json"), pod.to_string()).unwrap();
        scene.sh(r#"sed "s/\$N/$N/g" pod.json | kubectl create --validate=false -f -"#).ok();
        Self(scene)
    }

    /// Waits until it is ready.
    fn start(scene: Scene, spec: Value) -> Self {
        let pod = Self::create(scene, json!({}), spec);
        pod.wait_for("condition=Ready");
        pod
    }

    #[track_caller]
    fn wait_for(&self, condition: &str) {
        let wait = "kubectl wait pod/$N --timeout=200s";
        self.sh(&format!(
            "{wait} --for='{condition}' || {{ kubectl describe pod $N >&2; false; }}"
        ))
        .ok();
    }

    /// What a jq filter finds in its status.
    fn status(&self, filter: &str) -> Outcome {
        self.sh(&format!("kubectl get pod $N -o json | jq -r '.status | {filter}'"))
    }

    fn exec(&self, container: &str, script: &str) -> Outcome {
        self.sh(&format!("kubectl exec $N -c {container} -- sh -c '{script}'"))
    }
}

impl std::ops::Deref for Pod {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.0
    }
}
