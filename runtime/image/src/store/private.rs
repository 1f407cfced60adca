//! A mount for one sandbox, in that one's mount namespace.

use std::path::Path;
use std::process::Stdio;

use serde_json::Value;

use super::Store;
use crate::registry::{Login, Registry};
use crate::server::Order;
use crate::{Digest, Error, Image, Progress, Reference, Result, files, limits};

pub struct Mounted {
    pub digest: Digest,
    /// The `NAME=VALUE` lines of the image's configuration.
    pub env: Vec<String>,
}

impl Store {
    /// No other command knows of this mount. Its server logs to our stderr, and ends with it.
    pub fn mount_at(
        &self,
        name: &Reference,
        path: &Path,
        progress: &dyn Progress,
    ) -> Result<Mounted> {
        let (registry, image, is_new) = self.look_up(name, false)?;
        image.fetch_indexes(&registry, &self.cache, progress)?;
        let configuration = self.configuration(&registry, &image)?;
        let env = configuration["config"]["Env"].as_array().into_iter().flatten();
        let env = env.filter_map(|line| line.as_str().map(str::to_owned)).collect();
        let (config, login) = (self.config.clone(), Login::Engines);
        let order = Order { config, image, login, path: path.into(), is_cold: is_new };
        order.place(Stdio::inherit())?;
        if is_new {
            files::write(&self.record_path(name), &order.image)?;
        }
        Ok(Mounted { digest: order.image.digest(), env })
    }

    fn configuration(&self, registry: &Registry, image: &Image) -> Result<Value> {
        let refused = |problem| Error::refused("the image's configuration", problem);
        let (digest, size) = (image.config.digest, image.config.size);
        let bytes = match self.cache.get(&digest) {
            Some(bytes) => bytes,
            None if size > limits::DOCUMENT => return Err(refused("it is over 4 MiB")),
            None => {
                let bytes = registry.blob(digest, 0..size)?.bytes()?;
                if Digest::of(&bytes) != digest {
                    return Err(refused("it does not match its digest"));
                }
                self.cache.put(&digest, &bytes).map(|()| bytes)?
            }
        };
        serde_json::from_slice(&bytes).map_err(|_| refused("it is not JSON"))
    }
}
