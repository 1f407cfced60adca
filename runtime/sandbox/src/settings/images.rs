//! The settings of `pvisor image` and `pvisor snapshotter`.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use super::{Layer, MIB, Settings, duration, idle_time, size};
use crate::{Error, Result, process};

#[derive(Clone, Debug)]
pub struct ImageSettings {
    pub dir: PathBuf,
    pub cache_size: u64,
    pub fill_after: Option<Duration>,
    pub registry_timeout: Duration,
    pub insecure_registries: Vec<String>,
    pub trust_indexes: bool,
    /// Nothing stands for all.
    pub lazy_repositories: Option<Vec<String>>,
}

impl ImageSettings {
    pub fn load(profile: Option<&str>) -> Result<Self> {
        Ok(Settings::load(profile)?.images)
    }

    /// Not in the state directory, where each name is a container's.
    pub fn mount_dir() -> PathBuf {
        let own = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
        let own = own.filter(|dir| dir.is_absolute() && !process::is_real_root());
        own.unwrap_or("/run".into()).join("pvisor-images")
    }

    pub(super) fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            cache_size: 20 * 1024 * MIB,
            fill_after: Some(Duration::from_secs(10)),
            registry_timeout: Duration::from_secs(45),
            insecure_registries: Vec::new(),
            trust_indexes: false,
            lazy_repositories: None,
        }
    }

    pub(super) fn apply(&mut self, layer: &Layer) -> Result<()> {
        layer.image_dir.iter().for_each(|dir| self.dir.clone_from(dir));
        self.trust_indexes = layer.trust_indexes.unwrap_or(self.trust_indexes);
        if let Some(value) = &layer.image_cache_size {
            self.cache_size = size("image_cache_size", value)?;
        }
        if let Some(text) = &layer.fill_after {
            self.fill_after = idle_time("fill_after", text)?;
        }
        if let Some(text) = &layer.registry_timeout {
            self.registry_timeout = duration("registry_timeout", text)?;
        }
        if let Some(hosts) = &layer.insecure_registries {
            self.insecure_registries =
                names("insecure_registries", hosts, "", "registry.example:5000")?;
        }
        if let Some(scopes) = &layer.lazy_repositories {
            self.lazy_repositories =
                Some(names("lazy_repositories", scopes, "/_", "registry.example/team")?);
        }
        Ok(())
    }
}

/// A URL or a pattern would silently match nothing.
fn names(key: &str, list: &[String], more: &str, example: &str) -> Result<Vec<String>> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-:[]".contains(c) || more.contains(c);
    match list
        .iter()
        .find(|name| name.is_empty() || name.contains("//") || !name.chars().all(is_plain))
    {
        Some(name) => {
            Err(Error::invalid(key, format!("{name:?} is not a name such as {example:?}")))
        }
        None => Ok(list.to_vec()),
    }
}
