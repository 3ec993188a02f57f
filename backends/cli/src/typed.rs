//! Sizes, times and names, as people type them. Case and outer spaces never matter.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

/// A name that only a library can judge, such as a provider's.
pub fn word(text: &str) -> Result<String, Infallible> {
    Ok(text.trim().to_lowercase())
}

/// Reads the name of a variant of `T`, with `_` for `-` if need be, and lists the names in the help.
#[derive(Clone)]
pub struct Named<T>(PhantomData<T>);

/// See [`Named`].
pub fn named<T>() -> Named<T> {
    Named(PhantomData)
}

impl<T> TypedValueParser for Named<T>
where
    T: strum::VariantNames + FromStr + Clone + Send + Sync + 'static,
{
    type Value = T;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        let name = value.to_string_lossy().trim().to_lowercase().replace('_', "-");
        name.parse().map_err(|_| {
            // This parser words the refusal, with the names and the nearest of them.
            let refusal =
                PossibleValuesParser::new(T::VARIANTS).parse_ref(command, argument, value);
            refusal.expect_err("every listed name parses")
        })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(T::VARIANTS.iter().map(PossibleValue::new)))
    }
}

/// A number of bytes, whose unit is still to be applied. `KiB` is 1,024 bytes, and `K` or `KB` is for the flag to say.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Size {
    number: f64,
    /// 0 for bytes, 1 for K, 2 for M and so on.
    power: i32,
    is_marked_binary: bool,
}

impl Size {
    /// Reads a number and any unit, such as `8`, `92KB` or `1.5 GiB`.
    pub fn read(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let number: f64 = number.trim_end().parse().ok().filter(|&number| number >= 0.0)?;
        let unit = unit.strip_suffix('b').unwrap_or(unit);
        let prefix = unit.strip_suffix('i').filter(|prefix| !prefix.is_empty()).unwrap_or(unit);
        let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix)?;
        Some(Self { number, power: power as i32, is_marked_binary: prefix != unit })
    }

    /// Whether it has a unit above bytes.
    pub fn has_prefix(self) -> bool {
        self.power > 0
    }

    /// The bytes, if `K` is 1,024 as in Slurm.
    pub fn binary_bytes(self) -> u64 {
        (self.number * 1024f64.powi(self.power)) as u64
    }

    /// The bytes, if `K` is 1,000.
    pub fn decimal_bytes(self) -> u64 {
        if self.is_marked_binary {
            return self.binary_bytes();
        }
        (self.number * 1000f64.powi(self.power)) as u64
    }
}

/// A time with units, where `m` is minutes, or as Slurm writes it: `H:MM:SS`, `D-H`, `D-H:MM` or `D-H:MM:SS`.
/// Slurm's `90` and `1:30` are minutes and seconds, which few expect, so they are refused.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(days), clock),
        None => (None, text.as_str()),
    };
    let spelt = match (days, &clock.split(':').collect::<Vec<_>>()[..]) {
        (Some(days), [hours]) => format!("{days}d {hours}h"),
        (Some(days), [hours, minutes]) => format!("{days}d {hours}h {minutes}m"),
        (_, [hours, minutes, seconds]) => {
            format!("{}d {hours}h {minutes}m {seconds}s", days.unwrap_or("0"))
        }
        _ => text.clone(),
    };
    humantime::parse_duration(&spelt)
        .map_err(|_| "a time has units, as in 4h, 90m or 1h30m, or is H:MM:SS or D-H:MM".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_and_slurm_write_them() {
        let spelt = ["90m", "90M", "1h30m", "1H 30M", " 1.5h ", "5400s", "90 minutes"];
        for typed in spelt.into_iter().chain(["1:30:00", "0-01:30:00", "0-1:30"]) {
            assert_eq!(duration(typed), Ok(Duration::from_secs(5400)), "{typed}");
        }
        assert_eq!(duration("1-12:00"), duration("36h"));
        assert_eq!(duration("2-0"), duration("48h"));
        assert_eq!(duration("5US"), Ok(Duration::from_micros(5)));
        assert_eq!(duration("0"), Ok(Duration::ZERO));
        for ambiguous in ["90", "1:30", "-1h", "-1", "1-", "1-2-3", "soon", ""] {
            assert!(duration(ambiguous).is_err(), "{ambiguous}");
        }
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for typed in ["1.5G", "1.5g", "1.5 GB", "1.5GiB", " 1536M ", "1536mb", "1.5\u{a0}Gb"] {
            assert_eq!(Size::read(typed).map(Size::binary_bytes), Some(3 << 29), "{typed}");
        }
        for (typed, bytes) in [("8", 8), ("8 B", 8), ("256K", 256_000), ("256ki", 262_144)] {
            assert_eq!(Size::read(typed).map(Size::decimal_bytes), Some(bytes), "{typed}");
        }
        for ambiguous in ["1,5G", "-1G", "G", "3 bananas", "8ib", "nanG", ""] {
            assert_eq!(Size::read(ambiguous), None, "{ambiguous}");
        }
    }
}
