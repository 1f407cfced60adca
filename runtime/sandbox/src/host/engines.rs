//! Registering the runtime with container engines.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use toml_edit::DocumentMut;

use super::containerd;
use super::setup::read_toml;
use crate::settings::{self, find_program};
use crate::{Error, Result, process};

pub const NAME: &str = "pvisor";
const DROP_IN: &str = "containers.conf.d/50-pvisor.conf";
pub const DOCKER_CONFIG: &str = "/etc/docker/daemon.json";

/// Podman's lists of what runtimes can do, with the values that it has built in. A list in a later
/// file replaces the whole of an earlier one.
pub const PODMAN_LISTS: [(&str, &[&str]); 3] = [
    ("runtime_supports_json", &["crun", "runc", "kata", "runsc", "youki", "krun"]),
    ("runtime_supports_kvm", &["kata", "kata-runtime", "kata-qemu", "kata-fc", "krun"]),
    ("runtime_supports_nocgroup", &["crun", "krun"]),
];

#[derive(Clone, Copy, Debug)]
pub enum Engine {
    Podman,
    Docker,
    Containerd,
}

impl Engine {
    /// Those that are on this host, and that the current user can configure.
    pub fn installed() -> impl Iterator<Item = Self> {
        let podman = find_program("podman").map(|_| Self::Podman);
        let docker =
            find_program("dockerd").filter(|_| process::is_real_root()).map(|_| Self::Docker);
        let shim = std::env::current_exe().map(|ours| ours.with_file_name(containerd::SHIM));
        let containerd = find_program("containerd")
            .filter(|_| process::is_real_root() && shim.is_ok_and(|shim| shim.is_file()));
        podman.into_iter().chain(docker).chain(containerd.map(|_| Self::Containerd))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Podman => "podman",
            Self::Docker => "docker",
            Self::Containerd => "containerd",
        }
    }

    pub fn next_step(self) -> &'static str {
        match self {
            Self::Podman => "use `podman --runtime pvisor run`",
            Self::Docker => "after `systemctl reload docker`, use `docker run --runtime pvisor`",
            Self::Containerd => "after `systemctl restart containerd`, use the handler `pvisor`",
        }
    }

    /// Why nothing has to change, if that is not because it has been done.
    pub fn exemption(self) -> Option<&'static str> {
        let config =
            matches!(self, Self::Containerd).then(|| read_toml(containerd::CONFIG.as_ref()));
        containerd::is_cri_disabled(&config?.ok()?).then_some(
            "has no handler, as its CRI plugin is disabled; for Kubernetes, enable that and run `pvisor setup`",
        )
    }

    /// The file that has to change for the engine to know `runtime`, and its new text.
    pub fn edit(self, runtime: &Path) -> Result<Option<(PathBuf, String)>> {
        let runtime = runtime
            .to_str()
            .ok_or_else(|| Error::file(runtime, "move it to a path that is UTF-8"))?;
        match self {
            Self::Podman => edit_podman(runtime),
            Self::Docker => {
                let old = settings::read_optional(Path::new(DOCKER_CONFIG))?.unwrap_or_default();
                let new = edit_docker(&old, runtime)
                    .map_err(|problem| Error::file(DOCKER_CONFIG, problem))?;
                Ok(new.map(|text| (DOCKER_CONFIG.into(), text)))
            }
            Self::Containerd => {
                let path = Path::new(containerd::CONFIG);
                let shim = Path::new(runtime).with_file_name(containerd::SHIM);
                let new = containerd::edit(read_toml(path)?, &shim.to_string_lossy());
                Ok(new
                    .map_err(|problem| Error::file(path, problem))?
                    .map(|text| (path.into(), text)))
            }
        }
    }
}

/// Our drop-in, and the others in the order in which Podman reads them.
pub fn podman_files() -> (PathBuf, Vec<PathBuf>) {
    let own = settings::user_dir("XDG_CONFIG_HOME", ".config").map(|dir| dir.join("containers"));
    let dirs = ["/usr/share/containers".into(), "/etc/containers".into()].into_iter().chain(own);
    let (mut ours, mut others) = (PathBuf::new(), Vec::new());
    for dir in dirs {
        let drop_ins = std::fs::read_dir(dir.join("containers.conf.d")).into_iter().flatten();
        let mut drop_ins: Vec<_> = drop_ins.flatten().map(|entry| entry.path()).collect();
        drop_ins.retain(|path| path.extension().is_some_and(|ending| ending == "conf"));
        drop_ins.sort();
        others.extend([dir.join("containers.conf")].into_iter().chain(drop_ins));
        ours = dir.join(DROP_IN);
    }
    others.retain(|path| *path != ours);
    (ours, others)
}

