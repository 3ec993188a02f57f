//! Values as people type them.

use std::str::FromStr;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};

/// Parses the name of a variant, and lists them all in the help.
pub(crate) fn named<T>() -> impl TypedValueParser<Value = T>
where
    T: strum::VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}

pub(crate) fn word(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text.trim().to_lowercase())
}

/// As in the original solver and in Slurm, every unit is a power of two, with or without `B` or `iB`.
pub(crate) fn memory_bytes(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["k", "m", "g", "t"].iter().position(|&known| known == unit);
    match (number.trim_end().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 => {
            Ok((number * 1024f64.powi(power as i32 + 1)) as u64)
        }
        _ => {
            Err("a size is a number and one of the units K, M, G and T, such as 3G or 1.5GB".into())
        }
    }
}

/// A time with units, or as Slurm writes it: `H:MM:SS` or `D-HH:MM:SS`.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let (days, clock) = text.split_once('-').unwrap_or(("0", &text));
    let spelt = match clock.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => format!("{days}d {hours}h {minutes}m {seconds}s"),
        _ => text.clone(),
    };
    humantime::parse_duration(&spelt)
        .map_err(|_| "a time has units, as in 4h, 90m or 1h30m, or is H:MM:SS".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_and_slurm_write_them() {
        for typed in
            ["90m", "1h30m", "1H 30M", " 1.5h ", "5400s", "90 minutes", "1:30:00", "0-01:30:00"]
        {
            assert_eq!(duration(typed), Ok(Duration::from_secs(5400)), "{typed}");
        }
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        for ambiguous in ["90", "1:30", "-1h", "soon", ""] {
            assert!(duration(ambiguous).is_err(), "{ambiguous}");
        }
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for typed in ["1.5G", "1.5g", "1.5 GB", "1.5GiB", " 1536M ", "1536mb", "1.5\u{a0}Gb"] {
            assert_eq!(memory_bytes(typed), Ok(3 << 29), "{typed}");
        }
        for ambiguous in ["3", "1,5G", "-1G", "G", "3 bananas", "nanG", ""] {
            assert!(memory_bytes(ambiguous).is_err(), "{ambiguous}");
        }
    }
}
