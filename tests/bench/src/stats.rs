//! Medians with confidence intervals that assume nothing about the distribution.

use serde::Serialize;

/// The chance that the true median lies beyond one given end of an interval.
const TAIL: f64 = 0.025;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub median: f64,
    /// Holds the true median with at least 95% confidence. Fewer than six values give none.
    pub interval: Option<(f64, f64)>,
    pub count: usize,
}

impl Estimate {
    pub fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let count = values.len();
        let last = count.checked_sub(1)?;
        Some(Self {
            median: values[last / 2].midpoint(values[count / 2]),
            interval: droppable(count).map(|k| (values[k], values[last - k])),
            count,
        })
    }
}

/// How many of `n` sorted values can be left out at each end. The number of values below the
/// true median is binomial, so this is the largest k with P(at most k below) <= `TAIL`.
fn droppable(n: usize) -> Option<usize> {
    // Logarithms, because 2^-n underflows for a large n.
    let mut log_chance = -(n as f64) * std::f64::consts::LN_2;
    let mut total = 0.0;
    (0..n)
        .take_while(|&k| {
            total += log_chance.exp();
            log_chance += ((n - k) as f64 / (k + 1) as f64).ln();
            total <= TAIL
        })
        .last()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_ranks(n: u32) -> Estimate {
        Estimate::of((1..=n).rev().map(f64::from).collect()).unwrap()
    }

    #[test]
    fn intervals_are_those_of_the_sign_test() {
        assert_eq!(of_ranks(5).interval, None);
        assert_eq!(of_ranks(6).interval, Some((1.0, 6.0)));
        assert_eq!(of_ranks(10).interval, Some((2.0, 9.0)));
        assert_eq!(of_ranks(20).interval, Some((6.0, 15.0)));
        assert_eq!(of_ranks(100).interval, Some((40.0, 61.0)));
    }

    #[test]
    fn the_median_is_the_middle() {
        assert_eq!(Estimate::of(Vec::new()), None);
        assert_eq!(of_ranks(5).median, 3.0);
        assert_eq!(of_ranks(6).median, 3.5);
    }
}