/// A file of our own, so that the user's are only read.
fn edit_podman(runtime: &str) -> Result<Option<(PathBuf, String)>> {
    let (ours, others) = podman_files();
    let earlier = others.iter().map(|path| read_toml(path)).collect::<Result<Vec<_>>>()?;
    let old = read_toml(&ours)?;
    let new = podman_drop_in(old.clone(), &earlier, runtime).to_string();
    Ok((new != old.to_string()).then_some((ours, new)))
}

fn podman_drop_in(mut ours: DocumentMut, others: &[DocumentMut], runtime: &str) -> DocumentMut {
    let list = |document: &DocumentMut, path: &[&str]| -> Option<Vec<String>> {
        let item = path.iter().try_fold(document.as_item(), |item, key| item.get(key))?;
        Some(item.as_array()?.iter().filter_map(|name| name.as_str().map(str::to_owned)).collect())
    };
    ours.entry("engine").or_insert(toml_edit::table());
    for (key, built_in) in PODMAN_LISTS {
        let current = list(&ours, &["engine", key]).unwrap_or_default();
        let theirs = others.iter().rev().find_map(|other| list(other, &["engine", key]));
        let theirs = theirs.unwrap_or(built_in.iter().map(|name| name.to_string()).collect());
        let mut names = current.clone();
        names.extend(theirs.into_iter().filter(|name| !current.contains(name) && name != NAME));
        names.extend((!names.iter().any(|name| name == NAME)).then(|| NAME.to_owned()));
        if names != current {
            ours["engine"][key] = toml_edit::value(toml_edit::Array::from_iter(names));
        }
    }
    let paths = others
        .iter()
        .chain([&ours])
        .rev()
        .find_map(|file| list(file, &["engine", "runtimes", NAME]));
    if !paths.is_some_and(|paths| paths.iter().any(|path| Path::new(path).is_file())) {
        ours["engine"]["runtimes"].or_insert(toml_edit::table())[NAME] =
            toml_edit::value(toml_edit::Array::from_iter([runtime]));
    }
    ours
}

/// Keeps every key and their order, and a `pvisor` entry that leads to a program.
fn edit_docker(old: &str, runtime: &str) -> Result<Option<String>, String> {
    let not_valid =
        |problem: &dyn std::fmt::Display| format!("{problem}; correct it, and run setup again");
    let mut config: Value =
        if old.trim().is_empty() { json!({}) } else { old.parse().map_err(|e| not_valid(&e))? };
    let entry = ["runtimes", NAME].into_iter().try_fold(&mut config, |value, key| {
        let fields = value
            .as_object_mut()
            .ok_or_else(|| not_valid(&format!("{key:?} must be in a JSON object")))?;
        Ok::<_, String>(fields.entry(key).or_insert(json!({})))
    })?;
    let entry =
        entry.as_object_mut().ok_or_else(|| not_valid(&"runtimes.pvisor must be a JSON object"))?;
    let path = entry.get("path").and_then(Value::as_str);
    if entry.contains_key("runtimeType") || path.is_some_and(|path| find_program(path).is_some()) {
        return Ok(None);
    }
    entry.insert("path".into(), runtime.into());
    Ok(Some(format!("{config:#}\n")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Any program will do.
    const RUNTIME: &str = "/bin/sh";

    #[test]
    fn dockers_settings_survive_in_their_order_and_a_second_run_changes_nothing() {
        let old = r#"{"mtu": 1400, "runtimes": {"other": {"path": "/x"}}, "debug": true}"#;
        let new = edit_docker(old, RUNTIME).unwrap().unwrap();
        let wanted = r#"{"mtu":1400,"runtimes":{"other":{"path":"/x"},"pvisor":{"path":"/bin/sh"}},"debug":true}"#;
        assert_eq!(new.parse::<Value>().unwrap().to_string(), wanted);
        assert_eq!(edit_docker(&new, RUNTIME), Ok(None));
    }

    #[test]
    fn a_broken_docker_file_is_left_for_its_owner() {
        for broken in ["{", "[]", r#"{"runtimes": 3}"#] {
            assert!(
                edit_docker(broken, RUNTIME).unwrap_err().contains("run setup again"),
                "{broken}"
            );
        }
    }

    #[test]
    fn podmans_lists_keep_what_the_user_put_in_them() {
        let users = ["[engine]\nruntime_supports_json = ['mine']".parse().unwrap()];
        let first = podman_drop_in("# a note\n[engine]\nx = 1\n".parse().unwrap(), &users, RUNTIME)
            .to_string();
        for wanted in [
            "# a note",
            "x = 1",
            r#"runtime_supports_json = ["mine", "pvisor"]"#,
            r#"pvisor = ["/bin/sh"]"#,
        ] {
            assert!(first.contains(wanted), "{first}");
        }
        assert_eq!(podman_drop_in(first.parse().unwrap(), &users, RUNTIME).to_string(), first);
    }
}
