//! pVisor's own settings: the system's file, the user's, a profile, then annotations.

mod annotations;
mod images;
mod places;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pvisor_net::egress::Rule;
use pvisor_vmm::{Engine, MAX_VCPUS};
use serde::Deserialize;

pub use self::images::ImageSettings;
pub use self::places::{
    SYSTEM_KERNEL, chosen_file, files, find_program, packaged_kernel, read_optional, user_dir,
    user_kernel,
};
pub use self::values::parse_size;
use self::values::{duration, explain, idle_time, size, vcpu_count};
use crate::plan::egress;
use crate::{Error, Result, log};

const MIB: u64 = 1 << 20;
/// The one profile that needs no definition. It turns on the setting of the same name.
const SHARED_BACKING: &str = "shared_backing";
const NO_CHECKPOINT: &str = "none";
/// Parsing takes about 75 times the size of the text.
const LARGEST: usize = 256 << 10;
const QEMU: &str = "qemu-system-x86_64";

#[derive(Clone, Debug)]
pub struct Settings {
    pub kernel: Option<PathBuf>,
    pub allow_emulation: bool,
    pub qemu: Option<PathBuf>,
    pub vcpus: Option<u32>,
    /// For a container without a memory limit.
    pub memory: u64,
    /// The most that one VM can grow to.
    pub max_memory: u64,
    pub boot_timeout: Duration,
    pub templates: bool,
    pub template_dir: PathBuf,
    pub offload: OffloadSettings,
    pub images: ImageSettings,
    /// With it, every VM has an egress policy.
    pub allow: Option<Vec<Rule>>,
    pub stage_dir: PathBuf,
    /// The checkpoints that an annotation may choose, by name.
    pub checkpoints: BTreeMap<String, PathBuf>,
}

#[derive(Clone, Debug)]
pub struct OffloadSettings {
    /// How long a guest is idle before it is offloaded, if it ever is.
    pub after: Option<Duration>,
    /// The longest that a checkpoint or an offload may take.
    pub timeout: Duration,
    pub lazy_wake: bool,
    pub store_dir: PathBuf,
    pub shared_backing: bool,
    pub sharing_group: String,
}

impl OffloadSettings {
    /// The directory of the sharing group's pool, if pages are shared.
    pub fn pool(&self) -> Option<PathBuf> {
        self.shared_backing
            .then(|| self.store_dir.join(format!("{}{}", crate::reboot::GROUP, self.sharing_group)))
    }
}

/// One file, or one profile in it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Layer {
    kernel: Option<PathBuf>,
    allow_emulation: Option<bool>,
    qemu: Option<PathBuf>,
    vcpus: Option<u32>,
    memory: Option<toml::Value>,
    max_memory: Option<toml::Value>,
    boot_timeout: Option<String>,
    templates: Option<bool>,
    template_dir: Option<PathBuf>,
    snapshot_timeout: Option<String>,
    offload_after: Option<String>,
    lazy_wake: Option<bool>,
    store_dir: Option<PathBuf>,
    shared_backing: Option<bool>,
    sharing_group: Option<String>,
    image_dir: Option<PathBuf>,
    image_cache_size: Option<toml::Value>,
    fill_after: Option<String>,
    registry_timeout: Option<String>,
    insecure_registries: Option<Vec<String>>,
    trust_indexes: Option<bool>,
    lazy_repositories: Option<Vec<String>>,
    allow: Option<Vec<String>>,
    stage_dir: Option<PathBuf>,
    checkpoints: BTreeMap<String, PathBuf>,
    profiles: BTreeMap<String, Layer>,
}

impl Settings {
    pub fn load(profile: Option<&str>) -> Result<Self> {
        if let Some(path) = chosen_file().filter(|path| !path.exists()) {
            log::warn(format_args!(
                "PVISOR_CONFIG names {path:?}, which does not exist, so all settings are the defaults"
            ));
        }
        Self::load_from(&files(), profile)
    }

