//! Forking a plain bundle. A child's rootfs is an overlay on copies that its relatives share.

use std::fs::{self, File};
use std::path::Path;

use pvisor_workspace::copies::{Files, Listing};
use serde_json::{Value, json};

use super::branch::ROOTFS;
use super::{Branch, Brood, Gate, Held};
use crate::container::{Heritage, Start};
use crate::error::Context;
use crate::state::Record;
use crate::{Container, ContainerId, CreateOptions, Result, Runtime, StdioOptions, log, mounting};

/// Each layer slows a lookup that misses. A child with this many gives its own children a whole copy.
const MAX_LAYERS: usize = 32;
const UPPER: &str = "upper";
/// A whole copy of a parent's rootfs, and what that was like then.
const BASE: &str = "base";
const LISTING: &str = "listing";

impl Runtime {
    pub(super) fn fork_bundle(
        &self,
        parent: &mut Container,
        held: Held<'_>,
        brood: Brood<'_>,
        is_user: bool,
    ) -> Result<()> {
        let store = held.2.offload.store_dir.clone();
        let config = inherited_config(parent, is_user)?;
        if !parent.record.branch.as_ref().is_some_and(|dir| dir.exists()) {
            let own = Branch::new(&store)?;
            parent.record.branch = Some(own.dir.clone());
            parent.dir.save(&parent.record).and_then(|()| own.keep())?;
        }
        let own = Branch::at(parent.record.branch.as_deref().expect("it was just set"));
        // Beside the parent's, whatever the settings are now: layers are shared by hard links.
        let store = own.dir.ancestors().nth(2).unwrap_or(&store).to_owned();
        let common = Branch::new(&store)?;
        let raised = parent.set_aside(held, || stack_up(parent, &own, &common)).and_then(|all| {
            brood.raise(all, |heritage, place, gate| {
                let branch = Branch::new(&store)?;
                let child = Child { runtime: self, id: &brood.ids[place], branch: &branch, gate };
                let made = child.make(&common, config.clone(), heritage, &brood);
                made.inspect_err(|_| _ = branch.remove())
            })
        });
        raised.and(common.remove())
    }
}

/// Has `to` hold the layers that make up the parent's rootfs as it is now.
fn stack_up(parent: &Container, own: &Branch, to: &Branch) -> Result<()> {
    let (depth, upper) = (own.stack().len(), own.dir.join(UPPER));
    if upper.exists() && depth < MAX_LAYERS {
        to.share_stack(own)?;
        let changes = Files::upper_at(&upper)?;
        return Ok(changes.copy(&changes.list()?, &to.add_layer(&depth.to_string())?)?);
    }
    let tree = parent.trees()?.remove(0);
    let (now, path) = (parent.list(&tree)?, own.dir.join(LISTING));
    let then = fs::read(&path).ok().and_then(|bytes| Listing::from_bytes(&bytes));
    if let Some(then) = then.filter(|_| own.layer(BASE).is_some()) {
        to.share("0", (own, BASE))?;
        return Ok(tree.1.copy_changes(&now, &then, &to.add_layer("1")?)?);
    }
    tree.1.copy(&now, &to.add_layer("0")?)?;
    let _ = fs::remove_file(own.dir.join(BASE));
    now.to_bytes()
        .and_then(|bytes| fs::write(&path, bytes))
        .cannot(format_args!("write {path:?}"))?;
    own.share(BASE, (to, "0"))
}

