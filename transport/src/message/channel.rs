//! Channels, by which several libraries share one port.

use std::fmt;

/// A conversation among the ports of a job, with events, phases, collectives, credit and buffers of its own.
///
/// A library that keeps to its own channel never sees the program's events, and cannot be starved by them. A channel
/// needs no opening: it starts in an open phase on first use. While one channel is polled, the others' messages go on
/// arriving, within their credit, and wait for their own poll.
///
/// ```
/// use fabric_transport::{Blocking, Channel, Collective, Error, Transport, ignore};
///
/// const CENSUS: Channel = Channel::named("census");
///
/// /// Counts the ports. Nothing else is sent on this channel, so no handler is needed.
/// fn count(port: &mut impl Transport) -> Result<u64, Error> {
///     Ok(port.on(CENSUS)?.collect_with(Collective::Sum, &[1], ignore)?[0])
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Channel(pub(crate) u32);

impl Channel {
    /// The channel that a port's calls are for, unless they are made [`on`](crate::Blocking::on) another.
    pub const MAIN: Self = Self(0);
    /// The most channels that a job can use, among them [`MAIN`](Self::MAIN), one for collectives, one for remote
    /// memory, and one for each mailbox that is live at once.
    pub const MAX: usize = 128;

    /// The channel of this name. Channels are told apart by a 32-bit hash of their names.
    pub const fn named(name: &str) -> Self {
        Self(1 + hash(name.as_bytes()) % (FIRST_OF_PATTERNS - 1))
    }

    /// That of collectives and ordered messages.
    pub(crate) const MATCHED: Self = Self(u32::MAX);
    /// That of the requests for remote memory. The port serves it by itself, even while it closes.
    pub(crate) const REMOTE: Self = Self(u32::MAX - 1);
    /// The mailboxes that a port can have at once. Each has two channels, since a lookup's answers need their own.
    pub(crate) const MAILBOXES: usize = 32;

    /// The channel with this number among those of mailboxes.
    pub(crate) const fn of_mailbox(number: usize) -> Self {
        Self(FIRST_OF_PATTERNS + number as u32)
    }

    /// Its number among the channels of mailboxes, if it is one.
    pub(crate) fn mailbox(self) -> Option<usize> {
        (FIRST_OF_PATTERNS..Self::REMOTE.0)
            .contains(&self.0)
            .then(|| (self.0 - FIRST_OF_PATTERNS) as usize)
    }

    /// The ports that can send to one on this channel, which share its credit. A mailbox hears only from its row and column,
    /// in a grid of this width.
    pub(crate) fn most_senders(self, members: u32, width: u32) -> u32 {
        if self.mailbox().is_some() {
            members.min(width + members.div_ceil(width))
        } else {
            members
        }
    }

    /// Whether it is the library's own, to which the program's limits on sizes and buffers do not apply.
    pub(crate) const fn is_of_pattern(self) -> bool {
        self.0 >= FIRST_OF_PATTERNS
    }
}

const FIRST_OF_PATTERNS: u32 = Channel::REMOTE.0 - 2 * Channel::MAILBOXES as u32;

/// The width of the grid that a mailbox's members form. A small job is one column. Otherwise a row is a node, so that an item
/// crosses between nodes once, unless that gives a member many more ways out than a square would.
pub(crate) fn mailbox_width(members: usize, nodes: Option<&[u32]>) -> usize {
    const MOST_DIRECT: usize = 256;
    if members <= MOST_DIRECT {
        return 1;
    }
    let square = (members - 1).isqrt() + 1;
    let of_node = nodes.and_then(|nodes| {
        let ranks_a_node = nodes.iter().position(|&node| node != nodes[0])?;
        let is_even = nodes.chunks(ranks_a_node).all(|row| row.iter().all(|&node| node == row[0]));
        is_even.then_some(ranks_a_node * (members / nodes.len()))
    });
    let is_modest = |&width: &usize| width + members.div_ceil(width) <= MOST_DIRECT.max(4 * square);
    of_node.filter(is_modest).unwrap_or(square)
}

/// FNV-1a, which can be computed in a constant.
#[inline]
pub(crate) const fn hash(bytes: &[u8]) -> u32 {
    let mut hash = 0x811c_9dc5_u32;
    let mut index = 0;
    while index < bytes.len() {
        hash = (hash ^ bytes[index] as u32).wrapping_mul(0x0100_0193);
        index += 1;
    }
    hash
}

impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::MAIN => f.write_str("the main channel"),
            Self::MATCHED => f.write_str("the channel of collectives and ordered messages"),
            Self::REMOTE => f.write_str("the channel of remote memory"),
            Self(id @ FIRST_OF_PATTERNS..) => write!(f, "mailbox {}", (id - FIRST_OF_PATTERNS) / 2),
            Self(id) => write!(f, "channel {id:08x}"),
        }
    }
}
