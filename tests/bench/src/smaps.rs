//! A process's memory, split into guest RAM and the rest.

use std::fs;

use anyhow::{Context, Result};

/// The size and alignment of a glibc malloc arena, and the least that counts as guest RAM.
const ARENA: u64 = 64 << 20;

/// In bytes.
#[derive(Debug, Default, PartialEq)]
pub struct Memory {
    /// The size of the mappings taken for guest RAM. They count in neither figure below.
    pub guest_ram: u64,
    /// Anonymous, privately dirty or swapped: what each further process costs.
    pub private: u64,
    /// The other resident pages, which processes can share and the host can drop.
    pub file_backed: u64,
}

impl Memory {
    pub fn of(pid: u32) -> Result<Self> {
        let path = format!("/proc/{pid}/smaps");
        let smaps = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
        Self::parse(&smaps).with_context(|| format!("{path} is empty or malformed"))
    }

    fn parse(smaps: &str) -> Option<Self> {
        let mut mappings: Vec<Mapping> = Vec::new();
        for line in smaps.lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            let Some(field) = words.first()?.strip_suffix(':') else {
                mappings.push(Mapping::from_heading(&words)?);
                continue;
            };
            let mapping = mappings.last_mut()?;
            let slot = match field {
                "Rss" => &mut mapping.resident,
                "Private_Dirty" => &mut mapping.private_dirty,
                "Anonymous" => &mut mapping.anonymous,
                "Swap" => &mut mapping.swapped,
                "VmFlags" => {
                    mapping.unreserved = words.contains(&"nr");
                    continue;
                }
                _ => continue,
            };
            *slot = words.get(1)?.parse::<u64>().ok()? << 10;
        }

        let mut memory = Self::default();
        for parts in mappings.chunk_by(Mapping::continues_into) {
            let size: u64 = parts.iter().map(|part| part.size).sum();
            if parts[0].could_be_ram && size >= ARENA {
                memory.guest_ram += size;
                continue;
            }
            for mapping in parts {
                // The two overlap: most anonymous pages are privately dirty as well.
                let private = mapping.anonymous.max(mapping.private_dirty);
                memory.private += private + mapping.swapped;
                memory.file_backed += mapping.resident.saturating_sub(private);
            }
        }
        (!mappings.is_empty()).then_some(memory)
    }
}

#[derive(Default)]
struct Mapping {
    could_be_ram: bool,
    /// Mapped with `MAP_NORESERVE`, as guest RAM is and stacks and large allocations are not.
    unreserved: bool,
    start: u64,
    size: u64,
    resident: u64,
    private_dirty: u64,
    anonymous: u64,
    swapped: u64,
}

impl Mapping {
    /// Advice on a part of guest RAM, such as to use huge pages, splits its mapping.
    fn continues_into(&self, next: &Self) -> bool {
        self.start + self.size == next.start
            && [self, next].iter().all(|part| part.could_be_ram && part.unreserved)
    }

    fn from_heading(words: &[&str]) -> Option<Self> {
        let (start, end) = words.first()?.split_once('-')?;
        let start = u64::from_str_radix(start, 16).ok()?;
        let size = u64::from_str_radix(end, 16).ok()?.checked_sub(start)?;
        let could_be_ram = match words.get(5) {
            // A template's file.
            Some(name) if name.ends_with("/memory") => true,
            Some(name) if !name.starts_with("[anon") => name.starts_with("/memfd:"),
            _ => words.get(1)?.starts_with("rw") && !(size == ARENA && start % ARENA == 0),
        };
        Some(Self { could_be_ram, start, size, ..Self::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guest_ram_is_left_out_and_arenas_are_not() {
        let smaps = "\
            400000-500000 rw-p 0 08:01 7 /bin/pvisor\nRss: 100 kB\nPrivate_Dirty: 8 kB\nAnonymous: 12 kB\n\
            10001000-30001000 rw-p 0 00:00 0\nRss: 9000 kB\nAnonymous: 9000 kB\nVmFlags: rd wr\n\
            40000000-48000000 rw-s 0 00:01 3 /memfd:ram (deleted)\nRss: 9000 kB\n\
            50000000-54000000 rw-p 0 00:00 0\nRss: 40 kB\nAnonymous: 40 kB\nSwap: 4 kB\n\
            60000000-70000000 ---p 0 00:00 0\nRss: 0 kB\n";
        let wanted = Memory { guest_ram: 640 << 20, private: 56 << 10, file_backed: 88 << 10 };
        assert_eq!(Memory::parse(smaps), Some(wanted));
    }

    #[test]
    fn split_guest_ram_is_rejoined_without_its_neighbour() {
        let smaps = "\
            0ff00000-10000000 rw-p 0 00:00 0\nAnonymous: 8 kB\nVmFlags: rd wr ac\n\
            10000000-10200000 rw-p 0 00:00 0\nAnonymous: 2048 kB\nVmFlags: rd wr nr hg\n\
            10200000-18000000 rw-p 0 00:00 0\nAnonymous: 400 kB\nVmFlags: rd wr nr\n";
        let wanted = Memory { guest_ram: 128 << 20, private: 8 << 10, file_backed: 0 };
        assert_eq!(Memory::parse(smaps), Some(wanted));
    }

    #[test]
    fn a_template_is_guest_ram() {
        let smaps = "10000000-18000000 rw-p 0 08:01 7 /templates/0a/memory\nAnonymous: 400 kB\n";
        assert_eq!(
            Memory::parse(smaps),
            Some(Memory { guest_ram: 128 << 20, ..Memory::default() })
        );
    }

    #[test]
    fn a_dead_process_does_not_measure_as_zero() {
        assert_eq!(Memory::parse(""), None);
    }
}
