//! Printing: progress goes to standard error, and results to standard output.

use std::io::Write;

use indicatif::HumanCount;

/// Prints to standard error in one write, so that ranks' lines do not mix. A closed pipe stops no solve.
pub(crate) fn line(text: &str) {
    _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Prints whole lines to standard output.
pub(crate) fn result(text: &str) {
    _ = std::io::stdout().write_all(text.as_bytes());
}

pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// Three significant digits, in the unit that suits.
pub(crate) fn time(seconds: f64) -> String {
    let units = [(3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms"), (1e-6, "µs")];
    let (size, unit) = units.into_iter().find(|unit| seconds >= unit.0).unwrap_or((1e-9, "ns"));
    let value = seconds / size;
    format!("{value:.*} {unit}", (2.0 - value.max(1.0).log10().floor()).max(0.0) as usize)
}
