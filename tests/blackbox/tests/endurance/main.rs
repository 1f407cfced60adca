//! Many lifecycles and a long soak, after which the host holds no more than before. Only
//! `make test-full` runs these, under `tests/engines`, with `--test-threads 1`.

mod footprint;
mod lifecycles;
mod soak;

use std::fs;

use pvisor_blackbox::{Outcome, Scene, repository};
use serde_json::{Value, json};

/// Bundles in one scene, which share the volume `v` and a read-only busybox.
struct Yard {
    scene: Scene,
    spec: Value,
}

impl Yard {
    fn new() -> Self {
        let images = repository().join("tests/images");
        let scene = Scene::after(&format!(
            "mkdir -p v io rootfs/{{v,dev,proc,sys}}; tar -xf \"$({images:?} busybox)\" -C rootfs; $PVISOR_BIN spec
            {{ printf \"%s_dir = '%s'\\n\" store $PWD/store stage $PWD/stages; cat $PVISOR_CONFIG; }} >settings.toml"
        ));
        let mut spec = scene.sh("cat config.json").json();
        let volume =
            json!({"destination": "/v", "source": scene.dir().join("v"), "options": ["bind"]});
        spec["mounts"].as_array_mut().unwrap().push(volume);
        spec["root"]["path"] = json!(scene.dir().join("rootfs"));
        spec["process"]["terminal"] = false.into();
        Self { scene, spec }
    }

    /// Writes the bundle `id`, after `change` has seen its configuration.
    fn bundle(&self, id: &str, script: &str, change: impl FnOnce(&mut Value)) {
        let (mut spec, dir) = (self.spec.clone(), self.scene.dir().join(id));
        spec["process"]["args"] = json!(["sh", "-c", script]);
        spec["linux"]["cgroupsPath"] = format!("{}/{id}", cgroup_parent()).into();
        change(&mut spec);
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("config.json"), spec.to_string()).unwrap();
    }

    /// In `script`, `rt` is the runtime and `$ID` is `id`.
    fn sh(&self, id: &str, script: &str) -> Outcome {
        let prelude = "export PVISOR_CONFIG=$PWD/settings.toml; rt() { $PVISOR_BIN \"$@\"; }";
        self.scene.sh(&format!("{prelude}; ID={id}\n{script}"))
    }
}

fn cgroup_parent() -> String {
    std::env::var("TEST_CGROUP_PARENT").unwrap()
}
