//! Counts and times, in words.

use indicatif::HumanCount;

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

/// Lines of columns that are aligned to the right.
pub(crate) fn table<const COLUMNS: usize>(
    head: [&str; COLUMNS],
    rows: Vec<[String; COLUMNS]>,
) -> String {
    let rows = [vec![head.map(String::from)], rows].concat();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; COLUMNS]| {
        std::array::from_fn::<_, COLUMNS, _>(|i| format!("{:>1$}", row[i], width(i))).join("  ")
            + "\n"
    };
    rows.iter().map(line).collect()
}
