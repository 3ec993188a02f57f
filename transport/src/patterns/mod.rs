//! Ways to communicate that are built on the port's channels: collectives, ordered messages, mailboxes and
//! remote memory.
//!
//! Their *members* are the ports of the job, numbered as [`Info::index`](crate::Info::index) does. A program that uses
//! none of them pays nothing, since their channels and buffers are set up on first use.

mod collectives;
mod mailbox;
mod matching;
mod ordered;
mod remote;

use std::time::Duration;

pub use collectives::{Among, Collectives, Group, Max, Min, Parts, Reduction, Sum};
#[cfg(feature = "serde")]
pub use mailbox::Serialized;
pub use mailbox::{Encoding, Lookup, Mailbox, Outbox, Plain};
pub use ordered::{Ordered, Receiving, Sending};
pub use remote::{Handle, Lease, Pending, Published, Window};

use crate::{Config, Error, Transport};

/// What the patterns keep at a port between their calls.
pub struct Patterns {
    matcher: Option<Box<matching::Matcher>>,
    mailboxes: Vec<mailbox::Slot>,
    mailbox_bytes: usize,
    peer_timeout: Duration,
}

impl Patterns {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            matcher: None,
            mailboxes: Vec::new(),
            mailbox_bytes: config.mailbox_bytes,
            peer_timeout: config.peer_timeout,
        }
    }
}

fn check_member(member: usize, members: usize) -> Result<(), Error> {
    if member < members {
        return Ok(());
    }
    Err(Error::Usage(format!(
        "there is no member {member}: they are numbered from 0 to {}",
        members - 1
    )))
}

/// Ends the job, for a mistake after which its members can no longer agree.
#[cold]
fn fail_job(port: &mut impl Transport, cause: String) -> Error {
    port.give_cause(cause.clone());
    Error::Usage(cause)
}

/// Tells most types apart, among ranks that run the same program.
#[inline(always)]
fn type_hash<T>() -> u32 {
    crate::channel::hash(std::any::type_name::<T>().as_bytes())
}