    pub fn load_from(files: &[PathBuf], profile: Option<&str>) -> Result<Self> {
        let host = rustix::system::sysinfo();
        let place = |variable, fallback, system: &str, name| {
            user_dir(variable, fallback).unwrap_or(system.into()).join("pvisor").join(name)
        };
        let mut settings = Self {
            kernel: None,
            allow_emulation: false,
            qemu: None,
            vcpus: None,
            memory: 4096 * MIB,
            max_memory: host.totalram * u64::from(host.mem_unit),
            boot_timeout: Duration::from_secs(60),
            templates: true,
            template_dir: place("XDG_CACHE_HOME", ".cache", "/var/cache", "templates"),
            offload: OffloadSettings {
                after: None,
                timeout: Duration::from_secs(120),
                lazy_wake: true,
                store_dir: place("XDG_STATE_HOME", ".local/state", "/var/lib", "stores"),
                shared_backing: false,
                sharing_group: "default".into(),
            },
            images: ImageSettings::new(place("XDG_CACHE_HOME", ".cache", "/var/cache", "registry")),
            allow: None,
            stage_dir: place("XDG_STATE_HOME", ".local/state", "/var/lib", "sandboxes"),
            checkpoints: BTreeMap::new(),
        };
        let mut chosen = Vec::new();
        for path in files {
            let Some(text) = read_optional(path)? else { continue };
            if text.len() > LARGEST {
                return Err(Error::file(path, "it is larger than 256 KiB; is it the right file?"));
            }
            let mut layer: Layer =
                toml::from_str(&text).map_err(|e| Error::file(path, explain(&text, &e)))?;
            if let Some((name, _)) = layer.profiles.iter().find(|(_, it)| !it.profiles.is_empty()) {
                let problem = format!("profile {name:?} has profiles inside; move them to the top");
                return Err(Error::file(path, problem));
            }
            chosen.extend(profile.and_then(|name| layer.profiles.remove(name)).map(|p| (path, p)));
            settings.apply(layer).map_err(|error| Error::file(path, error))?;
        }
        if profile == Some(SHARED_BACKING) {
            settings.offload.shared_backing = true;
        } else if let (Some(name), []) = (profile, &chosen[..]) {
            let problem = format!("there is no [profiles.{name}] in {files:?}; add it there");
            return Err(Error::invalid("--profile", problem));
        }
        for (path, layer) in chosen {
            settings.apply(layer).map_err(|error| Error::file(path, error))?;
        }
        Ok(settings)
    }

