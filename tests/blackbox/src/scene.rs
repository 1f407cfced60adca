//! A place to type commands at an engine, as a user would.

use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{Outcome, eventually, finish};

/// Labels what the scene creates, and keeps it below the cgroup that `tests/engines` removes.
const PRELUDE: &str = r#"
set -euo pipefail
podman() {
    local parent=(${TEST_CGROUP_PARENT:+--cgroup-parent "$TEST_CGROUP_PARENT"})
    [ "$UID" = 0 ] || parent=()
    [[ " $* " != *' --pod '* ]] || parent=()
    case "$1 ${2:-}" in
    run\ * | create\ *) command podman "$1" --label "$N" "${parent[@]}" "${@:2}" ;;
    'pod create') command podman pod create --label "$N" --infra-image busybox "${parent[@]}" "${@:3}" ;;
    *) command podman "$@" ;;
    esac
}
docker() {
    case $1 in
    run | create) command docker "$1" --label "$N" "${@:2}" ;;
    *) command docker "$@" ;;
    esac
}
# ctr_run [OPTION...] ID [CMD...]: a busybox container on the shim under test.
ctr_run() {
    local options=()
    while [[ $1 = -* ]]; do options+=("$1"); shift; done
    ctr run --runtime "$TEST_SHIM" --cgroup "$TEST_CGROUP_PARENT/$N/$1" "${options[@]}" localhost/busybox:1 "$@"
}
# Runs a command line on a terminal, and types stdin on it.
in_terminal() { (export -f podman docker ctr_run; SHELL=$BASH script -qec "$1" /dev/null); }
"#;

const CLEAN_UP: &str = r#"
[ -z "${TEST_NODE_ADDRESS:-}" ] || exec kubectl delete pods -l "scene=$N" --now --wait=false
if [ -n "${TEST_SHIM:-}" ]; then
    for id in $(ctr containers ls -q | grep "^$N" | sort -r); do ctr tasks rm -f "$id" || :; ctr containers rm "$id"; done
    exit
fi
podman pod ps -q --filter "label=$N" | xargs -r podman pod rm -f -t 0
podman ps -aq --filter "label=$N" | xargs -r podman rm -f -t 0 --depend
[ -z "${DOCKER_HOST:-}" ] && [ ! -S /run/docker.sock ] || docker ps -aq --filter "label=$N" | xargs -r docker rm -f
"#;

/// Scripts run in an empty, world-writable directory. `$N` is a name that no other test uses.
pub struct Scene {
    dir: TempDir,
}

impl Default for Scene {
    fn default() -> Self {
        use std::os::unix::fs::PermissionsExt;
        assert!(
            std::env::var_os("TEST_CGROUP_PARENT").is_some(),
            "run this suite under tests/engines"
        );
        let dir = tempfile::Builder::new().prefix("scene").tempdir().unwrap();
        std::fs::set_permissions(dir.path(), std::fs::Permissions::from_mode(0o777)).unwrap();
        Self { dir }
    }
}

impl Scene {
    /// A scene in which `script` has succeeded.
    #[track_caller]
    pub fn after(script: &str) -> Self {
        let scene = Self::default();
        scene.sh(script).ok();
        scene
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn command(&self, script: &str) -> Command {
        let name = self.dir().file_name().unwrap().to_ascii_lowercase();
        let mut command = Command::new("bash");
        command
            .args(["-c", "eval \"$PRELUDE\"; eval \"$0\"", script])
            .env("N", name)
            .env("PRELUDE", PRELUDE);
        command.current_dir(self.dir()).stdin(Stdio::null());
        command
    }

    pub fn sh(&self, script: &str) -> Outcome {
        Outcome { command: script.to_owned(), ..finish(&mut self.command(script)) }
    }

    /// Runs `script`, which takes a checkpoint, and says whether there now is one. On the emulated
    /// engine it must instead fail with the reason.
    #[track_caller]
    pub fn checkpoint(&self, script: &str) -> bool {
        let out = self.sh(script);
        if crate::on_kvm() {
            out.ok();
        } else {
            assert!(out.code != Some(0) && out.stderr.contains("emulated engine"), "{out:#?}");
        }
        crate::on_kvm()
    }

    /// Repeats `script` until it prints `wanted`.
    #[track_caller]
    pub fn eventually(&self, script: &str, wanted: &str) {
        eventually(wanted, || self.sh(script).stdout.trim_end_matches('\n').to_owned());
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        self.sh(CLEAN_UP);
    }
}
