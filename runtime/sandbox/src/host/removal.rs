//! `setup --remove`: taking out of the engines' settings all that leads to this copy of pVisor.

use std::path::Path;

use serde_json::Value;
use toml_edit::{DocumentMut, Item, TableLike};

use super::containerd;
use super::engines::{DOCKER_CONFIG, NAME, PODMAN_LISTS, podman_files};
use super::setup::{read_toml, write};
use crate::error::Context;
use crate::settings::{self, find_program};
use crate::state::{self, StateDir};
use crate::{Error, Result, Status, log, process};

/// The socket in `integration/containerd/snapshotter.toml`.
const SNAPSHOTTER: &str = "/run/pvisor-images/snapshotter.sock";

/// An engine whose default runtime was pVisor gets its own back. `say` gets a line for each change.
pub fn unregister(mut say: impl FnMut(String)) -> Result<()> {
    let runtime = std::env::current_exe().cannot("find the pvisor binary")?;
    warn_of_containers();
    leave_podman(&runtime, &mut say)?;
    if !process::is_real_root() {
        return Ok(());
    }
    let (docker, containerd) = (Path::new(DOCKER_CONFIG), Path::new(containerd::CONFIG));
    let old = settings::read_optional(docker)?.filter(|text| !text.trim().is_empty());
    let old =
        old.map(|text| text.parse()).transpose().map_err(|error| Error::file(docker, error))?;
    if let Some(text) = old.and_then(|old| without_runtimes(old, &runtime)) {
        write(docker, &text)?;
        say(format!("docker: removed from {DOCKER_CONFIG}; run `systemctl reload docker`"));
    }
    let mut config = read_toml(containerd)?;
    let had_handlers = remove_handlers(&mut config, &runtime.with_file_name(containerd::SHIM));
    // A handler that is left is that of another copy, which can serve the snapshotter too.
    let is_last = !config.to_string().contains(containerd::SHIM);
    let had_snapshotter = is_last && remove_snapshotter(&mut config);
    if had_handlers || had_snapshotter {
        write(containerd, &config.to_string())?;
        say(format!(
            "containerd: removed from {}; run `systemctl restart containerd`",
            containerd::CONFIG
        ));
    }
    if had_snapshotter {
        say("kubelet: if its imageServiceEndpoint is the snapshotter's socket, remove that, and restart it".into());
    }
    Ok(())
}

fn warn_of_containers() {
    let roots = [state::default_root()].into_iter().chain(state::engine_roots());
    let records = roots.flat_map(|root| StateDir::all(&root)).flatten().flat_map(|dir| dir.load());
    for record in records.filter(|record| record.status() != Status::Stopped) {
        log::warn(format_args!(
            "container {} still runs, and no engine can stop it without pVisor; `kill -KILL {}` ends it",
            record.id,
            record.state().pid
        ));
    }
}

fn leave_podman(runtime: &Path, say: &mut impl FnMut(String)) -> Result<()> {
    let (drop_in, others) = podman_files();
    let mut own = read_toml(&drop_in)?;
    let paths = own.get("engine").and_then(|it| it.get("runtimes")?.get(NAME)?.as_array());
    if !paths.is_some_and(|paths| paths.iter().any(|path| path.as_str() == runtime.to_str())) {
        return Ok(());
    }
    match strip_drop_in(&mut own) {
        true => std::fs::remove_file(&drop_in).cannot(format_args!("remove {drop_in:?}"))?,
        false => write(&drop_in, &own.to_string())?,
    }
    say(format!("podman: removed from {}", drop_in.display()));
    // Podman does nothing at all while its default runtime is unknown.
    let dir = drop_in.ancestors().nth(2).unwrap_or(&drop_in);
    for path in others.iter().filter(|path| path.starts_with(dir)) {
        let mut config = read_toml(path)?;
        if table_in(config.as_item_mut(), "engine")
            .is_some_and(|it| remove_if(it, "runtime", &[NAME]))
        {
            write(path, &config.to_string())?;
            say(format!("podman: no longer the default runtime in {}", path.display()));
        }
    }
    Ok(())
}

/// Takes out what `setup` put in. Returns whether no key of the user's is left.
fn strip_drop_in(config: &mut DocumentMut) -> bool {
    let Some(engine) = table_in(config.as_item_mut(), "engine") else { return false };
    remove_if(engine, "runtime", &[NAME]);
    for (key, built_in) in PODMAN_LISTS {
        let Some(names) = engine.get_mut(key).and_then(Item::as_array_mut) else { continue };
        names.retain(|name| name.as_str() != Some(NAME));
        if names.iter().all(|name| name.as_str().is_some_and(|name| built_in.contains(&name))) {
            engine.remove(key);
        }
    }
    let runtimes = engine.get_mut("runtimes").and_then(Item::as_table_like_mut);
    let has_no_other = runtimes.is_some_and(|it| it.remove(NAME).is_some() && it.is_empty());
    has_no_other && engine.len() == 1 && config.len() == 1
}

/// Removes `key` if its value is one of `names`.
fn remove_if(table: &mut dyn TableLike, key: &str, names: &[impl AsRef<str>]) -> bool {
    let value = table.get(key).and_then(Item::as_str);
    names.iter().any(|name| value == Some(name.as_ref())) && table.remove(key).is_some()
}

