//! The limits that can end a job, as an operator sets them in the environment.
//!
//! A variable overrules the program, since whoever sets it cannot rebuild the program.

use std::time::Duration;

use bytesize::ByteSize;
use fabric_transport::{Config, Error};

use crate::options::variable;

/// The variables' names, after their `FABRIC_`.
pub(crate) const VARIABLES: [&str; 6] = [
    "PEER_TIMEOUT",
    "MAX_REQUESTS",
    "MESSAGE_BYTES",
    "MAILBOX_BYTES",
    "KEPT_BYTES",
    "UNASKED_BYTES",
];

const A_SIZE: &str = "a size such as `512MiB`";

/// Replaces each limit whose variable is set.
pub(crate) fn read_into(config: &mut Config) -> Result<(), Error> {
    read(
        config,
        "PEER_TIMEOUT",
        "seconds, a time such as `10min`, or `never`",
        parse_timeout,
        |config| &mut config.peer_timeout,
    )?;
    read(
        config,
        "MAX_REQUESTS",
        "a number",
        |word| word.parse().ok(),
        |config| &mut config.max_requests,
    )?;
    read(config, "MESSAGE_BYTES", A_SIZE, parse_size, |config| &mut config.message_bytes)?;
    read(config, "MAILBOX_BYTES", A_SIZE, parse_size, |config| &mut config.mailbox_bytes)?;
    read(config, "KEPT_BYTES", A_SIZE, parse_size, |config| &mut config.kept_bytes)?;
    read(config, "UNASKED_BYTES", A_SIZE, parse_size, |config| &mut config.unasked_bytes)
}

fn read<T>(
    config: &mut Config,
    name: &str,
    wanted: &str,
    parse: fn(&str) -> Option<T>,
    limit: fn(&mut Config) -> &mut T,
) -> Result<(), Error> {
    let Some(value) = variable(name, wanted, parse)? else { return Ok(()) };
    let mut alone = Config::default();
    *limit(&mut alone) = value;
    alone
        .check()
        .map_err(|error| Error::Config(format!("FABRIC_{name} is out of range: {error}")))?;
    std::mem::swap(limit(config), limit(&mut alone));
    Ok(())
}

fn parse_timeout(word: &str) -> Option<Duration> {
    if word == "never" {
        return Some(Duration::MAX);
    }
    let timeout = match word.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(word).ok(),
    };
    // Some mean `never` by 0, and others mean at once.
    timeout.filter(|timeout| !timeout.is_zero())
}

fn parse_size(word: &str) -> Option<usize> {
    word.parse::<ByteSize>().ok()?.as_u64().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_read_with_and_without_units() {
        assert_eq!(parse_timeout("120"), Some(Duration::from_secs(120)));
        assert_eq!(parse_timeout("0.5"), Some(Duration::from_millis(500)));
        assert_eq!(parse_timeout("10min"), Some(Duration::from_secs(600)));
        assert_eq!(parse_timeout("never"), Some(Duration::MAX));
        assert_eq!(parse_timeout("-1"), None);
        assert_eq!(parse_size("4096"), Some(4096));
        assert_eq!(parse_size("512mib"), Some(512 << 20));
        assert_eq!(parse_size("lots"), None);
    }
}
