//! `setup --remove`: taking out of the engines' settings all that leads to this copy of pVisor.

use std::path::Path;

use serde_json::Value;
use toml_edit::{DocumentMut, Item};

use super::containerd;
use super::engines::{DOCKER_CONFIG, DROP_IN, NAME, podman_dirs};
use super::setup::{read_toml, write};
use crate::error::Context;
use crate::{Error, Result, process, settings};

/// An engine whose default runtime was pVisor gets its own back. `say` gets a line for each change.
pub fn unregister(mut say: impl FnMut(String)) -> Result<()> {
    let runtime = std::env::current_exe().cannot("find the pvisor binary")?;
    let drop_in = podman_dirs().pop().unwrap_or_default().join(DROP_IN);
    let own = read_toml(&drop_in)?;
    let paths = own.get("engine").and_then(|it| it.get("runtimes")?.get(NAME)?.as_array());
    if paths.is_some_and(|paths| paths.iter().any(|path| path.as_str() == runtime.to_str())) {
        std::fs::remove_file(&drop_in).cannot(format_args!("remove {drop_in:?}"))?;
        say(format!("podman: removed {}", drop_in.display()));
    }
    if !process::is_real_root() {
        return Ok(());
    }
    let (docker, containerd) = (Path::new(DOCKER_CONFIG), Path::new(containerd::CONFIG));
    let old = settings::read_optional(docker)?.filter(|text| !text.trim().is_empty());
    let old =
        old.map(|text| text.parse()).transpose().map_err(|error| Error::file(docker, error))?;
    let shim = runtime.with_file_name(containerd::SHIM);
    for (name, path, new) in [
        ("docker", docker, old.and_then(|old| without_runtimes(old, &runtime))),
        ("containerd", containerd, without_handlers(read_toml(containerd)?, &shim)),
    ] {
        if let Some(text) = new {
            write(path, &text)?;
            say(format!("{name}: removed from {}", path.display()));
        }
    }
    Ok(())
}

/// There may be one for each profile.
fn without_runtimes(mut config: Value, program: &Path) -> Option<String> {
    let runtimes = config.get_mut("runtimes")?.as_object_mut()?;
    let is_ours = |(_, entry): &(&String, &Value)| entry["path"].as_str() == program.to_str();
    let ours: Vec<String> = runtimes.iter().filter(is_ours).map(|(name, _)| name.clone()).collect();
    runtimes.retain(|name, _| !ours.contains(name));
    let is_ours = |name: &Value| ours.iter().any(|ours| name == ours);
    config.as_object_mut()?.retain(|key, value| key != "default-runtime" || !is_ours(value));
    (!ours.is_empty()).then(|| format!("{config:#}\n"))
}

fn without_handlers(mut config: DocumentMut, shim: &Path) -> Option<String> {
    let mut is_changed = false;
    for (_, plugin) in config.get_mut("plugins")?.as_table_like_mut()?.iter_mut() {
        let Some(plugin) = table_in(plugin, "containerd") else { continue };
        let Some(handlers) = plugin.get_mut("runtimes").and_then(Item::as_table_like_mut) else {
            continue;
        };
        let is_ours = |(_, it): &(&str, &Item)| {
            it.get("runtime_path").and_then(Item::as_str) == shim.to_str()
        };
        let ours: Vec<String> =
            handlers.iter().filter(is_ours).map(|(name, _)| name.into()).collect();
        ours.iter().for_each(|name| _ = handlers.remove(name));
        let default = plugin.get("default_runtime_name").and_then(Item::as_str);
        if default.is_some_and(|name| ours.iter().any(|ours| ours == name)) {
            plugin.remove("default_runtime_name");
        }
        is_changed |= !ours.is_empty();
    }
    is_changed.then(|| config.to_string())
}

fn table_in<'a>(item: &'a mut Item, key: &str) -> Option<&'a mut dyn toml_edit::TableLike> {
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
        assert_eq!(without_handlers(set_up.parse().unwrap(), "/shim".as_ref()).unwrap(), before);
    }
}
