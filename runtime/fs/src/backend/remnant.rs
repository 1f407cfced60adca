use std::ffi::CString;
use std::sync::Arc;

use rustix::io::Errno;

use super::{Access, Medium, Object, Shared, Stat};
use crate::Result;

/// What a restore leaves of a deleted file with no data to keep, such as a FIFO or a directory.
#[derive(Clone)]
pub struct Remnant {
    pub stat: Stat,
    pub target: Option<CString>,
    /// The root of its export.
    pub root: Shared,
}

impl Object for Remnant {
    fn stat(&self) -> Result<Stat> {
        Ok(self.stat)
    }

    fn medium(&self) -> Medium {
        Medium::Constant
    }

    fn access(&self) -> Access {
        Access::NONE
    }

    fn open(&self, _access: Access) -> Result<Shared> {
        if self.stat.kind().is_dir() { Ok(Arc::new(self.clone())) } else { Err(Errno::STALE) }
    }

    fn read_link(&self) -> Result<CString> {
        self.target.clone().ok_or(Errno::INVAL)
    }

    fn parent(&self) -> Result<Shared> {
        Ok(self.root.clone())
    }
}