    fn apply(&mut self, layer: Layer) -> Result<()> {
        const PATHS: [&str; 6] =
            ["kernel", "qemu", "template_dir", "store_dir", "image_dir", "stage_dir"];
        let Layer { kernel, qemu, template_dir, store_dir, image_dir, stage_dir, .. } = &layer;
        for (key, path) in
            PATHS.into_iter().zip([kernel, qemu, template_dir, store_dir, image_dir, stage_dir])
        {
            if let Some(path) = path.as_ref().filter(|path| !path.is_absolute()) {
                return Err(Error::invalid(key, format!("{path:?} must be an absolute path")));
            }
        }
        self.images.apply(&layer)?;
        for (name, path) in layer.checkpoints {
            if !path.is_absolute() || name == NO_CHECKPOINT {
                let problem =
                    format!("give an absolute path, under a name other than {NO_CHECKPOINT:?}");
                return Err(Error::invalid(format!("checkpoints.{name}"), problem));
            }
            if PATHS.contains(&name.as_str()) {
                log::warn(format_args!(
                    "{name} names a checkpoint here; if it is the setting, move it above [checkpoints]"
                ));
            }
            self.checkpoints.insert(name, path);
        }
        self.kernel = layer.kernel.or(self.kernel.take());
        layer.stage_dir.into_iter().for_each(|dir| self.stage_dir = dir);
        if let Some(rules) = layer.allow {
            self.allow = Some(egress::parse_rules("allow", rules.iter().map(String::as_str))?);
        }
        self.qemu = layer.qemu.or(self.qemu.take());
        let offload = &mut self.offload;
        for (value, setting) in [
            (layer.allow_emulation, &mut self.allow_emulation),
            (layer.templates, &mut self.templates),
            (layer.lazy_wake, &mut offload.lazy_wake),
            (layer.shared_backing, &mut offload.shared_backing),
        ] {
            *setting = value.unwrap_or(*setting);
        }
        layer.template_dir.into_iter().for_each(|dir| self.template_dir = dir);
        layer.store_dir.into_iter().for_each(|dir| offload.store_dir = dir);
        if let Some(name) = layer.sharing_group {
            let plain = name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
            if !plain || !(1..=64).contains(&name.len()) {
                let problem = format!("{name:?} is not 1 to 64 letters, digits and - _ .");
                return Err(Error::invalid("sharing_group", problem));
            }
            offload.sharing_group = name;
        }
        if let Some(count) = layer.vcpus {
            self.vcpus = Some(vcpu_count("vcpus", &count.to_string())?);
        }
        for (key, value, setting) in [
            ("memory", layer.memory, &mut self.memory),
            ("max_memory", layer.max_memory, &mut self.max_memory),
        ] {
            if let Some(value) = value {
                *setting = size(key, &value)?;
            }
        }
        for (key, text, setting) in [
            ("boot_timeout", layer.boot_timeout, &mut self.boot_timeout),
            ("snapshot_timeout", layer.snapshot_timeout, &mut offload.timeout),
        ] {
            if let Some(text) = text {
                *setting = duration(key, &text)?;
            }
        }
        if let Some(text) = layer.offload_after {
            offload.after = idle_time("offload_after", &text)?;
        }
        Ok(())
    }

    /// How many vCPUs a VM gets, unless its limits ask for more.
    pub fn vcpus(&self) -> u32 {
        /// Each vCPU adds to the boot time, and few workloads use more.
        const USUAL_MOST: u32 = 8;
        self.vcpus.unwrap_or_else(|| host_cpus().min(USUAL_MOST))
    }

    /// KVM wherever it works; emulation only where it does not, and only if that is allowed.
    pub fn engine(&self) -> Result<Engine> {
        match pvisor_vmm::probe_kvm() {
            Ok(()) => Ok(Engine::Kvm),
            Err(_) if self.allow_emulation => Ok(Engine::Emulated { qemu: self.qemu()? }),
            Err(problem) => Err(Error::NoKvm { problem }),
        }
    }

    pub fn qemu(&self) -> Result<PathBuf> {
        let found = self.qemu.clone().or_else(|| find_program(QEMU)).filter(|qemu| qemu.is_file());
        found.ok_or_else(|| Error::Missing {
            what: format!("{:?}", self.qemu.as_deref().unwrap_or(Path::new(QEMU))),
            remedy: "install qemu-system-x86, or set `qemu` in pVisor's config.toml",
        })
    }

    pub fn kernel(&self) -> Result<PathBuf> {
        let installed =
            || user_kernel().filter(|path| path.exists()).unwrap_or(SYSTEM_KERNEL.into());
        let path = self.kernel.clone().or_else(packaged_kernel).unwrap_or_else(installed);
        if !path.is_file() {
            let remedy = "run `pvisor setup`, or correct `kernel` in pVisor's config.toml";
            return Err(Error::Missing { what: format!("the guest kernel {path:?}"), remedy });
        }
        Ok(path)
    }
}

