//! The `pvisor.*` annotations that choose among the settings.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::values::{idle_time, memory_size, nearest, vcpu_count, within};
use super::{NO_CHECKPOINT, Settings};
use crate::plan::CHECKPOINT;
use crate::{Error, Result};

impl Settings {
    /// Annotations can never make the VM larger or share it, because Podman copies an image's into the bundle.
    pub fn shrink_by(&mut self, annotations: &BTreeMap<String, String>) -> Result<()> {
        for (key, value) in annotations {
            let field = format!("annotation {key:?}");
            match key.strip_prefix("pvisor.") {
                Some("vcpus") => {
                    self.vcpus = Some(within(&field, vcpu_count(&field, value)?, self.vcpus())?);
                }
                Some("memory") => {
                    self.memory = within(&field, memory_size(&field, value)?, self.memory)?;
                }
                Some("offload_after") => self.offload.after = idle_time(&field, value)?,
                // These are read where they apply.
                Some("allow" | "checkpoint") => {}
                Some(name) => {
                    let known = ["memory", "vcpus", "offload_after", "allow", "checkpoint"];
                    let hint = nearest(name, known.into_iter());
                    return Err(Error::invalid(field, format!("after `pvisor.`, {hint}")));
                }
                None => {}
            }
        }
        Ok(())
    }

    /// The directory of the registered checkpoint that the annotations choose, if they do.
    pub fn checkpoint(&self, annotations: &BTreeMap<String, String>) -> Result<Option<PathBuf>> {
        let find = |name: &String| {
            let problem = format!(
                "no checkpoint {name:?} is registered; add it under [checkpoints] in pVisor's config.toml"
            );
            let unknown = Error::invalid(format!("annotation {CHECKPOINT:?}"), problem);
            self.checkpoints.get(name).cloned().ok_or(unknown)
        };
        annotations.get(CHECKPOINT).filter(|name| *name != NO_CHECKPOINT).map(find).transpose()
    }
}
