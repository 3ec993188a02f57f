//! One measured figure.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::statistics::{self, Estimate, MARGIN, Sample, VERDICT_RISK, Verdict};

/// Added times that differ by less than this are equal. They may be near zero, so a ratio would mean nothing.
const ADDED_MARGIN_US: f64 = 0.05;
/// Below this, an added time's digits and its sign are noise.
const ADDED_NOISE_US: f64 = 0.01;

/// Prints a line of results.
pub(crate) fn print(line: &str) {
    fabric_cli::output::result(&format!("{line}\n"));
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    pub(crate) scenario: String,
    pub(crate) backend: String,
    /// As it was asked for.
    pub(crate) provider: String,
    pub(crate) strategy: String,
    pub(crate) ranks: u32,
    pub(crate) threads: u32,
    pub(crate) bytes: usize,
    pub(crate) metric: String,
    pub(crate) unit: String,
    /// The median.
    pub(crate) value: f64,
    /// What else varies, such as `peers=4`.
    pub(crate) case: String,
    /// The value that 99% of operations beat, or of repeats if operations are not timed one by one.
    pub(crate) p99: Option<f64>,
    /// The range of the middle half of the repeats, over their median.
    pub(crate) spread: Option<f64>,
    /// Rank 0's processor time a message.
    pub(crate) cpu_us: Option<f64>,
    /// Heap allocations a message, in rank 0's process.
    pub(crate) allocations: Option<f64>,
    /// The library, and the provider or lanes that it really used.
    pub(crate) library: String,
    pub(crate) one_node: bool,
    /// There were more busy threads than cores, so wall time also measures the scheduler.
    pub(crate) oversubscribed: bool,
    /// For an added time, the time that it is added to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) added_to: Option<f64>,
    /// In a comparison, the figure of each job. `value` is then their centre, and the fields above are the first job's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) jobs: Vec<Sample>,
    /// The 95% interval of that centre or, with fewer than six jobs, their range.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) interval: Option<[f64; 2]>,
}

impl Record {
    /// Whether its ranks were threads of one process.
    pub(crate) fn is_of_threads(&self) -> bool {
        !fabric_backends::raw::Profile::named(&self.backend).joins_processes
    }

    pub(crate) fn fabric(&self) -> String {
        if self.backend == self.provider {
            self.backend.clone()
        } else {
            format!("{} over {}", self.backend, self.provider)
        }
    }

    /// What was measured, without the fabric.
    pub(crate) fn title(&self) -> String {
        let names = [&self.scenario, &self.metric, &self.case].into_iter();
        format!("{}, {} B", names.filter(|name| !name.is_empty()).join(" "), self.bytes)
    }

