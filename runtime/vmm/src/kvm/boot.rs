//! All that stands in for firmware: the PVH boot protocol, from Xen's `docs/misc/pvh.pandoc`.

use kvm_bindings::{Msrs, kvm_msr_entry, kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use pvisor_memory::{GuestRam, PAGE_SIZE};
use vm_memory::ByteValued;

use super::mptable;
use crate::error::Context;
use crate::initrd::Initrd;
use crate::kernel::Kernel;
use crate::layout::boot_ranges;
use crate::{Config, Error};

// Linux leaves the first 64 KiB alone.
const START_INFO: u64 = 0x1000;
const MODULES: u64 = 0x1100;
const MEMORY_MAP: u64 = 0x1200;
const CMDLINE: u64 = 0x1800;

const START_MAGIC: u32 = 0x336e_c578;
const E820_RAM: u32 = 1;
/// Where a PC has its video memory and ROMs.
const LEGACY_HOLE: std::ops::Range<u64> = 0xa_0000..0x10_0000;

/// Writes all that the kernel expects to find in memory besides itself.
pub fn write_tables(
    config: &Config,
    kernel: &Kernel,
    cmdline: &str,
    devices: usize,
    ram: &GuestRam,
) -> Result<(), Error> {
    let write = |addr, bytes: &[u8]| {
        ram.slice(addr, bytes.len() as u64)?.copy_from(bytes);
        Ok::<_, Error>(addr + bytes.len() as u64)
    };
    let start = kernel.end.next_multiple_of(PAGE_SIZE);
    let end = Initrd::new(config.init).pieces().into_iter().try_fold(start, write)?;
    let initrd = hvm_modlist_entry { paddr: start, size: end - start, ..Default::default() };
    write(MODULES, initrd.as_slice())?;

    let mut ranges = boot_ranges(config.memory);
    ranges[0].start = LEGACY_HOLE.end;
    ranges.insert(0, 0..LEGACY_HOLE.start);
    ranges.iter().try_fold(MEMORY_MAP, |at, range| {
        let (addr, size) = (range.start, range.end - range.start);
        write(at, hvm_memmap_table_entry { addr, size, type_: E820_RAM, reserved: 0 }.as_slice())
    })?;

    // Fresh RAM supplies the terminator.
    write(CMDLINE, cmdline.as_bytes())?;
    write(mptable::POINTER, &mptable::pointer())?;
    write(mptable::TABLE, &mptable::table(config.vcpus as u8, devices as u8))?;
    let info = hvm_start_info {
        magic: START_MAGIC,
        version: 1,
        nr_modules: 1,
        modlist_paddr: MODULES,
        cmdline_paddr: CMDLINE,
        memmap_paddr: MEMORY_MAP,
        memmap_entries: ranges.len() as u32,
        ..Default::default()
    };
    write(START_INFO, info.as_slice()).map(drop)
}

pub fn set_firmware_msrs(vcpu: &VcpuFd) -> Result<(), Error> {
    // Without fast strings, Linux on Intel avoids `rep movs`.
    const MISC_ENABLE: (u32, u64) = (0x1a0, 1);
    // Enabled and write-back. With the MTRRs off, all memory counts as uncached.
    const MTRR_DEF_TYPE: (u32, u64) = (0x2ff, 1 << 11 | 6);

    let entries = [MISC_ENABLE, MTRR_DEF_TYPE].map(|(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    });
    let set =
        || match vcpu.set_msrs(&Msrs::from_entries(&entries).map_err(std::io::Error::other)?)? {
            count if count == entries.len() => Ok(()),
            count => Err(std::io::Error::other(format!("KVM refused {:#x}", entries[count].index))),
        };
    set().to("set a vCPU's MSRs")
}

/// Puts the first vCPU in flat 32-bit protected mode. The others wait for its startup IPI.
pub fn enter_at(vcpu: &VcpuFd, entry: u32) -> Result<(), Error> {
    const CR0_PE: u64 = 1;
    const CODE: u8 = 0xb;
    const DATA: u8 = 0x3;
    const BUSY_TSS: u8 = 0xb;

    let present = kvm_segment { present: 1, ..Default::default() };
    let flat = kvm_segment { limit: u32::MAX, s: 1, db: 1, g: 1, ..present };
    let data = kvm_segment { selector: 0x10, type_: DATA, ..flat };
    let set = || {
        let mut sregs = vcpu.get_sregs()?;
        sregs.cs = kvm_segment { selector: 0x08, type_: CODE, ..flat };
        [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
        sregs.tr = kvm_segment { selector: 0x18, type_: BUSY_TSS, limit: 0x67, ..present };
        sregs.cr0 = CR0_PE;
        vcpu.set_sregs(&sregs)?;
        let (rip, rbx) = (entry.into(), START_INFO);
        vcpu.set_regs(&kvm_regs { rip, rbx, rflags: 2, ..Default::default() })
    };
    set().to("set the first vCPU's registers")
}
