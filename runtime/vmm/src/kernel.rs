//! The kernel file, checked before either engine is given it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use linux_loader::elf::{ELFCLASS64, ELFMAG, EM_X86_64, Elf64_Ehdr, Elf64_Phdr, PT_LOAD, PT_NOTE};
use pvisor_memory::{GuestRam, HUGE_PAGE_SIZE};
use vm_memory::ByteValued;

use crate::virtio::buffers;
use crate::{Config, Error};

/// `XEN_ELFNOTE_PHYS32_ENTRY`, the note that names the PVH entry point.
const PVH_NOTE: u32 = 18;
const MAX_NOTES_LEN: u64 = 64 << 10;
/// Below this lie the boot tables.
const LOWEST_ADDRESS: u64 = 1 << 20;

pub struct Kernel {
    pub file: File,
    pub entry: u32,
    /// The first address above the loaded kernel.
    pub end: u64,
    path: PathBuf,
    segments: Vec<Elf64_Phdr>,
}

impl Kernel {
    pub fn open(config: &Config) -> Result<Self, Error> {
        let path = &config.kernel;
        let format = |reason| Error::KernelFormat { path: path.clone(), reason };
        let unreadable = |source: io::Error| match source.kind() {
            io::ErrorKind::UnexpectedEof => format("it is cut short"),
            _ => Error::KernelFile { path: path.clone(), source },
        };
        let file = File::open(path).map_err(unreadable)?;
        let file_len = file.metadata().map_err(unreadable)?.len();

        let mut header = Elf64_Ehdr::default();
        file.read_exact_at(header.as_mut_slice(), 0).map_err(unreadable)?;
        if header.e_ident[..4] != ELFMAG[..4]
            || header.e_ident[4] != ELFCLASS64
            || header.e_machine != EM_X86_64
        {
            return Err(format("it is not an x86-64 ELF file"));
        }

        let (mut segments, mut entry, mut end) = (Vec::new(), None, 0);
        for index in 0..u64::from(header.e_phnum) {
            let mut segment = Elf64_Phdr::default();
            let at = header.e_phoff.saturating_add(index * u64::from(header.e_phentsize));
            file.read_exact_at(segment.as_mut_slice(), at).map_err(unreadable)?;
            if segment.p_offset.saturating_add(segment.p_filesz) > file_len {
                return Err(format("it is cut short"));
            }
            if segment.p_type == PT_NOTE {
                let mut notes = vec![0; segment.p_filesz.min(MAX_NOTES_LEN) as usize];
                file.read_exact_at(&mut notes, segment.p_offset).map_err(unreadable)?;
                entry = entry.or(pvh_entry(&notes));
            } else if segment.p_type == PT_LOAD {
                end = end.max(segment.p_paddr.saturating_add(segment.p_memsz));
                segments.push(segment);
            }
        }
        let entry = entry.ok_or_else(|| format("it has no PVH entry point"))?;
        if end > u32::MAX.into() || segments.iter().any(|s| s.p_paddr < LOWEST_ADDRESS) {
            return Err(format("it loads outside the RAM between 1 MiB and 4 GiB"));
        }
        let needed = (end + config.init.len() as u64).next_multiple_of(HUGE_PAGE_SIZE);
        if needed >= config.memory {
            return Err(Error::Config {
                what: format!("{} MiB of memory", config.memory >> 20),
                rule: format!("ask for more than the {} MiB of the kernel and init", needed >> 20),
            });
        }
        Ok(Self { file, entry, end, path: path.clone(), segments })
    }

    pub fn load(&self, ram: &GuestRam) -> Result<(), Error> {
        for segment in &self.segments {
            let target = ram.slice(segment.p_paddr, segment.p_filesz)?;
            buffers::read_exact_at(&self.file, target, segment.p_offset)
                .map_err(|source| Error::KernelFile { path: self.path.clone(), source })?;
        }
        Ok(())
    }
}

fn pvh_entry(mut notes: &[u8]) -> Option<u32> {
    let word = |bytes: &[u8], at| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    loop {
        let (name_len, value_len) = (word(notes, 0)? as usize, word(notes, 4)? as usize);
        let value = 12 + name_len.next_multiple_of(4);
        if word(notes, 8)? == PVH_NOTE && notes.get(12..12 + name_len)? == b"Xen\0" {
            return word(notes, value);
        }
        notes = notes.get(value + value_len.next_multiple_of(4)..)?;
    }
}
