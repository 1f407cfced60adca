//! The shim's task API, through `ctr`. Run under `tests/engines --containerd`.

mod endurance;
mod smoke;
mod tasks;
mod vm;

use pvisor_blackbox::Scene;

/// Defines `member [OPTION...] ID [CMD...]`, which runs a container in the pod `$N` as Kubernetes does.
const POD: &str = r#"
cri=--annotation=io.kubernetes.cri
task_pid() { ctr tasks ls | awk -v id="$1" '$1 == id { print $2 }'; }
member() {
    local ns=/proc/$(task_pid $N)/ns
    ctr_run $cri.container-type=container $cri.sandbox-id=$N --with-ns=network:$ns/net --with-ns=ipc:$ns/ipc "$@"
}
"#;

fn in_pod(script: &str) -> String {
    format!("{POD}{script}")
}

/// A scene with the sandbox of a pod that is limited to 64 MiB.
fn pod() -> Scene {
    Scene::after(&in_pod(
        "ctr_run -d --null-io $cri.container-type=sandbox $cri.sandbox-id=$N $cri.sandbox-memory=$((64 << 20)) $N",
    ))
}
