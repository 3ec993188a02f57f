//! One measured figure.

use std::fmt;

use serde::{Deserialize, Serialize};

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
}

impl Record {
    pub(crate) fn fabric(&self) -> String {
        format!("{} over {}", self.backend, self.provider)
    }
}

/// Three significant digits, or all those before the point.
pub(crate) fn figure(value: f64) -> String {
    let decimals =
        if value == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 4.0) };
    format!("{value:.*}", decimals as usize)
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { bytes, case, metric, unit, .. } = self;
        write!(f, "{bytes:>8} B  {case:<14}{metric:<24}{:>9} {unit:<5}", figure(self.value))?;
        let extras = [
            ("p99", self.p99, ""),
            ("spread", self.spread.map(|s| 100.0 * s), "%"),
            ("cpu", self.cpu_us, " us"),
        ];
        extras.into_iter().try_for_each(|(name, value, unit)| {
            value.map_or(Ok(()), |v| write!(f, "  {name} {}{unit}", figure(v)))
        })
    }
}
