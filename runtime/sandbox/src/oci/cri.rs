//! What containerd's Kubernetes plugin says about a pod in a container's annotations.

use super::{Config, Resources};
use crate::{Error, Result};

const PREFIX: &str = "io.kubernetes.cri.";

impl Config {
    fn cri(&self, key: &str) -> Option<&str> {
        self.annotations.get(&format!("{PREFIX}{key}")).map(String::as_str)
    }

    /// The id of the pod's first container, which may be this one.
    pub fn sandbox_id(&self) -> Option<&str> {
        self.cri("sandbox-id")
    }

    /// The sandbox of a pod's later container.
    pub(crate) fn sandbox_to_join(&self) -> Option<&str> {
        self.sandbox_id().filter(|_| self.cri("container-type") == Some("container"))
    }

    /// For a sandbox: its own resources, with those that the pod's containers will have together.
    pub(crate) fn pod_resources(&self) -> Result<Option<Resources>> {
        if self.cri("container-type") != Some("sandbox") {
            return Ok(None);
        }
        let number = |key: &str| {
            let text = self.cri(key).unwrap_or("0");
            let problem = || format!("{text:?} is not a whole number");
            text.parse::<i64>()
                .map_err(|_| Error::invalid(format!("annotation {PREFIX}{key}"), problem()))
        };
        let mut pod = Resources::default();
        pod.memory.limit = number("sandbox-memory")?;
        pod.cpu.quota = number("sandbox-cpu-quota")?;
        pod.cpu.period = number("sandbox-cpu-period")?.max(0) as u64;
        pod.cpu.shares = number("sandbox-cpu-shares")?.max(0) as u64;
        Ok(Some(self.linux.resources.updated(&pod)))
    }
}
