use std::sync::Arc;

use super::{Access, Identity, Medium, Object, Shared, Stat};
use crate::Result;

/// A read-only directory with nothing in it: the root above the exports, and procfs's stand-in.
#[derive(Clone, Copy)]
pub struct Empty(pub Identity);

impl Object for Empty {
    fn stat(&self) -> Result<Stat> {
        Ok(Stat { identity: self.0, mode: libc::S_IFDIR | 0o555, links: 1, ..Stat::default() })
    }

    fn medium(&self) -> Medium {
        Medium::Constant
    }

    fn access(&self) -> Access {
        Access::READ
    }

    fn open(&self, _access: Access) -> Result<Shared> {
        Ok(Arc::new(*self))
    }
}
