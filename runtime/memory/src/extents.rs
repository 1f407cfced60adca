//! The parts of the mapping that are copy-on-write views of a file.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each can cost two of the 65,530 mappings that a process may have.
pub const MAX_EXTENTS: usize = 12_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A template's file or a fork's, by its place in the RAM's list.
    Layer(u8),
    Pool,
}

/// The end and the source of each, by its start.
#[derive(Default)]
pub struct Extents(BTreeMap<u64, (u64, Source)>);

impl Extents {
    pub fn room(&self) -> usize {
        MAX_EXTENTS.saturating_sub(self.0.len())
    }

    pub fn insert(&mut self, span: Range<u64>, source: Source) {
        self.remove(span.clone());
        self.0.insert(span.start, (span.end, source));
    }

    pub fn remove(&mut self, span: Range<u64>) {
        for (whole, source) in self.touching(span.clone()).collect::<Vec<_>>() {
            self.0.remove(&whole.start);
            for rest in [whole.start..span.start, span.end..whole.end] {
                if !rest.is_empty() {
                    self.0.insert(rest.start, (rest.end, source));
                }
            }
        }
    }

    /// Returns which of `count` layers are in use, and numbers those as if the others were gone.
    pub fn renumber_layers(&mut self, count: usize) -> Vec<bool> {
        let is_used = |number| self.0.values().any(|it| it.1 == Source::Layer(number as u8));
        let used: Vec<bool> = (0..count).map(is_used).collect();
        for (_, source) in self.0.values_mut() {
            if let Source::Layer(number) = source {
                *number = used[..usize::from(*number)].iter().filter(|&&it| it).count() as u8;
            }
        }
        used
    }

    /// The whole of each extent that has a part in `span`.
    pub fn touching(&self, span: Range<u64>) -> impl Iterator<Item = (Range<u64>, Source)> {
        let before = self.0.range(..span.start).next_back().filter(|(_, e)| e.0 > span.start);
        let all = before.into_iter().chain(self.0.range(span));
        all.map(|(&start, &(end, source))| (start..end, source))
    }

    /// The parts of `span` that lie in extents.
    pub fn within(&self, span: Range<u64>) -> impl Iterator<Item = (Range<u64>, Source)> {
        let cut = move |whole: Range<u64>| whole.start.max(span.start)..whole.end.min(span.end);
        self.touching(span).map(move |(whole, source)| (cut(whole), source))
    }

    /// The parts of `span` that are anonymous memory.
    pub fn gaps(&self, span: Range<u64>) -> Vec<Range<u64>> {
        between(span.clone(), self.within(span).map(|(extent, _)| extent))
    }
}

/// What is left of `span` without `parts`, which ascend inside it.
fn between(span: Range<u64>, parts: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut start = span.start;
    let before = |part: Range<u64>| std::mem::replace(&mut start, part.end)..part.start;
    let ends = parts.chain(std::iter::once(span.end..span.end));
    ends.map(before).filter(|gap| !gap.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_agree_with_a_plain_table() {
        let (mut random, mut extents) = (fastrand::Rng::with_seed(1), Extents::default());
        let mut table = [None; 64];
        for _ in 0..2000 {
            let start = random.u64(..63);
            let span = start..random.u64(start + 1..=64.min(start + 12));
            let source = random.choice([None, Some(Source::Layer(0)), Some(Source::Pool)]).unwrap();
            match source {
                Some(source) => extents.insert(span.clone(), source),
                None => extents.remove(span.clone()),
            }
            table[span.start as usize..span.end as usize].fill(source);

            let mut found = [Some(Source::Pool); 64];
            let gaps = extents.gaps(5..60).into_iter().map(|gap| (gap, None));
            for (span, source) in gaps.chain(extents.within(5..60).map(|(s, of)| (s, Some(of)))) {
                found[span.start as usize..span.end as usize].fill(source);
            }
            assert_eq!(found[5..60], table[5..60]);
        }
    }
}