    /// What tells this figure from all others.
    pub(crate) fn key(&self) -> impl Eq + std::hash::Hash + '_ {
        let names = [
            &self.scenario,
            &self.metric,
            &self.case,
            &self.backend,
            &self.provider,
            &self.strategy,
        ];
        (names, self.bytes, self.ranks, self.threads, self.one_node)
    }

    pub(crate) fn add_job(&mut self, sample: Sample) {
        self.jobs.push(sample);
        let Estimate { value, low, high, .. } = statistics::interval(&self.jobs);
        self.value = value;
        self.interval = Some([low, high]);
    }

    /// The first release kept one job.
    pub(crate) fn samples(&self) -> Vec<Sample> {
        if self.jobs.is_empty() {
            vec![Sample { round: 0, value: self.value }]
        } else {
            self.jobs.clone()
        }
    }

    pub(crate) fn is_added_time(&self) -> bool {
        self.metric.ends_with("_adds")
    }

    /// Whether it is a time or a rate, and so follows the machine's speed.
    pub(crate) fn is_timed(&self) -> bool {
        ["us", "ms", "s", "GB/s", "M/s"].contains(&self.unit.as_str())
    }

    /// A value of this figure on a scale on which less is better, and on which the margin is the same everywhere.
    pub(crate) fn cost_of(&self, value: f64) -> f64 {
        let logarithm = value.max(f64::MIN_POSITIVE).ln();
        if self.is_added_time() {
            value
        } else if ["GB/s", "M/s", "%"].contains(&self.unit.as_str()) {
            -logarithm
        } else {
            logarithm
        }
    }

    pub(crate) fn cost(&self) -> f64 {
        self.cost_of(self.value)
    }

    /// How this figure stands to another of the same kind.
    pub(crate) fn against(&self, other: &Self) -> Verdict {
        let margin = if self.is_added_time() {
            // The greater time counts only if it is notable beside what it is added to.
            let greater = if self.value > other.value { self } else { other };
            ADDED_MARGIN_US.max(MARGIN * greater.added_to.unwrap_or(0.0))
        } else {
            MARGIN.ln_1p()
        };
        statistics::difference(
            &self.samples(),
            &other.samples(),
            |value| self.cost_of(value),
            VERDICT_RISK,
        )
        .verdict(margin)
    }

    /// The unit for a reader, after how many of the figure's own it has.
    fn shown_unit(&self) -> (f64, &str) {
        match self.unit.as_str() {
            "us" if self.value >= 1e3 => (1e3, "ms"),
            "us" => (1.0, "µs"),
            unit => (1.0, unit),
        }
    }

    /// A difference of times in older results can be below zero, which is noise.
    fn digits(&self, value: f64) -> String {
        figure(value.max(0.0) / self.shown_unit().0)
    }

    /// The number in a case such as `posted=256`.
    pub(crate) fn number(&self) -> f64 {
        self.case.split_once('=').and_then(|(_, number)| number.parse().ok()).unwrap_or(1.0)
    }

    /// The value and its unit.
    pub(crate) fn shown(&self) -> String {
        if self.is_added_time() && self.value < ADDED_NOISE_US {
            return format!("< {ADDED_NOISE_US} µs");
        }
        format!("{} {}", self.digits(self.value), self.shown_unit().1)
    }

    pub(crate) fn shown_interval(&self) -> String {
        match self.interval {
            Some([low, high]) if self.jobs.len() > 1 => {
                format!("{} to {}", self.digits(low), self.digits(high))
            }
            _ => "one job".into(),
        }
    }
}

/// Three significant digits, or all those before the point.
pub(crate) fn figure(value: f64) -> String {
    let decimals =
        if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) };
    format!("{value:.*}", decimals as usize)
}

/// The heads of the columns that a record is printed in.
pub(crate) const HEADS: &str = "   bytes    case            metric                       value             p99   spread   cpu us";

/// The values again, with a row for each size and a column for each metric, if there are several sizes of one case.
pub(crate) fn by_size(records: &[Record]) -> Option<String> {
    let sizes = records.iter().map(|record| record.bytes).unique().collect_vec();
    if sizes.len() < 2 || !records.iter().map(|record| &record.case).all_equal() {
        return None;
    }
    let columns = records
        .iter()
        .unique_by(|record| &record.metric)
        .map(|first| (format!("  {} {}", first.metric, first.unit), &first.metric))
        .collect_vec();
    let row = |bytes: usize| {
        let cell = |(head, metric): &(String, &String)| {
            let record =
                records.iter().find(|record| record.bytes == bytes && record.metric == **metric);
            format!("{:>1$}", record.map_or("-".into(), |record| figure(record.value)), head.len())
        };
        format!("\n{bytes:>8}{}", columns.iter().map(cell).format(""))
    };
    Some(format!(
        "\n   bytes{}{}",
        columns.iter().map(|column| &column.0).format(""),
        sizes.into_iter().map(row).format("")
    ))
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bytes, case, metric, unit, .. } = self;
        let optional = |value: Option<f64>| value.map(figure).unwrap_or_default();
        let spread =
            self.spread.map(|spread| format!("{:.0}%", 100.0 * spread)).unwrap_or_default();
        let line = format!(
            "{bytes:>8} B  {case:<15} {metric:<24} {:>9} {unit:<5} {:>9} {spread:>8} {:>8}",
            figure(self.value),
            optional(self.p99),
            optional(self.cpu_us)
        );
        f.write_str(line.trim_end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn added(value: f64, added_to: f64) -> Record {
        let metric = "wildcard_adds".into();
        let mut record = Record { metric, added_to: Some(added_to), ..Record::default() };
        for round in 0..10 {
            record.add_job(Sample { round, value: value * (1.0 + round as f64 / 100.0) });
        }
        record
    }

    #[test]
    fn an_added_time_counts_only_beside_what_it_is_added_to() {
        assert_eq!(added(0.0, 6.0).against(&added(0.1, 0.2)), Verdict::Better);
        assert_eq!(added(0.0, 0.2).against(&added(0.1, 6.0)), Verdict::Equal);
    }
}
