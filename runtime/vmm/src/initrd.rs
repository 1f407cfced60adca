//! The initrd: an uncompressed cpio archive around the init program.

use libc::{S_IFCHR, S_IFDIR, S_IFLNK, S_IFREG};

/// The archive in three pieces, so that the program itself is never copied to the heap.
pub struct Initrd {
    head: Vec<u8>,
    init: &'static [u8],
    tail: Vec<u8>,
}

impl Initrd {
    pub fn new(init: &'static [u8]) -> Self {
        let mut head = Vec::new();
        entry(&mut head, "dev", S_IFDIR | 0o755, 0, (0, 0));
        // The kernel opens /dev/console as init's stdio, and there is no terminal to open.
        entry(&mut head, "dev/kmsg", S_IFCHR | 0o600, 0, (1, 11));
        entry(&mut head, "dev/console", S_IFLNK | 0o777, 4, (0, 0));
        head.extend(b"kmsg");
        entry(&mut head, "init", S_IFREG | 0o755, init.len(), (0, 0));

        let mut trailer = Vec::new();
        entry(&mut trailer, "TRAILER!!!", 0, 0, (0, 0));
        let padding = vec![0; init.len().next_multiple_of(4) - init.len()];
        Self { head, init, tail: [padding, trailer].concat() }
    }

    pub fn pieces(&self) -> [&[u8]; 3] {
        [&self.head, self.init, &self.tail]
    }
}

/// Appends a "newc" header, as in Linux's `Documentation/driver-api/early-userspace`.
fn entry(archive: &mut Vec<u8>, name: &str, mode: u32, size: usize, (major, minor): (u32, u32)) {
    let (size, name_size, links) = (size as u32, name.len() as u32 + 1, 1);
    archive.extend(b"070701");
    for field in [0, mode, 0, 0, links, 0, size, 0, 0, major, minor, name_size, 0] {
        archive.extend(format!("{field:08x}").bytes());
    }
    archive.extend(name.bytes());
    archive.resize((archive.len() + 1).next_multiple_of(4), 0);
}
