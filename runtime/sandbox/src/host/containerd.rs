//! Registering the shim as a runtime handler of containerd's Kubernetes plugin.

use std::path::Path;

use toml_edit::{Array, DocumentMut, Item, Table, value};

pub const CONFIG: &str = "/etc/containerd/config.toml";
pub const SHIM: &str = "containerd-shim-pvisor-v2";
const HANDLER: &str = "pvisor";

/// The configuration with a handler for `shim`, unless it has one that works or needs none.
pub fn edit(mut config: DocumentMut, shim: &str) -> Result<Option<String>, String> {
    if config.is_empty() {
        config["version"] = value(2);
    }
    let plugin = match config.get("version").map_or(Some(1), Item::as_integer) {
        Some(1) => "cri",
        Some(2) => "io.containerd.grpc.v1.cri",
        Some(3) => "io.containerd.cri.v1.runtime",
        _ => return Err("its version is not 1, 2 or 3; add the handler `pvisor` by hand".into()),
    };
    if is_cri_disabled(&config) {
        return Ok(None);
    }

    let path = ["plugins", plugin, "containerd", "runtimes"];
    let runtimes = path.into_iter().try_fold(config.as_item_mut(), descend)?;
    // A list of handlers replaces the built-in one, which holds the default handler.
    if runtimes.as_table_like().is_some_and(|handlers| handlers.is_empty()) {
        descend(runtimes, "runc")?["runtime_type"] = value("io.containerd.runc.v2");
    }
    let handler = descend(runtimes, HANDLER)?;
    let program = handler.get("runtime_path").and_then(Item::as_str);
    if handler.get("runtime_type").is_some() && program.is_none_or(|path| Path::new(path).is_file())
    {
        return Ok(None);
    }
    handler["runtime_type"] = value("io.containerd.pvisor.v2");
    handler["runtime_path"] = value(shim);
    handler["pod_annotations"].or_insert(value(Array::from_iter(["pvisor.*"])));
    Ok(Some(config.to_string()))
}

/// Other clients than Kubernetes name the shim by its type, which containerd finds on its PATH.
pub fn is_cri_disabled(config: &DocumentMut) -> bool {
    let names = config.get("disabled_plugins").and_then(Item::as_array).into_iter().flatten();
    let cri = ["cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];
    names.filter_map(|name| name.as_str()).any(|name| cri.contains(&name))
}

/// The table under `key`, which is made if need be.
fn descend<'a>(item: &'a mut Item, key: &str) -> Result<&'a mut Item, String> {
    let mut table = Table::new();
    table.set_implicit(true);
    let empty =
        if item.is_inline_table() { value(table.into_inline_table()) } else { table.into() };
    let found = item.as_table_like_mut().map(|parent| parent.entry(key).or_insert(empty));
    let found = found.filter(|found| found.is_table_like());
    found.ok_or_else(|| format!("{key:?} must be a table; correct it, and run setup again"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str) -> Option<String> {
        edit(text.parse().unwrap(), "/bin/sh").unwrap()
    }

    fn handlers(text: &str, plugin: &str) -> Vec<String> {
        let config: toml::Table = text.parse().unwrap();
        config["plugins"][plugin]["containerd"]["runtimes"]
            .as_table()
            .unwrap()
            .keys()
            .cloned()
            .collect()
    }

    #[test]
    fn each_version_gets_the_handler_once_and_keeps_the_default_one() {
        for (old, plugin) in [
            ("", "io.containerd.grpc.v1.cri"),
            ("# mine\nroot = '/r'\n", "cri"),
            (
                "version = 2\nplugins = { 'io.containerd.grpc.v1.cri' = { x = 1 } }\n",
                "io.containerd.grpc.v1.cri",
            ),
            ("version = 3\n", "io.containerd.cri.v1.runtime"),
        ] {
            let new = edited(old).unwrap();
            let mut found = handlers(&new, plugin);
            found.sort();
            assert_eq!(found, ["pvisor", "runc"], "{new}");
            assert!(new.starts_with(old.lines().next().unwrap_or_default()), "{new}");
            assert_eq!(edited(&new), None);
        }
    }

    #[test]
    fn a_users_handlers_stay_as_they_are() {
        let old = "[plugins.cri.containerd.runtimes.mine]\nruntime_type = 'x'\n";
        assert_eq!(handlers(&edited(old).unwrap(), "cri"), ["mine", "pvisor"]);
        assert_eq!(edited("disabled_plugins = ['cri']"), None);
    }

    #[test]
    fn what_cannot_be_understood_is_left_for_its_owner() {
        for broken in ["version = 9", "plugins = 1", "plugins.cri.containerd.runtimes.pvisor = []"]
        {
            assert!(edit(broken.parse().unwrap(), "/bin/sh").is_err(), "{broken}");
        }
    }
}
