//! Which pages of the mapping hold something of the guest's own. See Linux's `pagemap.rst`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::mapping::Mapping;
use crate::{PAGE_SIZE, push_run};

/// In an entry of the pagemap.
const FILE: u64 = 1 << 61;

/// Anonymous pages and private copies of a file's, in memory or in swap.
pub fn private_runs(mapping: &Mapping) -> io::Result<Vec<Range<u64>>> {
    let pagemap = File::open("/proc/self/pagemap")?;
    // Scanning skips untouched memory at no cost, but takes Linux 6.7.
    scan(&pagemap, mapping).or_else(|_| read(&pagemap, mapping, FILE))
}

/// The same with the file's own pages that are mapped.
pub fn mapped_runs(mapping: &Mapping) -> io::Result<Vec<Range<u64>>> {
    read(&File::open("/proc/self/pagemap")?, mapping, 0)
}

/// `struct pm_scan_arg`.
#[derive(Default)]
#[repr(C)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    regions: u64,
    regions_len: u64,
    max_pages: u64,
    inverted: u64,
    all_of: u64,
    any_of: u64,
    reported: u64,
}

fn scan(pagemap: &File, mapping: &Mapping) -> io::Result<Vec<Range<u64>>> {
    const PAGEMAP_SCAN: libc::Ioctl = 0xc060_6610;
    const FILE_OR_ZERO: u64 = 1 << 2 | 1 << 5;
    const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;

    let base = mapping.at(0) as u64;
    let (mut start, end) = (base, base + mapping.all().end);
    let (mut runs, mut regions) = (Vec::new(), [[0u64; 3]; 256]);
    while start < end {
        let mut request = Scan {
            size: size_of::<Scan>() as u64,
            start,
            end,
            regions: regions.as_mut_ptr() as u64,
            regions_len: regions.len() as u64,
            inverted: FILE_OR_ZERO,
            all_of: FILE_OR_ZERO,
            any_of: PRESENT_OR_SWAPPED,
            ..Scan::default()
        };
        // SAFETY: the kernel writes to `request`, and to as many regions as that says there are.
        let found = unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN, &mut request) };
        let found = usize::try_from(found).map_err(|_| io::Error::last_os_error())?;
        start = request.walk_end;
        for &[first, last, _] in &regions[..found] {
            push_run(&mut runs, first - base..last - base);
            start = start.max(last);
        }
    }
    Ok(runs)
}

fn read(pagemap: &File, mapping: &Mapping, unwanted: u64) -> io::Result<Vec<Range<u64>>> {
    const PRESENT_OR_SWAPPED: u64 = 3 << 62;
    const STEP: u64 = 8192 * PAGE_SIZE;

    let (mut runs, mut entries) = (Vec::new(), vec![0; (STEP / PAGE_SIZE * 8) as usize]);
    for start in mapping.all().step_by(STEP as usize) {
        let entries =
            &mut entries[..(STEP.min(mapping.all().end - start) / PAGE_SIZE * 8) as usize];
        pagemap.read_exact_at(entries, mapping.at(start) as u64 / PAGE_SIZE * 8)?;
        for (entry, page) in entries.as_chunks().0.iter().zip((start..).step_by(PAGE_SIZE as usize))
        {
            let entry = u64::from_ne_bytes(*entry);
            if entry & PRESENT_OR_SWAPPED != 0 && entry & unwanted == 0 {
                push_run(&mut runs, page..page + PAGE_SIZE);
            }
        }
    }
    Ok(runs)
}

/// The parts of a memfd that are not holes.
pub fn data_runs(file: &File) -> io::Result<Vec<Range<u64>>> {
    let (mut runs, mut end) = (Vec::new(), 0);
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(runs),
            start => start?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        runs.push(start..end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn written_pages_are_private_and_a_files_own_are_not() {
        let page = |number: u64| number * PAGE_SIZE..(number + 1) * PAGE_SIZE;
        let mapping = Mapping::new(64 << 20, None).unwrap();
        let _ = mapping.advise(mapping.all(), rustix::mm::Advice::LinuxNoHugepage);
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[7; 8192], 0).unwrap();
        mapping.replace(0..8192, Some((&file, 0))).unwrap();
        mapping.slice(page(0)).copy_to(&mut [0u8; 8]);
        // More runs than one scan returns, and on both sides of a step of the reading.
        let written: Vec<_> = (1..16_384).step_by(13).map(page).collect();
        written.iter().for_each(|page| mapping.slice(page.clone()).copy_from(&[1u8]));

        assert_eq!(private_runs(&mapping).unwrap(), written);
        assert_eq!(
            read(&File::open("/proc/self/pagemap").unwrap(), &mapping, FILE).unwrap(),
            written
        );
    }
}
