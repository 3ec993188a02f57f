//! What a program sends, and where to.

use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

use crate::{Buffer, Error, Payload};

/// A rank, and one of its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// The rank, from 0.
    pub rank: u32,
    /// The port, from 0.
    pub port: u32,
}

impl Address {
    /// The address of the port with this number, in a job of so many ports a rank.
    #[inline(always)]
    pub(crate) fn of_peer(peer: u32, ports: u32) -> Self {
        match ports {
            1 => peer.into(),
            _ => Self { rank: peer / ports, port: peer % ports },
        }
    }
}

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

impl From<u32> for Address {
    /// Port 0 of `rank`.
    fn from(rank: u32) -> Self {
        Self { rank, port: 0 }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.rank)?;
        if self.port > 0 { write!(f, ", port {}", self.port) } else { Ok(()) }
    }
}

/// Names a request at the port that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// A message that is answered.
#[derive(Debug)]
pub struct Request {
    pub(crate) payload: Payload,
    pub(crate) tag: u64,
    pub(crate) answer: Option<Buffer>,
    /// One word, which keeps a refused request small enough to return by value.
    pub(crate) deadline_ns: Option<NonZeroU64>,
}

impl Request {
    /// A request whose answer may have any length. The port finds the memory for it.
    #[inline]
    pub fn new(payload: impl Into<Payload>) -> Self {
        Self { payload: payload.into(), tag: 0, answer: None, deadline_ns: None }
    }

    /// A number that comes with the request, and again with its response. The default is 0.
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    /// Has the response land in `buffer`, whose capacity is then its limit. If the request fails,
    /// the buffer goes back to its pool once the fabric has let go of it.
    #[inline]
    pub fn answer_into(mut self, buffer: Buffer) -> Self {
        self.answer = Some(buffer);
        self
    }

    /// Gives up after this long, with [`Failure::Deadline`](crate::Failure::Deadline).
    #[inline]
    pub fn deadline(mut self, after: Duration) -> Self {
        self.deadline_ns = u64::try_from(after.as_nanos().max(1)).ok().and_then(NonZeroU64::new);
        self
    }
}

impl<T: Into<Payload>> From<T> for Request {
    fn from(payload: T) -> Self {
        Self::new(payload)
    }
}

/// A message that its receiver does not expect.
#[derive(Debug)]
pub struct Delivery {
    pub(crate) payload: Payload,
    pub(crate) tag: u64,
    pub(crate) acknowledged: bool,
    pub(crate) batched: bool,
}

impl Delivery {
    /// A delivery of `payload`.
    #[inline]
    pub fn new(payload: impl Into<Payload>) -> Self {
        Self { payload: payload.into(), tag: 0, acknowledged: false, batched: false }
    }

    /// A number that comes with the delivery, and with its acknowledgement. The default is 0.
    #[inline]
    pub fn tag(mut self, tag: u64) -> Self {
        self.tag = tag;
        self
    }

    /// Asks for [`Event::Acknowledged`](crate::Event::Acknowledged) once the receiver has it, or else
    /// for [`Event::Undelivered`](crate::Event::Undelivered).
    #[inline]
    pub fn acknowledged(mut self) -> Self {
        self.acknowledged = true;
        self
    }

    /// Lets the delivery share a packet with later ones. It waits until the packet is full, or
    /// until the port next polls the fabric.
    #[inline]
    pub fn batched(mut self) -> Self {
        self.batched = true;
        self
    }

    /// Takes the payload back.
    pub fn into_payload(self) -> Payload {
        self.payload
    }
}

impl<T: Into<Payload>> From<T> for Delivery {
    fn from(payload: T) -> Self {
        Self::new(payload)
    }
}