/// Removes the entries whose `key` is `value`, and returns their names.
fn remove_where(table: &mut dyn TableLike, key: &str, value: Option<&str>) -> Vec<String> {
    let is_ours = |(_, it): &(&str, &Item)| it.get(key).and_then(Item::as_str) == value;
    let ours: Vec<String> = table.iter().filter(is_ours).map(|(name, _)| name.into()).collect();
    ours.iter().for_each(|name| _ = table.remove(name));
    ours
}

/// There may be one for each profile.
fn without_runtimes(mut config: Value, program: &Path) -> Option<String> {
    let runtimes = config.get_mut("runtimes")?.as_object_mut()?;
    let leads_here = |path: &str| {
        Path::new(path) == program
            || find_program(path).is_some_and(|it| it.canonicalize().is_ok_and(|it| it == program))
    };
    let is_ours = |(_, entry): &(&String, &Value)| entry["path"].as_str().is_some_and(leads_here);
    let ours: Vec<String> = runtimes.iter().filter(is_ours).map(|(name, _)| name.clone()).collect();
    runtimes.retain(|name, _| !ours.contains(name));
    let is_ours = |name: &Value| ours.iter().any(|ours| name == ours);
    config.as_object_mut()?.retain(|key, value| key != "default-runtime" || !is_ours(value));
    (!ours.is_empty()).then(|| format!("{config:#}\n"))
}

/// Returns whether there were any.
fn remove_handlers(config: &mut DocumentMut, shim: &Path) -> bool {
    let mut is_changed = false;
    let Some(plugins) = table_in(config.as_item_mut(), "plugins") else { return false };
    for (_, plugin) in plugins.iter_mut() {
        let Some(plugin) = table_in(plugin, "containerd") else { continue };
        let handlers = plugin.get_mut("runtimes").and_then(Item::as_table_like_mut);
        let ours =
            handlers.map_or(Vec::new(), |it| remove_where(it, "runtime_path", shim.to_str()));
        remove_if(plugin, "default_runtime_name", &ours);
        is_changed |= !ours.is_empty();
    }
    is_changed
}

/// While containerd names a snapshotter that is gone, no pod starts on any runtime.
fn remove_snapshotter(config: &mut DocumentMut) -> bool {
    fn forget(table: &mut dyn TableLike, names: &[String]) {
        remove_if(table, "snapshotter", names);
        table
            .iter_mut()
            .filter_map(|(_, it)| it.as_table_like_mut())
            .for_each(|it| forget(it, names));
    }
    let Some(proxies) = table_in(config.as_item_mut(), "proxy_plugins") else { return false };
    let ours = remove_where(proxies, "address", Some(SNAPSHOTTER));
    forget(config.as_table_mut(), &ours);
    !ours.is_empty()
}

fn table_in<'a>(item: &'a mut Item, key: &str) -> Option<&'a mut dyn TableLike> {
    item.as_table_like_mut()?.get_mut(key)?.as_table_like_mut()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn docker_loses_our_runtimes_and_keeps_the_rest() {
        let (ours, other) = (json!({"path": "/usr/bin/pvisor"}), json!({"path": "/opt/pvisor"}));
        let runtimes = json!({"pvisor": ours, "small": ours, "next": other});
        let config = json!({"mtu": 1400, "default-runtime": "small", "runtimes": runtimes});
        let left: Value =
            without_runtimes(config, "/usr/bin/pvisor".as_ref()).unwrap().parse().unwrap();
        assert_eq!(left, json!({"mtu": 1400, "runtimes": {"next": other}}));
        assert_eq!(without_runtimes(left, "/usr/bin/pvisor".as_ref()), None);
    }

    #[test]
    fn containerd_is_left_as_it_was_before_setup() {
        let before = "version = 2 # mine\n[plugins.\"io.containerd.grpc.v1.cri\".containerd]\n\
            [plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc]\nruntime_type = \"r\"\n";
        let set_up = containerd::edit(before.parse().unwrap(), "/shim").unwrap().unwrap();
        let set_up =
            set_up.replace(".containerd]\n", ".containerd]\ndefault_runtime_name = \"pvisor\"\n");
        let mut config = set_up.parse().unwrap();
        assert!(remove_handlers(&mut config, "/shim".as_ref()));
        assert_eq!(config.to_string(), before);
    }

    #[test]
    fn containerd_gets_its_own_snapshotter_back() {
        let mut config =
            include_str!("../../../../integration/containerd/snapshotter.toml").parse().unwrap();
        assert!(remove_snapshotter(&mut config));
        assert!(!config.to_string().contains("pvisor"), "{config}");
        assert!(!remove_snapshotter(&mut config));
    }

    #[test]
    fn podmans_drop_in_stays_only_for_keys_of_the_users() {
        let ours = "[engine]\nruntime = 'pvisor'\nruntime_supports_kvm = []\n[engine.runtimes]\npvisor = []\n";
        assert!(strip_drop_in(&mut ours.parse().unwrap()));
        assert!(!strip_drop_in(&mut ours.replace("kvm = []", "kvm = ['mine']").parse().unwrap()));
        let mut config = format!("{ours}mine = []\n").parse().unwrap();
        assert!(!strip_drop_in(&mut config));
        assert_eq!(config.to_string(), "[engine]\n[engine.runtimes]\nmine = []\n");
    }
}
