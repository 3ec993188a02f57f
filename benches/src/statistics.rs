//! Intervals and verdicts, from the figures of whole jobs.
//!
//! Jobs are not normally distributed: a few are far off, and a machine has slow spells. So the methods go by ranks. An
//! estimate is the median of all pairwise means or differences (Hodges and Lehmann), and its interval leaves out as many of
//! those as the exact distribution of Wilcoxon's statistic allows. Jobs of one round ran close together, so they are paired.

use serde::{Deserialize, Serialize};

/// Figures that differ by less than this are equal.
pub(crate) const MARGIN: f64 = 0.1;
/// The chance that an interval misses.
const INTERVAL_RISK: f64 = 0.05;
/// The same for a comparison. It is lower, since a comparison is looked at again after each round.
pub(crate) const VERDICT_RISK: f64 = 0.01;
/// With fewer jobs, no verdict can be that sure.
pub(crate) const LEAST_JOBS: usize = 8;

/// What one job has measured.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) round: u64,
    pub(crate) value: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Estimate {
    pub(crate) value: f64,
    pub(crate) low: f64,
    pub(crate) high: f64,
    /// If not, there were too few jobs, and the interval is only their range.
    pub(crate) is_sure: bool,
}

/// How one figure stands to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub(crate) enum Verdict {
    #[strum(to_string = "better")]
    Better,
    #[strum(to_string = "worse")]
    Worse,
    #[strum(to_string = "equal")]
    Equal,
    #[strum(to_string = "not known")]
    Unknown,
}

/// `ways` has, for each value of a statistic, in how many ways chance gives it.
fn estimate(mut pairwise: Vec<f64>, ways: &[f64], risk: f64) -> Estimate {
    pairwise.sort_unstable_by(f64::total_cmp);
    let allowed = ways.iter().sum::<f64>() * risk / 2.0;
    let mut tail = 0.0;
    let unlikely = ways.iter().take_while(|&ways| {
        tail += ways;
        tail <= allowed
    });
    let unlikely = unlikely.count();
    let last = pairwise.len() - 1;
    let left_out = unlikely.saturating_sub(1);
    Estimate {
        value: pairwise[last / 2].midpoint(pairwise[last.div_ceil(2)]),
        low: pairwise[left_out],
        high: pairwise[last - left_out],
        is_sure: unlikely > 0,
    }
}

fn centre(values: &[f64], risk: f64) -> Estimate {
    let means = (0..values.len())
        .flat_map(|i| values[i..].iter().map(move |other| values[i].midpoint(*other)));
    let means: Vec<_> = means.collect();
    let mut ways = vec![0.0; means.len() + 1];
    ways[0] = 1.0;
    for rank in 1..=values.len() {
        for sum in (rank..ways.len()).rev() {
            ways[sum] += ways[sum - rank];
        }
    }
    estimate(means, &ways, risk)
}

/// By how much the first values pass the second, where they do not come in pairs.
pub(crate) fn shift(first: &[f64], second: &[f64], risk: f64) -> Estimate {
    let differences: Vec<_> = itertools::iproduct!(first, second).map(|(a, b)| a - b).collect();
    // These are the coefficients of a Gaussian binomial. The upper half mirrors the lower, which rounding spares.
    let mut ways = vec![0.0; differences.len() + 1];
    ways[0] = 1.0;
    for i in 1..=first.len() {
        for sum in (second.len() + i..ways.len()).rev() {
            ways[sum] -= ways[sum - second.len() - i];
        }
        for sum in i..ways.len() {
            ways[sum] += ways[sum - i];
        }
    }
    let ways: Vec<_> = (0..ways.len()).map(|sum| ways[sum.min(differences.len() - sum)]).collect();
    estimate(differences, &ways, risk)
}

/// A figure and its 95% interval, from one job or more.
pub(crate) fn interval(samples: &[Sample]) -> Estimate {
    centre(&samples.iter().map(|sample| sample.value).collect::<Vec<_>>(), INTERVAL_RISK)
}

/// By how much the `cost` of the first figure passes that of the second.
pub(crate) fn difference(
    first: &[Sample],
    second: &[Sample],
    cost: impl Fn(f64) -> f64,
    risk: f64,
) -> Estimate {
    let paired = |own: &Sample| {
        let other = second.iter().find(|other| other.round == own.round)?;
        Some(cost(own.value) - cost(other.value))
    };
    let pairs: Vec<_> = first.iter().filter_map(paired).collect();
    if pairs.len() >= LEAST_JOBS {
        return centre(&pairs, risk);
    }
    let costs =
        |samples: &[Sample]| samples.iter().map(|sample| cost(sample.value)).collect::<Vec<_>>();
    shift(&costs(first), &costs(second), risk)
}

impl Estimate {
    /// For a difference of costs. One figure is better if it surely costs less, and by the margin as far as one can tell.
    pub(crate) fn verdict(self, margin: f64) -> Verdict {
        if !self.is_sure {
            Verdict::Unknown
        } else if self.high < 0.0 && self.value <= -margin {
            Verdict::Better
        } else if self.low > 0.0 && self.value >= margin {
            Verdict::Worse
        } else if -margin < self.low && self.high < margin {
            Verdict::Equal
        } else {
            Verdict::Unknown
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(first_round: u64, values: impl IntoIterator<Item = f64>) -> Vec<Sample> {
        (first_round..).zip(values).map(|(round, value)| Sample { round, value }).collect()
    }

    /// Tables of the two tests give 8 as the critical value for 10 pairs, and 23 for two groups of 10, at 5%.
    #[test]
    fn an_interval_leaves_out_what_the_published_tables_say() {
        let values: Vec<_> = (0..10).map(|power| f64::from(1 << power)).collect();
        let mut means: Vec<_> = (0..10)
            .flat_map(|i| (i..10).map(move |j| (i, j)))
            .map(|(i, j)| values[i].midpoint(values[j]))
            .collect();
        means.sort_by(f64::total_cmp);
        assert_eq!(centre(&values, 0.05).low, means[8]);
        let tens: Vec<_> = (0..10).map(|i| f64::from(10 * i)).collect();
        let ones: Vec<_> = (0..10).map(|i| f64::from(-i)).collect();
        assert_eq!(shift(&tens, &ones, 0.05).low, 23.0);
        assert!(
            !centre(&values[..5], 0.05).is_sure
                && centre(&values[..LEAST_JOBS], VERDICT_RISK).is_sure
        );
    }

    #[test]
    fn noise_is_seldom_called_better_and_a_real_cost_is_found() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut found = |cost: f64, second_round: u64| {
            let tries = (0..200).filter(|_| {
                // One job in ten is up to three times as slow.
                let mut job = || {
                    (1.0 + 0.15 * random.f64())
                        * if random.u8(..10) == 0 { 1.0 + 2.0 * random.f64() } else { 1.0 }
                };
                let first = samples(0, (0..30).map(|_| job()));
                let second = samples(second_round, (0..30).map(|_| cost * job()));
                let verdict = |jobs| {
                    difference(&first[..jobs], &second[..jobs], f64::ln, VERDICT_RISK)
                        .verdict(MARGIN.ln_1p())
                };
                let settled =
                    (LEAST_JOBS..=30).map(verdict).find(|&verdict| verdict != Verdict::Unknown);
                matches!(settled, Some(Verdict::Better | Verdict::Worse))
            });
            tries.count()
        };
        for second_round in [0, 100] {
            assert!(found(1.0, second_round) <= 10 && found(1.2, second_round) >= 180);
        }
    }
}
