//! The byte ranges that one owner has locked.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
}

/// Both ends are included, and at most `i64::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub start: u64,
    pub end: u64,
}

impl Range {
    fn overlaps(self, other: Range) -> bool {
        self.start <= other.end && other.start <= self.end
    }
}

/// Disjoint ranges, merged as the kernel merges them.
#[derive(Debug, Default)]
pub struct Ranges(Vec<(Range, Kind)>);

impl Ranges {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Range, Kind)> {
        self.0.iter().copied()
    }

    /// A lock here that keeps another owner from taking `wanted`.
    pub fn conflict(&self, wanted: Range, kind: Kind) -> Option<(Range, Kind)> {
        self.iter().find(|(range, held)| {
            range.overlaps(wanted) && (kind == Kind::Write || *held == Kind::Write)
        })
    }

    /// Locks `range`, or unlocks it if there is no `kind`.
    pub fn set(&mut self, mut range: Range, kind: Option<Kind>) {
        let mut kept = Vec::with_capacity(self.0.len() + 2);
        for (old, held) in self.iter() {
            if Some(held) == kind && old.start <= range.end + 1 && range.start <= old.end + 1 {
                range = Range { start: range.start.min(old.start), end: range.end.max(old.end) };
                continue;
            }
            if old.start < range.start {
                kept.push((Range { end: old.end.min(range.start - 1), ..old }, held));
            }
            if old.end > range.end {
                kept.push((Range { start: old.start.max(range.end + 1), ..old }, held));
            }
        }
        kept.extend(kind.map(|kind| (range, kind)));
        self.0 = kept;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_the_runs_of_a_model_that_locks_byte_by_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ranges, mut bytes) = (Ranges::default(), [None; 24]);
        for _ in 0..5000 {
            let start = random.usize(..bytes.len());
            let end = random.usize(start..bytes.len().min(start + 8));
            let kind = [None, Some(Kind::Read), Some(Kind::Write)][random.usize(..3)];
            ranges.set(Range { start: start as u64, end: end as u64 }, kind);
            bytes[start..=end].fill(kind);

            let (mut runs, mut start) = (Vec::new(), 0);
            for run in bytes.chunk_by(|a, b| a == b) {
                let end = start + run.len() as u64 - 1;
                runs.extend(run[0].map(|kind| (Range { start, end }, kind)));
                start = end + 1;
            }
            let mut held: Vec<_> = ranges.iter().collect();
            held.sort_by_key(|(range, _)| range.start);
            assert_eq!(held, runs);
        }
    }
}
