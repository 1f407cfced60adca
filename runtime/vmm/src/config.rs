//! What a caller asks for, and the checks on it.

use std::path::PathBuf;
use std::sync::Arc;

use pvisor_memory::HUGE_PAGE_SIZE;

use crate::Error;
use crate::devices::fs::MAX_TAG_LEN;
use crate::layout::{MAX_DEVICES, MEMORY_BLOCK};

pub const MAX_VCPUS: u32 = 64;
/// The kernel is linked at 16 MiB, and must fit with the initrd and a copy of its contents.
const MIN_MEMORY: u64 = 64 << 20;
/// The most that one KVM memory slot holds, rounded down.
const MAX_MEMORY: u64 = 4 << 40;
/// Entropy, vsock, net and the balloon take the other places.
const MAX_FILESYSTEMS: usize = MAX_DEVICES - 4;

#[derive(Clone, Debug)]
pub enum Engine {
    Kvm,
    Emulated { qemu: PathBuf },
}

pub struct Config {
    pub engine: Engine,
    /// An uncompressed vmlinux with a PVH note.
    pub kernel: PathBuf,
    /// A static executable, which becomes `/init`. Its output goes to the kernel's messages.
    pub init: &'static [u8],
    pub vcpus: u32,
    /// Bytes that the guest sees at boot, a multiple of 2 MiB.
    pub memory: u64,
    /// Bytes that it can grow to, a multiple of 128 MiB: see [`crate::spare_memory_blocks`].
    pub max_memory: u64,
    /// One virtio-fs device for each tag.
    pub filesystems: Vec<(String, Arc<pvisor_fs::Server>)>,
    /// Appended to the kernel's command line.
    pub kernel_args: String,
}

impl Config {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { vcpus, memory, max_memory, filesystems, .. } = self;
        let refuse = |what, rule| Err(Error::Config { what, rule });
        if !(1..=MAX_VCPUS).contains(vcpus) {
            return refuse(format!("{vcpus} vCPUs"), format!("ask for 1 to {MAX_VCPUS}"));
        }
        if *memory < MIN_MEMORY || !memory.is_multiple_of(HUGE_PAGE_SIZE) {
            let rule = format!("ask for a multiple of 2 MiB, at least {} MiB", MIN_MEMORY >> 20);
            return refuse(format!("{memory} bytes of memory"), rule);
        }
        if !(*memory..=MAX_MEMORY).contains(max_memory) || !max_memory.is_multiple_of(MEMORY_BLOCK)
        {
            let rule =
                format!("ask for a multiple of 128 MiB from {memory} bytes to {MAX_MEMORY} bytes");
            return refuse(format!("at most {max_memory} bytes of memory"), rule);
        }
        if filesystems.len() > MAX_FILESYSTEMS {
            let what = format!("{} file systems", filesystems.len());
            return refuse(what, format!("ask for at most {MAX_FILESYSTEMS}"));
        }
        for (index, (tag, _)) in filesystems.iter().enumerate() {
            let plain = tag.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b));
            let taken = filesystems[..index].iter().any(|(other, _)| other == tag);
            if !plain || taken || !(1..=MAX_TAG_LEN).contains(&tag.len()) {
                let rule = format!("give each its own, of 1 to {MAX_TAG_LEN} letters and digits");
                return refuse(format!("the file system tag {tag:?}"), rule);
            }
        }
        Ok(())
    }
}
