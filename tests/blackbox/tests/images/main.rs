//! `pvisor image`, against docker-registry. Run under `tests/engines`.

mod access;
mod cache;
mod faults;
mod formats;
mod refusals;

use std::fs;
use std::path::PathBuf;

use pvisor_blackbox::{Outcome, Registry, Scene, repository};

const MIB: usize = 1 << 20;

/// A machine with a cache of its own, and a registry. In its scripts `$I` is the image, `$M` the
/// path that the last [`Machine::mount`] gave, and `check N...` verifies those files of `/data`.
struct Machine {
    scene: Scene,
    registry: Registry,
    image: String,
}

impl Machine {
    fn empty() -> Self {
        let machine =
            Self { scene: Scene::default(), registry: Registry::default(), image: String::new() };
        machine.configure("");
        fs::write(machine.scene.dir().join("auth.json"), "{}").unwrap();
        machine
    }

    /// With the image of [`Registry::publish_data`]. `indexed` is gzip with a published index.
    fn with(format: &str) -> Self {
        let mut machine = Self::empty();
        machine.image =
            machine.registry.publish_data(format.replace("indexed", "gzip").as_str(), "team/app");
        machine.finish_publishing(format);
        machine
    }

    fn finish_publishing(&self, format: &str) {
        if format == "indexed" {
            self.sh("pvisor image index --push $I; rm -r cache").ok();
        }
        self.registry.proxy.traffic();
    }

    /// The tarballs of an image of `layers.py`.
    fn layers(&self, name: &str) -> Vec<PathBuf> {
        let made =
            self.sh(&format!("mkdir {name}; cd {name}; python3 $HERE/layers.py {name}; ls $PWD/*"));
        made.ok().lines().map(Into::into).collect()
    }

    /// Nothing fills in the background, unless `more` says so.
    fn configure(&self, more: &str) {
        let fill = if more.contains("fill_after") { "" } else { "fill_after = 'off'" };
        let dir = self.scene.dir();
        fs::write(
            dir.join("config.toml"),
            format!("image_dir = {:?}\n{fill}\n{more}", dir.join("cache")),
        )
        .unwrap();
    }

    fn sh(&self, script: &str) -> Outcome {
        let here = repository().join("tests/blackbox/tests/images");
        self.scene.sh(&format!(
            r#"I={}; HERE={here:?}; M=$(cat mounted 2>/dev/null || :); export REGISTRY_AUTH_FILE=$PWD/auth.json
            pvisor() {{ PVISOR_CONFIG=$PWD/config.toml "$PVISOR_BIN" "$@"; }}
            check() {{ for n; do (cd $M; grep "/$n$" data/sums | sha256sum --check --quiet) || return; done; }}
            {script}"#,
            self.image
        ))
    }

    #[track_caller]
    fn mount(&self) {
        self.sh("pvisor image mount $I >mounted; [ $(wc -l <mounted) = 1 ]").prints("");
    }

    /// A field of the image's line in `ls`.
    fn listed(&self, field: &str) -> serde_json::Value {
        self.sh("pvisor image ls --json").json()[0][field].take()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.sh("pvisor image umount --all");
    }
}
