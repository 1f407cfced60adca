//! A sandbox's image. A child mounts it, and takes all mounts away when we end, however we do.
//!
//! The image's server shares our mount namespace, so it would otherwise keep that, and itself, for ever.

use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use pvisor_protocol::Channel;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::tree::Base;
use crate::container::launch::report;
use crate::error::Context;
use crate::{Error, Result, log, process, sys};

/// Mounts the image of that name at that path. It is called in a process of its own.
pub type ImageMounter<'a> = &'a dyn Fn(&str, &Path) -> Result<MountedImage>;

#[derive(Serialize, Deserialize)]
pub struct MountedImage {
    pub digest: String,
    /// As `NAME=VALUE`.
    pub env: Vec<String>,
}

pub struct Keeper(Option<Channel>, Pid);

impl Keeper {
    pub fn mount(
        base: &Base,
        name: &str,
        mounter: ImageMounter<'_>,
    ) -> Result<(Self, MountedImage)> {
        let (ours, theirs) = Channel::pair().cannot("create a socket pair")?;
        let child = sys::fork(|| {
            sys::close_all_but([theirs.as_fd().as_raw_fd()].into_iter().chain(log::descriptor()));
            let _ = process::open_null().and_then(|null| process::detach_stdio(null, false));
            let mounted = mounter(name, &base.image());
            let _ = rustix::process::setsid();
            report(&theirs, mounted);
            let _ = theirs.recv::<()>();
            base.unmount();
            0
        });
        let child = child.cannot("fork")?;
        drop(theirs);
        let answer = ours.recv::<Result<_, String>>().cannot(format_args!("mount {name}"));
        let keeper = Self(Some(ours), child);
        Ok((keeper, answer?.map_err(Error::Reported)?))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.0 = None;
        process::reap(self.1);
    }
}
