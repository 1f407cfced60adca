//! A busybox bundle with a state root and a cgroup of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Outcome, eventually, finish};

pub struct Bundle {
    dir: TempDir,
    /// The container's id, and the name of its cgroup.
    pub id: String,
}

fn image() -> &'static str {
    static PATH: OnceLock<String> = OnceLock::new();
    PATH.get_or_init(|| {
        finish(Command::new(crate::repository().join("tests/images")).arg("busybox"))
            .ok()
            .to_owned()
    })
}

impl Bundle {
    /// The runtime's own `spec`, changed to run `script` without a terminal on a writable root.
    pub fn running(script: &str) -> Self {
        let dir = tempfile::Builder::new().prefix("pvisor-test-").tempdir().unwrap();
        let id = dir.path().file_name().unwrap().to_str().unwrap().to_owned();
        let bundle = Self { dir, id };
        fs::create_dir(bundle.path("rootfs")).unwrap();
        finish(Command::new("tar").args(["-xf", image(), "-C"]).arg(bundle.path("rootfs"))).ok();
        bundle.call(&["spec"]).ok();
        let cgroup = format!("/{}", bundle.id);
        bundle
            .with("/process/args", json!(["sh", "-c", script]))
            .with("/process/terminal", false)
            .with("/root/readonly", false)
            .with("/linux/cgroupsPath", cgroup)
    }

    pub fn idle() -> Self {
        Self::running("exec sleep 9999")
    }

    /// Sets the value at a JSON pointer, making the objects on the way. A final `-` appends.
    pub fn with(self, pointer: &str, value: impl Into<Value>) -> Self {
        let mut config: Value = self.read("config.json").parse().unwrap();
        let place = pointer.split('/').skip(1).fold(&mut config, |place, key| match key {
            "-" => {
                let items = place.as_array_mut().unwrap();
                items.push(Value::Null);
                items.last_mut().unwrap()
            }
            key => &mut place[key],
        });
        *place = value.into();
        self.write("config.json", &config.to_string());
        self
    }

    /// Binds the bundle's directory `volume` on `/v`.
    pub fn with_volume(self, options: &[&str]) -> Self {
        fs::create_dir_all(self.path("volume")).unwrap();
        self.with(
            "/mounts/-",
            json!({"destination": "/v", "type": "bind", "source": "volume", "options": options}),
        )
    }

    pub fn with_capabilities(self, names: &[&str]) -> Self {
        self.with(
            "/process/capabilities",
            json!({"bounding": names, "effective": names, "permitted": names}),
        )
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// The runtime with these arguments, in the bundle. `ID` stands for the container's id.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(crate::runtime());
        command
            .arg("--root")
            .arg(self.path("state"))
            .current_dir(self.dir.path())
            .stdin(Stdio::null());
        command.args(args.iter().map(|&arg| if arg == "ID" { &self.id } else { arg }));
        command
    }

    pub fn call(&self, args: &[&str]) -> Outcome {
        finish(&mut self.command(args))
    }

    /// Runs a host script in the bundle, where `rt` is the runtime and `$ID` the container's id.
    pub fn sh(&self, script: &str) -> Outcome {
        let script = format!(
            "set -eu; rt() {{ \"$PVISOR_BIN\" --root \"$PWD/state\" \"$@\"; }}; export -f rt\n{script}"
        );
        let mut command = Command::new("bash");
        finish(
            command
                .args(["-c", &script])
                .env("ID", &self.id)
                .current_dir(self.dir.path())
                .stdin(Stdio::null()),
        )
    }

    pub fn run(&self) -> Outcome {
        self.call(&["run", "ID"])
    }

    /// Runs it in the background, with its output in the bundle's file `out`.
    #[track_caller]
    pub fn started(self) -> Self {
        self.sh("rt run --detach $ID >out 2>&1 || { cat out >&2; exit 1; }").ok();
        self
    }

    pub fn exec(&self, script: &str) -> Outcome {
        self.call(&["exec", "ID", "sh", "-c", script])
    }

    pub fn state(&self) -> Value {
        self.call(&["state", "ID"]).json()
    }

    #[track_caller]
    pub fn await_status(&self, status: &str) {
        eventually(status, || self.state()["status"].clone());
    }

    /// The container's cgroup in each of the host's hierarchies.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        let root = Path::new("/sys/fs/cgroup");
        let hierarchies =
            fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()).chain([root.into()]);
        hierarchies.map(|dir| dir.join(&self.id)).filter(|dir| dir.exists()).collect()
    }

    #[track_caller]
    pub fn assert_nothing_left_behind(&self) {
        let states: Vec<_> = fs::read_dir(self.path("state")).into_iter().flatten().collect();
        assert!(states.is_empty(), "state is left: {states:?}");
        // A cgroup cannot be removed while it has a process, and every process was in it.
        assert_eq!(self.cgroups(), Vec::<PathBuf>::new());
        assert!(
            !fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&self.id),
            "a mount is left"
        );
    }
}

impl Drop for Bundle {
    fn drop(&mut self) {
        for entry in fs::read_dir(self.path("state")).into_iter().flatten().flatten() {
            self.call(&["delete", "--force", &entry.file_name().to_string_lossy()]);
        }
    }
}