pub fn host_cpus() -> u32 {
    rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count()).clamp(1, MAX_VCPUS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(texts: &[&str], profile: Option<&str>) -> Result<Settings> {
        let dir = tempfile::tempdir().unwrap();
        let files: Vec<_> = (0..texts.len()).map(|n| dir.path().join(n.to_string())).collect();
        files.iter().zip(texts).for_each(|(file, text)| std::fs::write(file, text).unwrap());
        Settings::load_from(&files, profile)
    }

    #[test]
    fn later_files_override_earlier_ones_and_a_profile_overrides_both() {
        let system = "\u{feff}vcpus = 3\r\nmemory = '1G'\r\n[profiles.big]\r\nmemory = '8G'\r\n";
        let plain = load(&[system, "memory = '2G'"], None).unwrap();
        assert_eq!((plain.vcpus, plain.memory), (Some(3), 2048 * MIB));
        assert_eq!(load(&[system, "memory = '2G'"], Some("big")).unwrap().memory, 8192 * MIB);
    }

    #[test]
    fn a_bad_setting_is_named() {
        for (text, named) in [
            ("vcpu = 1", "vcpu"),
            ("memory = 512", "memory"),
            ("memory = 1.5G", "`memory = 1.5G`; sizes"),
            ("boot_timeout = 60", "`boot_timeout = 60`"),
            ("[profiles.a.profiles.b]", "profiles inside"),
            ("kernel = 'k'", "kernel"),
            ("store_dir = 's'", "store_dir"),
            ("stage_dir = 's'", "stage_dir"),
            ("checkpoints = { warm = 'w' }", "checkpoints.warm"),
            ("allow = ['https://a.test']", "allow"),
            ("offload_after = '1ms'", "offload_after"),
            ("sharing_group = '../x'", "sharing_group"),
            ("image_cache_size = 'big'", "image_cache_size"),
            ("insecure_registries = ['http://r.test']", "insecure_registries"),
            ("lazy_repositories = ['r.test/*']", "lazy_repositories"),
        ] {
            let error = load(&[text], None).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
        assert!(load(&[""], Some("big")).unwrap_err().to_string().contains("[profiles.big]"));
    }

    #[test]
    fn an_unknown_key_is_named_with_its_line_and_the_nearest() {
        for (text, wanted) in [
            ("# mine\r\nvcpu = 1", "line 2: there is no setting \"vcpu\"; the nearest is `vcpus`"),
            ("[profiles.a]\nOffload-After = '1s'", "the nearest is `offload_after`"),
            ("ram = '1G'", "stage_dir, checkpoints, profiles"),
            ("[profile.a]", "the nearest is `profiles`"),
        ] {
            let error = load(&[text], None).unwrap_err().to_string();
            assert!(error.ends_with(wanted), "{error}");
        }
    }

    #[test]
    fn a_huge_or_deeply_nested_file_is_refused_in_one_short_line() {
        let deep = [("allow = ", "["), ("a = ", "{a = "), ("", "a."), ("[", "profiles.a.")];
        for text in deep.map(|(start, step)| format!("{start}{}a = 1", step.repeat(20_000))) {
            let error = load(&[&text], None).unwrap_err().to_string();
            assert!(error.len() < 400 && !error.contains('\n'), "{error:.400}");
        }
        let error = load(&[&"#".repeat(LARGEST + 1)], None).unwrap_err().to_string();
        assert!(error.contains("larger than 256 KiB"), "{error}");
        let long = BTreeMap::from([("pvisor.memory".to_owned(), "é".repeat(1 << 20))]);
        let error = load(&[], None).unwrap().shrink_by(&long).unwrap_err().to_string();
        assert!(error.len() < 1200 && error.ends_with("or \"2G\""), "{error:.2000}");
    }

    #[test]
    fn an_annotation_can_shrink_a_vm_but_not_grow_it() {
        let mut settings = load(&["memory = '1G'"], None).unwrap();
        let memory = |size: &str| BTreeMap::from([("pvisor.memory".to_owned(), size.to_owned())]);
        settings.shrink_by(&memory("256m")).unwrap();
        assert_eq!(settings.memory, 256 * MIB);
        assert!(
            settings.shrink_by(&memory("2G")).unwrap_err().to_string().contains("pvisor.memory")
        );
    }
}
