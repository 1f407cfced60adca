//! The guest-physical address map. RAM lies where QEMU's microvm puts it, on both engines.

use std::ops::Range;

use pvisor_memory::HUGE_PAGE_SIZE;

/// The unit in which Linux hot-adds memory.
pub const MEMORY_BLOCK: u64 = 128 << 20;
/// Addresses left to devices. RAM that would lie here continues above.
pub const DEVICE_HOLE: Range<u64> = 3 << 30..4 << 30;
pub const VIRTIO_BASE: u64 = 0xfeb0_0000;
pub const VIRTIO_LEN: u64 = 512;
pub const FIRST_IRQ: u32 = 5;
/// As many transports as microvm has without ACPI.
pub const MAX_DEVICES: usize = 8;

/// The addresses of `size` bytes of RAM.
pub fn ram_ranges(size: u64) -> Vec<Range<u64>> {
    let low = size.min(DEVICE_HOLE.start);
    let ranges = [0..low, DEVICE_HOLE.end..DEVICE_HOLE.end + (size - low)];
    ranges.into_iter().filter(|range| !range.is_empty()).collect()
}

/// The RAM that the guest is told of at boot.
pub fn boot_ranges(memory: u64) -> Vec<Range<u64>> {
    let mut ranges = ram_ranges(memory);
    // From 64 GiB on, Linux makes its blocks as large as the alignment of the end of RAM allows.
    if let Some(last) = ranges.last_mut()
        && last.end >= 64 << 30
        && last.end.is_multiple_of(2 * MEMORY_BLOCK)
    {
        last.end -= HUGE_PAGE_SIZE;
    }
    ranges
}

/// Guest-physical start addresses of the 128 MiB blocks to hot-add, in order, for a VM booted with
/// `memory` and `max_memory`. The rest of a block that `memory` ends in cannot be added.
pub fn spare_memory_blocks(memory: u64, max_memory: u64) -> Vec<u64> {
    let hole = DEVICE_HOLE.end - DEVICE_HOLE.start;
    (memory.div_ceil(MEMORY_BLOCK)..max_memory / MEMORY_BLOCK)
        .map(|block| block * MEMORY_BLOCK)
        .map(|offset| if offset < DEVICE_HOLE.start { offset } else { offset + hole })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spare_blocks_start_at_a_whole_block_and_skip_the_device_hole() {
        let blocks = spare_memory_blocks((2816 + 2) << 20, 3328 << 20);
        assert_eq!(blocks, [2944 << 20, 4096 << 20, 4224 << 20]);
        assert_eq!(spare_memory_blocks(256 << 20, 256 << 20), [0u64; 0]);
    }

    #[test]
    fn a_large_guest_keeps_small_blocks() {
        assert_eq!(boot_ranges(63 << 30)[1].end, (64 << 30) - HUGE_PAGE_SIZE);
        assert_eq!(boot_ranges(62 << 30)[1].end, 63 << 30);
    }
}
