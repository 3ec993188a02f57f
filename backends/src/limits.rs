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

/// Replaces each limit whose variable is set.
pub(crate) fn read_into(config: &mut Config) -> Result<(), Error> {
    let timeout =
        variable("PEER_TIMEOUT", "seconds, a time such as `10min`, or `never`", parse_timeout)?;
    config.peer_timeout = timeout.unwrap_or(config.peer_timeout);
    let requests = variable("MAX_REQUESTS", "a number", |word| word.parse().ok())?;
    config.max_requests = requests.unwrap_or(config.max_requests);
    for (name, limit) in [
        ("MESSAGE_BYTES", &mut config.message_bytes),
        ("MAILBOX_BYTES", &mut config.mailbox_bytes),
        ("KEPT_BYTES", &mut config.kept_bytes),
        ("UNASKED_BYTES", &mut config.unasked_bytes),
    ] {
        *limit = variable(name, "a size such as `512MiB`", parse_size)?.unwrap_or(*limit);
    }
    Ok(())
}

fn parse_timeout(word: &str) -> Option<Duration> {
    if word == "never" {
        return Some(Duration::MAX);
    }
    match word.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(word).ok(),
    }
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
