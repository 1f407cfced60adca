//! From an OCI configuration to what the host and the guest each do about it.
//!
//! Every field is honoured, refused by name, or warned of here, before anything is created.

pub mod devices;
pub mod egress;
pub mod guest;
pub mod mounts;
pub mod namespaces;
pub mod process;
pub mod seccomp;

use std::fs;
use std::path::{Path, PathBuf};

use self::devices::Devices;
use self::mounts::Mount;
use self::namespaces::Namespaces;
use crate::error::Context;
use crate::oci::{self, Config};
use crate::{Error, Result, log};

/// The annotation that names a registered checkpoint to start from. In a Kubernetes pod, the container
/// then has a VM of its own, and that has the pod's network.
pub const CHECKPOINT: &str = "pvisor.checkpoint";

pub struct Plan {
    pub bundle: PathBuf,
    pub rootfs: PathBuf,
    pub read_only: bool,
    /// `config.json` as it was read.
    pub text: String,
    pub config: Config,
    pub process: oci::Process,
    pub namespaces: Namespaces,
    pub mounts: Vec<Mount>,
    pub devices: Devices,
    /// For the sandbox of a Kubernetes pod: what the pod's containers will have together.
    pub pod_resources: Option<oci::Resources>,
    /// Whether it is a later container of such a pod. Its companion is then the sandbox.
    pub joins_sandbox: bool,
    /// Whether `pvisor sandbox` has made the bundle.
    pub is_staged: bool,
}

impl Plan {
    /// `root` is searched for containers whose namespaces this one shares. Annotations about a pod
    /// count only `for_shim`.
    pub fn new(bundle: &Path, root: &Path, for_shim: bool) -> Result<Self> {
        let bundle =
            std::path::absolute(bundle).cannot(format_args!("find the bundle {bundle:?}"))?;
        let bundle: PathBuf = bundle.components().collect();
        let path = bundle.join("config.json");
        if !path.exists() {
            return Err(Error::file(
                path,
                "it is missing; check --bundle, or write one with `pvisor spec`",
            ));
        }
        let text = oci::read_text(&path)?;
        let config: Config = oci::parse(&text, &path)?;
        check(&config)?;

        let missing = |field| Error::invalid(field, format!("{path:?} must have it"));
        let process = config.process.clone().ok_or_else(|| missing("process"))?;
        let declared = config.root.as_ref().filter(|root| root.path != Path::new(""));
        let declared = declared.ok_or_else(|| missing("root.path"))?;
        let rootfs = bundle.join(&declared.path);
        let rootfs =
            fs::canonicalize(&rootfs).ok().filter(|dir| dir.is_dir()).ok_or_else(|| {
                Error::invalid(
                    "root.path",
                    format!("there is no directory {rootfs:?}; unpack the rootfs there"),
                )
            })?;

        let sandbox = config.sandbox_to_join().filter(|_| for_shim);
        let stands_apart = config.annotations.contains_key(CHECKPOINT);
        let namespaces = Namespaces::new(&config.linux, root, sandbox, stands_apart)?;
        let joins_sandbox = sandbox.is_some() && !stands_apart;
        let pod_resources = if for_shim { config.pod_resources()? } else { None };
        let mut devices = Devices::new(&config)?;
        let mounts = mounts::classify(&config.mounts, &bundle, &mut devices)?;
        let read_only = declared.readonly;
        Ok(Self {
            bundle,
            rootfs,
            read_only,
            text,
            config,
            process,
            namespaces,
            mounts,
            devices,
            pod_resources,
            joins_sandbox,
            is_staged: false,
        })
    }
}

fn check(config: &Config) -> Result<()> {
    if !config.oci_version.is_empty() && !config.oci_version.starts_with("1.") {
        let problem = format!("{:?} is not a 1.x version of the specification", config.oci_version);
        return Err(Error::invalid("ociVersion", problem));
    }
    let linux = &config.linux;
    for (field, is_set, reason, remedy) in [
        ("vm", config.vm.is_some(), "a bundle cannot choose its VM", "use pVisor's config.toml"),
        (
            "linux.netDevices",
            !linux.net_devices.is_empty(),
            "a host interface cannot move into a VM",
            "put it into the container's network namespace before the start",
        ),
        ("linux.intelRdt", linux.intel_rdt.is_some(), "the guest has no resctrl", "remove it"),
        (
            "linux.memoryPolicy",
            linux.memory_policy.is_some(),
            "the guest has no NUMA",
            "use cpu.mems",
        ),
    ] {
        if is_set {
            return Err(Error::unsupported(field, reason, remedy));
        }
    }
    if !linux.mount_label.is_empty() {
        log::warn("linux.mountLabel has no effect: the guest has no SELinux");
    }
    linux.resources.check()
}
