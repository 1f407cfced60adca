//! `pvisor sandbox` and its verbs. Run under `tests/engines`; all but `as_root::` also with `--rootless`.

/// Makes each function that takes an isolation a test of both.
macro_rules! with_each_isolation {
    ($($(#[$attribute:meta])* $test:ident),* $(,)?) => {
        mod process {
            $(#[test] $(#[$attribute])* fn $test() { super::$test("process") })*
        }
        mod vm {
            $(#[test] $(#[$attribute])* fn $test() { super::$test("vm") })*
        }
    };
}

mod agents;
mod apply;
mod fork;
mod model;
mod records;
mod review;
mod running;
mod walls;

mod as_root {
    mod egress;
    mod faults;
    mod image;
}

use std::process::{Child, Stdio};

use pvisor_blackbox::{Outcome, Scene, eventually, repository};

/// `sb` runs a shell script on the stage `$S`, after any options.
const PRELUDE: &str = r#"
export T=$PWD XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache} S=${N#scene} LC_ALL=C USERS_PATH=$PATH
export HOME=$T/home PVISOR_CONFIG=$T/config.toml PATH=$T/bin:/usr/bin:/bin:/usr/sbin:/run/engines/bin
sb() { pvisor sandbox --isolation "$I" --name "$S" "${@:1:$#-1}" -- bash -euc "${@: -1}"; }
await() { until eval "$1" &>/dev/null; do sleep 0.05; done; }
cd project
"#;

/// A directory `project`, with a home and settings of its own beside it.
pub struct Project {
    scene: Scene,
    isolation: &'static str,
}

impl Project {
    #[track_caller]
    pub fn new(isolation: &'static str, script: &str) -> Self {
        let scene = Scene::after(
            r#"mkdir project home bin; ln -s "$PVISOR_BIN" bin/pvisor
            { echo "stage_dir = '$PWD/stages'"; cat "$PVISOR_CONFIG"; } >config.toml
            printf '[user]\nname = A User\nemail = a@user.test\n[http]\nextraHeader = token\n' >home/.gitconfig"#,
        );
        let project = Self { scene, isolation };
        project.sh(script).ok();
        project
    }

    fn script(&self, script: &str) -> String {
        let here = repository().join("tests/blackbox/tests/sandbox").canonicalize().unwrap();
        format!("export I={} HERE={here:?}\n{PRELUDE}\n{script}", self.isolation)
    }

    pub fn sh(&self, script: &str) -> Outcome {
        Outcome { command: script.into(), ..self.scene.sh(&self.script(script)) }
    }

    /// `script` should `exec` its last command, which is killed with the result.
    pub fn spawn(&self, script: &str) -> Background {
        Background(self.scene.command(&self.script(script)).stdin(Stdio::piped()).spawn().unwrap())
    }

    #[track_caller]
    pub fn eventually(&self, script: &str, wanted: &str) {
        eventually(wanted, || self.sh(script).stdout.trim_end().to_owned());
    }
}

pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// A line for each file below the working directory, with all that `apply` keeps of it.
pub const DESCRIBE: &str = "describe() { find . -mindepth 1 -name .git -prune -o -printf '%p %y %m %l\\n' \
    -type f -exec cksum {} \\; | sort | cat -v; }; ";
