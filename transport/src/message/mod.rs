//! The vocabulary of the interface: what a program sends, what it gets, and on which channel.

pub(crate) mod channel;
pub(crate) mod collective;
pub(crate) mod counters;
pub(crate) mod event;
pub(crate) mod into_message;
pub(crate) mod item_type;
pub(crate) mod outgoing;
pub(crate) mod sendable;

use crate::Error;

#[inline]
pub(crate) fn check_member(member: usize, members: usize) -> Result<(), Error> {
    if member < members {
        return Ok(());
    }
    Err(Error::Usage(format!(
        "there is no member {member}: they are numbered from 0 to {}",
        members - 1
    )))
}

/// As much of the start of `text` as fits in `most_bytes`.
pub(crate) fn cut(text: &str, most_bytes: usize) -> &str {
    let end = (0..=text.len().min(most_bytes)).rfind(|&end| text.is_char_boundary(end));
    &text[..end.unwrap_or(0)]
}