/// The parent's configuration, with its present limits and without what ties that to its bundle.
fn inherited_config(parent: &Container, is_user: bool) -> Result<Value> {
    let (mut config, record) = (parent.dir.config_as_written()?, &parent.record);
    let each = |list: &mut Value, change: &dyn Fn(&mut Value)| {
        list.as_array_mut().into_iter().flatten().for_each(change);
    };
    config["root"]["path"] = ROOTFS.into();
    config["linux"]["resources"] = json!(record.resources);
    each(&mut config["mounts"], &|mount| {
        let is_bind = |word: &Value| *word == "bind" || *word == "rbind";
        if is_bind(&mount["type"])
            || mount["options"].as_array().is_some_and(|it| it.iter().any(is_bind))
        {
            mount["source"] =
                json!(record.bundle.join(mount["source"].as_str().unwrap_or_default()));
        }
    });
    let listed = parent.dir.config()?.linux.namespaces;
    match listed.iter().find(|namespace| namespace.kind == "network") {
        None => log::warn("the children use the host's network, as their parent does"),
        Some(joined) if joined.path != Path::new("") => log::warn(format_args!(
            "each child has a new network namespace in place of {:?}, which only a hook can connect",
            joined.path
        )),
        Some(_) => {}
    }
    each(&mut config["linux"]["namespaces"], &|namespace| namespace["path"] = "".into());
    // We have joined the parent's user namespace, whose root is that user.
    for maps in ["uidMappings", "gidMappings"].into_iter().filter(|_| is_user) {
        each(&mut config["linux"][maps], &|mapping| mapping["hostID"] = 0.into());
    }
    Ok(config)
}

struct Child<'a> {
    runtime: &'a Runtime,
    id: &'a ContainerId,
    branch: &'a Branch,
    gate: &'a Gate,
}

impl Child<'_> {
    fn make(
        &self,
        common: &Branch,
        mut config: Value,
        heritage: Heritage,
        brood: &Brood<'_>,
    ) -> Result<()> {
        let dir = &self.branch.dir;
        self.branch.share_stack(common)?;
        self.mount_rootfs()?;
        config["linux"]["cgroupsPath"] = beside(&config, &heritage.parent, self.id).into();
        let path = dir.join("config.json");
        fs::write(&path, config.to_string()).cannot(format_args!("write {path:?}"))?;

        // Without a socket to send it to, a terminal's bytes go through the streams.
        let console_socket = brood.options.console_socket.clone();
        let stdio =
            StdioOptions { detach: console_socket.is_some(), console_socket, preserve_fds: 0 };
        let options = CreateOptions { bundle: dir.clone(), pid_file: None, stdio, for_shim: false };
        let start = Start::Fork(Heritage { branch: Some(dir.clone()), ..heritage }.into());
        let mut container = self.runtime.create_from(self.id, &options, start, None)?;
        let started = self.branch.keep().and_then(|()| self.gate.pass(|| container.start()));
        started.inspect_err(|_| _ = container.delete(self.runtime))
    }

    /// In a mount namespace of this process, and so of the child's.
    fn mount_rootfs(&self) -> Result<()> {
        let [rootfs, upper, work] = [ROOTFS, UPPER, "work"].map(|it| self.branch.dir.join(it));
        let action = format!(
            "mount an overlay on {rootfs:?} (that needs `store_dir` on ext4, XFS or Btrfs)"
        );
        let stack = self.branch.stack();
        let lower: Vec<&Path> = stack.iter().rev().map(AsRef::as_ref).collect();
        fs::create_dir(&rootfs).and_then(|()| fs::create_dir(&upper)).cannot(&action)?;
        // An overlay's root shows the upper directory's owner, mode and times.
        Files::at(lower[0])?.copy_root(&upper)?;
        mounting::go_private()?;
        let mounted = File::open(&rootfs)
            .and_then(|it| mounting::overlay(&lower, Some((&upper, &work)), &it));
        mounted.cannot(action)
    }
}

/// A cgroup beside the parent's, named for the child.
fn beside(config: &Value, parent: &Record, id: &ContainerId) -> String {
    let path = config["linux"]["cgroupsPath"].as_str().unwrap_or_default().trim_end_matches('/');
    let separator = if parent.cgroup.driver() == crate::CgroupDriver::Systemd { ':' } else { '/' };
    match path.rsplit_once(separator) {
        Some((above, _)) => format!("{above}{separator}{id}"),
        None => String::new(),
    }
}
