//! The seeds of random tests.

/// The range in the variable `SEEDS`, or else `default`.
pub fn seeds(default: &str) -> std::ops::Range<u64> {
    let range = std::env::var("SEEDS").unwrap_or(default.into());
    let (first, end) = range.split_once("..").expect("SEEDS is a range, such as 100..200");
    first.parse().unwrap()..end.parse().unwrap()
}
